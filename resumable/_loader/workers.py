"""Running tasks in torch's own workers."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

_SETTINGS = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class Maker(Dataset[Any]):
    """Takes tasks where a dataset takes indices, and makes whole batches of the user's dataset."""

    def __init__(self, dataloader: DataLoader[Any]) -> None:
        self.dataset: Any = dataloader.dataset
        self.collate = dataloader.collate_fn
        self._init_worker = dataloader.worker_init_fn

    def start_worker(self, worker_id: int) -> None:
        if self._init_worker is not None:
            self._init_worker(worker_id)


def is_persistent(dataloader: DataLoader[Any]) -> bool:
    return dataloader.persistent_workers and dataloader.num_workers > 0


class Workers:
    """A second DataLoader, with the settings of the user's, over a `Maker`. Its workers take tasks in turn."""

    def __init__(self, dataloader: DataLoader[Any], maker: Maker) -> None:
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
        self._feed.tasks = tasks
        self._generator.manual_seed(seed)
        return iter(self._loader)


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
    if hasattr(signal, "SIGUSR1") and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # A scheduler's notice to the whole job is for the trainer.
    maker.start_worker(worker_id)
