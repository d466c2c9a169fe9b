"""Tensors whose parts lie in several files. `torch.distributed.checkpoint` works out which part goes where."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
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
        fill([transfer for lazy, target in transfers for transfer in lazy._transfers(target)])

    def _transfers(self, target: Tensor) -> list[Transfer]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        local, start = local_part(target)
        if not local.numel():
            return []
        chunks = [ChunkStorageMetadata(torch.Size(at), torch.Size(sizes)) for at, (_, sizes) in self.chunks.items()]
        saved = TensorStorageMetadata(TensorProperties(self.dtype), self.shape, chunks)
        transfers = []
        wanted = [ChunkStorageMetadata(torch.Size(start), local.shape)]
        for item in create_read_items_for_chunk_list(self.key, saved, wanted):
            at = tuple(item.storage_index.offset or ())
            part = self._stored(self.chunks[at][0], chunk_key(self.key, at))
            if part.shape != item.lengths:
                part = ComputedTensor(item.lengths, self.dtype, partial(_cut, part, item.storage_offsets, item.lengths))
            transfers.append((part, local[_window(item.dest_offsets, item.lengths)]))
        return transfers


def _window(offsets: Sequence[int], lengths: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(offsets, lengths, strict=True))


def _cut(part: LazyTensor, offsets: Sequence[int], lengths: Sequence[int]) -> Tensor:
    return part.read()[_window(offsets, lengths)]
