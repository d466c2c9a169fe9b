"""Saved tensors that are described now and read on demand, from one file or from the shards of several."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tensors import DTYPES, axis_order, copy_overlap, local_part, synchronize
from .tree import map_leaves

Transfer = tuple["LazyTensor", Tensor]


class LazyTensor(ABC):
    """A dense tensor in a checkpoint. Tied tensors are one and the same object."""

    order: tuple[int, ...] | None = None  # The writer's memory layout; see `axis_order`.

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape, self.dtype = torch.Size(shape), dtype

    def __repr__(self) -> str:
        return f"tensor({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: object) -> LazyTensor:
        return self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, device: torch.device | str = "cpu", dtype: torch.dtype | None = None) -> Tensor:
        """New memory for this tensor, laid out as it was when saved."""
        if self.order is None:
            return torch.empty(self.shape, dtype=dtype or self.dtype, device=device)
        return torch.empty_permuted(self.shape, self.order, dtype=dtype or self.dtype, device=device)

    def read(self) -> Tensor:
        """The values, in new CPU memory."""
        tensor = self.empty()
        fill([(self, tensor)])
        return tensor

    @classmethod
    @abstractmethod
    def fill(cls, transfers: Sequence[tuple[Any, Tensor]]) -> None:
        """Write tensors of this class into targets of the same shape and of any dtype, device, layout or sharding."""


class ComputedTensor(LazyTensor):
    """A tensor that a function produces whole. The function may return a view: it is only copied from."""

    source: Tensor | None = None  # The tensor in memory that it stands for, if there is one.

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, compute: Callable[[], Tensor]) -> None:
        super().__init__(shape, dtype)
        self.compute = compute

    @classmethod
    def of(cls, tensor: Tensor) -> ComputedTensor:
        """A tensor that is already in memory, which nothing live will alias."""
        lazy = cls(tensor.shape, tensor.dtype, tensor.detach)
        lazy.order, lazy.source = axis_order(tensor), tensor
        return lazy

    @classmethod
    def fill(cls, transfers: Sequence[tuple[ComputedTensor, Tensor]]) -> None:
        for lazy, target in transfers:
            copy_overlap(target, lazy.compute())


class Stack(ComputedTensor):
    """Small live tensors or arrays of one shape, put together only when they are written. Arrays are rows of bytes."""

    def __init__(self, rows: Sequence[Any]) -> None:
        first = rows[0]
        if isinstance(first, Tensor):
            super().__init__((len(rows), *first.shape), first.dtype, partial(torch.stack, list(rows)))
        else:
            super().__init__((len(rows), first.nbytes), torch.uint8, partial(_rows_of_bytes, rows))


def _rows_of_bytes(arrays: Sequence[Any]) -> Tensor:
    return torch.from_numpy(np.array(arrays, arrays[0].dtype).reshape(len(arrays), -1).view(np.uint8))


def fill(transfers: Sequence[Transfer]) -> None:
    """Write each saved tensor into its target, verifying what is read."""
    by_class = defaultdict(list)
    for lazy, target in transfers:
        if not target.is_meta:
            by_class[type(lazy)].append((lazy, target))
    synchronize(target for _, target in transfers)
    for cls, some in by_class.items():
        cls.fill(some)
    # Autograd and caches of casts must learn of writes that went around torch.
    torch.autograd.graph.increment_version([target for _, target in transfers if not target.is_inference()])
    synchronize(target for _, target in transfers)


def as_lazy(tree: Any) -> Any:
    """A copy of nested data in which each dense tensor is a `LazyTensor`."""
    seen: dict[int, LazyTensor] = {}

    def wrap(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_quantized:
            return seen.setdefault(id(leaf), ComputedTensor.of(leaf))
        return leaf

    return map_leaves(tree, wrap)


def realize(tree: Any) -> Any:
    """A copy of nested data with each tensor read into new CPU memory. Ties stay ties."""
    targets: dict[LazyTensor, Tensor] = {}

    def allocate(leaf: Any) -> Any:
        if not isinstance(leaf, LazyTensor):
            return leaf.clone() if isinstance(leaf, Tensor) else leaf
        if leaf not in targets:
            targets[leaf] = leaf.empty()
        return targets[leaf]

    result = map_leaves(tree, allocate)
    fill(list(targets.items()))
    return result


def chunk_key(key: str, offsets: Sequence[int]) -> str:
    """What a part of a tensor is called in its shard file."""
    return f"{key}@{','.join(map(str, offsets))}"


class ShardedTensor(LazyTensor):
    def __init__(self, key: str, description: Mapping[str, Any], stored: Callable[[int, str], LazyTensor]) -> None:
        """`description` has "shape", "dtype" and "chunks", each of those a file's number, offsets and sizes."""
        super().__init__(description["shape"], DTYPES[description["dtype"]])
        self.key, self._stored = key, stored
        self.chunks = {tuple(offsets): (int(file), tuple(sizes)) for file, offsets, sizes in description["chunks"]}
        if sum(math.prod(sizes) for _, sizes in self.chunks.values()) != math.prod(self.shape):
            raise ValueError(f"the shards of {key} do not make up the whole tensor")

    @classmethod
    def fill(cls, transfers: Sequence[tuple[ShardedTensor, Tensor]]) -> None:
        fill([transfer for lazy, target in transfers for transfer in lazy.transfers_into(target)])

    def transfers_into(self, target: Tensor) -> Iterator[Transfer]:
        """From each stored part, what falls into this process's part of `target`."""
        local, start = local_part(target)
        for offsets, (file, sizes) in self.chunks.items():
            common = [
                range(max(ours, theirs), min(ours + our_size, theirs + their_size))
                for ours, our_size, theirs, their_size in zip(start, local.shape, offsets, sizes, strict=True)
            ]
            if not local.numel() or not all(common):
                continue
            part, lengths = self._stored(file, chunk_key(self.key, offsets)), tuple(map(len, common))
            if part.shape != lengths:
                part = ComputedTensor(lengths, self.dtype, partial(_cut, part, _window(common, offsets)))
            yield part, local[_window(common, start)]


def _window(indices: Sequence[range], origin: Sequence[int]) -> tuple[slice, ...]:
    """Where these indices of the whole tensor lie in a part that starts at `origin`."""
    return tuple(slice(some.start - first, some.stop - first) for some, first in zip(indices, origin, strict=True))


def _cut(part: LazyTensor, window: tuple[slice, ...]) -> Tensor:
    return part.read()[window]
