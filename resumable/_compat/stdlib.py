"""Private names of Python's standard library: its exit hooks, and its unpickler."""

from __future__ import annotations

import multiprocessing.util
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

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


# Only the unpickler that is written in Python lets a subclass replace opcodes.
_UNPICKLER = Private("pickle", "_Unpickler")
_OPCODES = Private("pickle", "dispatch")
_DECODE_STRING = Private("pickle", "_decode_string")
_INSTANTIATE = Private("pickle", "_instantiate")
_GET_EXTENSION = Private("pickle", "get_extension")
STACK = Private("pickle", "stack")
POP_MARK = Private("pickle", "pop_mark")
READ = Private("pickle", "read")


def stock_opcodes() -> dict[int, Any]:
    """By opcode, the function that carries it out on an unpickler."""
    return _OPCODES(_UNPICKLER(pickle))


def unpickler(file: Any, *, opcodes: Any, decode_string: Any, instantiate: Any, get_extension: Any) -> Any:
    """An unpickler that uses these in the place of its own table and methods."""
    made = _UNPICKLER(pickle)(file)
    _OPCODES.set(made, opcodes)
    _DECODE_STRING.set(made, decode_string)
    _INSTANTIATE.set(made, instantiate)
    _GET_EXTENSION.set(made, get_extension)
    return made
