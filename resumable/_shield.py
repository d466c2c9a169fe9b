"""Keeping data workers alive through a signal to the whole job, so that the trainer can finish its step and save.

Schedulers and terminals signal every process of a job. A shielded worker has those signals blocked from its start, in
all its threads. It still ends when the trainer terminates it, or is gone.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from ._compat.workers import TARGET, is_data_worker, starting_apart

_NAMES = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
_CAN_TELL_SENDER = hasattr(signal, "sigtimedwait")  # Without that, SIGTERM may be the trainer's and has to work.
_BLOCKED = {getattr(signal, name) for name in _NAMES[0 if _CAN_TELL_SENDER else 1 :] if hasattr(signal, name)}
_shields: weakref.WeakSet[Shield] = weakref.WeakSet()


class Shield:
    """While one is up, it covers every data worker that starts, whichever loader starts it and by whichever method."""

    def put_up(self) -> None:
        if hasattr(signal, "pthread_sigmask"):
            _wrap_process_start()
            _shields.add(self)

    def take_down(self) -> None:
        _shields.discard(self)


@contextmanager
def shielded_workers() -> Iterator[None]:
    shield = Shield()
    try:
        shield.put_up()
        yield
    finally:
        shield.take_down()


@functools.cache
def _wrap_process_start() -> None:
    """A `DataLoader` has no hook that comes before its workers start. Other processes start as they did."""
    start = BaseProcess.start

    @functools.wraps(start)
    def start_shielded(process: BaseProcess) -> None:
        if not _shields or not is_data_worker(process):
            return start(process)
        TARGET.set(process, functools.partial(_work, TARGET(process)))
        with starting_apart(process), _blocked():  # A child inherits the mask, also through exec.
            return start(process)

    BaseProcess.start = start_shielded  # type: ignore[method-assign,assignment]


@contextmanager
def _blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _work(worker_loop: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    if _CAN_TELL_SENDER:
        threading.Thread(target=_end_with_trainer, name="resumable-signals", daemon=True).start()
    worker_loop(*args, **kwargs)


def _end_with_trainer() -> None:
    trainer, parent = multiprocessing.parent_process(), os.getppid()  # They differ under a fork server.
    assert trainer is not None
    while trainer.is_alive() and os.getppid() == parent:
        received = signal.sigtimedwait(_BLOCKED, 1)
        if received is not None and (received.si_signo, received.si_pid) == (signal.SIGTERM, trainer.pid):
            break
    os._exit(0)
