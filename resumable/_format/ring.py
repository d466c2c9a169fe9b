"""The small buffers through which a reading thread passes bytes that cannot be read straight into their target."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .tensors import CHUNK, copy_overlap

_PINNED_PER_THREAD = 2  # One is being read into while the other is on its way to the device.


@dataclass
class _Pinned:
    buffer: Tensor
    sent: Any = None  # The event after its last copy.

    def wait(self) -> None:
        if self.sent is not None:
            self.sent.synchronize()


class _Own(threading.local):
    scratch: Tensor | None = None
    ring: deque[_Pinned] | None = None


class Buffers:
    """Each thread gets its own. Leaving the `with` block waits for every copy that is under way."""

    def __init__(self) -> None:
        self._own = _Own()
        self._all_pinned: list[_Pinned] = []

    def __enter__(self) -> Buffers:
        return self

    def __exit__(self, *exception: object) -> None:
        for pinned in self._all_pinned:
            pinned.wait()

    def scratch(self, size: int) -> Tensor:
        """Bytes that are this thread's until its next call."""
        if self._own.scratch is None:
            self._own.scratch = torch.empty(CHUNK, dtype=torch.uint8, device="cpu")
        return self._own.scratch[:size]

    @contextmanager
    def sending(self, target: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        """Bytes to fill with the values of `target`, as `dtype`. They are copied to it if the block succeeds.

        The copy to a CUDA device is only queued, so the thread reads its next chunk meanwhile.
        """
        size = target.numel() * dtype.itemsize
        # For a cast or another layout torch would first make a copy on the host, and wait for it.
        if not (target.is_cuda and target.dtype == dtype and target.is_contiguous()):
            data = self.scratch(size)
            yield data
            copy_overlap(target, data.view(dtype).view(target.shape))
            return
        with torch.cuda.device(target.device):  # A new thread is on device 0, and pinning would make a context there.
            pinned = self._next_pinned()
            data = pinned.buffer[:size]
            yield data
            with torch.inference_mode(target.is_inference()):
                target.copy_(data.view(dtype).view(target.shape), non_blocking=True)
            pinned.sent = torch.cuda.current_stream(target.device).record_event()

    def _next_pinned(self) -> _Pinned:
        if self._own.ring is None:
            self._own.ring = deque(_Pinned(pinned_bytes(CHUNK)) for _ in range(_PINNED_PER_THREAD))
            self._all_pinned += self._own.ring
        self._own.ring.rotate()
        self._own.ring[0].wait()
        return self._own.ring[0]


def pinned_bytes(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:  # Pinned memory is scarce under WSL and in some containers. The copies then block.
        return torch.empty(size, dtype=torch.uint8, device="cpu")
