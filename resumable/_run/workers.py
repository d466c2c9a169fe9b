"""Shielding the data workers that are older than a `Run`, so that they too outlast a signal to the whole job.

A worker reads nothing but its queue of tasks. So it is sent a message whose unpickling shields it, and which then looks
like an empty queue. No batch and no draw changes. It still ends when the trainer terminates it, or is gone.

Entering a `Run` waits up to ten seconds for older workers to finish the batches that they are prefetching.
"""

from __future__ import annotations

import multiprocessing
import os
import queue
import signal
import threading
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, NoReturn

from .._compat.workers import POPEN, outlive_parent, shielded, start_method_of, task_queues

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    import psutil

PATIENCE = 10.0  # Seconds to wait for workers that are still making their prefetched batches. They are shielded later.


def shield_older_workers() -> None:
    exposed = {child for child in multiprocessing.active_children() if child.daemon and child not in shielded}
    if not exposed or os.name != "posix":
        return
    from multiprocessing.connection import wait

    lifelines = {worker: _send_shield(worker, tasks) for worker, tasks in task_queues() if worker in exposed}
    deadline = time.monotonic() + PATIENCE
    for worker, lifeline in lifelines.items():
        wait([lifeline, worker.sentinel], max(0, deadline - time.monotonic()))


def _send_shield(worker: BaseProcess, tasks: Any) -> Connection:
    """Returns a pipe, on which the worker answers once it is shielded, and is told to end."""
    lifeline, workers_end = multiprocessing.Pipe()
    popen = POPEN(worker)
    send_sigterm = popen.terminate

    def terminate() -> None:
        with suppress(OSError):
            lifeline.send(None)
        send_sigterm()  # It may not have come to the message yet.

    popen.terminate = terminate
    if start_method_of(worker) == "forkserver":
        _poll_without_server(popen)
    shielded.add(worker)
    tasks.put(_Message(workers_end))
    return lifeline


def _poll_without_server(popen: Any) -> None:
    """The fork server dies of the signal, and `multiprocessing` then takes its children for dead."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        process, ask_server = psutil.Process(popen.pid), popen.poll
        popen.poll = lambda flag=os.WNOHANG: None if flag == os.WNOHANG and is_running(process) else ask_server(flag)


def is_running(process: psutil.Process) -> bool:
    import psutil

    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


class _Message:
    def __init__(self, lifeline: Connection) -> None:
        self._lifeline = lifeline

    def __reduce__(self) -> tuple[Any, ...]:
        return _shield_this_worker, (self._lifeline,)


def _shield_this_worker(lifeline: Connection) -> NoReturn:
    """Its other threads are running already, so the signals cannot be blocked. They are caught instead."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    outlive_parent()
    threading.Thread(target=_end_when_told, args=(lifeline,), name="resumable-lifeline", daemon=True).start()
    with suppress(OSError):
        lifeline.send(None)
    raise queue.Empty


def _end_when_told(lifeline: Connection) -> None:
    """Or when the trainer is gone. Its later children hold copies of its pipes, so those need not close then."""
    import psutil

    parent = multiprocessing.parent_process()
    assert parent is not None
    with suppress(psutil.NoSuchProcess):
        trainer = psutil.Process(parent.pid)
        while is_running(trainer) and not lifeline.poll(1):
            pass
    os._exit(0)
