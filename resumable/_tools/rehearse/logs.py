"""Lets a script write anywhere in a log, while no line is lost that another program adds. Part of the warden.

Such a program only appends, so the bytes below the end of the file hold still. The warden therefore appends first what
a write would add, and keeps the other program's bytes if the write covers them. Then the write goes ahead as it is.
A log that loses bytes is kept whole, and the script's descriptors move on to the stand-in that takes its place.

Cutting a log short stops the script if it has locked or deleted that log.
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .boundary import Boundary, Inode, followed, inode_of
from .descriptors import Descriptors
from .files import Harm
from .syscalls import Call, Listener

_CHUNK = 1 << 20
_CUT = "replace by a shorter one a log that is locked, deleted or not yours,"
_WRITE_SECONDS = 0.1  # How long a write that has been let go is waited for.


@dataclass
class _Log:
    path: Path  # That it was opened by.
    safe: int = 0  # The bytes below this are the script's own, or have been kept.
    latest: tuple[Call, int] | None = None  # A write that moves its position, and from where.

    def wait_for_the_latest_write(self, call: Call) -> None:
        """Threads and forks share a position, so it tells where the next one lands only once the last has."""
        if self.latest is not None and self.latest[0].thread != call.thread:
            deadline = time.monotonic() + _WRITE_SECONDS
            with suppress(OSError):  # It has closed the file, or ended.
                while self.latest[0].position() == self.latest[1] and time.monotonic() < deadline:
                    time.sleep(0)


class Logs:
    def __init__(self, boundary: Boundary) -> None:
        self._boundary = boundary
        self._logs: dict[Inode, _Log] = {}  # Not by path, since one may lose its name.
        self.descriptors = Descriptors(boundary, self._opened)

    def open(self, listener: Listener, call: Call, path: Path) -> None:
        """Once the boundary has let it pass. One that was to be emptied is empty by now, but for the latest lines."""
        flags = call.flags()
        with self._opened(path, flags & ~os.O_TRUNC, call.mode()) as own:
            listener.finish(call, listener.give(call, own, flags))

    @contextmanager
    def _opened(self, path: Path, flags: int, mode: int = 0) -> Iterator[int]:
        own = os.open(path, flags, mode)
        try:
            is_new = not (status := os.fstat(own)).st_size or inode_of(status) not in self._logs
            if is_new and self._boundary.is_shared_log(path):
                self._logs[inode_of(status)] = _Log(path)
            yield own
        finally:
            os.close(own)

    def _log_of(self, listener: Listener, call: Call) -> _Log | None:
        """That its descriptor has open."""
        self.descriptors.before_use(listener, call)
        return self._logs.get(inode_of(os.stat(call.open_file()))) if self._logs else None

    def before_write(self, listener: Listener, call: Call) -> int:
        """Of any file, pipe or socket. Returns the error that it is to fail with, or 0."""
        # With a wrong descriptor the write fails by itself, and without permission no other program appends either.
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if log := self._log_of(listener, call):
                if call.kind == "copy":
                    return errno.EINVAL  # As for a file that is open to append. Programs then read and write.
                if (flags := call.opened().flags) & os.O_ACCMODE and not flags & os.O_APPEND:
                    self._make_room(log, call)
        return 0

    def _make_room(self, log: _Log, call: Call) -> None:
        log.wait_for_the_latest_write(call)
        position, data = call.position(), call.data()
        log.latest = (call, position) if data and call.name.startswith("write") else None
        with open(call.open_file(), "a+b", buffering=0) as file:
            size = _grow(file, position if data else 0)
            added = file.write(data[size - position :]) if data[size - position :] else 0
            end = file.tell() if added else size
            if end - added == log.safe:
                log.safe = end
            elif position < end - added and position + len(data) > log.safe:
                self._boundary.keep_lines(log.path, os.pread(file.fileno(), max(end - added - log.safe, 0), log.safe))
                log.safe = end

    def resize(self, listener: Listener, call: Call) -> bool:
        """Returns whether it was a log's, and has been answered."""
        is_open = call.kind == "ftruncate"
        name, log = (call.open_file(), self._log_of(listener, call)) if is_open else (call.path(), None)
        status, path, size = os.stat(name), followed(name), call.arguments[1]
        is_a_log = self._boundary.is_shared_log(path) or log is not None
        if not is_a_log or (is_open and not call.opened().flags & os.O_ACCMODE) or size >> 63:
            return False
        if size >= status.st_size:
            with open(name, "ab", buffering=0) as file:
                _grow(file, size)
        elif not path.exists() or (is_open and call.opened().is_locked):
            self._boundary.refuse(_CUT, log.path if log else path)
        else:
            self._cut(path, size)
        self.descriptors.after_change(listener, call, path)
        listener.finish(call)
        return True

    def _cut(self, path: Path, size: int) -> None:
        """A line may arrive at any moment, so the file itself is kept, and its beginning goes to the stand-in."""
        with path.open("rb") as old:
            self._boundary.write(path, Harm.EMPTY)
            with path.open("ab") as new:
                if os.path.samestat(os.fstat(old.fileno()), os.fstat(new.fileno())):
                    self._boundary.refuse(_CUT, path)
                for done in range(0, size, _CHUNK):
                    new.write(old.read(min(_CHUNK, size - done)))


def _grow(file: BinaryIO, least: int) -> int:
    """With zeros, as a write past its end would. Returns its size."""
    while (size := os.fstat(file.fileno()).st_size) < least:
        file.write(bytes(min(_CHUNK, least - size)))
    return size
