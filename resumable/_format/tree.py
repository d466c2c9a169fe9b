"""Nested plain data: walking it, copying it and comparing it."""

from __future__ import annotations

import copy
import enum
import marshal
import pathlib
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .._compat.sets import make_set
from .._secrets import hide, holds_secrets
from .tensors import local_part

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN = _ATOMS | {dict, list, tuple}
_BULK_ITEMS, _BULK_DEPTH = 64, 8
ABSENT: Any = object()  # What `aligned` gives for the side that lacks a key.


class Record(dict[Any, Any]):
    """An instance of a class that is not at hand, as inert data: its fields, and the name of its class."""

    def __init__(self, type_name: str = "", fields: Any = (), *, inert: bool = True) -> None:
        super().__init__(fields)
        self.type_name = type_name
        self.inert = inert  # False for one made from a live instance, which a load turns back into one.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self:
            raise AttributeError(name)
        return self[name]

    def __hash__(self) -> int:  # type: ignore[override]
        """An enum member or a named tuple may have been a key."""
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"<{self.type_name} {super().__repr__()}>"


@dataclass(frozen=True)
class ParameterName:
    """Stands for a parameter where an optimizer's state refers to one."""

    name: str


def type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def children(value: Any) -> Iterator[tuple[Any, Any]] | None:
    """The keys and items of a container, or None for a leaf."""
    if isinstance(value, dict):
        return iter(value.items())
    if isinstance(value, (list, tuple, deque)) and not isinstance(value, torch.Size):
        return enumerate(value)
    if isinstance(value, (Namespace, SimpleNamespace)):
        return iter(vars(value).items())
    return None


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every leaf, with the keys that lead to it."""
    items = children(tree)
    if items is None:
        yield path, tree
        return
    for key, item in items:
        yield from leaves(item, (*path, key))


def containers_and_leaves(tree: Any) -> Iterator[Any]:
    """Each once, so a tree that holds itself ends too. Bulk is not looked into."""
    queue, seen = [tree], {id(tree)}
    for part in queue:
        yield part
        new = {id(item): item for _, item in (() if is_bulk(part) else children(part) or ()) if id(item) not in seen}
        seen.update(new)
        queue += new.values()


def is_flat(items: Any) -> bool:
    """Whether a sequence holds only immutable scalars. Far quicker than a walk over a long history."""
    return _ATOMS.issuperset(map(type, items))


def is_bulk(value: Any) -> bool:
    """Whether this is a flat list, or a long dict, list or tuple with only those and scalars in it, at any depth.

    A walk that looks for tensors or objects can pass over it. This check goes level by level, which is far quicker.
    """
    if type(value) not in (dict, list, tuple) or len(value) < _BULK_ITEMS:
        return type(value) is list and is_flat(value)
    *_, deepest = (types for _, types in _levels(value))
    return deepest <= _ATOMS


def texts_in_bulk(bulk: Any) -> set[str]:
    """Its keys too."""
    return {item for items, types in _levels(bulk) if str in types for item in items if type(item) is str}


def _levels(container: Any) -> Iterator[tuple[list[Any], set[type]]]:
    """The items at each depth and their types, down to scalars or to the first that is not plain."""
    level: Collection[Any] = [container]
    for _ in range(_BULK_DEPTH):
        dict_values = (some.values() for some in level if type(some) is dict)
        items = list(chain.from_iterable(chain(level, dict_values)))
        yield items, (types := set(map(type, items)))
        if types <= _ATOMS or not types <= _PLAIN:
            return
        level = {id(item): item for item in items if type(item) not in _ATOMS}.values()


def map_children(container: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """A container of the same type in which each item is `convert(key, item)`."""
    if isinstance(container, dict):
        result = copy.copy(container)
        for key, item in container.items():
            result[key] = convert(key, item)
        return result
    if isinstance(container, (Namespace, SimpleNamespace)):
        space = type(container).__new__(type(container))
        vars(space).update(map_children(vars(container), convert))
        return space
    items = [convert(index, item) for index, item in enumerate(container)]
    if isinstance(container, deque):
        return deque(items, container.maxlen)
    return tuple.__new__(type(container), items) if isinstance(container, tuple) else items


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy that shares nothing mutable, in which each leaf but the plain scalars has gone through `convert`."""
    if type(tree) in _ATOMS:
        return tree
    if type(tree) in (list, dict) and is_flat(tree if type(tree) is list else tree.values()):
        return tree.copy()
    if is_bulk(tree):
        return marshal.loads(marshal.dumps(tree, 2))  # A deep copy in C. Version 2 shares nothing within it.
    if children(tree) is not None:
        return map_children(tree, lambda _, item: map_leaves(item, convert))
    if type(tree) is set:
        return convert(make_set(set, tree))
    return convert(copy.copy(tree) if isinstance(tree, (set, bytearray, np.ndarray)) else tree)


def as_builtin(value: Any) -> Any:
    """A setting from a configuration library, such as Hydra's list or ruamel's float, as the type that it imitates."""
    if type(value) in _ATOMS or isinstance(value, (enum.Enum, np.generic, Record)) or hasattr(value, "_fields"):
        return value
    if type(value).__module__.partition(".")[0] in ("builtins", "collections", "torch"):
        return value
    imitated: dict[type, Any] = {int: int, float: float, str: str, Mapping: dict, Sequence: list}
    for abstract, builtin in imitated.items():
        if isinstance(value, abstract):
            return builtin(value)
    return value


def detached_copy(tree: Any) -> Any:
    """A copy with its own containers and tensors. Other objects are shared."""
    return map_leaves(tree, lambda leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf)


def without_secrets(tree: Any, names: tuple[Any, ...] = ()) -> Any:
    """A copy with passwords, tokens and keys hidden. `names` are the keys that lead to the tree."""
    if isinstance(tree, (set, frozenset)):
        return type(tree)(without_secrets(item, names) for item in tree)
    if isinstance(tree, pathlib.PurePath):
        return tree if hide(str(tree), names) == str(tree) else hide(str(tree), names)
    if children(tree) is None:
        return hide(tree, names)
    if type(tree) is list and len(tree) > _BULK_ITEMS and set(map(type, tree)) <= {bool, int, float}:
        return tree.copy()
    made = map_children(tree, lambda key, item: without_secrets(item, (*names, item_name(tree, key))))
    for key in [key for key in made if isinstance(key, str) and hide(key) != key] if isinstance(made, dict) else ():
        made[hide(key)] = made.pop(key)
    return made


def item_name(container: Any, key: Any) -> Any:
    """Its key, except where the word before names an item: in a command line, or in a pair such as an HTTP header."""
    before = container[key - 1] if isinstance(container, (list, tuple)) and type(key) is int and key else None
    if not isinstance(before, str) or "=" in before:
        return key
    is_secrets_name = len(container) == 2 and " " not in before and holds_secrets(before)
    return before if before.startswith("--") or is_secrets_name else key


def aligned(
    a: Any, b: Any, items: Callable[[Any, Any], tuple[Mapping[Any, Any], Mapping[Any, Any]] | None]
) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    """Two trees side by side: each path, with both values. `items` opens two values, or leaves them whole with None."""
    opened = None if a is ABSENT or b is ABSENT else items(a, b)
    if opened is None:
        yield (), a, b
        return
    left, right = opened
    for key in {**left, **right}:
        for path, *values in aligned(left.get(key, ABSENT), right.get(key, ABSENT), items):
            yield (key, *path), values[0], values[1]


def equivalent(a: Any, b: Any) -> bool:
    """Whether two settings mean the same: NaN equals NaN, a list its tuple, and a scalar tensor its number."""
    if isinstance(b, torch.Tensor) and not isinstance(a, torch.Tensor):
        a, b = b, a
    if isinstance(a, torch.Tensor) and isinstance(b, (int, float)) and a.numel() == 1 and not a.is_meta:
        return bool(a == b)  # At the tensor's precision.
    a, b = (x.tolist() if isinstance(x, (torch.Tensor, np.ndarray, np.generic)) else x for x in (a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equivalent(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple, deque)) and isinstance(b, (list, tuple, deque)):
        return len(a) == len(b) and all(map(equivalent, a, b))
    return bool(a == b or (a != a and b != b))


def identical(a: Any, b: Any) -> bool:
    """Whether two values are the same bit for bit, wherever their tensors are."""
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if (a.shape, a.dtype, a.is_meta) != (b.shape, b.dtype, b.is_meta):
            return False
        return a.is_meta or torch.equal(_bits(a), _bits(b))
    if isinstance(a, (np.ndarray, np.generic)) and isinstance(b, (np.ndarray, np.generic)):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    left, right = children(a), children(b)
    if left is None or right is None:
        return type(a) is type(b) and bool(a == b or (a != a and b != b))
    mine, theirs = dict(left), dict(right)
    return mine.keys() == theirs.keys() and all(identical(item, theirs[key]) for key, item in mine.items())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    local = local_part(tensor)[0]
    dense = local.int_repr() if local.is_quantized else local.to_dense()
    return torch.empty(dense.numel(), dtype=dense.dtype, device="cpu").copy_(dense.reshape(-1)).view(torch.uint8)
