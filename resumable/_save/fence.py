"""What makes an optimizer's step wait until an overlapped save has copied what the step would change."""

from __future__ import annotations

import functools
import os
from weakref import WeakSet

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .latch import Latch

_standing: WeakSet[Fence] = WeakSet()  # Each belongs to its state and to its writer.


class Fence:
    def __init__(self, cloned: list[Tensor]) -> None:
        """`cloned` are the live tensors whose memory the save shares until it has been copied."""
        self.copied = Latch()
        self._cloned, self._pid = cloned, os.getpid()

    def put_up(self) -> None:
        """Only once the thread that opens `copied` runs, so that no interrupt leaves a step waiting for nobody."""
        _hook_into_optimizers()
        _standing.add(self)

    def wait(self) -> None:
        if self._pid == os.getpid():  # A forked child lacks the thread.
            self.copied.wait()
        for tensor in self._cloned:
            tensor.data_ptr()  # Takes the memory back, without a copy. Kernels may not do that from several threads.
        self._cloned = []


def wait_for_copies(*_: object) -> None:
    """Return when no overlapped save in this process reads live tensors any more."""
    for fence in list(_standing):
        fence.wait()
        _standing.discard(fence)


@functools.cache
def _hook_into_optimizers() -> None:
    """One hook for all, which leaves the user's objects as they are and also reaches those inside wrappers."""
    register_optimizer_step_pre_hook(wait_for_copies)
