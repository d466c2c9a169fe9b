"""The training data, through a `ResumableLoader`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from transformers import DataCollatorForLanguageModeling, Trainer

from ..._generators import preserved
from ..._loader import ResumableLoader, cursor_of
from ..._report import Change
from .position import Position


class Batches:
    """What the Trainer's loop iterates over in place of its `DataLoader`.

    It takes from the global generator just what that would. So where the data has no randomness of its own, a run is
    the same as under the stock Trainer, and can pass from one to the other.
    """

    def __init__(self, dataloader: Any) -> None:
        self.loader = ResumableLoader(dataloader)
        self._epoch = 0

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self.loader.set_epoch(epoch)

    def seek(self, position: Position) -> None:
        """Go to a position for which the loader has no saved state."""
        cursor_of(self.loader).seek(position.epoch, position.batches)

    def surprises(self) -> list[Change]:
        """What the first batch after a load has shown to differ."""
        return [Change("loader", "loader", "", text) for text in cursor_of(self.loader).source.surprises]

    def __iter__(self) -> Iterator[Any]:
        with preserved():
            batches = iter(self.loader)
            first = list(islice(batches, 1))
        keeps_workers = self.loader.persistent_workers and self._epoch > 0
        if self.loader.generator is None and not keeps_workers:
            torch.empty((), dtype=torch.int64, device="cpu").random_()  # A DataLoader's seed for its workers.
        yield from first
        yield from batches


def without_own_seed(collator: Any) -> Any:
    """With a seed, the masking collator makes a new generator in each process, whose place no checkpoint can keep."""
    if isinstance(collator, DataCollatorForLanguageModeling) and collator.seed is not None:
        collator = copy.copy(collator)
        collator.seed = collator.generator = None
    return collator


def start_evaluation_workers(trainer: Trainer) -> None:
    """Persistent workers draw their seed at the first evaluation alone, and the resumed run is past that."""
    datasets = trainer.eval_dataset
    if trainer.args.dataloader_persistent_workers and datasets is not None:
        for name in datasets if isinstance(datasets, dict) else [None]:
            dataloader = trainer.get_eval_dataloader(name)
            iter(getattr(dataloader, "base_dataloader", dataloader))
