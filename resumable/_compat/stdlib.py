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
EXIT_HOOKS = Private("threading", "_threading_atexits")
FINALIZE = Private("multiprocessing", "Finalize")


def before_executors_stop(call: Callable[[], object]) -> None:
    """Call this at exit, at the last moment at which thread pools take work. `atexit` comes after that."""
    import concurrent.futures.thread  # This import registers the pools' hook.

    hooks = EXIT_HOOKS(threading)
    earlier = hooks[:]
    with suppress(RuntimeError):  # The interpreter is exiting already.
        REGISTER_ATEXIT(threading)(call)
        # They run last to first. One that was registered since may be what `call` waits for.
        pools = (index for index, hook in enumerate(earlier) if _module_of(hook) == concurrent.futures.thread.__name__)
        hooks.insert(next(pools, len(earlier) - 1) + 1, hooks.pop())


def _module_of(hook: Any) -> str | None:
    """The function is inside a partial, or from Python 3.13 on inside a closure."""
    inner = [getattr(hook, "func", None), *(cell.cell_contents for cell in getattr(hook, "__closure__", None) or ())]
    return next((function.__module__ for function in inner if callable(function)), None)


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
