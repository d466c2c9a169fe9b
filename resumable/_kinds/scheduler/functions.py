"""Noticing that a scheduler's function has changed. It is code, so the only sign is a rate that it no longer gives.

A rate that was edited by hand under `MultiplicativeLR` looks the same. A function that reads the state's own entries
keeps the saved rate, unless the code is preferred.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from types import FunctionType, MethodType
from typing import Any

from torch.optim import lr_scheduler as lr

from ..._compat import optimizers as private
from ..._graph import is_leaf, is_users, reach
from ..._graph.classes import is_in
from ..base import from_torch
from . import nodes

_WORDS, _CLASS = re.compile(r"[^\W\d]\w*"), re.compile(r"<.*?>")


def functions_of(scheduler: Any) -> list[Any]:
    """Those of one scheduler, unless its class computes rates in a way of its own."""
    if not isinstance(scheduler, lr.LRScheduler) or not from_torch(type(scheduler).get_lr):
        return []
    functions = [*getattr(scheduler, "lr_lambdas", ()), getattr(scheduler, private.scale_function.name, None)]
    return [function for function in functions if function is not None]


def reads_state(scheduler: Any, held: Collection[int]) -> bool:
    """Whether a function names its way to the state, or to an object with one of these ids, yet to be restored."""
    roots = list({id(each): each for inner in nodes.walk(scheduler) for each in functions_of(inner)}.values())
    words, size = {"__call__"}, 0
    while size < (size := len(roots) + len(words)):
        reached = reach({str(position): root for position, root in enumerate(roots)}, closed=[scheduler])
        named = [value for name, value in reached if words.issuperset(_WORDS.findall(_CLASS.sub("", name)))]
        if any(id(value) in held or is_in(type(value).__module__, ["resumable"]) for value in named):
            return True
        for function in (value for value in named if isinstance(value, FunctionType)):
            words.update(function.__code__.co_names, function.__code__.co_freevars)
        used = (item for value in named for item in _used_by(value, words) if not is_leaf(item))
        roots = list({id(root): root for root in (*roots, *used)}.values())
    return False


def _used_by(value: Any, words: Collection[str]) -> Iterable[Any]:
    """What code can name beside what it holds: a function's globals, and the methods of the user's own classes."""
    if isinstance(value, FunctionType):
        return [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
    if isinstance(value, MethodType):
        return [value.__func__]
    members = vars(value).items() if isinstance(value, type) and is_users(value) else ()
    return [getattr(member, "fget", member) for name, member in members if name in words]
