"""The attributes that the installed signal handlers assign."""

from __future__ import annotations

import inspect
import signal
from collections.abc import Iterator
from functools import partial
from typing import Any

from .assignments import assignments, code_of


def signal_flags() -> Iterator[tuple[Any, str]]:
    """Each as its owner and its name."""
    for installed in map(signal.getsignal, signal.valid_signals()):
        for handler in getattr(installed, "signal_handlers", [installed]):  # Lightning chains the user's to its own.
            function, given = (handler.func, handler.args) if isinstance(handler, partial) else (handler, ())
            if inspect.isfunction(function) or inspect.ismethod(function):
                for owner in (*given, *_objects_of(function)):
                    if hasattr(owner, "__dict__") and not inspect.ismodule(owner):
                        yield from ((owner, name) for name in _assigned(function, owner) if hasattr(owner, name))


def _objects_of(function: Any) -> list[Any]:
    try:
        variables = inspect.getclosurevars(function)
    except (TypeError, ValueError):  # A method of something else than a function, or a variable that is unbound.
        return []
    return [getattr(function, "__self__", None), *variables.nonlocals.values(), *variables.globals.values()]


def _assigned(handler: Any, owner: object) -> set[str]:
    """By the handler, and by the owner's methods that it calls."""
    functions, names = [handler], set[str]()
    for function in functions:
        if (code := code_of(function)) is not None:
            names.update(each.attribute for each in assignments(function))
            if "setattr" in code.co_names:
                names.update(constant for constant in code.co_consts if isinstance(constant, str))
            called = (inspect.getattr_static(owner, name, None) for name in code.co_names)
            functions += [method for method in called if inspect.isfunction(method) and method not in functions]
    return names
