"""Files that the killed run wrote again after its last save. Reading one back spoils the resume."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ..._storage import Location
from .handles import key_of_path
from .nearby import folders_around, written_since

# Of Linux's inotify. A reader that only maps a file shows by closing it.
_READ, _MODIFIED, _CLOSED_UNWRITTEN, _ONLY_ONCE = 0x1, 0x2, 0x10, 0x8000_0000
_EVENT = struct.Struct("iIII")  # The watch and what has happened come first.


class LaterFiles:
    """The kernel tells what happens to each first, so a read shows whichever library, thread or process makes it."""

    def __init__(self, location: Location) -> None:
        self._around, self._began_at = folders_around(location), time.time()
        self._written: set[str] = set()  # The keys of the files that training has written, also before a resume.
        self.paths: list[str] = []  # Those that the killed run has left of a later step.
        self._events: int | None = None  # A descriptor.
        self._watched: dict[int, str] = {}

    def find(self, saved: Mapping[str, Any]) -> None:
        """After the first load."""
        self._written = set(saved.get("written", ()))
        paths = written_since(saved["time"], self._around) if self._written else ()
        self.paths = [path for path in paths if key_of_path(path) in self._written]

    def written(self) -> list[str]:
        """At a save."""
        self._written.update(map(key_of_path, written_since(self._began_at, self._around)))
        return sorted(self._written)

    def watch(self, paths: Iterable[str]) -> list[str]:
        """Until each is read or written. Gives those that the system cannot watch."""
        unwatched = []
        for path in filter(os.path.exists, paths):
            if (watch := self._add_watch(path)) < 0:
                unwatched.append(path)
            else:
                self._watched[watch] = path
        return unwatched

    def _add_watch(self, path: str) -> int:
        if sys.platform != "linux":
            return -1
        libc, events = ctypes.CDLL(None), ctypes.c_uint32(_READ | _MODIFIED | _CLOSED_UNWRITTEN | _ONLY_ONCE)
        if self._events is None and (descriptor := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
            self._events = descriptor
        return -1 if self._events is None else int(libc.inotify_add_watch(self._events, os.fsencode(path), events))

    def read_back(self) -> list[str]:
        """Between iterations: those that have been read since the last call."""
        read = []
        with suppress(BlockingIOError):
            while self._events is not None:
                for watch, happened, *_ in _EVENT.iter_unpack(os.read(self._events, 256 * _EVENT.size)):
                    if (path := self._watched.pop(watch, None)) and happened & (_READ | _CLOSED_UNWRITTEN):
                        read.append(path)
        if not self._watched:
            self.end()
        return read

    def end(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            os.close(events)
