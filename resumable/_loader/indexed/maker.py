"""Making a batch from its indices, under a seed that belongs to the batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from ..._generators import get_state, set_state
from ..holdings import find_generators
from ..randomness import Globals, mix, seed_all
from ..workers import Maker
from .epoch import Task


class BatchMaker(Maker):
    def __init__(self, dataloader: DataLoader[Any], seed: int) -> None:
        super().__init__(dataloader)
        self.seed = seed
        self._batched = dataloader.batch_sampler is not None
        self._epoch: int | None = None
        self._own: dict[str, Any] | None = None  # The generators that the dataset holds, once they are looked for.
        self._in_worker = False

    def start_worker(self, worker_id: int) -> None:
        super().start_worker(worker_id)
        self._own, self._in_worker = None, True

    def begin(self, epoch: int) -> None:
        """Tell the dataset its epoch, before a sampler looks at it."""
        self._epoch, self._own = epoch, None
        if callable(getattr(self.dataset, "set_epoch", None)):
            self._seeded(mix(self.seed, epoch, "dataset"), self.dataset.set_epoch, epoch)
            self._own = None

    def __getitem__(self, task: Task) -> tuple[int, Any, list[str]]:
        """The batch's number, the batch, and the generators that the dataset created as it made the batch."""
        if task.epoch != self._epoch:  # A persistent worker has its own copy of the dataset.
            self.begin(task.epoch)
        is_first = self._own is None
        batch = self._seeded(task.seed, self._make, task.indices)
        held = find_generators(self.dataset, self.collate) if is_first else {}
        return task.number, batch, [path for path in held if path not in (self._own or {})]

    def _seeded(self, seed: int, work: Callable[[Any], Any], argument: Any) -> Any:
        if self._own is None:
            self._own = find_generators(self.dataset, self.collate)
        own = list(self._own.values())
        if self._in_worker:  # Where no training loop draws from the same generators.
            seed_all(seed, own)
            return work(argument)
        outside, states = Globals(), list(map(get_state, own))
        try:
            seed_all(seed, own)
            return work(argument)
        finally:
            outside.restore()
            for generator, state in zip(own, states, strict=True):
                set_state(generator, state)

    def _make(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            return self.collate(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return self.collate(dataset.__getitems__(indices))
        return self.collate([dataset[index] for index in indices])
