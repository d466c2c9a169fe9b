"""Who listens at an address or writes a file, as Linux's /proc shows. Imports only the standard library."""

from __future__ import annotations

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .journal import PLAN_VARIABLE

_LISTENING = "0A"  # Among the states of a TCP socket.


def is_local(host: str) -> bool:
    """Only an address of this host can be bound."""
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return True
    return False


def at_port(port: int) -> set[str]:
    """The inodes of the TCP sockets that listen there."""
    rows = (row for table in ("tcp", "tcp6") for row in _rows(table))
    return {row[9] for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")}


def at_path(path: str) -> set[str]:
    """The inodes of the Unix sockets that are bound to it."""
    return {row[6] for row in _rows("unix") if " ".join(row[7:]) == path}


def are_held_under(ancestor: int, inodes: set[str]) -> bool:
    """Whether a process that descends from this one has one of these sockets open."""
    links = {f"socket:[{inode}]" for inode in inodes}
    return bool(links) and any(not links.isdisjoint(_open_files(process)) for process in descendants(ancestor))


def files_being_written(unless_under: int | None = None) -> set[str]:
    """The paths that any process has open for writing, except the descendants of this one."""
    others = set(_processes()).difference(descendants(unless_under) if unless_under else ())
    return {path for process in others for path in _open_files(process, only_written=True)}


def others_with_a_script_of(warden: int) -> list[int]:
    """The processes outside this or any other rehearsal that run a script which one of its own runs."""
    scripts = {script for process in descendants(warden) if (script := _script_of(process))}
    return [process for process in _processes() if _script_of(process) in scripts and not _is_rehearsed(process)]


def _script_of(process: int) -> tuple[str, str] | None:
    """A Python process's working folder, with its script or module."""
    with suppress(OSError):  # It has just ended, or is another user's.
        program, *words = os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0")
        script = next((word for word in words if word == "-c" or not word.startswith("-")), "-c")
        if os.path.basename(program).startswith("python") and script not in ("", "-c"):
            folder = os.readlink(f"/proc/{process}/cwd")
            return folder, os.path.realpath(os.path.join(folder, script))
    return None


def _is_rehearsed(process: int) -> bool:
    with suppress(OSError):
        return f"\0{PLAN_VARIABLE}=".encode() in b"\0" + Path(f"/proc/{process}/environ").read_bytes()
    return True


def descendants(ancestor: int) -> list[int]:
    return [process for process in _processes() if _descends(process, ancestor)]


def ids(thread: int) -> tuple[int, int]:
    """Of its process, and of that one's parent."""
    fields = dict(line.split(b":", 1) for line in Path(f"/proc/{thread}/status").read_bytes().splitlines())
    return int(fields[b"Tgid"]), int(fields[b"PPid"])


def _processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()] if os.path.isdir("/proc") else []


def _descends(process: int, ancestor: int) -> bool:
    try:
        parent = ids(process)[1]
    except OSError:  # It has just ended.
        return False
    return parent == ancestor or (parent > 0 and _descends(parent, ancestor))


def _open_files(process: int, *, only_written: bool = False) -> Iterator[str]:
    with suppress(OSError):  # It has just ended, or is another user's.
        for link in Path(f"/proc/{process}/fd").iterdir():
            with suppress(OSError):
                if not only_written or link.lstat().st_mode & stat.S_IWUSR:
                    yield os.readlink(link)


def _rows(table: str) -> list[list[str]]:
    with suppress(OSError):
        return [line.split() for line in os.fsdecode(Path("/proc/net", table).read_bytes()).split("\n")[1:-1]]
    return []
