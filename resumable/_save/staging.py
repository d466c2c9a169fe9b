"""Copying the state to where training cannot change it: at the call, or late, beside the next forward and backward."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.modules import copy_on_write, write_count
from .._errors import CheckpointError
from .._format.lazy import Stack
from .._format.tensors import is_raw, synchronize
from .._parallel import batched, ordered_map
from .._report import abridge
from .background import Fence
from .cuda import DeviceCopy, pinned_bytes

_ALIGNMENT = 64
_PIECE = 32 << 20
_QUICK = 1 << 20  # Copying so many bytes takes less time than starting a thread.


class Arena:
    """The one block of memory that a background save copies the state into."""

    def __init__(self, size: int, gpu: torch.device | None) -> None:
        """With a `gpu`, the memory is pinned if it can be."""
        size += size // 50  # Room for histories, which grow from save to save.
        self.memory = torch.empty(size, dtype=torch.uint8, device="cpu") if gpu is None else pinned_bytes(size, gpu)
        self._gpu, self._pid = gpu, os.getpid()
        self._views: dict[tuple[int, torch.dtype, torch.Size], Tensor] = {}

    def suits(self, size: int, gpu: torch.device | None) -> bool:
        """A forked child shares pinned memory with its parent, and so needs its own."""
        return size <= len(self.memory) <= 1.05 * size and (gpu, os.getpid()) == (self._gpu, self._pid)

    def places(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For each tensor, a row-major one like it in this memory. Training waits, so the last save's are reused."""
        earlier, self._views, places, start = self._views, {}, {}, 0
        for key, tensor in tensors.items():
            spot = start, tensor.dtype, tensor.shape
            view = earlier.get(spot)
            places[key] = self._views[spot] = self._view(*spot) if view is None else view
            start += _room_for(tensor)
        return places

    def _view(self, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        return self.memory.narrow(0, start, shape.numel() * dtype.itemsize).view(dtype).view(shape)


def size_for(tensors: Mapping[str, Tensor]) -> int:
    return max(_ALIGNMENT, sum(map(_room_for, tensors.values())))


def _room_for(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


class _HostCopy:
    """One tensor's copy on the CPU. It reads the address at once, as a copy-on-write clone cannot be asked later."""

    __slots__ = ("_target", "address", "source")

    def __init__(self, source: Tensor, target: Tensor) -> None:
        self.source, self._target = source, target
        self.address = source.data_ptr() if is_raw(source) else None

    def pieces(self) -> Iterator[_Piece]:
        size = self._target.nbytes
        step = size if self.address is None else _PIECE
        return (_Piece(self, start, min(step, size - start)) for start in range(0, size, step))

    def move(self, start: int, size: int) -> None:
        if self.address is None:
            self._target.copy_(self.source)
        else:
            ctypes.memmove(self._target.data_ptr() + start, self.address + start, size)


class _Piece(NamedTuple):
    copy: _HostCopy  # Keeps both tensors alive, even if an interrupt leaves the thread that has it behind.
    start: int
    size: int


def _run(copies: Iterable[_HostCopy]) -> None:
    def move(batch: list[_Piece]) -> None:
        for copy, start, size in batch:
            copy.move(start, size)

    pieces = [piece for copy in copies for piece in copy.pieces()]
    is_quick = sum(piece.size for piece in pieces) <= _QUICK and all(piece.copy.address for piece in pieces)
    for _ in (map if is_quick else ordered_map)(move, batched(pieces, lambda piece: piece.size, _PIECE)):
        pass


class Staged:
    """One save's copy of the state. `tensors` holds it once `finish` has returned."""

    def __init__(self, live: Mapping[str, Any], arena: Arena, late: Mapping[str, Tensor]) -> None:
        """`late` has the keys that need not be copied yet, each with the tensor on which torch counts its writes."""
        self.tensors, self.copies_late = arena.places(live), bool(late)
        now_on_host: list[_HostCopy] = []
        self._late_on_host: list[_HostCopy] = []
        late_on_gpus: dict[torch.device, dict[str, Tensor]] = {}
        on_devices, cloned, watched = [], [], []
        for key, tensor in live.items():
            if isinstance(tensor, Stack):
                self.tensors[key].copy_(tensor.compute())
                continue
            if not tensor.numel():
                continue
            source = tensor.detach()
            if source.is_cpu:
                copy = _HostCopy(source, self.tensors[key])
                if key not in late or (clone := copy_on_write(source)) is None:
                    now_on_host.append(copy)
                    continue
                copy.source = clone
                self._late_on_host.append(copy)
                cloned.append((source, clone))
                watched.append(key)
                continue
            on_devices.append(source)
            late_here = late_on_gpus.setdefault(source.device, {}) if source.is_cuda else None
            if late_here is not None and key in late:
                late_here[key] = source
                watched.append(key)
            else:  # In this thread, whose stream orders the copy after the work that is queued.
                self.tensors[key].copy_(source, non_blocking=source.is_cuda)
        _run(now_on_host)
        if not late:
            synchronize(on_devices)
        self._on_gpus = [DeviceCopy(device, some) for device, some in late_on_gpus.items()]
        self._write_counts = {key: (late[key], write_count(late[key])) for key in watched}
        self.fence = Fence(cloned)

    def finish(self) -> None:
        """On the writer's thread. Raises if training has written to something before it was copied."""
        try:
            _run(self._late_on_host)
            for copy in self._on_gpus:
                copy.run(self.tensors)
            written = [key for key, (tensor, count) in self._write_counts.items() if write_count(tensor) != count]
        finally:
            self._late_on_host.clear()
            self._write_counts.clear()
            self.fence.copied.open()
        if written := written or [key for copy in self._on_gpus for key in copy.spoiled()]:
            raise CheckpointError(
                f"{abridge(written)} changed outside an optimizer's step while an overlapped save was copying. Save "
                "after that change, call state.wait() before it, or use background=True. Nothing was written."
            )


class Stager:
    """Keeps one arena from save to save."""

    def __init__(self) -> None:
        self.arena: Arena | None = None
        self._fence: Fence | None = None  # It has to outlive the write, until a step or a wait takes it down.

    def __reduce__(self) -> tuple[Any, ...]:
        return Stager, ()

    def stage(self, live: Mapping[str, Any], late: Mapping[str, Tensor]) -> Staged:
        """Only while no write is in flight."""
        size, gpu = (
            size_for(live),
            next((tensor.device for tensor in live.values() if getattr(tensor, "is_cuda", False)), None),
        )
        # It is kept again only on success: after an interrupt, a copy into it may still be running.
        arena, self.arena = self.arena, None
        with torch.inference_mode(False):
            if arena is None or not arena.suits(size, gpu):
                arena = None  # Frees the old one first.
                arena = Arena(size, gpu)
            staged = Staged(live, arena, late)
        self.arena, self._fence = arena, staged.fence
        return staged
