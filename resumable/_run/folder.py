"""Writing to a run's folder: one writer at a time, who names each checkpoint and prunes after it."""

from __future__ import annotations

import os
import socket
import sys
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch.distributed as dist

from .._compat.distributed import default_store
from .._distributed.group import world
from .._errors import CheckpointError, warn
from .._format import folder as sharded_folder
from .._format.catalog import Catalog, Checkpoint, Name, is_run_folder, parse
from .._storage import LocalPath, Location
from .._storage.local import make_folders, try_lock
from .._storage.temporary import Temporary
from .retention import Rule, surplus
from .verifier import prune_fingerprints

_PROBE = ".resumable-0000000000000000-probe.tmp"  # Named like a temporary file, so that readers overlook it.
_PATIENCE = 30  # Seconds for which a rank that is about to save waits to hear of rank 0's folder.
_SAVES_UNTIL_VISIBLE = 3  # By then rank 0's first checkpoint has been committed.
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


class Writers:
    """Which ranks write, in a job whose state has no process group.

    A folder that rank 0 trains in is rank 0's to write, and any other belongs to the rank that opened it. Not every
    rank need have a `Run`, so they cannot ask each other. They leave word in the job's store instead.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._key = folder, f"resumable/folder/{folder.identity}"
        self._number = 0  # This Run is the how-manyth that its rank trains with.
        self._writes: bool | None = None
        self._first_host = ""
        self._saves = 0

    def announce(self) -> None:
        """Call when training begins. A Run that is only read from claims nothing."""
        rank, size = world()
        if size > 1 and not self._number:
            store = default_store()
            if rank == 0:
                store.set(self._key, socket.gethostname())
            self._number = store.add(f"resumable/runs/{rank}", 1)

    def includes_this_rank(self) -> bool:
        """Call once for each save."""
        self.announce()
        if self._writes is None:
            self._writes = world()[0] == 0 or not self._is_first_ranks()
        self._saves += 1
        on_other_host = self._first_host not in ("", socket.gethostname())
        if on_other_host and self._saves == _SAVES_UNTIL_VISIBLE and not is_run_folder(self._folder):
            warn(
                f"Rank 0 saves to {self._folder} on {self._first_host}, but no checkpoint shows there on this host, so "
                "this rank would have nothing to resume from. Use storage that all ranks share, or a path for each."
            )
        return self._writes

    def _is_first_ranks(self) -> bool:
        store, deadline = default_store(), time.monotonic() + _PATIENCE
        try:
            while not store.check([self._key]) and store.add("resumable/runs/0", 0) < self._number:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
            if store.check([self._key]):
                self._first_host = store.get(self._key).decode()
        except dist.DistError as error:
            warn(f"This rank saves nothing, since it cannot learn whether rank 0 writes {self._folder}: {error}")
            return True
        return bool(self._first_host)
