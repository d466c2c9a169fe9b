"""What has become of the script's files between a save and the resume from it.

- A log that the script opens with "w" above its loop is emptied at each start. A save keeps a copy to fill it from.
- A file that the killed run wrote again after its last save is of a later step. Reading it back spoils the resume.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._storage import LocalPath, Location
from .handles import files_among, identity_of, key_of, key_of_path
from .journal import version_at
from .nearby import folders_around, mark_unread, written_since

_LOGS = ".logs"
_LARGEST_LOG = 64 << 20


class LaterFiles:
    def __init__(self, location: Location) -> None:
        self._copies = Path(location.identity, _LOGS) if isinstance(location, LocalPath) else None
        self._around, self._began_at = folders_around(location), time.time()
        self._logs: set[str] = set()  # The keys of those that were open as the loop began.
        self._written: set[str] = set()  # The keys of the files that training has written, also before a resume.
        self._later: dict[str, list[int]] = {}  # By path, the version that the killed run has left.

    def begin(self, values: Iterable[Any], saved: Mapping[str, Any]) -> list[str]:
        """After the first load. Gives the logs that cannot be filled again."""
        self._written = set(saved.get("written", ()))
        for path in written_since(saved["time"], self._around) if self._written else ():
            if key_of_path(path) in self._written and (version := mark_unread(path)):
                self._later[path] = version
        logs = {key_of(file): file for file in files_among(values) if "a" not in file.mode and _is_at_its_path(file)}
        self._logs, lengths = set(logs), saved.get("lengths", {})
        emptied = (key for key, file in logs.items() if file.tell() < lengths.get(key, 0))
        return [str(logs[key].name) for key in emptied if not self._fill(logs[key], lengths[key])]

    def _fill(self, log: Any, length: int) -> bool:
        if self._copies is None or not (copy := self._copies / key_of(log)).exists() or copy.stat().st_size < length:
            return False
        log.flush()
        os.pwrite(log.fileno(), copy.read_bytes()[:length], 0)
        log.seek(length)
        return True

    def copy_logs(self, values: Iterable[Any]) -> None:
        """At a save, once they are flushed."""
        for log in files_among(values):
            is_wanted = key_of(log) in self._logs and _is_at_its_path(log) and log.tell() <= _LARGEST_LOG
            if is_wanted and self._copies is not None:
                with suppress(OSError):  # A resume then names the log.
                    self._copies.mkdir(exist_ok=True)
                    os.replace(shutil.copy(log.name, self._copies / f"{os.getpid()}.new"), self._copies / key_of(log))

    def written(self) -> list[str]:
        """At a save."""
        self._written.update(map(key_of_path, written_since(self._began_at, self._around)))
        return sorted(self._written)

    def read_back(self) -> list[str]:
        """Between iterations: those that have been read before they were written again."""
        found = []
        for path, version in list(self._later.items()):
            now, read_at = version_at(path), _read_at(path)
            if read_at and now[:1] == version[:1] and (now == version or read_at <= now[1]):
                found.append(path)
            if read_at or now != version:
                del self._later[path]
        return found


def _is_at_its_path(file: Any) -> bool:
    """A temporary one has none, and the script may have moved it or changed its own folder."""
    return type(file.name) is not int and identity_of(file.name) == identity_of(file.fileno())


def _read_at(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_atime_ns
    return 0
