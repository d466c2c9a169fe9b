"""A state's values by name, and the entry that looks after each."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn

from .._compat.modules import is_module
from .._errors import UnsupportedError
from .._format.codec import MAX_DEPTH
from .._format.tree import is_bulk, is_flat
from .._graph import is_handle, is_leaf
from .._graph.long import LONG
from .._graph.undo import refill
from .accelerator import AcceleratorEntry
from .base import Assign, Entry
from .containers import labels
from .loader import LoaderEntry, StatefulLoaderEntry
from .module.entry import ModuleEntry
from .module.frozen import Trainable
from .optimizer.entry import OptimizerEntry
from .random import GeneratorEntry, GlobalRandomEntry
from .scheduler.entry import SchedulerEntry
from .tracker import Tracker, Variables
from .values.config import ConfigEntry
from .values.entry import ValueEntry
from .values.history import HistoryEntry
from .values.objects import RegisteredEntry, StatefulEntry
from .values.parameter import ParameterEntry

# The first that accepts a value gets it.
KINDS: tuple[type[Entry], ...] = (
    ModuleEntry,
    SchedulerEntry,
    OptimizerEntry,
    ParameterEntry,
    RegisteredEntry,
    GeneratorEntry,
    StatefulLoaderEntry,
    LoaderEntry,
    AcceleratorEntry,
    StatefulEntry,
    ValueEntry,
)
_NESTED_KINDS = (RegisteredEntry, StatefulLoaderEntry, LoaderEntry, StatefulEntry)
OWN_RNG = "rng/own"  # Where a user's entry called rng is kept, beside the global generators.


def _kind_of(value: object) -> type[Entry]:
    if isinstance(value, Trainable):
        return ModuleEntry
    is_plain = is_flat([value]) or (issubclass(type(value), nn.Module) and not is_module(value))
    return ValueEntry if is_plain else next(kind for kind in KINDS if kind.accepts(value))


def _nested_entry(name: str, value: Any) -> Entry | None:
    """For an object inside an entry that has a way of its own to be saved. Modules and optimizers are only walked."""
    has_methods = all(hasattr(type(value), method) for method in ("state_dict", "load_state_dict"))
    if not (has_methods or RegisteredEntry.accepts(value)) or isinstance(value, type):
        return None
    kind = _kind_of(value)
    if kind not in _NESTED_KINDS or (kind is StatefulEntry and is_handle(value)):
        return None
    try:
        entry = kind(name, value, lambda _: None)
    except UnsupportedError:
        return None
    entry.is_optional = True
    return entry


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    return iter(value.items()) if isinstance(value, dict) else enumerate(value)


def _is_container(value: object) -> bool:
    return (isinstance(value, (dict, list)) or type(value) is tuple) and _kind_of(value) is ValueEntry


def _holds_live_objects(value: Any, seen: set[int], depth: int = 0) -> bool:
    if id(value) in seen or depth > MAX_DEPTH or is_bulk(value):
        return False
    seen.add(id(value))
    items: Iterable[Any] = value.values() if isinstance(value, dict) else value
    if len(value) >= LONG:  # One of each class is enough to tell a replay buffer from a list of layers.
        items = dict(zip(map(type, items), items, strict=True)).values()
    return any(
        _holds_live_objects(item, seen, depth + 1) if _is_container(item) else _kind_of(item) is not ValueEntry
        for item in items
    )


class Registry:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {"metrics": {}, "config": None}
        self.containers: dict[str, tuple[Any, Assign]] = {}  # The lists and dicts last split into entries.
        self.tracker = Tracker(_nested_entry)
        self._entries: dict[str, Entry] = {}

    def set(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Assign, and register at once, since entries remember how an object was built."""
        if not isinstance(values.get("metrics", {}), dict):
            raise TypeError(f"metrics must be a dict from names to histories, not {type(values['metrics']).__name__}.")
        before = dict(self.values)
        self.values.update(values)
        try:
            made = {path: entry for name, value in values.items() for path, entry in self._resolve(name, value, ())}
        except BaseException:
            refill(self.values, before)
            raise
        added_scheduler = any(e.kind == "scheduler" and e is not self._entries.get(n) for n, e in made.items())
        self._entries |= made
        if added_scheduler:  # Some set the groups' rates and momentum when they are built.
            for entry in self._entries.values():
                if isinstance(entry, OptimizerEntry):
                    entry.observe(again=True)
        if not all(map(is_leaf, values.values())):
            if "step" not in values and not self.tracker.has_begun:
                self.tracker.has_begun = bool(before.get("step")) or self._has_stepped(besides=made)
            self.tracker.follow(self._entries, assigned=made.values())
        for watch in (it for entry in made.values() if isinstance(entry, OptimizerEntry) for it in entry.watches):
            watch.starting.add(self)

    def begin_training(self) -> None:
        self.tracker.begin_script(self._entries)

    def watch(self, variables: Variables) -> None:
        """Walk from a script's variables too. Called again, it takes the baseline of those that are new."""
        self.tracker.watch(variables, self.entries())

    def has_trained(self) -> bool:
        """Whether what has changed since the state was built is training's doing, rather than the code's."""
        return self.tracker.has_begun or self.tracker.variables is not None or self._has_stepped()

    def _has_stepped(self, besides: Collection[str] = ()) -> bool:
        entries = (entry for name, entry in self._entries.items() if name not in besides)
        return any(isinstance(entry, OptimizerEntry) and entry.part.has_stepped() for entry in entries)

    def adopt(self, name: str, value: Any) -> None:
        """Take a value that only a checkpoint has. Nothing in it counts as the code's."""
        self.set(name, None)
        self.values[name] = value
        if isinstance(entry := self._entries.get(name), ValueEntry):
            entry.secrets.remember(value, only_gaps=True)

    def optimizer_steps(self) -> int | None:
        """How many steps the optimizers have taken. None if there is none, or one whose steps cannot be seen."""
        watched = [entry.watches for entry in self._entries.values() if isinstance(entry, OptimizerEntry)]
        watches = [watch for some in watched for watch in some]
        all_are_seen = watched and all(watched) and all(watch.steps_wait for watch in watches)
        return sum(watch.steps for watch in watches) if all_are_seen else None

    def entries(self, split: Collection[str] = ()) -> dict[str, Entry]:
        """Every entry as it is now. `split` names containers to be taken item by item whatever they hold."""
        self.containers = {}
        found: dict[str, Entry] = {"rng": GlobalRandomEntry("rng", None)}
        for name, value in self.values.items():
            for path, entry in self._resolve(name, value, split):
                if found.setdefault(path, entry) is not entry:
                    raise UnsupportedError(f"Two entries are both called {path}. Give one of them another name.")
        # A container that was split for one load keeps what it remembers.
        self._entries = {**{name: entry for name, entry in self._entries.items() if name in split}, **found}
        self.tracker.follow(found)
        self.tracker.name_loose_parameters(found)
        return found | self.tracker.nested(found)

    def _resolve(self, name: str, value: Any, split: Collection[str]) -> Iterator[tuple[str, Entry]]:
        assign = partial(self.values.__setitem__, name)
        if name == "metrics":
            for key, history in value.items():
                yield self._entry(HistoryEntry, f"metrics/{key}", history, partial(value.__setitem__, key))
        elif name != "config":
            yield from self._flatten(OWN_RNG if name == "rng" else name, value, assign, split)
        elif value is not None:
            yield self._entry(ConfigEntry, name, value, assign)

    def _flatten(self, path: str, value: Any, assign: Assign, split: Collection[str]) -> Iterator[tuple[str, Entry]]:
        if path.count("/") > MAX_DEPTH:
            raise UnsupportedError(f"Cannot store {path[:100]}...: it contains itself, or is nested too deeply.")
        if isinstance(value, Trainable):
            entry = ModuleEntry(path, value.module, assign)
            entry.base = value.fingerprints
            assign(value.module)
            yield path, entry
            return
        if not _is_container(value) or not (path in split or _holds_live_objects(value, set())):
            yield self._entry(_kind_of(value), path, value, assign)
            return
        self.containers[path] = value, assign
        items = list(value) if isinstance(value, tuple) else value

        def put(key: Any, item: Any) -> None:
            if items[key] is not item:
                items[key] = item
                assign(tuple(items) if isinstance(value, tuple) else items)

        for label, (key, item) in zip(labels(value), _items(value), strict=True):
            yield from self._flatten(f"{path}/{label}", item, partial(put, key), split)

    def _entry(self, kind: type[Entry], path: str, value: Any, assign: Assign) -> tuple[str, Entry]:
        entry = self._entries.get(path)
        if entry is not None and type(entry) is kind and (entry.value is value or kind is ValueEntry):
            entry.value, entry.assign = value, assign
            return path, entry
        entry = kind(path, value, assign)
        entry.registered(self.values)
        if isinstance(entry, ValueEntry) and not entry.is_walked():
            entry.secrets.remember(value, only_gaps=is_leaf(value) and self.has_trained())
        return path, entry
