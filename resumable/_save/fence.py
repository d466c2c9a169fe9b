"""What makes an optimizer's step wait until an overlapped save has copied what the step would change."""

from __future__ import annotations

import functools
import os
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .latch import Latch

_standing: WeakSet[Fence] = WeakSet()  # Each belongs to its state and to its writer.


class Fence:
    def __init__(self, cloned: list[tuple[Tensor, Tensor]]) -> None:
        """`cloned` are live tensors, each with the copy-on-write clone that the save reads."""
        self.copied = Latch()
        self._cloned, self._pid = cloned, os.getpid()

    def put_up(self) -> None:
        """Only once the thread that opens `copied` runs, so that no interrupt leaves a step waiting for nobody."""
        _hook_into_optimizers()
        _standing.add(self)

    def wait(self) -> None:
        if self._pid == os.getpid():  # A forked child lacks the thread.
            self.copied.wait()
        # Torch's copy-on-write is not safe between threads, so it is ended here and not by the writer or a kernel.
        live = [tensor for tensor, _ in self._cloned]
        self._cloned = []
        for tensor in live:
            tensor.data_ptr()  # With its clone gone, this takes the memory back without a copy.


def wait_for_copies(*_: object) -> None:
    """Return when no overlapped save in this process reads live tensors any more."""
    for fence in list(_standing):
        fence.wait()
        _standing.discard(fence)


@functools.cache
def _hook_into_optimizers() -> None:
    """One hook for all, which leaves the user's objects as they are and also reaches those inside wrappers."""
    register_optimizer_step_pre_hook(torch.compiler.disable(wait_for_copies))
