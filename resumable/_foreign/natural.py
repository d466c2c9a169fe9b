"""A snapshot as the nested data that a user of plain torch expects. Tensors stay lazy."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from .._compat.modules import with_versions
from .._format.damage import parsing
from .._format.snapshot import (
    CHANGES,
    Node,
    Saved,
    SavedChanges,
    SavedHistory,
    SavedInstance,
    SavedModule,
    SavedOptimizer,
    SavedScheduler,
    SavedValue,
    Snapshot,
)
from .._format.tree import ParameterName, children, map_children
from .._garbage import collection_postponed
from .._graph import Changes
from .._graph.reading import stored_values
from .._plan.names import prefixes
from .found import join


class SavedAttribute(SavedValue):
    """A value inside an entry or a variable, which the walk has stored. It is never an entry of a file."""

    kind = "attribute"


def unfolded(snapshot: Snapshot, *, with_unchanged: bool = True) -> Snapshot:
    """The snapshot with an entry of plain data for each value in `CHANGES`, under the name that reports give it.

    Of the values that training has not changed, only those of variables and plain objects can be among them.
    """
    entries = dict(snapshot.entries)
    if not isinstance(saved := entries.pop(CHANGES, None), SavedChanges):
        return snapshot
    with parsing(snapshot.name), collection_postponed():
        changes = Changes.parse(saved.changes)
        owners = {name for name, saved in entries.items() if not isinstance(saved, SavedInstance)}
        wholes = set[str]()
        for name, value, has_changed in stored_values(changes):
            # `loop` adds a prime to a variable that has an entry's name, and keeps its own data in angle brackets.
            has_owner = any(holder.removesuffix("'") in owners for holder in prefixes(name, "/") if holder != name)
            is_listed_as_frozen = has_owner and name.endswith(".requires_grad")
            if is_listed_as_frozen or name.startswith("<"):
                continue
            if has_changed or (
                with_unchanged and not has_owner and name not in owners and wholes.isdisjoint(_holders(name))
            ):
                cls = SavedValue if name in changes.roots else SavedAttribute
                entries[f"{name} (variable)" if name in owners else name] = cls(value)
                wholes.add(name)
    return replace(snapshot, entries=entries)


def _holders(name: str) -> Iterator[str]:
    return (name[: separator.start()] for separator in re.finditer(r"[./]|$", name))


def natural(snapshot: Snapshot) -> Any:
    snapshot = unfolded(snapshot)
    with parsing(snapshot.name):
        values = {name: content(saved) for name, saved in snapshot.entries.items()}
        if "nesting" in snapshot.info:
            return join(values, snapshot.info["nesting"])
        for name in sorted(values, key=lambda name: name.count("/")):  # What lies inside an entry comes after it.
            if not values.keys().isdisjoint(prefixes(name.rpartition("/")[0], "/")):
                values[name] = values.pop(name)
        data = _Branch()
        for name, value in values.items():
            # A history's own name may have slashes, as in "metrics/val/loss".
            *parents, last = name.split("/", 1 if isinstance(snapshot.entries[name], SavedHistory) else 16)
            node = data
            for parent in parents:
                node = node.setdefault(parent, _Branch()) if type(node) is _Branch else node
            if type(node) is _Branch and last not in node:
                node[last] = value
            else:
                data[name] = value
        return {key: _settle(value) for key, value in data.items()}


class _Branch(dict[str, Any]):
    """The items of a list or dict of live objects, or the attributes of a plain object."""


def _settle(node: Any) -> Any:
    if type(node) is not _Branch:
        return node
    items = {key: _settle(value) for key, value in node.items()}
    return list(items.values()) if items and list(items) == list(map(str, range(len(items)))) else items


def content(saved: Saved) -> Any:
    """One entry, as its live object's `state_dict()` would give it."""
    if isinstance(saved, SavedModule):
        # Without a version, a module's load hook takes its weights for an old layout.
        owners = {key.rpartition(".")[0]: {"version": 1} for key in saved.weights}
        return with_versions(saved.weights, OrderedDict({**owners, **saved.metadata}))
    if isinstance(saved, SavedInstance):
        return _Branch()
    if isinstance(saved, SavedOptimizer):
        return _optimizer(saved)
    if isinstance(saved, SavedScheduler):
        return _scheduler(saved.current)
    return getattr(saved, fields(saved)[0].name)


def _optimizer(saved: SavedOptimizer) -> dict[str, Any]:
    names = [name for group in saved.groups for name in group["params"]]
    index = {name: position for position, name in enumerate(names)}
    one_module = len({name.rpartition("/")[0] for name in names}) == 1

    def by_position(value: Any) -> Any:
        if isinstance(value, ParameterName):
            return index.get(value.name, value.name)
        if type(value) is dict:
            return {by_position(key): by_position(item) for key, item in value.items()}
        return value if children(value) is None else map_children(value, lambda _, item: by_position(item))

    groups = [
        {
            **group["settings"],
            "params": [index[name] for name in group["params"]],
            "param_names": [name.rpartition("/")[2] if one_module else name for name in group["params"]],
        }
        for group in saved.groups
    ]
    state = {index[name]: saved.state[name] for name in names if name in saved.state}
    own = saved.own if isinstance(saved.own, dict) else {}
    inner = {key: _optimizer(SavedOptimizer(**value)) for key, value in saved.inner.items()}
    return by_position({**inner, **own, "state": {**state, **saved.shared}, "param_groups": groups})


def _scheduler(node: Node) -> dict[str, Any]:
    inner = {key: list(map(_scheduler, nodes)) for key, nodes in node.get("children", {}).items()}
    return {**node["state"], **inner}
