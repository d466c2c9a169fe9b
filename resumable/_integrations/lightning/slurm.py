"""SLURM's notice. Lightning saves and requeues wherever the signal finds the process, which is mostly inside a step."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType

from ..interface import own_handler
from . import private
from .fit import Fit
from .packages import classes


def postpone_requeue(fit: Fit) -> None:
    """Hold the notice back until all ranks have ended a batch. Call it once Lightning has set its handlers."""
    environment = private.ENVIRONMENT(private.ACCELERATOR_CONNECTOR(fit.trainer))
    requeues = isinstance(environment, classes("plugins.environments.SLURMEnvironment")) and environment.auto_requeue
    if not requeues or environment.requeue_signal is None or threading.current_thread() is not threading.main_thread():
        return
    if callable(handler := own_handler(environment.requeue_signal)):
        notice = _Notice(fit, environment.requeue_signal, handler)
        signal.signal(environment.requeue_signal, notice.receive)  # Lightning puts back the first after the fit.
        fit.loop.turns.after_batch = notice.handle_if_received


class _Notice:
    def __init__(self, fit: Fit, number: int, handler: Callable[[int, FrameType | None], object]) -> None:
        self._fit, self._number, self._handler = fit, number, handler
        self._is_pending = False

    def receive(self, number: int, frame: FrameType | None) -> None:
        if self._fit.loop.is_among_batches:
            self._is_pending = True
            return
        # A validation or an epoch's last hooks may take longer than the notice lasts.
        self._fit.accident = "SLURM's signal"
        try:
            self._handler(number, frame)
        finally:
            self._fit.accident = None

    def handle_if_received(self) -> None:
        if self._fit.state.ranks.highest(int(self._is_pending))[0]:
            self._handler(self._number, None)
            self._is_pending = False
