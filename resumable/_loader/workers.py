"""Running tasks in torch's own workers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from .._compat.loaders import PERSISTENT_ITERATOR
from .._shield import shielded_workers

_SETTINGS = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class TaskRunner(Dataset[Any]):
    """Takes tasks where a dataset takes indices, and makes whole batches of the user's dataset."""

    def __init__(self, dataloader: DataLoader[Any]) -> None:
        self.dataset: Any = dataloader.dataset
        self.collate = dataloader.collate_fn
        self._init_worker = dataloader.worker_init_fn

    def start_worker(self, worker_id: int) -> None:
        if self._init_worker is not None:
            self._init_worker(worker_id)


def items_of(iterator: Iterator[Any]) -> Iterator[Any]:
    """For `islice` and the like, which call `iter` on what they get. A user's iterator may rewind at that."""
    return map(next, repeat(iterator))


def is_persistent(dataloader: DataLoader[Any]) -> bool:
    return dataloader.persistent_workers and dataloader.num_workers > 0


def has_started_workers(dataloader: DataLoader[Any]) -> bool:
    """Whether a pass over the loader itself has started persistent workers. No later pass then draws a seed."""
    return is_persistent(dataloader) and PERSISTENT_ITERATOR(dataloader) is not None


@contextmanager
def seed_drawn_aside(dataloader: DataLoader[Any]) -> Iterator[None]:
    """An iterator that is made in the block takes its workers' seed from no generator that the program uses."""
    generator, dataloader.generator = dataloader.generator, torch.Generator(torch.get_default_device())
    try:
        yield
    finally:
        dataloader.generator = generator


class Workers:
    """A second DataLoader, with the settings of the user's, over a `TaskRunner`. Its workers take tasks in turn."""

    def __init__(self, dataloader: DataLoader[Any], maker: TaskRunner) -> None:
        self.persistent = is_persistent(dataloader)
        self._maker, self._feed = maker, _Feed()
        settings = {name: getattr(dataloader, name) for name in _SETTINGS}
        # num_workers may have been assigned after the others were checked against it.
        if dataloader.num_workers:
            settings["prefetch_factor"] = dataloader.prefetch_factor or 2
        else:
            settings.update(prefetch_factor=None, persistent_workers=False, multiprocessing_context=None, timeout=0)
        self._generator = torch.Generator()  # Or each new iterator would draw from the global one.
        self._loader = DataLoader(
            maker,
            batch_size=None,
            sampler=self._feed,
            collate_fn=unchanged,
            worker_init_fn=_start_worker,
            generator=self._generator,
            **settings,
        )

    def run(self, tasks: Iterator[Any], seed: int) -> Iterator[Any]:
        """The result of each task, in order. torch seeds any workers that this starts from `seed`."""
        if not self._loader.num_workers and not self._loader.pin_memory:
            return map(self._maker.__getitem__, tasks)
        self._generator.manual_seed(seed)
        device = torch.get_default_device()
        if device.type == "cpu":
            self._feed.tasks = tasks
            return self._start()
        # torch draws the workers' seed into a tensor on the default device, which our generator is not on.
        self._feed.tasks = _under_default_device(device, tasks)
        with torch.device("cpu"):
            return self._start()

    def _start(self) -> Iterator[Any]:
        with shielded_workers():  # They may be started before a Run is open.
            return iter(self._loader)


def _under_default_device(device: torch.device, tasks: Iterator[Any]) -> Iterator[Any]:
    """The user's sampler makes the tasks, and may have a generator on that device."""
    while True:
        with device:
            some = list(islice(tasks, 1))
        if not some:
            return
        yield some[0]


class _Feed:
    tasks: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.tasks


def unchanged(batch: Any) -> Any:
    return batch


def _start_worker(worker_id: int) -> None:
    info: Any = get_worker_info()
    maker = info.dataset
    object.__setattr__(info, "dataset", maker.dataset)  # Users' code expects to find its own dataset there.
    maker.start_worker(worker_id)
