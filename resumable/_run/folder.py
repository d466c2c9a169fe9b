"""Writing to a run's folder: one writer at a time, who names each checkpoint and prunes after it.

Where there are no locks, as on S3, the writer that finds another's new checkpoint raises.
"""

from __future__ import annotations

import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from .._compat.distributed import default_store
from .._distributed.group import world
from .._errors import CheckpointError, warn
from .._format import folder as sharded_folder
from .._format.catalog import Catalog, Checkpoint, Name, is_run_folder, parse
from .._storage import LocalPath, Location
from .._storage.base import Temporary, is_temporary
from .._storage.disk import FolderLock, has_room
from .retention import Policy
from .verifier import prune_fingerprints

_PROBE = ".resumable-0000000000000000-probe.tmp"  # Named like a temporary file, so that readers overlook it.
_QUIET_SECONDS = 300  # Files that have not changed for this long have no writer.
_PATIENCE = 30  # Seconds for which a rank that is about to save waits to hear of rank 0's folder.
_SAVES_UNTIL_VISIBLE = 3  # By then rank 0's first checkpoint has been committed.


class Folder:
    def __init__(self, location: Location) -> None:
        if location.exists() and not location.is_dir():
            raise NotADirectoryError(f"{location} is a file, and a Run needs a folder. state.load() takes a file.")
        self.location, self.catalog = location, Catalog(location)
        self.writer = os.urandom(4).hex()
        self.inherited = False  # Whether it came with checkpoints that this object did not write.
        self.pruning_fault: str | None = None  # What last kept a file that is no longer needed from being deleted.
        self._accounted: set[Name] = set()
        self._saves, self._swept = 0, False
        self._lock = FolderLock()

    def adopt(self) -> Checkpoint | None:
        """Take what is there as this run's past, and give the newest. Whatever else appears is another writer's."""
        listing = self.catalog.listing()
        self._accounted = set(listing)
        self.inherited = any(c.name.writer != self.writer for c in self.catalog.newest_first(listing))
        return next(self.catalog.newest_first(listing), None)

    def require_writable(self, has_surplus: Callable[[list[Checkpoint]], bool]) -> None:
        """Only a write can tell: permissions say nothing of quotas, read-only mounts or a bucket's policy."""
        try:
            if isinstance(self.location, LocalPath) and (self._has_unfinished() or has_surplus(self.catalog.scan())):
                tempfile.TemporaryFile(dir=self.location.path).close()  # There may be no room before the first save.
            else:
                self._write_probe()
        except OSError as error:
            error.filename = str(self.location)
            raise

    def _write_probe(self) -> None:
        probe = self.location.child(_PROBE)
        with probe.create(size=1, durable=False) as write:
            write(b"\n")
        with suppress(OSError):  # With keep_last=None a run needs no right to delete.
            probe.remove()

    def _has_unfinished(self) -> bool:
        return len(self.catalog.listing()) > len(self.catalog.scan()) or any(map(is_temporary, self.location.names()))

    def claim(self, step: int) -> tuple[Name, list[Checkpoint]]:
        """A name for the next checkpoint, and the present ones. Raises if another process is writing here."""
        listing = self.catalog.listing()
        self._require_no_stranger(listing)
        sequence = max((name.sequence for name in listing), default=0) + 1
        return Name(sequence, step, self.writer), self.catalog.scan(listing)

    def make_room(self, upcoming: Name, policy: Policy) -> None:
        """Before a write, finish the clearing up that a kill or a fault cut short. Or a tight disk would stay full."""
        self._saves += 1
        if isinstance(self.location, LocalPath):  # An object store has room, and no lock to show that we are alone.
            with self._noting_faults():
                self._clear_up(self.catalog.listing(), upcoming, policy)

    def prune(self, newest: Name, policy: Policy) -> None:
        """Call once `newest` is whole. It is read back like any other. What cannot be deleted is left for later."""
        with self._noting_faults():
            kept = self._clear_up({newest: self.catalog.child(newest), **self.catalog.listing()}, newest, policy)
            prune_fingerprints(self.location, lambda name: name < newest and name not in kept)

    def _clear_up(self, listing: dict[Name, Location], newest: Name, policy: Policy) -> set[Name]:
        """Delete the needless checkpoints and what killed writers have left. Returns the checkpoints that stay."""
        self._require_no_stranger(listing)
        needless = self._needless(listing, policy)
        committed = {checkpoint.name for checkpoint in self.catalog.scan(listing)}
        self._delete(needless)
        unfinished = listing.keys() - committed - {newest}
        # Our lock may mean nothing on another host. But a writer there stops once it sees our first checkpoint.
        if self._saves > 1 or not self._must_spare_another_host(unfinished, committed.difference(needless)):
            self._delete(unfinished)
            self._discard_temporaries(newest)
        return committed.difference(needless)

    def _needless(self, listing: dict[Name, Location], policy: Policy) -> list[Name]:
        """None counts as damaged unless it has been read just now."""
        rechecked: set[Checkpoint] = set()
        while True:
            surplus = policy.surplus(self.catalog.scan(listing))
            if not (suspects := {checkpoint for checkpoint in surplus if checkpoint.damaged} - rechecked):
                return [checkpoint.name for checkpoint in surplus]
            self.catalog.recheck(suspects)
            rechecked |= suspects

    def _delete(self, names: Iterable[Name]) -> None:
        for name in names:
            with self._noting_faults():
                sharded_folder.remove(self.catalog.child(name))

    def _discard_temporaries(self, newest: Name) -> None:
        def is_overtaken(text: str) -> bool:
            name = parse(text)
            return text in (_PROBE, "probe") if name is None else name.sequence <= newest.sequence

        if isinstance(self.location, LocalPath) or not self._swept:  # On an object store it takes requests.
            self.location.discard_unfinished(is_overtaken)
            self._swept = True

    def _must_spare_another_host(self, unfinished: Iterable[Name], committed: set[Name]) -> bool:
        """Whether another host may still be writing here, and there is room for a checkpoint beside its files."""
        if not isinstance(self.location, LocalPath):
            return False
        folder = Path(self.location.path)
        files = [path for path in folder.glob(".resumable-*") if path.name != _PROBE]
        files += [path for name in unfinished for path in (folder / str(name)).rglob("*")]
        hosts = {temporary.host for path in files if (temporary := Temporary.parse(path.name))}
        if hosts <= {Temporary.of("").host}:
            return False
        details = [path.stat() for path in files]
        is_quiet = time.time() - max(detail.st_mtime for detail in details) > _QUIET_SECONDS
        taken = sum(max(detail.st_size, 512 * getattr(detail, "st_blocks", 0)) for detail in details)
        last_size = self.catalog.child(max(committed)).size() if committed else 0
        return not is_quiet and has_room(str(folder), max(taken, last_size))

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.pruning_fault = str(error)

    def _require_no_stranger(self, names: Iterable[Name]) -> None:
        for name in names:
            if name not in self._accounted and name.writer != self.writer:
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
        if isinstance(self.location, LocalPath) and self._lock.take(self.location.path) is False:
            raise self._second_writer("it holds the folder's lock")

    def unlock(self) -> None:
        self._lock.close()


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
