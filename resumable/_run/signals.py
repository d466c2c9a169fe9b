"""Turning a scheduler's signal into a flag that the training loop reads between steps."""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from .._distributed.group import Group
from .._shield import Shield
from .workers import shield_older_workers

SIGNALS: list[int] = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Signals:
    def __init__(self, *, ctrl_c: bool) -> None:
        self._numbers = [*SIGNALS, signal.SIGINT] if ctrl_c else SIGNALS
        self._received: list[int] = []  # Each once, in the order in which they came.
        self.answered = False  # Whether a save was tried for them.
        self._obeyed = False  # Whether the run has raised for one.
        self._interrupted = False  # Whether Ctrl-C has been pressed once.
        self._previous: dict[int, Any] = {}
        self._child_handler: Any = None  # torch's, which outlives the block if another has chained to ours.
        self._pid, self._shield = os.getpid(), Shield()

    @property
    def pending(self) -> int:
        """The first signal that came, or 0."""
        return self._received[0] if self._received else 0

    def catch(self) -> None:
        """Does nothing outside the main thread, where Python allows no handlers."""
        self._pid, self._received = os.getpid(), []
        self.answered = self._obeyed = self._interrupted = False
        if threading.current_thread() is not threading.main_thread():
            return
        handlers = dict.fromkeys([*self._numbers, *_notices_of_submitit()], self._handle)
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._child_handler = signal.getsignal(signal.SIGCHLD)
            handlers[signal.SIGCHLD] = self._handle_child
        self._previous = {number: signal.getsignal(number) for number in handlers}
        for number, handler in handlers.items():
            signal.signal(number, handler)
        self._shield.put_up()
        shield_older_workers()

    def restore(self) -> None:
        """Put the old handlers back. If that is interrupted, another call finishes it."""
        self._shield.take_down()
        for number, handler in self._previous.items():
            is_replaced = number == getattr(signal, "SIGCHLD", 0) and signal.getsignal(number) != self._handle_child
            if not is_replaced:  # torch installs its handler once, and would not do so again.
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def obey(self, number: int, group: Group) -> None:
        """The state has been saved. Stop the run, unless submitit lets it go on."""
        if _is_submitits(handler := self._previous.get(number)):
            self._hand_to_submitit(number, handler, group)
        elif number == signal.SIGINT:
            self._interrupt()
        else:
            self._obeyed = True
            raise SystemExit(128 + number)

    def _hand_to_submitit(self, number: int, handler: Any, group: Group) -> None:
        """It ignores SIGTERM and waits for its notice. On that, its first task requeues the job and exits."""
        self._forget(number)
        try:
            handler(number, None)
        finally:
            group.all_gather(None, patient=True)  # A rank that left sooner could end the job before it is requeued.
        if number != signal.SIGTERM and group.size > 1:
            raise SystemExit(128 + number)

    def _interrupt(self) -> None:
        self._forget(signal.SIGINT)  # Whoever catches Ctrl-C may train on.
        self._interrupted = False
        raise KeyboardInterrupt

    def _forget(self, number: int) -> None:
        with suppress(ValueError):  # It may have come to another rank only.
            self._received.remove(number)
            self.answered = False

    def pass_on(self, error: BaseException | None) -> None:
        """Hand the old handlers the signals that the run is not already stopping for."""
        received, self._received = self._received, []
        is_stopping = self._obeyed or (self.answered and error is not None)
        for number in received:
            handler = signal.getsignal(number)
            if is_stopping and not _is_submitits(handler):
                continue
            if handler == signal.SIG_DFL:  # The process ends at once, so this is its last word.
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
            self._interrupt()
        elif number not in self._received:
            self._received.append(number)
            self._interrupted |= number == signal.SIGINT

    def _handle_child(self, number: int, frame: object) -> None:
        """A worker that is stuck since before the block dies of the signal. torch would then raise in mid-step."""
        if not self._received:
            self._child_handler(number, frame)


def _is_submitits(handler: object) -> bool:
    classes = type(getattr(handler, "__self__", None)).__mro__
    return any(cls.__module__.startswith("submitit.") for cls in classes)


def _notices_of_submitit() -> list[int]:
    """SIGUSR2, unless its user has chosen another. SIGCONT it only logs."""
    numbers = signal.valid_signals() - {getattr(signal, "SIGCONT", 0)} if "submitit" in sys.modules else ()
    return [number for number in numbers if _is_submitits(signal.getsignal(number))]
