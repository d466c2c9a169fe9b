"""What a sampler remembers from one epoch to the next, read from its attributes.

A sampler's own `state_dict` is no help: it holds a position, which prefetching has moved past the training loop's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from .._format.tree import children, detached_copy, is_flat, leaves
from .._generators import get_state, is_generator, set_state
from .randomness import mix

_DATA = ("dataset", "data_source")


def samplers(dataloader: DataLoader[Any]) -> dict[str, Any]:
    """The loader's sampler and those that it draws from, outermost first, by dotted path."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    queue = deque([("sampler", dataloader.sampler if dataloader.batch_sampler is None else dataloader.batch_sampler)])
    while queue:
        path, sampler = queue.popleft()
        if id(sampler) in seen:
            continue
        seen.add(id(sampler))
        found[path] = sampler
        for name, value in _attributes(sampler, dataloader):
            if _is_sampler(value):
                queue.append((f"{path}.{name}", value))
            elif type(value) in (list, tuple, dict) and value and _is_sampler(next(_items(value))[1]):
                queue.extend((f"{path}.{name}.{key}", item) for key, item in _items(value))
    return found


def generators(dataloader: DataLoader[Any]) -> dict[str, Any]:
    """The generators that the loader and its samplers were given, by dotted path."""
    held = {"generator": dataloader.generator}
    for path, sampler in samplers(dataloader).items():
        for name, value in _attributes(sampler, dataloader):
            held[f"{path}.{name}"] = value
            if isinstance(value, (list, tuple, dict)) and is_generator(next(_items(value), (None, None))[1]):
                held.update((f"{path}.{name}.{key}", item) for key, item in _items(value))
    return {path: value for path, value in held.items() if is_generator(value)}


def generator_states(dataloader: DataLoader[Any]) -> dict[str, Any]:
    return {path: get_state(generator) for path, generator in generators(dataloader).items()}


def restore_generators(dataloader: DataLoader[Any], states: dict[str, Any]) -> None:
    for path, generator in generators(dataloader).items():
        if path in states and type(states[path]) is type(get_state(generator)):
            set_state(generator, states[path])


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return children(container) or iter(())


def _attributes(sampler: Any, dataloader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    for name, value in list(getattr(sampler, "__dict__", {}).items()):
        if name not in _DATA and value is not dataloader.dataset:
            yield name, value


def _is_sampler(value: Any) -> bool:
    duck = hasattr(type(value), "__iter__") and hasattr(value, "__dict__") and not hasattr(type(value), "__getitem__")
    return isinstance(value, Sampler) or (duck and not isinstance(value, Dataset))


class SamplerState:
    """Attributes that still have the value they were built with are the code's to decide. The others are state."""

    def __init__(self, dataloader: DataLoader[Any]) -> None:
        self._dataloader = dataloader
        self._built = {path: (value, detached_copy(value)) for path, _, _, value in self._slots() if _is_plain(value)}
        numbers = [leaf for _, leaf in leaves(generator_states(dataloader))]
        plain = (leaf.tolist() if isinstance(leaf, (torch.Tensor, np.ndarray)) else leaf for leaf in numbers)
        self.origin = mix(torch.initial_seed(), *map(repr, plain))  # Equal on ranks that were seeded alike.

    def _slots(self) -> Iterator[tuple[str, Any, str, Any]]:
        for path, sampler in samplers(self._dataloader).items():
            for name, value in _attributes(sampler, self._dataloader):
                yield f"{path}.{name}", sampler, name, value

    def capture(self) -> dict[str, Any]:
        values, rebound = {}, []
        for path, _, _, value in self._slots():
            original, built = self._built.get(path, (None, None))
            if not (path in self._built and _same(value, built)) and _is_plain(value):
                values[path] = detached_copy(value)
                if value is not original:
                    rebound.append(path)
        return {"generators": generator_states(self._dataloader), "values": values, "rebound": rebound}

    def restore(self, state: dict[str, Any]) -> None:
        restore_generators(self._dataloader, state["generators"])
        owners = samplers(self._dataloader)
        for path, value in ({path: built for path, (_, built) in self._built.items()} | state["values"]).items():
            owner, _, name = path.rpartition(".")
            attributes = getattr(owners.get(owner), "__dict__", {})
            live = attributes.get(name)
            if name in attributes and (_same(live, value) or (path not in state["values"] and not _is_plain(live))):
                continue
            # The user may hold the original too, to edit it in place or to derive its replacements from it.
            original = None if path in state["rebound"] else self._built.get(path, (None,))[0]
            attributes[name] = _refilled(original, detached_copy(value))


def portable(state: dict[str, Any], *, keep_generators: bool, keep_tables: bool) -> dict[str, Any]:
    """The part of a captured state that holds for another rank, or for other data."""
    values = {path: value for path, value in state["values"].items() if keep_tables or is_flat([value])}
    return {**state, "generators": state["generators"] if keep_generators else {}, "values": values}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return is_flat(value) or all(map(_is_plain, value))
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        return _is_plain(list(value)) and _is_plain(list(value.values()))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return not value.dtype.hasobject
    if type(value).__name__ in ("set", "deque"):
        return _is_plain(list(value))
    return is_flat([value]) or (type(value) is torch.Tensor and value.layout == torch.strided)


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        return a.dtype == b.dtype and torch.equal(a, b.to(a.device))
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if children(a) is None or (isinstance(a, list) and is_flat(a) and is_flat(b)):
        return bool(a == b)
    pairs = zip(_items(a), _items(b), strict=True)
    return len(a) == len(b) and all(key == other and _same(x, y) for (key, x), (other, y) in pairs)


def _refilled(original: Any, value: Any) -> Any:
    """`original` with the content of `value` where that can be done, or else `value`."""
    if type(original) is not type(value):
        return value
    if _same(original, value):
        return original
    if isinstance(value, list):
        original[:] = value
    elif isinstance(value, (dict, set)):
        original.clear()
        original.update(value)
    elif isinstance(value, (torch.Tensor, np.ndarray)) and value.shape == original.shape:
        original[...] = value
    else:
        return value
    return original
