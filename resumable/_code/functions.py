"""The functions that a module or a class defines."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from .interpreter import assigned_attributes

CACHED_FUNCTION = type(functools.lru_cache(id))
BUILDING = ("__init__", "__post_init__", "__new__", "__setstate__", "<module>")


def codes_of(namespace: dict[str, Any]) -> Iterator[CodeType]:
    """Of the functions and methods that have this namespace for their globals, whichever cell defined them."""
    functions = functions_of(namespace.values(), namespace.get("__name__"))
    return (function.__code__ for function in functions if function.__globals__ is namespace)


def functions_of(values: Iterable[Any], module: str | None = None) -> Iterator[FunctionType]:
    """Those among the values, behind their decorators, and in the classes that `module` defines, or else in any."""
    pending, seen = list(values), set()
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is FunctionType:
            yield value
            pending.append(vars(value).get("__wrapped__"))
        elif type(value) is CACHED_FUNCTION:
            pending.append(vars(value).get("__wrapped__"))
        elif issubclass(type(value), type) and module in (None, value.__module__):
            pending += vars(value).values()
        elif type(value) in (staticmethod, classmethod, MethodType):
            pending.append(value.__func__)
        elif type(value) is property:
            pending += (value.fget, value.fset)


def changing_methods(classes: Iterable[type]) -> Iterator[str]:
    """Those that assign an attribute, once the object is built."""
    running = (it for it in functions_of(classes) if it.__name__ not in BUILDING)
    return (it.__name__ for it in running if assigned_attributes(it.__code__))
