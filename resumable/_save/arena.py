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
        self._views: dict[tuple[int, torch.dtype, torch.Size], Tensor] = {}

    def suits(self, size: int, *, pinned: bool) -> bool:
        """A forked child shares pinned memory with its parent, and so needs its own."""
        return size <= len(self.memory) <= 1.05 * size and (pinned, os.getpid()) == (self.pinned, self._pid)

    def places(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each tensor, a row-major one like it in this memory. Training waits, so the last save's are reused."""
        starts = accumulate(map(_room_for, tensors.values()), initial=0)
        spots = [(start, tensor.dtype, tensor.shape) for tensor, start in zip(tensors.values(), starts, strict=False)]
        self._views = {spot: self._views[spot] if spot in self._views else self._view(*spot) for spot in spots}
        return {key: self._views[spot] for key, spot in zip(tensors, spots, strict=True)}

    def _view(self, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        return self.memory.narrow(0, start, shape.numel() * dtype.itemsize).view(dtype).view(shape)


def size_for(tensors: Mapping[str, Tensor]) -> int:
    return max(_ALIGNMENT, sum(map(_room_for, tensors.values())))


def _room_for(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
