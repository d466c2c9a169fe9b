"""Turning a scheduler's signal into a flag that the training loop reads between steps."""

from __future__ import annotations

import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from .._compat.workers import process_runs, worker_loop_name

SIGNALS: list[int] = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Signals:
    def __init__(self, *, ctrl_c: bool) -> None:
        self._numbers = [*SIGNALS, signal.SIGINT] if ctrl_c else SIGNALS
        self.pending = 0  # The first signal that came.
        self.answered = False  # Whether a save was tried for it.
        self._obeyed = False  # Whether the run has raised for it.
        self._interrupted = False  # Whether Ctrl-C has been pressed once.
        self._previous: dict[int, Any] = {}
        self._pid, self._worker_loop = os.getpid(), worker_loop_name()
        if hasattr(signal, "sigwaitinfo"):
            multiprocessing.util.register_after_fork(self, Signals.shield_worker)

    def catch(self) -> None:
        """Does nothing outside the main thread, where Python allows no handlers."""
        self._pid, self.pending = os.getpid(), 0
        self.answered = self._obeyed = self._interrupted = False
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.getsignal(number) for number in self._numbers}
            for number in self._numbers:
                signal.signal(number, self._handle)

    def restore(self) -> None:
        """Put the old handlers back. If that is interrupted, another call finishes it."""
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def obey(self, number: int) -> NoReturn:
        """Stop the run for a signal."""
        if number != signal.SIGINT:
            self._obeyed = True
            raise SystemExit(128 + number)
        if self.pending == signal.SIGINT:  # Whoever catches Ctrl-C may train on.
            self.pending, self.answered = 0, False
        self._interrupted = False
        raise KeyboardInterrupt

    def pass_on(self, error: BaseException | None) -> None:
        """Hand the old handlers a signal that the run is not already stopping for."""
        number, self.pending = self.pending, 0
        if not number or self._obeyed or (self.answered and error is not None):
            return
        if signal.getsignal(number) == signal.SIG_DFL:  # The process ends at once, so this is its last word.
            with suppress(AttributeError, OSError, ValueError):
                if isinstance(error, Exception):
                    traceback.print_exception(error)
                sys.stderr.flush()
                sys.stdout.flush()
        signal.raise_signal(number)

    def _handle(self, number: int, frame: object) -> None:
        # Only a flag: a save from here could fall in the middle of an optimizer step.
        if os.getpid() != self._pid:  # A forked child has no loop that would read the flag.
            self.restore()
            signal.raise_signal(number)
        elif number == signal.SIGINT and self._interrupted:
            self.obey(number)
        else:
            self.pending = self.pending or number
            self._interrupted |= number == signal.SIGINT

    def shield_worker(self) -> None:
        """Schedulers signal a job's every process, and a data worker's death would fail the step before the save."""
        if self._previous and process_runs(self._worker_loop):
            signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
            threading.Thread(
                target=_obey_only, args=(os.getppid(), self._numbers), name="resumable-signals", daemon=True
            ).start()


def _obey_only(parent: int, numbers: list[int]) -> None:
    """Die of a signal only if the parent sent it, as it does to end its workers, or is gone."""
    while True:
        info = signal.sigwaitinfo(numbers)
        if info.si_pid == parent or os.getppid() != parent:
            os._exit(0)
