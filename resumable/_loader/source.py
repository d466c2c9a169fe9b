"""What the cursor and the two kinds of dataset, with indices and without, know of each other."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from .._errors import warn
from .._graph import Note, Terms
from .._report import Change

VERSION = 2  # Of a loader's state.


class Owner:
    """The state in which a loader is registered, and how the loop around it treats the loader."""

    def __init__(self) -> None:
        # Weakly, since workers that the cycle collector has to end take seconds over it.
        self._entries: weakref.WeakMethod[Callable[[], Mapping[str, Any]]] | None = None
        self.sets_epoch = True  # Whether the loader tells the samplers and the dataset each epoch's number.
        self.reads_ahead = False  # Whether the loop asks for a batch before it has trained on the one before.
        self.is_prepared = False  # Whether by accelerate or Fabric, whose loaders always tell the number.
        self.ignore: tuple[str, ...] = ()  # Globs over the names in the loader.
        self.tracked: list[Mapping[str, Any]] = []  # The objects of each walk in the loader, by name.
        self.accumulation = 1  # Batches for each optimizer step.

    def __reduce__(self) -> tuple[type[Owner], tuple[()]]:
        """A copy of a loader is not registered."""
        return Owner, ()

    def join(self, entries: Callable[[], Mapping[str, Any]]) -> None:
        self._entries = weakref.WeakMethod(entries)

    @property
    def exists(self) -> bool:
        return self._entries is not None

    @property
    def tells_epoch(self) -> bool:
        return self.sets_epoch or self.is_prepared

    def count(self, name: str) -> int:
        """`state.step` or `state.epoch`, and 0 without a state."""
        return _as_count(self.entries().get(name))

    def counts(self) -> tuple[int, int]:
        """The step and the epoch, in one look, since every batch asks."""
        values = self.entries()
        return _as_count(values.get("step")), _as_count(values.get("epoch"))

    def takes_same_step(self, saved: Mapping[str, Any], global_batch: int | None) -> bool:
        """Whether an optimizer step takes as many samples, over all ranks, as it did when this state was saved."""
        before = saved["global_batch"]
        return bool(before and global_batch and before * saved["accumulation"] == global_batch * self.accumulation)

    def entries(self) -> Mapping[str, Any]:
        entries = None if self._entries is None else self._entries()
        return {} if entries is None else entries()


def _as_count(value: Any) -> int:
    return value if type(value) is int else int(value) if hasattr(value, "__int__") else 0


class Surprises(list[str]):
    """What the first iterator after a load found to differ, which the load's report could not know."""

    def warn(self, text: str) -> None:
        self.append(text)
        warn(text)

    def warn_of(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self.warn(f"The resume is not exact: the loader's {note.name.replace('/', '.')}: {note.detail}.")

    def as_changes(self, entry: str) -> list[Change]:
        return [Change("loader", entry, "", text) for text in self]


class Epoch(Protocol):
    number: int
    batches: int  # Served so far.

    def served(self, note: Any, /) -> None:
        """Count the batch that came with this note."""


class DataSource(Protocol):
    """Its methods take the epochs that it has made."""

    format: str  # The key under which its state has its version.
    kind: str  # Of dataset, in words.
    surprises: Surprises

    def capture(self, epoch: Any) -> dict[str, Any]:
        """Its part of the loader's state, with the `position` in this epoch. That is None between two."""

    def restore(self, saved: Mapping[str, Any], terms: Terms) -> int | None:
        """Put that part back, and return the seed to go on with."""

    def notes(self, saved: Mapping[str, Any], terms: Terms) -> list[Note]:
        """What a resume from this state would find to differ."""

    def lost(self, saved: Mapping[str, Any]) -> list[Note]:
        """Those of the notes that were certain when the state was saved."""

    def batches_served(self, saved: Mapping[str, Any]) -> int:
        """How far a state's epoch has come, in the batches that the loader makes now."""

    def start(self, seed: int, number: int) -> Epoch: ...

    def resume(self, seed: int, saved: Mapping[str, Any]) -> Epoch: ...

    def run(self, epoch: Any) -> Iterator[tuple[Any, Any]]:
        """A note and a batch for each that the epoch has not served. Taking one does not count as serving it."""

    def flag_last(self, epoch: Any, made: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Any, Any, bool]]:
        """What `run` gives, each with whether it is the epoch's last batch."""

    def pass_over(self, epoch: Any, batches: int) -> None:
        """Count this many batches as served, with as little work as can be."""

    def reclaim(self, epoch: Any) -> bool:
        """Take the dataset back from another epoch. True if that has had the workers too, so `run` is due again."""
