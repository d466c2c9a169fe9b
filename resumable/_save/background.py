"""Background saves: a copy into reused buffers, and one write in flight."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat.exiting import before_executors_stop, when_gone
from .._format.tensors import is_raw, synchronize
from .._parallel import batched, ordered_map

_PIECE = 32 << 20
_THREAD = "resumable-save"


class _Write(Future[None]):
    """Knows whether anybody has been given its error."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = False
        self.pid = os.getpid()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class BackgroundWriter:
    def __init__(self) -> None:
        self._buffers: dict[Any, Tensor] = {}
        self._pending: list[_Write] = []  # At most one. A list, so that the finalizer need not hold on to self.
        self._finalized_in = 0  # A process id.

    def __reduce__(self) -> tuple[Any, ...]:
        return BackgroundWriter, ()

    def wait(self, *, quietly: bool = False) -> None:
        """Wait for the write in flight and raise its error, once. `quietly` leaves the error for a later call."""
        if self._pending and self._pending[0].pid != os.getpid():  # A forked child has the future but not its thread.
            self._pending.clear()
        if self._pending:
            Future.exception(self._pending[0])
            if not quietly:
                self._pending.pop().result()

    def stage(self, tensors: Mapping[Any, Any]) -> dict[Any, Any]:
        """Copies that training cannot change. Only while no write is in flight."""
        old, self._buffers = self._buffers, {}
        pieces = []
        for key, tensor in tensors.items():
            buffer = old.pop(key, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                with torch.inference_mode(False):
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
            self._buffers[key] = buffer
            if not tensor.is_cpu:  # In this thread, whose stream orders the copy after the work that is queued.
                buffer.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
            elif is_raw(tensor):
                pieces += [
                    (buffer, tensor, at, min(_PIECE, tensor.nbytes - at)) for at in range(0, tensor.nbytes, _PIECE)
                ]
            else:
                pieces.append((buffer, tensor, 0, tensor.nbytes))
        for _ in ordered_map(_copy, batched(pieces, lambda piece: piece[3], _PIECE)):
            pass
        synchronize(tensors.values())
        return dict(self._buffers)

    def submit(self, write: Callable[[], object]) -> Future[None]:
        future = _Write()
        if self._finalized_in != future.pid:
            self._finalized_in = future.pid
            when_gone(self, partial(_report_unseen, self._pending))
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                write()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)

        self._pending.append(future)
        try:
            # No daemon, so the interpreter finishes the write before it exits.
            threading.Thread(target=run, name=_THREAD, daemon=False).start()
        except RuntimeError:  # It is exiting already.
            run()
        return future


def _copy(pieces: list[tuple[Tensor, Tensor, int, int]]) -> None:
    for buffer, tensor, start, size in pieces:
        if is_raw(tensor):
            ctypes.memmove(buffer.data_ptr() + start, tensor.data_ptr() + start, size)
        else:
            buffer.copy_(tensor.detach())


def _report_unseen(pending: list[_Write]) -> None:
    def report(future: Any) -> None:
        if not future.seen and (error := future.exception()) is not None:
            print("resumable: a background save failed, and its checkpoint was not written:", file=sys.stderr)
            traceback.print_exception(error)

    for future in pending:
        if future.pid == os.getpid():
            future.add_done_callback(report)


def _finish_writes() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join()


before_executors_stop(_finish_writes)  # S3 clients need one.
