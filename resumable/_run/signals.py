"""Turning a scheduler's signal into a flag that the training loop reads between steps."""

from __future__ import annotations

import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from .._compat.workers import process_runs, worker_loop_name

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Signals:
    def __init__(self) -> None:
        self.pending = 0  # The first signal that came.
        self.answered = False  # Whether a save was tried for it.
        self.obeyed = False  # Whether SystemExit was raised for it.
        self._previous: dict[int, Any] = {}
        self._pid, self._worker_loop = os.getpid(), worker_loop_name()
        if hasattr(signal, "sigwaitinfo"):
            multiprocessing.util.register_after_fork(self, Signals.shield_worker)

    def catch(self) -> None:
        """Does nothing outside the main thread, where Python allows no handlers."""
        self._pid, self.pending, self.answered, self.obeyed = os.getpid(), 0, False, False
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in SIGNALS}

    def release(self, error: BaseException | None) -> None:
        """Put the old handlers back, and hand them a signal that the run is not already stopping for."""
        self._restore()
        number, self.pending = self.pending, 0
        if not number or self.obeyed or (self.answered and error is not None):
            return
        if signal.getsignal(number) == signal.SIG_DFL:  # The process ends at once, so this is its last word.
            with suppress(AttributeError, OSError, ValueError):
                if isinstance(error, Exception):
                    traceback.print_exception(error)
                sys.stderr.flush()
                sys.stdout.flush()
        signal.raise_signal(number)

    def _restore(self) -> None:
        previous, self._previous = self._previous, {}
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        # Only a flag: a save from here could fall in the middle of an optimizer step.
        if os.getpid() == self._pid:
            self.pending = self.pending or number
        else:  # A forked child has no loop that would read the flag.
            self._restore()
            signal.raise_signal(number)

    def shield_worker(self) -> None:
        """Schedulers signal a job's every process, and a data worker's death would fail the step before the save."""
        if self._previous and process_runs(self._worker_loop):
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            threading.Thread(target=_obey_only, args=(os.getppid(),), name="resumable-signals", daemon=True).start()


def _obey_only(parent: int) -> None:
    """Die of a signal only if the parent sent it, as it does to end its workers, or is gone."""
    while True:
        info = signal.sigwaitinfo(SIGNALS)
        if info.si_pid == parent or os.getppid() != parent:
            os._exit(0)
