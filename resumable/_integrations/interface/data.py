"""A trainer's data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._generators import preserved
from ..._loader import ResumableLoader, cursor_of
from ..._loader.randomness import Draws, mix
from ..._report import Change


class PluginLoader:
    """A `ResumableLoader`, which is the entry, with what only a trainer needs of it."""

    def __init__(self, dataloader: Any) -> None:
        is_wrapped = isinstance(dataloader, ResumableLoader)
        self.loader: ResumableLoader[Any] = dataloader if is_wrapped else ResumableLoader(dataloader)

    def describe_loop(self, *, accumulation: int, reads_ahead: bool = False) -> None:
        """How many batches make an optimizer step, and whether the loop fetches one before it needs it."""
        owner = cursor_of(self.loader).owner
        owner.accumulation, owner.reads_ahead = accumulation, reads_ahead

    def seek(self, epoch: int, batches: int) -> None:
        """Go to a position for which no state was saved. That is right for an order that the epoch fixes."""
        cursor_of(self.loader).seek(epoch, batches)

    def surprises(self, entry: str) -> list[Change]:
        """What the first batch after a load has shown to differ. The loader has warned of it."""
        return cursor_of(self.loader).source.surprises.as_changes(entry)

    def seeded_iterator(self, epoch: int, *seed: int | str) -> Iterator[Any]:
        """A pass whose draws depend only on the arguments, and which leaves the global generators alone."""
        self.loader.set_epoch(epoch)
        with Draws(mix(*seed)).active():
            return iter(self.loader)

    @staticmethod
    @contextmanager
    def undrawn() -> Iterator[None]:
        """Whatever the block draws on the CPU, the global generators are afterwards as they were."""
        with preserved():
            yield
