"""Files that the killed run wrote again after its last save. Reading one back spoils the resume."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from ..._storage import Location
from .handles import key_of_path
from .journal import version_at
from .nearby import folders_around, written_since
from .writers import Writers


class LaterFiles:
    """It sees what the loop's thread reads through `open`, until the script has written each again."""

    def __init__(self, location: Location) -> None:
        self._around, self._began_at = folders_around(location), time.time()
        self._written: set[str] = (
            set()
        )  # The keys of the files that were written during training, also before a resume.
        self._later: dict[str, list[int]] = {}  # By path, the version that the killed run has left.
        self._read: list[str] = []
        self._writers: Writers | None = None

    def begin(self, saved: Mapping[str, Any]) -> None:
        """After the first load."""
        self._written = set(saved.get("written", ()))
        paths = written_since(saved["time"], self._around) if self._written else ()
        self._later = {path: version_at(path) for path in paths if key_of_path(path) in self._written}
        self._writers = Writers(self, (), only_open=True) if self._later else None

    def written(self) -> list[str]:
        """At a save."""
        self._written.update(map(key_of_path, written_since(self._began_at, self._around)))
        return sorted(self._written)

    def changing(self, path: str) -> None:
        self._later.pop(path, None)

    changed = changing

    def open(self, path: str, mode: str, open_it: Callable[[], Any]) -> Any:
        if "r" in mode and path in self._later and self._later.pop(path) == version_at(path):
            self._read.append(path)
        return open_it()

    def read_back(self) -> list[str]:
        """Between iterations: those that have been read since the last call."""
        self._later = {path: version for path, version in self._later.items() if version == version_at(path)}
        if not self._later:
            self.end()
        read, self._read = self._read, []
        return read

    def end(self) -> None:
        if self._writers is not None:
            self._writers.stop()
            self._writers = None
