"""How a DataLoader turns samples into batches and shares them between ranks."""

from __future__ import annotations

import operator
from collections.abc import Sized
from typing import Any

from torch.utils import data

from .._compat.loaders import is_instance
from .._distributed.group import world
from .samplers import samplers

_STOCK = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
_LABELS = {
    "batch_size": "batch size",
    "length": "dataset length",
    "replicas": "world size",
    "workers": "number of workers",
    "persistent": "persistent_workers setting",
}


def iterates_like(value: object, cls: type) -> bool:
    return isinstance(value, cls) and type(value).__iter__ is cls.__iter__  # type: ignore[attr-defined]


class Layout:
    """Read from the loader as it is now."""

    def __init__(self, dataloader: data.DataLoader[Any]) -> None:
        self.samplers = list(samplers(dataloader).values())
        outer = self.samplers[0]
        # Where torch's own BatchSampler or none is in use, batches are cut here, and so can start at any sample.
        # It may also be the `sampler`, for a dataset that takes a list of indices.
        stock_batches = iterates_like(outer, data.BatchSampler)
        self.batched = stock_batches or dataloader.batch_sampler is not None
        self.custom_batches = self.batched and not stock_batches
        self.source = outer.sampler if stock_batches else outer
        self.batch_size = _integer(outer, "batch_size")
        self.recuts = stock_batches or (not self.batched and self.batch_size is None)  # Any size, in one order.
        self.drop_last = stock_batches and outer.drop_last
        self.stock = any(iterates_like(self.source, cls) for cls in _STOCK)
        self.length = length_of(dataloader.dataset)
        self.replicas, self.rank = self._share()
        # Whether one rank can tell which samples all the others have had.
        self.sees_all = self.replicas == 1 or iterates_like(self.source, data.DistributedSampler)
        self.repeats = any(getattr(sampler, "replacement", False) is True for sampler in self.samplers)

    def _share(self) -> tuple[int, int]:
        for sampler in self.samplers:
            if is_instance(sampler, "accelerate.data_loader", "BatchSamplerShard"):
                return sampler.num_processes, sampler.process_index
            replicas, rank = _integer(sampler, "num_replicas", "world_size"), _integer(sampler, "rank")
            if replicas and rank is not None:
                return replicas, rank
        return 1, world()[0]

    def describe(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "length": self.length, "replicas": self.replicas, "rank": self.rank}


def differences(saved: dict[str, Any], live: dict[str, Any]) -> dict[str, str]:
    """What changed between two descriptions, in words."""
    changed = (key for key in _LABELS if saved.get(key) != live.get(key))
    return {key: f"the {_LABELS[key]} was {saved[key]} and is {live[key]}" for key in changed}


def length_of(dataset: object) -> int | None:
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):  # A wrapper around a dataset that has none.
        return None


def _integer(owner: object, *names: str) -> int | None:
    values = (getattr(owner, name, None) for name in names)
    return next((operator.index(value) for value in values if hasattr(value, "__index__")), None)  # type: ignore[arg-type]
