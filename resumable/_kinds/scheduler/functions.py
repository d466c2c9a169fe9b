"""Noticing that a scheduler's function has changed. It is code, so the only sign is a rate that it no longer gives."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import count
from types import FunctionType, MethodType
from typing import Any

from torch.optim import lr_scheduler as lr

from ..._compat import optimizers as private
from ..._graph import is_leaf, is_users, reach
from ..._graph.classes import is_in
from ..base import from_torch
from . import nodes


def functions_of(scheduler: Any) -> list[Any]:
    """Those of one scheduler, unless its class computes rates in a way of its own."""
    if not isinstance(scheduler, lr.LRScheduler) or not from_torch(type(scheduler).get_lr):
        return []
    functions = [*getattr(scheduler, "lr_lambdas", ()), getattr(scheduler, private.scale_function.name, None)]
    return [function for function in functions if function is not None]


def reads_state(scheduler: Any, held: Collection[int]) -> bool:
    """Whether a function can see the state, or one of the objects with these ids, which a load has yet to restore."""
    roots = [function for inner in nodes.walk(scheduler) for function in functions_of(inner)]
    seen: dict[int, Any] = {}
    while new := [root for root in roots if id(root) not in seen]:
        seen |= {id(root): root for root in new}
        reached = [value for _, value in reach(dict(zip(map(str, count()), new, strict=False)), [scheduler])]
        if any(id(value) in held or is_in(type(value).__module__, ["resumable"]) for value in reached):
            return True
        roots = [used for value in reached for used in _used_by(value) if not is_leaf(used)]
    return False


def _used_by(value: Any) -> Iterable[Any]:
    """What code can see beside what it holds: a function's globals, and the methods of the user's own classes."""
    if isinstance(value, FunctionType) and is_users(value.__code__):
        return [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
    if isinstance(value, MethodType):
        return [value.__func__]
    is_users_class = isinstance(value, type) and is_users(value)
    return [item for item in vars(value).values() if isinstance(item, FunctionType)] if is_users_class else []
