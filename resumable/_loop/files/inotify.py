"""What happens first to each of some files. Linux tells of it, whichever library, thread or process does it."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from contextlib import suppress

# A reader that only maps a file shows by closing it.
_READ, _CLOSED_UNWRITTEN, _ONLY_ONCE = 0x1, 0x10, 0x8000_0000
_MODIFIED = 0x2 | 0x4 | 0x8  # Written, touched, or closed after writing.
_EVENT = struct.Struct("iIII")  # The watch and what has happened come first.


class Watches:
    def __init__(self) -> None:
        self._events: int | None = None  # A descriptor.
        self._paths: dict[int, str] = {}
        self.read: list[str] = []  # The files that were read before they were written.

    @property
    def is_open(self) -> bool:
        return self._events is not None

    def add(self, path: str) -> bool:
        """Whether the system can watch it."""
        if sys.platform != "linux":
            return False
        libc, events = ctypes.CDLL(None), ctypes.c_uint32(_READ | _MODIFIED | _CLOSED_UNWRITTEN | _ONLY_ONCE)
        if self._events is None and (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
            self._events = descriptor
        watch = -1 if self._events is None else int(libc.inotify_add_watch(self._events, os.fsencode(path), events))
        if watch >= 0:
            self._paths[watch] = path
        return watch >= 0

    def untouched(self) -> list[str]:
        """The files that nothing has happened to so far. It brings `read` up to date."""
        with suppress(BlockingIOError):
            while self._events is not None and self._paths:
                for watch, happened, *_ in _EVENT.iter_unpack(os.read(self._events, 256 * _EVENT.size)):
                    if (path := self._paths.pop(watch, None)) and happened & (_READ | _CLOSED_UNWRITTEN):
                        self.read.append(path)
        return list(self._paths.values())

    def forget(self, path: str) -> None:
        """What has happened to it so far still counts."""
        if path in self.untouched():
            self._paths = {watch: other for watch, other in self._paths.items() if other != path}

    def close(self) -> None:
        events, self._events, self._paths = self._events, None, {}
        if events is not None:
            os.close(events)
