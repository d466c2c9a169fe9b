"""Python's ways to run code as a process ends."""

import multiprocessing.util
import threading
from collections.abc import Callable
from contextlib import suppress

from . import Private

REGISTER_ATEXIT = Private("threading", "_register_atexit")
FINALIZE = Private("multiprocessing", "Finalize")


def before_executors_stop(call: Callable[[], object]) -> None:
    """Call this at exit while thread pools still take work. `atexit` comes after they have been shut down."""
    import concurrent.futures.thread  # noqa: F401 - hooks run last to first, and this import registers the pools'.

    with suppress(RuntimeError):  # The interpreter is exiting already.
        REGISTER_ATEXIT(threading)(call)


def when_gone(owner: object, call: Callable[[], object]) -> None:
    """Call this when `owner` is collected or the process ends. `weakref.finalize` misses a child process's end."""
    FINALIZE(multiprocessing.util)(owner, call, exitpriority=0)
