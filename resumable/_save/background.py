"""One write in flight, on a thread of its own, and the fence that makes a step wait for an overlapped copy."""

from __future__ import annotations

import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from torch import Tensor

from .._compat.stdlib import before_executors_stop, when_gone
from .._kinds.steps import Watch, copying


class Latch:
    """Like `threading.Event`, which an interrupt at the wrong moment leaves holding the lock that `set` needs."""

    def __init__(self) -> None:
        self.is_open = False
        self._wake = threading.Lock()
        self._wake.acquire()

    def open(self) -> None:
        """Once only."""
        self.is_open = True
        self._wake.release()

    def wait(self) -> None:
        while not self.is_open:
            self._wake.acquire(timeout=0.05)  # The lock wakes one waiter, and the timeout any others.


_THREAD = "resumable-save"


class _Write(Future[None]):
    """The future that the user gets. We wait on a latch instead, and never take the future's lock ourselves."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__()
        self._work = [work]  # Taken out to be run, so that its tensors are free by the time that a waiter wakes.
        self.pid = os.getpid()
        self.launched = False  # Whether its thread is known to have been started.
        self.error: BaseException | None = None
        self.error_seen = False
        self._fate: dict[str, int] = {}
        self._ended = Latch()

    def run(self) -> None:
        if self._fate.setdefault("thread", threading.get_ident()) != threading.get_ident():
            return
        self.set_running_or_notify_cancel()
        try:
            self._work.pop()()
        except BaseException as error:
            self.error = error
            self.set_exception(error)
        else:
            self.set_result(None)
        finally:
            self._ended.open()

    def wait(self) -> None:
        """If an interrupt cut its launch short, it may have no thread. Then it is called off, unless it has begun."""
        if not self.launched:
            self._fate.setdefault("thread", 0)
        called_off_or_own = self._fate.get("thread") in (0, threading.get_ident())  # A callback may wait too.
        if self.pid == os.getpid() and not called_off_or_own:
            self._ended.wait()

    def cancel(self) -> bool:
        return False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.error_seen = True
        return error


class BackgroundWriter:
    def __init__(self) -> None:
        self._pending: list[_Write] = []  # At most one. A list, so that the finalizer need not hold on to self.
        self._finalized_in = 0  # A process id.

    def __reduce__(self) -> tuple[Any, ...]:
        return BackgroundWriter, ()

    @property
    def has_failed(self) -> bool:
        """Whether `wait` has an error to raise."""
        return any(write.error is not None and write.pid == os.getpid() for write in self._pending)

    def wait(self, *, quietly: bool = False) -> None:
        """Wait for the write in flight and raise its error, once. `quietly` leaves the error for a later call."""
        for write in self._pending[:]:
            write.wait()
            if not quietly:
                self._pending.clear()
                if write.error is not None and write.pid == os.getpid():  # A forked child has a copy of it.
                    write.error_seen = True
                    raise write.error

    def submit(self, work: Callable[[], object]) -> Future[None]:
        """Only after `wait`."""
        write = _Write(work)
        _finish_writes_at_exit()
        if self._finalized_in != write.pid:
            when_gone(self, partial(_report_unseen, self._pending))
            self._finalized_in = write.pid
        self._pending[:] = [write]
        try:
            # No daemon, so the interpreter finishes the write before it exits.
            threading.Thread(target=write.run, name=_THREAD, daemon=False).start()
        except RuntimeError:  # It is exiting already.
            write.run()
        write.launched = True
        return write


def _report_unseen(pending: list[_Write]) -> None:
    def report(write: Any) -> None:
        if write.error is not None and not write.error_seen:
            write.error_seen = True
            print("resumable: a background save failed, and its checkpoint was not written:", file=sys.stderr)
            traceback.print_exception(write.error)

    for write in pending:
        if write.pid == os.getpid():
            write.add_done_callback(report)


def _finish_writes() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD and thread.is_alive():
            thread.join()


@functools.cache
def _finish_writes_at_exit() -> None:
    before_executors_stop(_finish_writes)  # S3 clients need one.


class Fence:
    """It belongs to its state and to its writer, and stands until a step or a wait takes it down."""

    def __init__(self, cloned: list[tuple[Tensor, Tensor]]) -> None:
        """`cloned` are live tensors, each with the copy-on-write clone that the save reads."""
        self.copied = Latch()
        self._cloned, self._pid = cloned, os.getpid()
        self._watches: Sequence[Watch] = ()

    def put_up(self, watches: Sequence[Watch]) -> None:
        """Only once the thread that opens `copied` runs, so that no interrupt leaves a step waiting for nobody."""
        self._watches = watches  # The copy may outlive its state.
        copying.add(self)

    def wait(self) -> None:
        if self._pid == os.getpid():  # A forked child lacks the thread.
            self.copied.wait()
        # Torch's copy-on-write is not safe between threads, so it is ended here and not by the writer or a kernel.
        live = [tensor for tensor, _ in self._cloned]
        self._cloned, self._watches = [], ()
        for tensor in live:
            tensor.data_ptr()  # With its clone gone, this takes the memory back without a copy.
