"""The checkpoints in a run's folder. There is no index: each one's name and notes say all."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .._errors import CorruptError
from .._storage import Location
from . import folder as sharded_folder
from . import native
from .snapshot import SavedValue, Snapshot

FINGERPRINTS = ".fingerprints"
LATE_METRICS = "late_metrics"  # Among the notes: by name, what was logged for an earlier checkpoint after its save.
_PATTERN = re.compile(r"ckpt-([0-9]{6,})-step(-?[0-9]+)-([0-9a-f]{8})\.safetensors")


class Name(NamedTuple):
    sequence: int  # Counts the saves in the folder, and alone decides their order.
    step: int
    writer: str  # Keeps two processes from ever replacing each other's files.

    def __str__(self) -> str:
        return f"ckpt-{self.sequence:06d}-step{self.step}-{self.writer}.safetensors"


def parse(text: str) -> Name | None:
    """None for a name that no run would have given."""
    if match := _PATTERN.fullmatch(text):
        name = Name(int(match[1]), int(match[2]), match[3])
        return name if str(name) == text else None
    return None


@dataclass(frozen=True, order=True)
class Checkpoint:
    """Ordered by when it was written in its folder, whatever its step and the clocks say."""

    name: Name
    notes: Mapping[str, Any] = field(default_factory=dict, compare=False)  # What its run recorded in it.
    damaged: bool = field(default=False, compare=False)
    epoch: float | None = field(default=None, compare=False)
    objects: frozenset[str] = field(default=frozenset(), compare=False)  # Its entries that are more than plain data.
    late_metrics: Mapping[str, float] = field(default_factory=dict, compare=False)  # As later checkpoints note them.

    def __str__(self) -> str:
        return str(self.name)

    @property
    def metrics(self) -> Mapping[str, float]:
        """Those that were logged for these weights."""
        return {**self.late_metrics, **self.notes.get("metrics", {})}

    @property
    def finite(self) -> bool:
        """Whether its parameters and the running statistics of its norm layers are."""
        return self.notes.get("finite") is not False

    @property
    def nan_buffers(self) -> bool:
        """Whether any buffer holds a NaN, which may be harmless."""
        return bool(self.notes.get("nan_buffers"))

    @property
    def history(self) -> str | None:
        """Shared by a run that started from nothing and all that resumed it. None if damage hides it."""
        return self.notes.get("history", "") if self.notes or not self.damaged else None

    @property
    def progress(self) -> tuple[int, float]:
        """How far training had come. The epoch decides in a loop that counts no steps."""
        return self.name.step, self.epoch or 0


def is_run_folder(location: Location) -> bool:
    return location.is_dir() and any(map(parse, location.names()))


def open_checkpoint(location: Location, resources: ExitStack) -> Snapshot:
    """A file or a sharded folder that a run wrote. `resources` will close it."""
    if not location.is_dir():
        return native.open_file(resources.enter_context(closing(location.open())))
    if (snapshot := sharded_folder.read_folder(location, location.names(), resources)) is None:
        raise FileNotFoundError(f"{location} holds no checkpoint any more.")
    return snapshot


class Catalog:
    """Reads each checkpoint's notes once, and only when they are needed: on an object store that takes requests."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._known: dict[Name, Checkpoint] = {}
        # By name: what a full read has found here, or else what a later checkpoint has noted.
        self._is_damaged: dict[str, bool] = {}
        self._late_metrics: dict[str, Mapping[str, float]] = {}  # By name.

    def child(self, name: Name) -> Location:
        return self.location.child(str(name))

    def path(self, name: Name) -> str:
        """What a user can pass to `load`, from any working directory."""
        return self.child(name).address

    def listing(self) -> dict[Name, Location]:
        """All that has a checkpoint's name, committed or not."""
        found = {name: child for child in self.location.children() if (name := parse(child.name))}
        self._known = {name: checkpoint for name, checkpoint in list(self._known.items()) if name in found}
        return found

    def newest_first(self, listing: dict[Name, Location] | None = None) -> Iterator[Checkpoint]:
        """The committed checkpoints. One that a trainer commits meanwhile may come out of turn."""
        listing = self.listing() if listing is None else listing
        queue, given, missed = sorted(listing), set(), set()
        while queue:
            name = queue.pop()
            if checkpoint := self._known.get(name) or self._read(name, listing[name]):
                given.add(name)
                for noted in checkpoint.notes.get("damaged", ()):
                    self._is_damaged.setdefault(noted, True)
                for noted, metrics in checkpoint.notes.get(LATE_METRICS, {}).items():
                    self._late_metrics[noted] = {**metrics, **self._late_metrics.get(noted, {})}
                is_damaged = checkpoint.damaged or self._is_damaged.get(str(name), False)
                yield replace(checkpoint, damaged=is_damaged, late_metrics=self._late_metrics.get(str(name), {}))
            elif name not in missed:  # If it has just been pruned, there is a newer one than any that was listed.
                missed.add(name)
                listing = self.listing()
                queue = sorted(listing.keys() - given)

    def scan(self, listing: dict[Name, Location] | None = None) -> list[Checkpoint]:
        """The committed checkpoints, oldest first."""
        return sorted(self.newest_first(listing))

    def mark(self, name: Name, *, damaged: bool) -> None:
        self._is_damaged[str(name)] = damaged

    def verify(self, name: Name) -> None:
        """Read all of a checkpoint, and raise `CorruptError` if it is damaged."""
        with ExitStack() as resources:
            open_checkpoint(self.child(name), resources).verify()
        self.mark(name, damaged=False)

    def recheck(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Verify those that count as damaged, since they may have been copied again."""
        for name in [checkpoint.name for checkpoint in checkpoints if checkpoint.damaged]:
            try:
                self.verify(name)
            except (CorruptError, OSError) as error:
                if isinstance(error, OSError) and not self.has_lost(name):
                    raise

    def scan_rechecked(self, listing: dict[Name, Location] | None = None) -> list[Checkpoint]:
        listing = self.listing() if listing is None else listing
        self.recheck(self.scan(listing))
        return self.scan(listing)

    def has_lost(self, name: Name) -> bool:
        """Whether a checkpoint that could not be read has been pruned, rather than being unreadable."""
        return not sharded_folder.is_committed(self.child(name))

    def _read(self, name: Name, location: Location) -> Checkpoint | None:
        try:
            if not sharded_folder.is_committed(location):
                return None
            with ExitStack() as resources:
                snapshot = open_checkpoint(location, resources)
                notes = snapshot.info.get("run", {})
                checkpoint = Checkpoint(name, notes, epoch=_saved_epoch(snapshot), objects=_objects(snapshot))
        except (CorruptError, OSError) as error:
            if self.has_lost(name):
                return None
            if isinstance(error, OSError):
                raise
            return Checkpoint(name, damaged=True)  # Not remembered, as it may be copied again.
        self._known[name] = checkpoint
        return checkpoint


def _objects(snapshot: Snapshot) -> frozenset[str]:
    """Plain data and histories are never lost, since a load makes them entries."""
    plain = {name for name, saved in snapshot.entries.items() if saved.kind in ("value", "history", "config")}
    return frozenset({*snapshot.entries, *snapshot.per_rank} - plain)


def _saved_epoch(snapshot: Snapshot) -> float | None:
    saved = snapshot.entries.get("epoch")
    return as_count(saved.value) if isinstance(saved, SavedValue) else None


def as_count(value: object) -> float | None:
    """A `step` or `epoch` entry as a Python number, or None if it is something else."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None
