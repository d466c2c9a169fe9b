"""The training data, through a `ResumableLoader`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, repeat
from operator import itemgetter
from typing import Any

import torch
from transformers import DataCollatorForLanguageModeling, Trainer

from ..interface import PluginLoader
from .position import Position


class Batches:
    """What the Trainer's loop iterates over in place of its `DataLoader`, which it stands for until `take_over`.

    It takes from the global generator just what that would. So where the data has no randomness of its own, a run is
    the same as under the stock Trainer, and can pass from one to the other.
    """

    def __init__(self, dataloader: Any) -> None:
        self.dataloader, self.data = dataloader, PluginLoader(dataloader)
        self._stands_for: Any = dataloader
        self._before_first_batch: Callable[[], None] | None = None
        self._epoch, self._resumed = 0, Position()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_stands_for"), name)

    def __len__(self) -> int:
        return len(self.dataloader)

    def take_over(self, position: Position, skipped: int, before_first_batch: Callable[[], None]) -> None:
        """`skipped` is the number of batches that the Trainer will ask accelerate to pass over."""
        self._resumed, self._before_first_batch = position, before_first_batch
        self._stands_for = _Skippable(self, skipped)
        self._epoch = position.epoch

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        if self._before_first_batch is None:
            yield from self.dataloader
            return
        self._before_first_batch()
        loader = self.data.loader
        resumed = self._resumed if self._resumed.epoch == self._epoch else Position()
        if resumed.spent:
            return
        loader.set_epoch(self._epoch)
        with self.data.undrawn():
            batches = iter(loader)
            first = list(islice(batches, 1))
        starts_workers = not resumed.batches and not (loader.persistent_workers and self._epoch > 0)
        if starts_workers and loader.generator is None:
            torch.empty((), dtype=torch.int64, device="cpu").random_()  # A DataLoader's seed for its workers.
        yield from first
        yield from batches


class _Skippable:
    """What `skip_first_batches` builds its own `DataLoader` from. That one drops placeholders, and then serves ours."""

    sampler, prefetch_factor, collate_fn = None, None, itemgetter(0)

    def __init__(self, batches: Batches, skipped: int) -> None:
        self.dataset, self.generator = self, torch.Generator()
        self.batch_sampler = chain(repeat(None, skipped), ([batch] for batch in batches))

    def __getitem__(self, batch: Any) -> Any:
        return batch


@contextmanager
def without_own_seed(collator: Any) -> Iterator[None]:
    """With a seed, the masking collator makes a new generator in each process, whose place no checkpoint can keep.

    The collator itself is changed, and not a copy, since a callback may hold it to set its masking rate.
    """
    if not isinstance(collator, DataCollatorForLanguageModeling) or collator.seed is None:
        yield
        return
    own = collator.seed, collator.generator
    collator.seed = collator.generator = None
    try:
        yield
    finally:
        collator.seed, collator.generator = own


def start_evaluation_workers(trainer: Trainer) -> None:
    """Persistent workers draw their seed at the first evaluation alone, and the resumed run is past that."""
    datasets = trainer.eval_dataset
    if trainer.args.dataloader_persistent_workers and datasets is not None:
        for name in datasets if isinstance(datasets, dict) else [None]:
            dataloader = trainer.get_eval_dataloader(name)
            iter(getattr(dataloader, "base_dataloader", dataloader))
