"""Private names behind data workers and their processes."""

from __future__ import annotations

import functools
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import get_start_method
from multiprocessing.process import BaseProcess
from typing import Any
from weakref import WeakSet

from . import Private

TARGET = Private("multiprocessing", "_target")
START_METHOD = Private("multiprocessing", "_start_method")
FORK_SERVER = Private("multiprocessing", "_forkserver")
PRELOADED = Private("multiprocessing", "_preload_modules")
# The function that torch's data workers run. Those of torchdata run one of the same name.
WORKER_LOOP = Private("torch", "_worker_loop")
POPEN = Private("multiprocessing", "_popen")  # What polls and signals a started process, also at exit.
_ITERATOR_CLASS = Private("torch", "_BaseDataLoaderIter")
_WORKERS = Private("torch", "_workers")
_TASK_QUEUES = Private("torch", "_index_queues")
_IS_SHUT_DOWN = Private("torch", "_shutdown")
_WATCHDOG = Private("torch", "ManagerWatchdog")

shielded: WeakSet[BaseProcess] = WeakSet()  # The workers that outlast a signal to the whole job.


def is_data_worker(process: BaseProcess) -> bool:
    from torch.utils.data._utils import worker

    return getattr(TARGET(process), "__name__", None) == WORKER_LOOP(worker).__name__


def start_method_of(process: BaseProcess) -> str:
    return START_METHOD(process) or get_start_method()


def task_queues() -> Iterator[tuple[BaseProcess, Any]]:
    """Each worker of a loader that is in use, with the queue that it reads. Nothing lists them, so this is slow."""
    from torch.utils.data import dataloader

    cls = _ITERATOR_CLASS(dataloader)
    for iterator in [found for found in gc.get_objects() if cls in type(found).__mro__]:
        if _WORKERS.name in vars(iterator) and not _IS_SHUT_DOWN(iterator):
            yield from zip(_WORKERS(iterator), _TASK_QUEUES(iterator), strict=False)


def outlive_parent() -> None:
    """In a worker, which would otherwise end with the fork server that has started it."""
    from torch.utils.data._utils import worker

    _WATCHDOG(worker).is_alive = lambda _: True


@contextmanager
def starting_apart(process: BaseProcess) -> Iterator[None]:
    """For a start under another signal mask, which the helpers of `multiprocessing` must neither keep nor undo.

    A fork server passes its own mask on, and its death ends its children. So these processes get a server of their own.
    """
    from multiprocessing import forkserver, resource_tracker

    method = start_method_of(process)
    shielded.add(process)
    if method != "fork":
        resource_tracker.ensure_running()  # Launching it unblocks SIGINT and SIGTERM.
    connect = forkserver.connect_to_new_process
    try:
        if method == "forkserver":
            forkserver.connect_to_new_process = _own_fork_server(os.getpid()).connect_to_new_process
        yield
    finally:
        forkserver.connect_to_new_process = connect


@functools.cache
def _own_fork_server(pid: int) -> Any:
    from multiprocessing import forkserver

    server = forkserver.ForkServer()
    server.set_forkserver_preload(PRELOADED(FORK_SERVER(forkserver)))
    return server
