"""Private names behind the start of a data worker."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from . import Private

TARGET = Private("multiprocessing", "_target")
START_METHOD = Private("multiprocessing", "_start_method")
FORK_SERVER = Private("multiprocessing", "_forkserver")
PRELOADED = Private("multiprocessing", "_preload_modules")
# The function that torch's data workers run. Those of torchdata run one of the same name.
WORKER_LOOP = Private("torch", "_worker_loop")


def is_data_worker(process: BaseProcess) -> bool:
    from torch.utils.data._utils import worker

    return getattr(TARGET(process), "__name__", None) == WORKER_LOOP(worker).__name__


@contextmanager
def starting_apart(process: BaseProcess) -> Iterator[None]:
    """For a start under another signal mask, which the helpers of `multiprocessing` must neither keep nor undo.

    A fork server passes its own mask on, and its death ends its children. So these processes get a server of their own.
    """
    from multiprocessing import forkserver, get_start_method, resource_tracker

    method = START_METHOD(process) or get_start_method()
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
