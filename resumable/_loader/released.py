"""Going on from the loader state of release 0.2, which is version 1 of that state.

It kept attributes by dotted paths of its own, and seeded a dataset's generators in the order of its own search. A run
from that release goes on bit for bit only if they are seeded in that order still. Nothing here may change.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from .._compat.loaders import is_hub_stream
from .._compat.modules import is_module
from .._format.tree import children, detached_copy, identical, is_flat
from .._generators import get_state, is_generator, set_state
from .._graph.undo import refill

_SEARCHED_ITEMS, _SEARCHED_OBJECTS = 256, 20_000
_HOLD_NOTHING = (int, float, str, bytes, type, ModuleType, torch.Tensor)


def is_released(state: Mapping[str, Any]) -> bool:
    """Of the state of a loader's samplers, or of its stream."""
    return "values" in state


def seeded_generators(dataset: object, collate_fn: object) -> dict[str, Any]:
    """Those that are seeded for each batch, in their order."""
    return _generators(dataset, collate_fn, lambda value: False)


def hashed_generators(dataset: object, collate_fn: object) -> list[Any]:
    """Those whose states went into the digest of a stream's batches, in their order."""

    def is_closed(value: Any) -> bool:
        return is_hub_stream(value) or (is_module(value) and bool(list(value.parameters())))

    found = sorted(_generators(dataset, collate_fn, is_closed).items())
    return [generator for _, generator in found if generator is not torch.default_generator]


def _generators(dataset: object, collate_fn: object, is_closed: Callable[[Any], bool]) -> dict[str, Any]:
    found = {"dataset": dataset, "collate_fn": collate_fn}
    queue, seen = deque(found.items()), set(map(id, found.values()))
    while queue and len(seen) < _SEARCHED_OBJECTS:
        path, value = queue.popleft()
        for key, item in () if is_generator(value) or is_closed(value) else _held_by(value):
            if id(item) not in seen and not isinstance(item, _HOLD_NOTHING):
                seen.add(id(item))
                found[f"{path}.{key}"] = item
                queue.append((f"{path}.{key}", item))
    return {path: value for path, value in found.items() if is_generator(value)}


def _held_by(value: Any) -> list[tuple[object, Any]]:
    if isinstance(value, partial):
        return list(enumerate([value.func, *value.args, *value.keywords.values()]))
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    is_sequence = isinstance(value, (list, tuple)) and not isinstance(value, Dataset)
    items = value.values() if isinstance(value, dict) else value if is_sequence else ()
    limit = None if isinstance(next(iter(items), None), Dataset) else _SEARCHED_ITEMS
    return [*getattr(value, "__dict__", {}).items(), *enumerate(islice(items, limit))]


def find(roots: Mapping[str, Any], path: str) -> Any:
    """None if nothing is there. In a sampler the items of a dict go by key, and elsewhere by position."""
    root, *keys = path.split(".")
    value = roots.get(root)
    for key in keys:
        by_key = children(value) if root == "sampler" and isinstance(value, (dict, list, tuple)) else None
        value = next((item for label, item in by_key or _held_by(value) if str(label) == key), None)
    return value


def _slot(roots: Mapping[str, Any], path: str) -> tuple[dict[str, Any], str]:
    holder, _, name = path.rpartition(".")
    attributes = getattr(find(roots, holder), "__dict__", {})
    return attributes if type(attributes) is dict else {}, name


def restore(roots: Mapping[str, Any], state: Mapping[str, Any], *, generators: bool, tables: bool) -> None:
    """Into objects that are as they were built."""
    for path, order in state.get("orders", {}).items() if tables else ():  # First, as other paths lead through lists.
        attributes, name = _slot(roots, path)
        if isinstance(items := attributes.get(name), list) and len(items) == order["length"]:
            _assign(attributes, name, [items[place] for place in order["places"].tolist()], order["rebound"])
    for path, counts in state.get("counts", {}).items():  # Of a stream's helpers.
        for name, count in counts.items():
            _slot(roots, f"{path}.{name}")[0][name] = count
    for path, value in state["values"].items():
        if tables or is_flat([value]):
            _assign(*_slot(roots, path), detached_copy(value), path in state["rebound"])
    restore_generators(roots, state["generators"] if generators else {})


def restore_generators(roots: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for path, state in states.items():
        if (generator := find(roots, path)) is None:  # It is made on first use.
            attributes, name = _slot(roots, path)
            generator = attributes[name] = _generator_for(state)
        if is_generator(generator) and type(state) is type(get_state(generator)):
            set_state(generator, state)


def _assign(attributes: dict[str, Any], name: str, value: Any, was_rebound: bool) -> None:
    live = attributes.get(name)
    if name in attributes and type(live) is type(value) and identical(live, value):
        return
    fits = not was_rebound and type(live) is type(value)
    if fits and isinstance(value, (list, dict, set, deque)):
        refill(live, value)
    elif fits and isinstance(value, (torch.Tensor, np.ndarray)) and value.shape == live.shape:  # type: ignore[union-attr]
        live[...] = value  # type: ignore[index]
    else:
        attributes[name] = value


def _generator_for(state: Any) -> Any:
    if not isinstance(state, Mapping):
        return torch.Generator() if isinstance(state, torch.Tensor) else random.Random()
    kinds = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
    bits = {kind.__name__: kind for kind in kinds}[state["bit_generator"]]()
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


def lost(state: Mapping[str, Any]) -> dict[str, str]:
    return dict.fromkeys(state.get("unsaved", ()), "an iterator or a large array")


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """A whole loader state of version 1, with the keys that version 2 has added."""
    late = dict.fromkeys(state.get("late_generators", ()), "is a generator that is created on first use")
    return {
        **dict.fromkeys(("global_batch", "turn_size", "shuffle", "data", "seeded", "last_indices", "workers")),
        **{"accumulation": 1, "bare_workers": False, "sees_all": None, "uncopied": [], "in_workers": late},
        **{"first_version": 1, "obstacles": {}},
        **state,
    }
