"""Writing to a run's folder: one writer at a time, who names each checkpoint and prunes after it."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress

from .._catalog import Catalog
from .._catalog.names import Name, parse
from .._catalog.retention import Checkpoint, Rule, surplus
from .._errors import CheckpointError
from .._format import folder as sharded_folder
from .._storage import LocalPath, Location
from .._storage.local import make_folders, try_lock
from .._storage.temporary import Temporary
from .verifier import prune_fingerprints

_PROBE = ".resumable-0000000000000000-probe.tmp"  # Named like a temporary file, so that readers overlook it.
_locked: weakref.WeakSet[Folder] = weakref.WeakSet()


class Folder:
    _descriptor: int | None = None

    def __init__(self, location: Location) -> None:
        if location.exists() and not location.is_dir():
            raise NotADirectoryError(f"{location} is a file, and a Run needs a folder. state.load() takes a file.")
        self.location, self.catalog = location, Catalog(location)
        self.inherited = False  # Whether it came with checkpoints that this object did not write.
        self._writer = os.urandom(4).hex()
        self._accounted: set[Name] = set()
        self._commits, self._swept = 0, False

    def adopt(self) -> Checkpoint | None:
        """Take what is there as this run's past, and give the newest. Whatever else appears is another writer's."""
        listing = self.catalog.listing()
        self._accounted = set(listing)
        self.inherited = any(c.name.writer != self._writer for c in self.catalog.newest_first(listing))
        return next(self.catalog.newest_first(listing), None)

    def require_writable(self) -> None:
        """Only a write can tell: permissions say nothing of quotas, read-only mounts or a bucket's policy."""
        probe = self.location.child(_PROBE)
        try:
            with probe.create(size=1, durable=False) as write:
                write(b"\n")
        except OSError as error:
            error.filename = str(self.location)
            raise
        with suppress(OSError):  # With keep_last=None a run needs no right to delete.
            probe.remove()

    def claim(self, step: int) -> tuple[Name, list[Checkpoint]]:
        """A name for the next checkpoint, and the present ones. Raises if another process is writing here."""
        listing = self.catalog.listing()
        self._require_no_stranger(listing)
        sequence = max((name.sequence for name in listing), default=0) + 1
        return Name(sequence, step, self._writer), self.catalog.scan(listing)

    def prune(self, newest: Checkpoint, keep_last: int | None, rules: Sequence[Rule]) -> None:
        """Call once `newest` is whole."""
        listing = {newest.name: self.catalog.child(newest.name), **self.catalog.listing()}
        self._require_no_stranger(listing)
        self.catalog.remember(newest)
        present = self.catalog.scan(listing)
        pruned = [checkpoint.name for checkpoint in surplus(present, keep_last, rules)]
        for name in pruned:
            sharded_folder.remove(self.catalog.child(name))
        committed = {checkpoint.name for checkpoint in present}
        prune_fingerprints(self.location, lambda name: name in pruned or (name < newest.name and name not in committed))
        self._sweep(newest.name, listing.keys() - committed)

    def _sweep(self, newest: Name, unfinished: Iterable[Name]) -> None:
        """Remove what killed writers have left.

        Files that another host was writing wait for the second commit. Our lock may mean nothing there, but by then a
        writer that is alive has seen the first, and has stopped.
        """

        def is_overtaken(text: str) -> bool:
            return (name := parse(text)) is not None and name.sequence <= newest.sequence

        self._commits += 1
        if self._commits == 1 and isinstance(self.location, LocalPath) and _another_host_was_writing(self.location):
            return
        for name in unfinished:
            sharded_folder.remove(self.catalog.child(name))
        if not self._swept:
            self.location.discard_unfinished(is_overtaken)
            self._swept = True

    def _require_no_stranger(self, names: Iterable[Name]) -> None:
        for name in names:
            if name not in self._accounted and name.writer != self._writer:
                raise self._second_writer(f"{name} has appeared since this one began")

    def _second_writer(self, evidence: str) -> CheckpointError:
        return CheckpointError(
            f"Another Run is writing to {self.location}: {evidence}. No checkpoint was replaced or deleted. Stop one "
            "of the two, or give each a folder of its own."
        )

    def lock(self) -> None:
        """Where a folder can be locked, a second writer is stopped before it writes, and the first goes on.

        On some cluster filesystems the lock holds on this host only, so having it proves nothing about others.
        """
        if not isinstance(self.location, LocalPath) or sys.platform == "win32":
            return
        _locked.add(self)
        if self._descriptor is None:  # Kept before it is locked, so that no interrupt can lose a lock.
            make_folders(os.path.realpath(self.location.path))
            self._descriptor = os.open(self.location.path, os.O_RDONLY)
        if try_lock(self._descriptor) is False:
            raise self._second_writer("it holds the folder's lock")

    def unlock(self) -> None:
        if self._descriptor is not None:
            os.close(vars(self).pop("_descriptor"))  # One statement, which an interrupt cannot split.

    def __del__(self) -> None:
        self.unlock()


def _another_host_was_writing(folder: LocalPath) -> bool:
    temporaries = (Temporary.parse(name) for _, _, names in os.walk(folder.path) for name in names if name != _PROBE)
    return any(temporary.host != Temporary.of("").host for temporary in temporaries if temporary)


def _drop_inherited_locks() -> None:
    """Data workers outlive a killed trainer by some seconds, and must not keep its successor out."""
    for folder in list(_locked):
        folder.unlock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_locks)
