"""How a DataLoader orders its samples, cuts them into batches and shares those between ranks."""

from __future__ import annotations

import operator
from collections.abc import Sized
from typing import Any

import torch
from torch.utils import data

from .._compat.loaders import FABRICS, is_instance
from .._distributed.group import world
from .._generators import preserved
from .randomness import draw_seed
from .scope import DataScope, held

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


class Sampling:
    """Read from the loader as it is now.

    `source` is the sampler to draw from. Around it there may be torch's `BatchSampler`, and around that accelerate's
    `BatchSamplerShard`. Their work is done by us, so that an epoch can go on at any sample and on any number of ranks.
    """

    def __init__(self, dataloader: data.DataLoader[Any]) -> None:
        outer, batcher, self.source = _layers(dataloader)
        is_shard, stock_batches = outer is not batcher, batcher is not self.source
        self.shard = outer if is_shard else None
        self.batched = stock_batches or dataloader.batch_sampler is not None
        self.custom_batches = self.batched and not stock_batches
        scope = DataScope([dataloader.dataset], lambda value: isinstance(value, (data.Dataset, data.DataLoader)))
        inner = held({"sampler": outer}, lambda value: _is_iterable_object(value) and not scope.is_closed(value), scope)
        self.samplers = [outer, *(sampler for sampler in inner.values() if sampler is not outer)]
        self.batch_size = _integer(outer, "batch_size")
        self.recuts = stock_batches or (not self.batched and self.batch_size is None)  # Any size, in one order.
        self.drop_last = stock_batches and batcher.drop_last
        self.stock = not is_shard and any(iterates_like(self.source, cls) for cls in _STOCK)
        self.length = length_of(dataloader.dataset)
        self.replicas, self.rank = self._share()
        self.strides = not is_shard and not self.custom_batches and _is_distributed(self.source)
        self.shares_custom_batches = self.custom_batches and _is_shard(outer)
        is_only_shared_by_shard = _is_shard(outer) and not any(map(_shares_out, self.samplers[1:]))
        # Whether one rank can tell which samples all the others have had.
        self.sees_all = self.replicas == 1 or self.strides or is_only_shared_by_shard
        self.repeats = any(getattr(sampler, "replacement", False) is True for sampler in self.samplers)

    def _share(self) -> tuple[int, int]:
        return next(filter(None, map(_shares_out, self.samplers)), (1, world()[0]))

    @property
    def global_batch(self) -> int | None:
        """The samples in one batch of every rank."""
        if not self.recuts:
            return self.batch_size and self.batch_size * self.replicas
        is_split = self.shard is not None and self.shard.split_batches
        return (self.batch_size or 1) * (1 if is_split else self.replicas)

    def batches_left(self, served: int) -> int:
        """After this many samples over all ranks. Only where batches are cut by us, from a sampler with a length."""
        assert self.global_batch is not None
        total = len(self.source.dataset) if self.strides else len(self.source)
        if self.strides:
            uneven = (total - served) % self.replicas
            total += -uneven if self.source.drop_last else -uneven % self.replicas
        whole, rest = divmod(max(total - served, 0), self.global_batch)
        return whole + bool(rest and not self.drop_last)

    def shuffle_seed(self) -> int | torch.Tensor | None:
        """If the epoch that begins now is one `randperm` of the dataset: the seed or the state of its generator."""
        source = self.source
        if iterates_like(source, data.DistributedSampler):
            return source.seed + source.epoch if source.shuffle and len(source.dataset) == self.length else None
        is_random = iterates_like(source, data.RandomSampler) or is_seedable(source)
        if not is_random or source.replacement or not source.num_samples == len(source.data_source) == self.length:
            return None
        if is_seedable(source):
            return source.initial_seed + source.epoch
        if source.generator is not None:
            return source.generator.get_state() if source.generator.device.type == "cpu" else None
        with preserved([torch.default_generator]):
            return draw_seed()

    def describe(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "length": self.length, "replicas": self.replicas, "rank": self.rank}


def _layers(dataloader: data.DataLoader[Any]) -> tuple[Any, Any, Any]:
    """What the loader iterates, that without accelerate's shard, and that without torch's `BatchSampler`."""
    # A BatchSampler may also be the loader's `sampler`, for a dataset that takes a list of indices.
    outer: Any = dataloader.sampler if dataloader.batch_sampler is None else dataloader.batch_sampler
    is_stock_shard = _is_shard(outer) and iterates_like(outer.batch_sampler, data.BatchSampler)
    batcher = outer.batch_sampler if is_stock_shard else outer
    return outer, batcher, batcher.sampler if iterates_like(batcher, data.BatchSampler) else batcher


def sampler_roots(dataloader: data.DataLoader[Any]) -> dict[str, Any]:
    """By the names that reports use. The innermost goes first, so that its name does not depend on the wrappers."""
    outer, _, source = _layers(dataloader)
    if source is dataloader.batch_sampler:
        roots = {"batch_sampler": outer.batch_sampler if _is_shard(outer) else outer}
    else:
        roots = {"sampler": source, "batch_sampler": outer}
    return roots | {"generator": dataloader.generator}


def released_sampler_roots(dataloader: data.DataLoader[Any]) -> dict[str, Any]:
    return {"sampler": _layers(dataloader)[0], "generator": dataloader.generator}


def _is_iterable_object(value: object) -> bool:
    return hasattr(type(value), "__iter__") and hasattr(value, "__dict__")


def shuffled(length: int, seed: int | torch.Tensor) -> list[int]:
    """The order that `Sampling.shuffle_seed` stands for."""
    generator = torch.Generator().manual_seed(seed) if isinstance(seed, int) else torch.Generator().set_state(seed)
    return torch.randperm(length, generator=generator, device="cpu").tolist()


def differences(saved: dict[str, Any], live: dict[str, Any]) -> dict[str, str]:
    """What changed between two descriptions, in words."""
    changed = (key for key in _LABELS if saved.get(key) != live.get(key))
    return {key: f"the {_LABELS[key]} was {saved[key]} and is {live[key]}" for key in changed}


def length_of(dataset: object) -> int | None:
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):  # A wrapper around a dataset that has none.
        return None


def iterates_like(value: object, cls: type) -> bool:
    return isinstance(value, cls) and type(value).__iter__ is cls.__iter__  # type: ignore[attr-defined]


def is_seedable(sampler: object) -> bool:
    return is_instance(sampler, "accelerate.data_loader", "SeedableRandomSampler")


def _is_shard(sampler: object) -> bool:
    return is_instance(sampler, "accelerate.data_loader", "BatchSamplerShard")


def _is_distributed(sampler: object) -> bool:
    """Whether it deals one order out to the ranks in turn, as torch's sampler and Lightning's wrapper of it do."""
    wrappers = (is_instance(sampler, f"{name}.utilities.distributed", "DistributedSamplerWrapper") for name in FABRICS)
    return iterates_like(sampler, data.DistributedSampler) or any(wrappers)


def _shares_out(sampler: Any) -> tuple[int, int] | None:
    """The number of ranks and this one's, if the sampler gives each rank a part of the data."""
    if _is_shard(sampler):
        return sampler.num_processes, sampler.process_index
    replicas, rank = _integer(sampler, "num_replicas", "world_size"), _integer(sampler, "rank")
    return (replicas, rank) if replicas and rank is not None else None


def _integer(owner: object, *names: str) -> int | None:
    values = (getattr(owner, name, None) for name in names)
    return next((operator.index(value) for value in values if hasattr(value, "__index__")), None)  # type: ignore[arg-type]
