"""The checkpoints in a run's folder. There is no index: each one's name and notes say all."""

from __future__ import annotations

import os
import re
import sys
import threading
import weakref
from dataclasses import replace
from typing import Any

from .._errors import CheckpointError, CorruptError
from .._format.folder import is_committed
from .._opening import open_snapshot
from .._storage import LocalPath, Location
from .._storage.local import make_folders, try_lock
from .retention import Checkpoint, Retention

# The writer's mark keeps two processes from ever replacing each other's files.
_NAME = re.compile(r"ckpt-(?P<sequence>[0-9]{6,})-step-?[0-9]+-(?P<writer>[0-9a-f]{8})\.safetensors")
_locked: weakref.WeakSet[Folder] = weakref.WeakSet()


class Folder:
    """A background writer calls `committed` while the training thread may be listing."""

    def __init__(self, location: Location) -> None:
        if location.exists() and not location.is_dir():
            raise NotADirectoryError(f"{location} is a file, and a Run needs a folder. state.load() takes a file.")
        self.location = location
        self.inherited = False  # Whether it came with checkpoints that this object did not write.
        self._writer = os.urandom(4).hex()
        self._notes: dict[str, dict[str, Any] | None] = {}  # Of committed checkpoints; None where unreadable.
        self._damaged: set[str] = set()
        self._accounted: set[str] = set()
        self._swept = False
        self._descriptor: int | None = None
        self._mutex = threading.RLock()

    def _names(self) -> list[str]:
        return [name for name in self.location.names() if _NAME.fullmatch(name)]

    def adopt(self) -> list[Checkpoint]:
        """Take what is there now as this run's past, so that whatever else appears is another writer's."""
        names = self._names()
        self._accounted, found = set(names), self.scan(names)
        self.inherited = any(_parse(checkpoint.name)["writer"] != self._writer for checkpoint in found)
        return found

    def scan(self, names: list[str] | None = None) -> list[Checkpoint]:
        """Committed checkpoints, oldest first."""
        with self._mutex:
            names = self._names() if names is None else names
            for name in names:
                if name not in self._notes:
                    self._read(name)
            self._notes = {name: self._notes[name] for name in names if name in self._notes}
            for notes in self._notes.values():
                self._damaged.update((notes or {}).get("damaged", ()))
            self._damaged &= self._notes.keys()
            return sorted(map(self._describe, self._notes))

    def _read(self, name: str) -> None:
        location = self.location.child(name)
        try:
            if is_committed(location):
                with open_snapshot(location) as snapshot:
                    self._notes[name] = snapshot.info.get("run", {})
        except CorruptError:
            self._notes[name] = None
        except FileNotFoundError:
            if location.exists():  # Unreadable, rather than pruned since the listing.
                raise

    def _describe(self, name: str) -> Checkpoint:
        notes = self.notes(name)
        checkpoint = Checkpoint(_sequence(name), name, notes.get("metrics", {}), notes.get("finite", True))
        return replace(checkpoint, damaged=self._notes[name] is None or name in self._damaged)

    def notes(self, name: str) -> dict[str, Any]:
        return self._notes.get(name) or {}

    def mark_damaged(self, name: str) -> None:
        with self._mutex:
            self._damaged.add(name)

    def claim(self, step: int) -> tuple[str, list[Checkpoint]]:
        """A name for the next checkpoint, and the present ones. Raises if another process is writing here."""
        names = self._names()
        self._require_no_stranger(names)
        sequence = max(map(_sequence, names), default=0) + 1
        return f"ckpt-{sequence:06d}-step{step}-{self._writer}.safetensors", self.scan(names)

    def committed(self, name: str, notes: dict[str, Any], retention: Retention) -> None:
        """Prune, now that `name` is whole."""
        with self._mutex:
            self._notes[name] = notes
            names = sorted({name, *self._names()})
            self._require_no_stranger(names)
            surplus = [checkpoint.name for checkpoint in retention.surplus(self.scan(names))]
            unfinished = [old for old in names if old not in self._notes and _sequence(old) < _sequence(name)]
            for old in surplus + unfinished:
                self.location.child(old).remove()
        if not self._swept and hasattr(self.location, "abort_uploads"):
            self.location.abort_uploads(lambda old: bool(_NAME.fullmatch(old)) and _sequence(old) <= _sequence(name))
        self._swept = True

    def _require_no_stranger(self, names: list[str]) -> None:
        for name in names:
            if name not in self._accounted and _parse(name)["writer"] != self._writer:
                raise self._second_writer(f"{name} has appeared since this one began")

    def _second_writer(self, evidence: str) -> CheckpointError:
        return CheckpointError(
            f"Another Run is writing to {self.location}: {evidence}. No checkpoint was replaced or deleted. Stop one "
            "of the two, or give each a folder of its own."
        )

    def lock(self) -> None:
        """Where a folder can be locked, a second writer is stopped before it writes, and the first goes on."""
        if self._descriptor is None and isinstance(self.location, LocalPath) and sys.platform != "win32":
            make_folders(os.path.realpath(self.location.path), durable=True)
            descriptor = os.open(self.location.path, os.O_RDONLY)
            if try_lock(descriptor) is False:
                os.close(descriptor)
                raise self._second_writer("it holds the folder's lock")
            self._descriptor = descriptor
            _locked.add(self)

    def unlock(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            self.unlock()


def _parse(name: str) -> re.Match[str]:
    match = _NAME.fullmatch(name)
    assert match is not None
    return match


def _sequence(name: str) -> int:
    return int(_parse(name)["sequence"])


def _drop_inherited_locks() -> None:
    """Data workers outlive a killed trainer by some seconds, and must not keep its successor out."""
    for folder in list(_locked):
        folder.unlock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_locks)
