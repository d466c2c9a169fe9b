"""Copies from a GPU that training does not wait for: into pinned memory, on a stream of their own."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, cuda

from .._parallel import ordered_map

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Torch's own pinned memory is rounded up to a power of two, so we pin ours.

    Where CUDA refuses, as under WSL and in some containers, the memory stays pageable. Copies into it then block.
    """
    pages = mmap.mmap(-1, size)  # A shared mapping stays in place when data workers are forked.
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    runtime, address, pid = cuda.cudart(), memory.data_ptr(), os.getpid()

    def pin(_: object) -> int:
        cuda.set_device(device)
        return int(runtime.cudaHostRegister(address, size, _PORTABLE))

    # On a thread of its own: a refusal stays pending on its thread, where it would fail the next kernel launch.
    (refused,) = ordered_map(pin, [None])
    if refused:
        return memory

    def unpin(_still_mapped: mmap.mmap) -> None:
        if pid == os.getpid():
            runtime.cudaHostUnregister(address)

    weakref.finalize(memory.untyped_storage(), unpin, pages).atexit = False
    return memory


def checksum(tensor: Tensor) -> Tensor:
    """The sum of the bits as integers, which is the same on any device and in any order."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(_INTEGERS[tensor.itemsize]).sum(dtype=torch.int64)


def _in_words(tensor: Tensor, like: Tensor) -> Tensor:
    """As 64-bit words if `like` can be seen so. Summing narrower ones would first widen the whole tensor."""
    whole_words = like.is_contiguous() and like.nbytes % 8 == like.storage_offset() * like.itemsize % 8 == 0
    return tensor.view(-1).view(torch.int64) if whole_words else tensor


class DeviceCopy:
    """The late copies from one GPU. It is made on the training thread, once the other copies have been queued.

    A write that torch does not count can race with these, so each copy is compared with a checksum that was queued on
    the training stream at the call.
    """

    def __init__(self, device: torch.device, sources: Mapping[str, Tensor]) -> None:
        self._device, self._sources = device, sources
        self._sums = [checksum(_in_words(source, source)) for source in sources.values()]
        self._queued_before_call = cuda.current_stream(device).record_event()
        self._expected: dict[str, tuple[int, Tensor]] = {}

    def run(self, targets: Mapping[str, Tensor]) -> None:
        """On the writer's thread. It returns when all copies from this device, also the earlier ones, have arrived."""
        cuda.set_device(self._device)
        side = cuda.Stream(self._device)
        side.wait_event(self._queued_before_call)
        with cuda.stream(side):
            for key, source in self._sources.items():
                targets[key].copy_(source, non_blocking=True)
            sums = torch.stack(self._sums).tolist() if self._sums else []
        side.synchronize()
        for (key, source), expected in zip(self._sources.items(), sums, strict=True):
            self._expected[key] = expected, _in_words(targets[key], source)
        self._sources = {}

    def spoiled(self) -> list[str]:
        """The tensors whose copies are not what they held at the call. Training need not wait for this."""
        return [key for key, (expected, copy) in self._expected.items() if checksum(copy).item() != expected]
