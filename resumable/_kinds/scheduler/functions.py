"""Noticing that a scheduler's function has changed. It is code, so the only sign is a rate that it no longer gives."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from inspect import getattr_static
from types import FunctionType, MethodType
from typing import Any

from torch.optim import lr_scheduler as lr

from ..._compat import optimizers as private
from ..base import from_torch
from . import nodes

_MAX_HOPS = 7


def functions_of(scheduler: Any) -> list[Any]:
    """Those of one scheduler, unless its class computes rates in a way of its own."""
    if not isinstance(scheduler, lr.LRScheduler) or not from_torch(type(scheduler).get_lr):
        return []
    functions = [*getattr(scheduler, "lr_lambdas", ()), getattr(scheduler, private.scale_function.name, None)]
    return [function for function in functions if function is not None]


def reads_state(scheduler: Any, held: Collection[int]) -> bool:
    """Whether a function can see one of the objects with these ids, which a load has yet to restore."""
    frontier = [function for inner in nodes.walk(scheduler) for function in functions_of(inner)]
    # The attributes that the code seen so far mentions, and those that lead from a state to its table of values.
    names = {"__call__", "_engine", "registry", "values"}
    for _ in range(_MAX_HOPS):
        names.update(name for value in frontier if isinstance(value, FunctionType) for name in value.__code__.co_names)
        frontier = list({id(item): item for value in frontier for item in _visible(value, names)}.values())
        if any(id(item) in held for item in frontier):
            return True
    return False


def _visible(value: Any, names: Collection[str]) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                yield cell.cell_contents
        yield from (value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__)
        yield from value.__defaults__ or ()
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif not from_torch(type(value)) and type(value).__module__ != "builtins":
        found = [getattr_static(value, name, None) for name in names]
        code = [item.fget if isinstance(item, property) else item for item in found]
        yield from (item for item in code if item is not None)
        if any(isinstance(item, FunctionType) for item in code):
            yield value  # Again, for the attributes that its methods mention.
