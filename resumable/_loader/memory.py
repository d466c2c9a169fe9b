"""What samplers and streams remember from one epoch to the next, read from their attributes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._format.tree import children, detached_copy, is_flat, leaves
from .._generators import get_state, set_state
from .randomness import mix


class Memory(ABC):
    """Attributes that still have the value they were built with are the code's to decide. The others are state."""

    def __init__(self) -> None:
        self._built = {path: (value, detached_copy(value)) for path, value in self._slots() if self.follows(value)}
        numbers = [leaf for _, leaf in leaves(states_of(self.generators()))]
        plain = (leaf.tolist() if isinstance(leaf, (torch.Tensor, np.ndarray)) else leaf for leaf in numbers)
        self.origin = mix(torch.initial_seed(), *map(repr, plain))  # Equal on ranks that were seeded alike.

    @abstractmethod
    def owners(self) -> dict[str, Any]:
        """The objects whose attributes count, by dotted path."""

    @abstractmethod
    def attributes(self, owner: object) -> Iterator[tuple[str, Any]]: ...

    @abstractmethod
    def generators(self) -> dict[str, Any]: ...

    def follows(self, value: object) -> bool:
        """Whether an attribute with this value is kept."""
        return is_plain(value)

    def _slots(self) -> Iterator[tuple[str, Any]]:
        for path, owner in self.owners().items():
            for name, value in self.attributes(owner):
                yield f"{path}.{name}", value

    def capture(self) -> dict[str, Any]:
        values, rebound = {}, []
        for path, value in self._slots():
            original, built = self._built.get(path, (None, None))
            if not (path in self._built and _same(value, built)) and self.follows(value):
                values[path] = detached_copy(value)
                if value is not original:
                    rebound.append(path)
        return {"generators": states_of(self.generators()), "values": values, "rebound": rebound}

    def restore(self, state: Mapping[str, Any]) -> None:
        restore_states(self.generators(), state["generators"])
        owners = self.owners()
        for path, value in ({path: built for path, (_, built) in self._built.items()} | state["values"]).items():
            owner, _, name = path.rpartition(".")
            attributes = getattr(owners.get(owner), "__dict__", {})
            live = attributes.get(name)
            out_of_sight = path not in state["values"] and not self.follows(live)
            if name in attributes and (_same(live, value) or out_of_sight):
                continue
            # The user may hold the original too, to edit it in place or to derive its replacements from it.
            original = None if path in state["rebound"] else self._built.get(path, (None,))[0]
            attributes[name] = _refilled(original, detached_copy(value))

    def seeded_like(self, saved: Mapping[str, Any], rank: int) -> bool:
        """False for the loader state of another rank that had other seeds, whose shuffles this one must not copy."""
        return saved["layout"]["rank"] == rank or saved["origin"] == self.origin

    def seed_from(self, saved: Mapping[str, Any], rank: int) -> int | None:
        """The seed with which this rank goes on from a loader state."""
        own = saved["seed"] is not None and not self.seeded_like(saved, rank)
        return mix(saved["seed"], self.origin) if own else saved["seed"]


def states_of(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {path: get_state(generator) for path, generator in generators.items()}


def restore_states(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for path, generator in generators.items():
        if path in states and type(states[path]) is type(get_state(generator)):
            set_state(generator, states[path])


def portable(state: dict[str, Any], *, keep_generators: bool, keep_tables: bool) -> dict[str, Any]:
    """The part of a captured state that holds for another rank, or for other data."""
    values = {path: value for path, value in state["values"].items() if keep_tables or is_flat([value])}
    return {**state, "generators": state["generators"] if keep_generators else {}, "values": values}


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return is_flat(value) or all(map(is_plain, value))
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        return is_plain(list(value)) and is_plain(list(value.values()))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return not value.dtype.hasobject
    if type(value).__name__ in ("set", "deque"):
        return is_plain(list(value))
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
    pairs = zip(children(a) or (), children(b) or (), strict=True)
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
