"""What a dataset holds, at any depth: its transforms, their generators, the datasets that it wraps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from types import MethodType, ModuleType
from typing import Any

import torch
from torch.utils.data import Dataset

from .._generators import is_generator

_SEARCHED_ITEMS = 256  # Of one list or dict: enough for transforms, not for samples. Datasets are not counted.
_SEARCHED_OBJECTS = 20_000
_HOLD_NOTHING = (int, float, str, bytes, type, ModuleType, torch.Tensor)


def holdings(roots: Mapping[str, object], closed: Callable[[object], bool] = lambda _: False) -> dict[str, Any]:
    """The roots and the objects in them by dotted path, nearest first. Those that are `closed` are not looked into."""
    found, queue, seen = dict(roots), deque(roots.items()), set(map(id, roots.values()))
    while queue and len(seen) < _SEARCHED_OBJECTS:
        path, value = queue.popleft()
        for key, item in () if is_generator(value) or closed(value) else _held_by(value):
            if id(item) not in seen and not isinstance(item, _HOLD_NOTHING):
                seen.add(id(item))
                found[f"{path}.{key}"] = item
                queue.append((f"{path}.{key}", item))
    return found


def find_generators(dataset: object, collate_fn: object = None) -> dict[str, Any]:
    """Generators that these hold, such as the `rng` of a transform, by dotted path and nearest first."""
    held = holdings({"dataset": dataset, "collate_fn": collate_fn})
    return {path: value for path, value in held.items() if is_generator(value)}


def _held_by(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, partial):
        return enumerate([value.func, *value.args, *value.keywords.values()])
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    plain = isinstance(value, (list, tuple)) and not isinstance(value, Dataset)  # Which would read its samples.
    items = value.values() if isinstance(value, dict) else value if plain else ()
    limit = None if isinstance(next(iter(items), None), Dataset) else _SEARCHED_ITEMS
    return [*getattr(value, "__dict__", {}).items(), *enumerate(islice(items, limit))]
