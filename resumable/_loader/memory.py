"""What samplers and streams remember from one epoch to the next, read from their attributes."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._format.tree import children, detached_copy, is_flat, leaves
from .._generators import get_state, set_state
from .orders import Order
from .randomness import mix


class Memory(ABC):
    """Attributes that still have the value they were built with are the code's to decide. The others are state."""

    def __init__(self) -> None:
        self._built = {path: (value, detached_copy(value)) for path, value in self._slots() if self.follows(value)}
        self._watch_objects()
        self._first_generators = set(self.generators())
        numbers = [leaf for _, leaf in leaves(states_of(self.generators()))]
        plain = (leaf.tolist() if isinstance(leaf, (torch.Tensor, np.ndarray)) else leaf for leaf in numbers)
        self.origin = mix(torch.initial_seed(), *map(repr, plain))  # Equal on ranks that were seeded alike.

    def _watch_objects(self) -> None:
        """Note the attributes that are not plain data. A copy notes them anew, since they may not be picklable."""
        lists = {path: value for path, value in self._slots() if type(value) is list and path not in self._built}
        self._orders = {path: Order(value) for path, value in lists.items()}
        self._iterators: dict[str, Any] = {}  # Those that were held when the last epoch began.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_orders": None, "_iterators": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch_objects()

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

    def begin_epoch(self) -> None:
        self._iterators = {path: value for path, value in self._slots() if _is_opaque_iterator(value)}

    def unsaved(self) -> list[str]:
        """The attributes that carry something into the next epoch which `capture` cannot."""
        return [path for path, value in self._slots() if path in self._iterators and value is self._iterators[path]]

    def capture(self) -> dict[str, Any]:
        values, rebound, orders = {}, [], {}
        for path, value in self._slots():
            if path in self._orders and (order := self._orders[path].capture(value)):
                orders[path] = order
                continue
            original, built = self._built.get(path, (None, None))
            if not (path in self._built and _same(value, built)) and self.follows(value):
                values[path] = detached_copy(value)
                if value is not original:
                    rebound.append(path)
        rare = {key: part for key, part in {"orders": orders, "unsaved": self.unsaved()}.items() if part}
        return {"generators": states_of(self.generators()), "values": values, "rebound": rebound, **rare}

    def restore(self, state: Mapping[str, Any]) -> None:
        for path, order in self._orders.items():  # First, since the paths of the rest may lead through these lists.
            owner, _, name = path.rpartition(".")
            attributes = getattr(self.owners().get(owner), "__dict__", {})
            if name in attributes:
                attributes[name] = order.restored(attributes[name], state.get("orders", {}).get(path))
        owners, generators = self.owners(), self.generators()
        for path in generators.keys() - self._first_generators - state["generators"].keys():  # Not made yet.
            owner, _, name = path.rpartition(".")
            getattr(owners.get(owner), "__dict__", {}).pop(name, None)
        restore_states(generators, state["generators"])
        self._restore_values(state, owners)
        for path in state["generators"].keys() - self.generators().keys():  # Made on first use.
            owner, _, name = path.rpartition(".")
            if owner in owners:
                vars(owners[owner])[name] = _generator_in(state["generators"][path])

    def _restore_values(self, state: Mapping[str, Any], owners: Mapping[str, Any]) -> None:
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
    generators, orders = state["generators"] if keep_generators else {}, state.get("orders", {}) if keep_tables else {}
    return {**state, "generators": generators, "values": values, "orders": orders}


def unsaved_in(states: Iterable[Mapping[str, Any] | None]) -> list[str]:
    """Why a resume from these captured states would not be exact."""
    paths = sorted({path for state in states if state for path in state.get("unsaved", ())})
    return [
        f"{path} goes on from one epoch to the next, but an iterator or a large array cannot be saved, so it starts "
        "over. Make it anew in __iter__"
        for path in paths
    ]


def _is_opaque_iterator(value: object) -> bool:
    """Such as a generator. An iterator with attributes is followed through them."""
    return isinstance(value, Iterator) and not hasattr(value, "__dict__")


def _generator_in(state: Any) -> Any:
    generator: Any
    if isinstance(state, torch.Tensor):
        generator = torch.Generator()
    elif isinstance(state, Mapping):
        kinds = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
        bits = {kind.__name__: kind for kind in kinds}[state["bit_generator"]]()
        generator = np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)
    else:
        generator = random.Random()
    set_state(generator, state)
    return generator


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
