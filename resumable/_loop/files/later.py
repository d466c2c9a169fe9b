"""What the killed run did to its files after its last save.

A file that it wrote then is of a later step. Reading it spoils the resume, and so does finding it there if it is new.
It is known by its *pattern*, which is its name apart from the numbers. A run notes a pattern before its first write
through Python, and each save adds those that other writers have used.

What the killed run removed, or a folder that it made, is no error when the resumed run does so again.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .handles import key_of_path
from .inotify import Watches
from .looks import Looks
from .nearby import finished_among, is_in_a_cache
from .stand_ins import StandIns
from .writers import forgiving

_PATTERNS = "patterns"
_SAVES_TO_CATCH_UP = 3  # A kill comes before the next save is whole.


class LaterFiles:
    """It notes the patterns in `folder`."""

    def __init__(self, folder: Path, around: Sequence[Path]) -> None:
        self._noted, self._around, self._began_at = folder / _PATTERNS, around, time.time()
        # These hold keys. The patterns are of all that training has ever written.
        self._patterns, self._written, self._done = set[str](), set[str](), set[str]()
        self.paths: list[str] = []  # The files of a later step.
        self._new: set[str] = set()  # Those of them that were not there at the save.
        self._watches, self._found = Watches(), list[str]()
        self._forgiving: StandIns | None = None
        self._looks: StandIns | None = None
        self._saves = 0

    def find(self, saved: Mapping[str, Any], times: Mapping[str, float]) -> None:
        """After the first load. `times` are those of the files around the run."""
        if not (stored := saved.get("files")):
            return
        self._patterns, self._written, later = (set(stored[part]) for part in ("patterns", "written", "later"))
        with suppress(OSError):
            self._patterns.update(self._noted.read_text(errors="replace").split())
        own = (path for path, at in times.items() if at >= saved["time"] and self._is_trainings(path))
        found = finished_among(dict.fromkeys([*own, *(path for path in times if key_of_path(path) in later)]))
        self.paths = list(filter(os.path.isfile, found))
        self._new = {path for path in self.paths if key_of_path(path) not in self._written}
        made = set(map(key_of_path, filter(os.path.isdir, found))) - self._written
        self._done = {*stored["done"], *made, *self._written.difference(map(key_of_path, times))}

    def _is_trainings(self, path: str) -> bool:
        """A cache may gain files, but one that is written again is state."""
        is_alike = _pattern_of(path) in self._patterns and not is_in_a_cache(path, self._around)
        return is_alike or key_of_path(path) in self._written

    def note(self, path: str) -> None:
        """Before the script writes it."""
        if (pattern := _pattern_of(path)) in self._patterns or not any(map(Path(path).is_relative_to, self._around)):
            return
        if not is_in_a_cache(path, self._around) and not os.path.basename(path).startswith("."):
            self._patterns.add(pattern)
            with suppress(OSError):
                self._noted.parent.mkdir(parents=True, exist_ok=True)
                with open(self._noted, "a") as file:
                    print(pattern, file=file)

    def stored(self, times: Mapping[str, float]) -> dict[str, list[str]]:
        """At a save."""
        self._saves += 1
        if self._saves == _SAVES_TO_CATCH_UP:
            self._done.clear()
            self._forgiving = _stopped(self._forgiving)
        untouched = self._watches.untouched()
        unmade = self._new.intersection(untouched)
        own = (path for path, at in times.items() if at >= self._began_at or key_of_path(path) in self._written)
        written = finished_among(path for path in own if path not in unmade)
        self._written = set(map(key_of_path, written))
        self._patterns.update(map(_pattern_of, written))
        later = map(key_of_path, untouched)
        parts = {"patterns": self._patterns, "written": self._written, "later": later, "done": self._done}
        return {name: sorted(keys) for name, keys in parts.items()}

    def forgive(self) -> None:
        """From now on, and until the run has passed the kill."""
        self._forgiving = forgiving(self._takes_as_done) if self._done else None

    def _takes_as_done(self, path: str) -> bool:
        is_done = (key := key_of_path(path)) in self._done
        self._done.discard(key)
        return is_done

    def watch(self, paths: Iterable[str]) -> list[str]:
        """Until each is read or written. Gives those that the system cannot watch."""
        unwatched = [path for path in paths if os.path.exists(path) and not self._watches.add(path)]
        if self._looks is None and not self._new.isdisjoint(self._watches.untouched()):
            self._looks = Looks(self._see)
        return unwatched

    def _see(self, seen: str) -> None:
        if new := {path for path in self._new if seen in (path, os.path.dirname(path))}:
            self._found += new.intersection(self._watches.untouched())
            self._new -= new

    def used(self) -> Collection[str]:
        """Between iterations: those that have been read or found since the last call."""
        untouched = self._watches.untouched()
        used, self._found, self._watches.read = dict.fromkeys([*self._found, *self._watches.read]), [], []
        if self._new.isdisjoint(untouched):
            self._looks = _stopped(self._looks)
        if not untouched:
            self._watches.close()
        return used

    def end(self) -> None:
        self._forgiving, self._looks = _stopped(self._forgiving), _stopped(self._looks)
        self._watches.close()


def _stopped(stand_ins: StandIns | None) -> StandIns | None:
    if stand_ins is not None:
        stand_ins.stop()
    return None


def _pattern_of(path: str) -> str:
    folder, name = os.path.split(path)
    return key_of_path(os.path.join(re.sub(r"\d+$", "0", folder), re.sub(r"\d[\d.]*", "0", name)))
