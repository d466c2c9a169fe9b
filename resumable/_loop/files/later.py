"""What the killed run did to its files after its last save.

A file that it wrote then is of a later step, and reading it spoils the resume. It is known by its *pattern*, which is
its name apart from the numbers. A run notes a pattern before its first write through Python, and each save adds those
that other writers have used.

A run also notes each file of weights that it makes. Those that came after the save are hidden from the resumed script
until it makes them again. Any other file stays in sight, since it may be a marker that is meant to outlast the kill.

Making a folder that the killed run had made, or removing what it had removed, is no error.
"""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .handles import key_of_path
from .hidden import Hidden
from .inotify import Watches
from .names import WEIGHTS
from .nearby import finished_among, is_in_a_cache, is_near

_PATTERNS, _NEW = "patterns", "new"
_SAVES_TO_CATCH_UP = 3  # A kill comes before the next save is whole.


class LaterFiles:
    """Its notes are in `folder`."""

    def __init__(self, folder: Path, rank: int, around: Sequence[Path]) -> None:
        self._folder, self._own_notes, self._around = folder, folder / f"{_NEW}.{rank}", around
        self._began_at, self._saves = time.time(), 0
        # These hold keys. The patterns are of all that training has ever written.
        self._patterns, self._written, self._done = set[str](), set[str](), set[str]()
        self._new: dict[str, float] = {}  # When each was made, since the last save. A hidden one is yet to be.
        self._later: list[str] = []
        self._watches = Watches()
        self._hidden: Hidden | None = None

    def find(self, saved: Mapping[str, Any], times: Mapping[str, float]) -> None:
        """After the first load. `times` are those of the files around the run."""
        if not (stored := saved.get("files")):
            return
        self._patterns, self._written, later = (set(stored[part]) for part in ("patterns", "written", "later"))
        self._patterns.update(pattern for pattern, _ in _read([self._folder / _PATTERNS]))
        made_since = (key for key, at in _read(self._folder.glob(f"{_NEW}.*")) if at >= saved["time"])
        self._new = {key: math.inf for key in made_since if key not in self._written}
        own = (path for path, at in times.items() if at >= saved["time"] and self._is_trainings(path))
        later.update(self._new)
        self._later = finished_among(dict.fromkeys([*own, *(path for path in times if key_of_path(path) in later)]))
        made = set(map(key_of_path, filter(os.path.isdir, self._later))) - self._written
        self._done = {*stored["done"], *made, *self._written.difference(map(key_of_path, times))}

    def _is_trainings(self, path: str) -> bool:
        """A cache may gain files, but one that is written again is state."""
        is_alike = _pattern_of(path) in self._patterns and not is_in_a_cache(path, self._around)
        return is_alike or key_of_path(path) in self._written

    def begin(self, as_saved: Collection[str]) -> list[str]:
        """Gives the files that the system cannot watch. What is open by now belongs to this run."""
        later = [path for path in finished_among(self._later) if path not in as_saved and os.path.lexists(path)]
        if new := [path for path in later if key_of_path(path) in self._new]:
            self._hidden = Hidden(new)
        return self.watch(filter(os.path.isfile, later))

    def was_saved(self, path: str) -> bool:
        """Whether training had written it by the last save."""
        return key_of_path(path) in self._written

    def is_in_the_way(self, path: str) -> bool:
        """Whether it is one of the killed run's new files, which this run has not made yet."""
        return self._hidden is not None and self._hidden.awaits(path) and os.path.lexists(path)

    def note(self, path: str) -> None:
        """Before the script writes it."""
        if self._hidden is not None:
            self._hidden.show(path)
        is_watched = is_near(path, self._around) and not is_in_a_cache(path, self._around)
        if is_watched and not os.path.basename(path).startswith("."):
            if (pattern := _pattern_of(path)) not in self._patterns:
                self._patterns.add(pattern)
                _write(self._folder / _PATTERNS, "a", {pattern: time.time()})
            if WEIGHTS.search(path) and (key := key_of_path(path)) not in self._new and not os.path.lexists(path):
                self._new[key] = time.time()
                _write(self._own_notes, "a", {key: self._new[key]})

    def stored(self, times: Mapping[str, float]) -> dict[str, list[str]]:
        """At a save."""
        self._saves += 1
        if self._saves == _SAVES_TO_CATCH_UP:
            self._done.clear()
            self._show_all()
        hidden = self._hidden.paths() if self._hidden else set()
        own = (path for path, at in times.items() if at >= self._began_at or self.was_saved(path))
        written = finished_among(path for path in own if path not in hidden)
        self._written = set(map(key_of_path, written))
        self._patterns.update(map(_pattern_of, written))
        made, now = self._new, time.time()
        self._new = dict.fromkeys(map(key_of_path, hidden), math.inf)
        if self._own_notes.exists():  # This save may be cut short, and the one before it needs those made since.
            _write(self._own_notes, "w", {key: min(at, now) for key, at in made.items()} | self._new)
        later = map(key_of_path, self._watches.untouched())
        parts = {"patterns": self._patterns, "written": self._written, "later": later, "done": self._done}
        return {name: sorted(keys) for name, keys in parts.items()}

    def takes_as_done(self, path: str) -> bool:
        """Once for each path that the killed run has removed, or made a folder at, after its save."""
        is_done = (key := key_of_path(path)) in self._done
        self._done.discard(key)
        return is_done

    def watch(self, paths: Iterable[str]) -> list[str]:
        """Until each is read or written. Gives those that the system cannot watch."""
        return [path for path in paths if os.path.exists(path) and not self._watches.add(path)]

    @property
    def is_watching(self) -> bool:
        return self._watches.is_open or self._hidden is not None

    def unwatch(self, path: str) -> None:
        self._watches.forget(path)

    def read_back(self) -> list[str]:
        """Between iterations: those that have been read since the last call."""
        if not self._watches.untouched():
            self._watches.close()
        if self._hidden is not None and not self._hidden.has_any:
            self._show_all()
        read, self._watches.read = self._watches.read, []
        return read

    def _show_all(self) -> None:
        hidden, self._hidden = self._hidden, None
        if hidden is not None:
            hidden.stop()

    def end(self) -> None:
        self._show_all()
        self._watches.close()


def _write(notes: Path, mode: str, times: Mapping[str, float]) -> None:
    with suppress(OSError):
        notes.parent.mkdir(parents=True, exist_ok=True)
        with open(notes, mode) as file:
            file.writelines(f"{key} {at}\n" for key, at in times.items())


def _read(notes: Iterable[Path]) -> Iterator[tuple[str, float]]:
    for path in notes:
        with suppress(OSError, ValueError):
            yield from ((key, float(at)) for key, at in map(str.split, path.read_text().splitlines()))


def _pattern_of(path: str) -> str:
    folder, name = os.path.split(path)
    return key_of_path(os.path.join(re.sub(r"\d+$", "0", folder), re.sub(r"\d[\d.]*", "0", name)))
