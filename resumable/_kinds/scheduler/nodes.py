"""A scheduler and those nested in it as plain data, and back."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ..._compat import optimizers as private
from ..._errors import user_code
from ..._format.tree import as_builtin, children, detached_copy, map_children
from ..base import from_torch, is_stateful
from ..optimizer.parts import is_code, is_optimizer
from .merge import Node

TRANSIENT = private.TRANSIENT | {"verbose", "scale_fn"}
_CALLABLES = ("lr_lambdas", private.scale_function.name)  # State dicts hold the attributes of these, or None.


def is_scheduler(value: object) -> bool:
    if isinstance(value, LRScheduler):
        return True
    named_so = any("sched" in cls.__name__.lower() or cls.__name__.endswith("LR") for cls in type(value).__mro__)
    if not named_so or not is_stateful(value) or is_optimizer(value):
        return False
    return is_optimizer(getattr(value, "optimizer", None))


def nested(scheduler: object) -> dict[str, list[Any]]:
    found = {}
    for attribute, value in vars(scheduler).items():
        items = list(value) if isinstance(value, (list, tuple)) else [value]
        if items and all(map(is_scheduler, items)):
            found[attribute] = items
    return found


def walk(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for items in nested(scheduler).values():
        for child in items:
            yield from walk(child)


def _is_link(value: object) -> bool:
    """Code, and references to other live objects. They stay as the code made them."""
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_is_link, value))
    return is_code(value) or is_optimizer(value) or is_scheduler(value)


def _data(value: Any) -> Any:
    value = as_builtin(value)
    if isinstance(value, dict):
        value = copy.copy(value)
        for key in [key for key, item in value.items() if _is_link(item)]:
            del value[key]
    return value if children(value) is None else map_children(value, lambda _, item: _data(item))


def to_node(scheduler: Any) -> Node:
    """Beyond what is saved, the node says whether the class is torch's, and which keys are its arguments."""
    inner = nested(scheduler)
    state = _data({k: v for k, v in scheduler.state_dict().items() if k not in inner and k not in TRANSIENT})
    builtin = from_torch(type(scheduler))
    arguments = set(state) if builtin else {name for cls in type(scheduler).__mro__ for name in _parameters(cls)}
    return {
        "type": type(scheduler).__name__,
        "state": without_empty_callables(detached_copy(state)),
        "children": {attribute: [to_node(child) for child in items] for attribute, items in inner.items()},
        "builtin": builtin,
        "arguments": arguments,
    }


def stored_attributes(scheduler: Any) -> Iterator[tuple[object, list[str]]]:
    """Of one scheduler, and of the objects that it calls as its functions: those that its state dict holds as data."""
    state, attributes = scheduler.state_dict(), getattr(scheduler, "__dict__", {})
    names = (name for name in attributes if name in state and name not in _CALLABLES)
    yield scheduler, [*TRANSIENT, *(name for name in names if not _is_link(attributes[name]))]
    for name in state.keys() & _CALLABLES:
        held = attributes.get(name)
        for function in held if isinstance(held, list) else [held]:
            if not is_code(function):
                yield function, [key for key, item in getattr(function, "__dict__", {}).items() if not _is_link(item)]


def _parameters(cls: type) -> list[str]:
    constructor = vars(cls).get("__init__")
    return list(inspect.signature(constructor).parameters) if inspect.isfunction(constructor) else []


def without_empty_callables(state: dict[str, Any]) -> dict[str, Any]:
    """A function is saved as None and a partial as {}, and neither says anything."""
    for key in state.keys() & _CALLABLES:
        state[key] = [item or None for item in state[key]] if isinstance(state[key], list) else state[key] or None
    return state


def as_saved(node: Node) -> Node:
    inner = {attribute: [as_saved(child) for child in nodes] for attribute, nodes in node["children"].items()}
    return {"type": node["type"], "state": node["state"], "children": inner}


def restore(scheduler: Any, node: Node) -> None:
    """Through the scheduler's own `load_state_dict`, with its links as they are."""
    for attribute, items in nested(scheduler).items():
        for child, child_node in zip(items, node["children"][attribute], strict=True):
            restore(child, child_node)
    state = scheduler.state_dict()
    for key, value in detached_copy(node["state"]).items():
        state[key] = _placed(value, state.get(key))
    if private.scale_function.name in state and getattr(scheduler, private.scale_function.name, None) is None:
        state[private.scale_function.name] = None
    with user_code():
        scheduler.load_state_dict(state)


def _placed(value: Any, live: Any) -> Any:
    """A saved value, with the live one's links and on its device."""
    if isinstance(value, Tensor) and isinstance(live, Tensor):
        return value.to(live.device)
    if type(value) is dict and isinstance(live, dict):
        return {
            **{k: v for k, v in live.items() if _is_link(v)},
            **{k: _placed(v, live.get(k)) for k, v in value.items()},
        }
    if type(value) is list and isinstance(live, list) and len(value) == len(live):
        return list(map(_placed, value, live))
    return value
