"""The files that a script has open for writing."""

from __future__ import annotations

import io
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

from xxhash import xxh3_64_hexdigest

from ..._graph import is_users

Identity = tuple[int, int]  # A file's device and inode.

HEAD = 64 << 10  # By so much of its start, a file that has grown is told from one that was replaced.
_PLAIN = (io.TextIOWrapper, io.BufferedWriter, io.FileIO)
_STANDARD_STREAMS = range(3)


def identity_of(file: int | str) -> Identity | None:
    with suppress(OSError):
        status = os.stat(file)
        return status.st_dev, status.st_ino
    return None


def head_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(HEAD)


def entry_at(target: Any) -> str:
    """The full path of a name itself, even if it is a link."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(target)))
    return os.path.join(os.path.realpath(folder), name)


def _descriptors() -> set[int]:
    """In this process, of any library, where the platform lists them."""
    return set(map(int, os.listdir("/dev/fd"))) if os.path.isdir("/dev/fd") else set()


def all_open() -> set[Identity | None]:
    return set(map(identity_of, _descriptors())) - {None}


def standard_streams() -> set[Identity | None]:
    return set(map(identity_of, _STANDARD_STREAMS)) - {None}


def writing_descriptors(*, appending: bool) -> Iterator[tuple[int, bool]]:
    """Of the files with a name that this process appends to, or else overwrites, each with whether it may read."""
    for number in _descriptors().difference(_STANDARD_STREAMS):
        import fcntl

        with suppress(OSError):
            flags, status = fcntl.fcntl(number, fcntl.F_GETFL), os.fstat(number)
            is_wanted = flags & (os.O_WRONLY | os.O_RDWR) and bool(flags & os.O_APPEND) is appending
            if is_wanted and stat.S_ISREG(status.st_mode) and status.st_nlink:
                yield number, bool(flags & os.O_RDWR)


def is_written_in_order(file: Any) -> bool:
    """Whether it is an open file on disk that is only written, with nothing such as compression in between."""
    try:
        if type(file) not in _PLAIN or type(getattr(file, "buffer", file)) not in _PLAIN or file.readable():
            return False
        return file.fileno() not in _STANDARD_STREAMS and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except (ValueError, OSError):  # It is closed or detached.
        return False


def files_among(values: Iterable[Any]) -> Iterator[Any]:
    """Those that are written in order, also in the attributes of the user's own objects."""
    for value in values:
        has_attributes = is_users(type(value)) and hasattr(value, "__dict__")
        yield from filter(is_written_in_order, list(vars(value).values()) if has_attributes else [value])


def raw_of(file: Any) -> Any:
    buffer = getattr(file, "buffer", file)
    return getattr(buffer, "raw", buffer)


def after_close(file: Any, then: Callable[[], None]) -> None:
    """Call `then` once the script has closed a buffered file or let go of it. Its buffers close the raw file last."""
    if (raw := raw_of(file)) is file:
        return

    def close() -> None:
        del raw.close
        raw.close()
        then()

    raw.close = close


def key_of(file: Any) -> str:
    return key_of_path(str(file.name))


def key_of_path(path: str) -> str:
    """A checkpoint stores no path, which may be a secret."""
    return xxh3_64_hexdigest(os.fsencode(path))


def lengths_of(values: Iterable[Any]) -> dict[str, int]:
    """At a save, how much the script has written to each of its open files. That much is then on disk."""
    lengths = {}
    for file in files_among(values):
        with suppress(OSError):  # The script meets the error itself, at its next write.
            file.flush()
            lengths[key_of(file)] = file.tell()
    return lengths


class Diverted:
    """Open logs whose writes go to scratch files. To cut a log back instead would lose what other processes add."""

    def __init__(self) -> None:
        self._logs: dict[Identity | None, tuple[int, IO[bytes]]] = {}  # A descriptor of each, and its scratch file.
        self._files: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # With that descriptor.

    def add(self, file: Any) -> None:
        if file in self._files:
            return
        file.flush()
        if (identity := identity_of(file.fileno())) not in self._logs:
            self._logs[identity] = os.dup(file.fileno()), tempfile.TemporaryFile()  # noqa: SIM115
        self._files[file], scratch = self._logs[identity]
        os.dup2(scratch.fileno(), file.fileno(), inheritable=False)

    def end(self, *, keeps_writes: bool) -> None:
        for file, log in list(self._files.items()):
            if is_written_in_order(file):
                file.flush()
                os.dup2(log, file.fileno(), inheritable=False)
        for log, scratch in self._logs.values():
            with scratch, open(log, "wb") as real:
                if keeps_writes:
                    scratch.seek(0)
                    shutil.copyfileobj(scratch, real)
        self._logs.clear()
        self._files.clear()
