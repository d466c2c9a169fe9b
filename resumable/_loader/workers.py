"""Making batches from tasks, with torch's own workers, under a seed that belongs to the batch."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from .._generators import global_generators, preserved
from .epoch import Task
from .randomness import find_generators, mix, seed_all

_SETTINGS = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class Workers:
    """A second DataLoader with the settings of the user's, whose dataset takes tasks and returns whole batches."""

    def __init__(self, dataloader: DataLoader[Any], seed: int) -> None:
        self.seed = seed
        self._maker, self._feed = _BatchMaker(dataloader, seed), _Feed()
        settings = {name: getattr(dataloader, name) for name in _SETTINGS}
        # num_workers may have been assigned after the others were checked against it.
        if dataloader.num_workers:
            settings["prefetch_factor"] = dataloader.prefetch_factor or 2
        else:
            settings.update(prefetch_factor=None, persistent_workers=False, multiprocessing_context=None, timeout=0)
        self.persistent = settings["persistent_workers"]
        self._generator = torch.Generator()  # Or each new iterator would draw from the global one.
        self._loader = DataLoader(
            self._maker,
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            worker_init_fn=_start_worker,
            generator=self._generator,
            **settings,
        )

    def begin(self, epoch: int) -> None:
        """Tell the dataset its epoch, before a sampler looks at it."""
        self._maker.begin(epoch)
        self._generator.manual_seed(mix(self.seed, epoch, "workers"))

    def run(self, tasks: Iterator[Task]) -> Iterator[tuple[int, Any]]:
        """Each task's number and batch, in order."""
        self._feed.tasks = tasks
        return iter(self._loader)


class _Feed:
    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class _BatchMaker(Dataset[Any]):
    def __init__(self, dataloader: DataLoader[Any], seed: int) -> None:
        self.dataset: Any = dataloader.dataset
        self.init_worker = dataloader.worker_init_fn
        self._collate, self._batched = dataloader.collate_fn, dataloader.batch_sampler is not None
        self._seed = seed
        self._epoch: int | None = None
        self.own_generators: list[Any] | None = None

    def begin(self, epoch: int) -> None:
        self._epoch, self.own_generators = epoch, None
        if callable(getattr(self.dataset, "set_epoch", None)):
            generators = self._generators()
            with preserved(generators):
                seed_all(generators, mix(self._seed, epoch, "dataset"))
                self.dataset.set_epoch(epoch)
            self.own_generators = None

    def _generators(self) -> list[Any]:
        if self.own_generators is None:
            self.own_generators = find_generators(self.dataset, self._collate)
        return [*global_generators(), *self.own_generators]

    def __getitem__(self, task: Task) -> tuple[int, Any]:
        if task.epoch != self._epoch:  # A persistent worker has its own copy of the dataset.
            self.begin(task.epoch)
        generators = self._generators()
        with preserved(generators) if get_worker_info() is None else nullcontext():
            seed_all(generators, task.seed)
            if not self._batched:
                samples = self.dataset[task.indices]
            elif getattr(self.dataset, "__getitems__", None):
                samples = self.dataset.__getitems__(task.indices)
            else:
                samples = [self.dataset[index] for index in task.indices]
            return task.number, self._collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(worker_id: int) -> None:
    info: Any = get_worker_info()
    maker = info.dataset
    object.__setattr__(info, "dataset", maker.dataset)  # Users' code expects to find its own dataset there.
    if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # A scheduler's notice to the whole job is for the trainer.
    if maker.init_worker is not None:
        maker.init_worker(worker_id)
    maker.own_generators = None
