"""What the cursor needs of each kind of dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from .._errors import warn


class Surprises(list[str]):
    """What the first iterator after a load found to differ, which the load's report could not know."""

    def warn(self, text: str) -> None:
        self.append(text)
        warn(text)


class Epoch(Protocol):
    number: int
    batches: int  # Served so far.

    def served(self, note: Any, /) -> None:
        """Count the batch that came with this note."""

    def state_dict(self) -> dict[str, Any]: ...


class Source(Protocol):
    """Its methods take the epochs that it has made."""

    format: str  # The key under which its state has its version.
    kind: str  # Of dataset, in words.
    surprises: Surprises

    def capture(self, epoch: Any) -> dict[str, Any]:
        """Its part of the loader's state, in this epoch or between two."""

    def restore(self, saved: Mapping[str, Any]) -> int | None:
        """Put that part back, and return the seed to go on with."""

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        """Why a resume from this state would not be exact."""

    def start(self, seed: int, number: int) -> Epoch: ...

    def resume(self, seed: int, saved: Mapping[str, Any]) -> Epoch: ...

    def run(self, epoch: Any) -> Iterator[tuple[Any, Any]]:
        """A note and a batch for each that the epoch has not served. Taking one does not count as serving it."""

    def pass_over(self, epoch: Any, batches: int) -> None:
        """Count this many batches as served, with as little work as can be."""

    def reclaim(self, epoch: Any) -> bool:
        """Take the dataset back from another epoch. True if that has had the workers too, so `run` is due again."""
