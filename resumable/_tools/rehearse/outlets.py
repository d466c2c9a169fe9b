"""The ways out of a script's process that open no file in Python: requests, other programs, and writers in C.

Like the guard, it is in place before the script's first line, so it imports only the standard library.
"""

from __future__ import annotations

import functools
import glob
import inspect
import os
import re
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from . import peers
from .boundary import followed
from .files import is_checkpoint, is_named_like_checkpoint
from .guard import Guard
from .journal import Journal, first_event
from .servers import commands_in, host_and_port, is_allowed, is_download, refused_programs, shown_address

_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.[01]\r\n")
_HOST_FIELD = re.compile(rb"\r\nhost: *(\S+)", re.IGNORECASE)
# The modules whose requests are judged, and those in whose tasks they connect.
_WATCHED_CLIENT = re.compile(r"(http\.client|urllib3|httpcore2?|aiohttp|aiohappyeyeballs)\b")
_connects_for_httpx = ContextVar("connects_for_httpx", default=False)  # In a task of anyio's, which others use too.
_REMOTE_CHANGES = ("open", "pipe", "pipe_file", "put", "put_file", "rm", "rm_file", "mv")
_PYTHON = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed", re.IGNORECASE)  # Each gets a guard of its own.


class Outlets:
    def __init__(self, journal: Journal, guard: Guard) -> None:
        self._journal, self._guard = journal, guard
        self._ancestor = first_event(journal.plan)["pid"]
        guard.handlers |= {
            "http.client.send": self._sent,
            "socket.connect": self._connected,
            "subprocess.Popen": lambda program, words, folder, environment: self._started(words, folder),
            "os.system": lambda line: self._started(["sh", "-c", line]),
            "os.exec": lambda program, words, environment: self._started(words),
            "os.posix_spawn": lambda program, words, environment: self._started(words),
        }

    def watchers(self) -> dict[str, Callable[[Any], None]]:
        """What to call with each of these modules, once it is imported."""
        clients = {"httpcore": self._watch_httpcore, "httpcore2": self._watch_httpcore, "fsspec": self._watch_fsspec}
        writers = {} if self._guard.has_warden else {"h5py": self._watch_h5py, "sqlite3": self._watch_sqlite}
        return {**clients, "aiohttp.http_writer": self._watch_aiohttp, **writers}

    def _request(self, method: str, target: str, server: str) -> None:
        if is_download(method, target) or is_allowed(server, self._journal.plan.allowed):
            return
        host, port = host_and_port(server)
        if not (port and peers.is_local(host) and peers.are_held_under(self._ancestor, peers.at_port(int(port)))):
            self._guard.refuse(f"send {method} to", shown_address(server, target), server)

    def _connected(self, connection: Any, address: object) -> None:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        is_watched = _connects_for_httpx.get() or any(map(_WATCHED_CLIENT.match, callers))
        if self._guard.has_warden and isinstance(address, tuple) and is_watched:
            self._journal.plan.client_mark(os.fstat(connection.fileno()).st_ino).touch()

    def _sent(self, connection: object, data: object) -> None:
        """`http.client`, under urllib, requests and the clouds' clients, sends a request's head in one piece."""
        if isinstance(data, bytes) and (line := _REQUEST_LINE.match(data)):
            host = _HOST_FIELD.search(data.partition(b"\r\n\r\n")[0])
            self._request(line[1].decode(), line[2].decode("latin-1"), host[1].decode("latin-1") if host else "")

    def _watch_httpcore(self, package: Any) -> None:
        """httpx makes one of these for each request, as it is about to send it."""
        build = package.Request.__init__

        @functools.wraps(build)
        def build_and_judge(request: Any, *arguments: Any, **options: Any) -> None:
            build(request, *arguments, **options)
            host = next((value for name, value in request.headers if name.lower() == b"host"), request.url.host)
            self._request(request.method.decode(), request.url.target.decode("latin-1"), host.decode("latin-1"))

        async def connect_tcp(*arguments: Any, **options: Any) -> Any:
            token = _connects_for_httpx.set(True)
            try:
                return await connect(*arguments, **options)
            finally:
                _connects_for_httpx.reset(token)

        package.Request.__init__ = build_and_judge
        with suppress(AttributeError):  # It has none without anyio.
            connect = package.AnyIOBackend.connect_tcp
            package.AnyIOBackend.connect_tcp = connect_tcp

    def _watch_aiohttp(self, module: Any) -> None:
        write = module.StreamWriter.write_headers

        async def write_headers(writer: object, status_line: str, headers: Any) -> None:
            if not status_line.startswith("HTTP/"):  # As a server's answer does.
                method, target, *_ = status_line.split()
                self._request("UPGRADE" if "Upgrade" in headers else method, target, headers.get("Host", ""))
            await write(writer, status_line, headers)

        module.StreamWriter.write_headers = write_headers

    def _watch_fsspec(self, package: Any) -> None:
        """For filesystems without HTTP, such as SFTP and HDFS. Some get their methods only once they are made."""
        maker: Any = type(package.AbstractFileSystem)
        make = maker.__call__

        def make_guarded(cls: type, *arguments: Any, **options: Any) -> Any:
            filesystem = make(cls, *arguments, **options)
            if not getattr(filesystem, "local_file", False):
                for name in _REMOTE_CHANGES:
                    if not isinstance(method := getattr(filesystem, name), functools.partial):
                        setattr(filesystem, name, functools.partial(self._change_remote, filesystem, name, method))
            return filesystem

        maker.__call__ = make_guarded

    def _change_remote(self, filesystem: Any, name: str, method: Any, /, *arguments: Any, **options: Any) -> Any:
        only_reads = name == "open" and "r" in (arguments[1] if len(arguments) > 1 else options.get("mode", "rb"))
        for path in () if only_reads else (*arguments[:2], options.get("path"), options.get("rpath")):
            if isinstance(path, str) and is_named_like_checkpoint(Path(path)) and not os.path.exists(path):
                self._guard.refuse("delete" if name.startswith("rm") else "write", filesystem.unstrip_protocol(path))
        return method(*arguments, **options)

    def _started(self, words: Any, folder: Any = None) -> None:
        words = [words] if isinstance(words, (str, bytes, os.PathLike)) else words
        commands = list(commands_in([os.fsdecode(word) for word in words]))
        for program in refused_programs(commands, self._journal.plan.allowed):
            self._guard.refuse("run", program, program)
        if not self._guard.has_warden:
            unseen = (word for each in commands if not _PYTHON.fullmatch(os.path.basename(each[0])) for word in each)
            self._guard.boundary.hand_over([path for word in unseen for path in _named_by(word, folder or os.curdir)])

    def _watch_h5py(self, package: Any) -> None:
        build = package.File.__init__

        @functools.wraps(build)
        def judge_and_build(file: object, name: Any, mode: str = "r", *rest: Any, **options: Any) -> None:
            if mode != "r" and isinstance(name, (str, bytes, os.PathLike)):
                self._write(followed(os.fsdecode(name)))
            build(file, name, mode, *rest, **options)

        package.File.__init__ = judge_and_build

    def _watch_sqlite(self, package: Any) -> None:
        """As the warden does, it lets the script read a database that it may not change."""
        connect = package.connect

        @functools.wraps(connect)
        def judge_and_connect(database: Any, *rest: Any, **options: Any) -> Any:
            path = _writable_database(os.fsdecode(database))
            with self._guard.paused():
                is_denied = path and self._guard.boundary.holds_users_state(path) and not is_checkpoint(path)
            if path and not is_denied:
                self._write(path)
            connection = connect(database, *rest, **options)
            if is_denied:
                self._journal.note("denied", path=str(path), server="")
                connection.execute("pragma query_only = on")
            return connection

        package.connect = package.dbapi2.connect = judge_and_connect

    def _write(self, path: Path) -> None:
        if not self._guard.boundary.is_scratch(path):
            with self._guard.paused():
                self._guard.boundary.write(path)


def _named_by(word: str, folder: Any) -> list[Path]:
    """The files that exist under this name or pattern, which may follow `of=` or `--output=`."""
    name = os.path.expanduser(os.path.expandvars(word.partition("=")[2] or word))
    whole = os.path.join(os.fsdecode(folder), name)
    found = [name] if os.path.lexists(whole) else glob.glob(name, root_dir=os.fsdecode(folder))
    return [followed(os.path.join(os.fsdecode(folder), each)) for each in found if each]


def _writable_database(name: str) -> Path | None:
    if name.startswith("file:"):
        address = urlsplit(name)
        name = "" if parse_qs(address.query).get("mode") in (["ro"], ["memory"]) else unquote(address.path)
    return None if name in ("", ":memory:") else followed(name)
