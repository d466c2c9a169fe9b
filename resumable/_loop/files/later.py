"""What the killed run did to its files after its last save.

A file that it wrote then is of a later step, and reading it back spoils the resume. It is known by its name: training
had written one before that differs at most in its numbers, or it is one for weights that the script spells.

What the killed run removed, or a folder that it made, is no error when the resumed run does so again.
"""

from __future__ import annotations

import ctypes
import os
import re
import struct
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from .handles import key_of_path
from .names import is_spelled_by
from .nearby import finished_among, is_in_a_cache, start_of_the_process, times_around
from .writers import Forgiving

# Of Linux's inotify. A reader that only maps a file shows by closing it.
_READ, _MODIFIED, _CLOSED_UNWRITTEN, _ONLY_ONCE = 0x1, 0x2, 0x10, 0x8000_0000
_EVENT = struct.Struct("iIII")  # The watch and what has happened come first.
_TO_LOOK_AT = re.compile(r"\.(png|jpe?g|gif|svg|pdf|html|wav|mp4)$")  # A person opens these while the run goes on.
_OF_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors)$")
_SAVES_TO_CATCH_UP = 3  # A kill comes before the next save is whole.


class LaterFiles:
    """The kernel tells what happens to each first, so a read shows whichever library, thread or process makes it."""

    def __init__(self, around: Sequence[Path]) -> None:
        self._around, self._began_at = around, time.time()
        # These hold keys. The patterns are of all that training has ever written.
        self._patterns, self._written, self._done = set[str](), set[str](), set[str]()
        self.paths: list[str] = []  # The files of a later step.
        self._events: int | None = None  # A descriptor.
        self._watched: dict[int, str] = {}
        self._forgiving: Forgiving | None = None
        self._saves = 0

    def find(self, saved: Mapping[str, Any], texts: Callable[[], Collection[str]]) -> None:
        """After the first load. `texts` gives those that the script holds."""
        if not (stored := saved.get("files")):
            return
        self._patterns, self._written, later = (set(stored[part]) for part in ("patterns", "written", "later"))
        times, started_at = times_around(self._around), start_of_the_process()
        since = {path: at for path, at in times.items() if at >= saved["time"]}
        weights = [path for path, at in since.items() if _OF_WEIGHTS.search(path) and at < started_at]
        own = [*filter(self._is_trainings, since), *filter(partial(is_spelled_by, texts=weights and texts()), weights)]
        found = finished_among(dict.fromkeys([*own, *(path for path in times if key_of_path(path) in later)]))
        self.paths = [path for path in found if os.path.isfile(path) and not _TO_LOOK_AT.search(path)]
        made = set(map(key_of_path, filter(os.path.isdir, found))) - self._written
        self._done = {*stored["done"], *made, *self._written.difference(map(key_of_path, times))}

    def _is_trainings(self, path: str) -> bool:
        """A cache may gain files, but one that is written again is state."""
        is_alike = _pattern_of(path) in self._patterns and not is_in_a_cache(path, self._around)
        return is_alike or key_of_path(path) in self._written

    def stored(self, times: Mapping[str, float]) -> dict[str, list[str]]:
        """At a save. `times` are those of the files around the run."""
        self._saves += 1
        if self._saves == _SAVES_TO_CATCH_UP:
            self._done.clear()
            self._end_forgiving()
        own = (path for path, at in times.items() if at >= self._began_at or key_of_path(path) in self._written)
        written = finished_among(own)
        self._written = set(map(key_of_path, written))
        self._patterns.update(map(_pattern_of, written))
        later = map(key_of_path, self._watched.values())
        parts = {"patterns": self._patterns, "written": self._written, "later": later, "done": self._done}
        return {name: sorted(keys) for name, keys in parts.items()}

    def forgive(self) -> None:
        """From now on, and until the run has passed the kill."""
        self._forgiving = Forgiving(self._takes_as_done) if self._done else None

    def _takes_as_done(self, path: str) -> bool:
        is_done = (key := key_of_path(path)) in self._done
        self._done.discard(key)
        return is_done

    def _end_forgiving(self) -> None:
        if self._forgiving is not None:
            self._forgiving.stop()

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
            self._end_watching()
        return read

    def end(self) -> None:
        self._end_forgiving()
        self._end_watching()

    def _end_watching(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            os.close(events)


def _pattern_of(path: str) -> str:
    folder, name = os.path.split(path)
    return key_of_path(os.path.join(re.sub(r"\d+$", "0", folder), re.sub(r"\d[\d.]*", "0", name)))
