"""The one block of memory that a background save copies the state into."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from .cuda import pinned_bytes

_ALIGNMENT = 64


class Arena:
    def __init__(self, size: int, *, pinned: bool) -> None:
        size += size // 50  # Room for histories, which grow from save to save.
        self.memory = pinned_bytes(size) if pinned else torch.empty(size, dtype=torch.uint8, device="cpu")
        self.pinned, self._pid = pinned, os.getpid()

    def suits(self, size: int, *, pinned: bool) -> bool:
        """A forked child shares pinned memory with its parent, and so needs its own."""
        return size <= len(self.memory) <= 1.05 * size and (pinned, os.getpid()) == (self.pinned, self._pid)

    def places(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each tensor, a row-major one like it in this memory."""
        typed = {dtype: self._as(dtype) for dtype in {tensor.dtype for tensor in tensors.values()}}
        starts = accumulate(map(_room_for, tensors.values()), initial=0)
        return {
            key: typed[tensor.dtype].narrow(0, start // tensor.itemsize, tensor.numel()).view(tensor.shape)
            for (key, tensor), start in zip(tensors.items(), starts, strict=False)
        }

    def _as(self, dtype: torch.dtype) -> Tensor:
        return self.memory[: len(self.memory) // _ALIGNMENT * _ALIGNMENT].view(dtype)


def size_for(tensors: Mapping[str, Tensor]) -> int:
    return max(_ALIGNMENT, sum(map(_room_for, tensors.values())))


def _room_for(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
