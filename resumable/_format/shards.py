"""Tensors whose parts lie in several files."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from .lazy import ComputedTensor, LazyTensor, Transfer, fill
from .tensors import DTYPES, local_part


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
