"""Pipeline stages, where each rank holds some layers of one model: putting them together, and taking them apart."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from .._format.lazy import realize
from .._format.snapshot import Saved, SavedModule, SavedOptimizer, SavedScheduler, SavedValue, Snapshot
from .._format.tree import equivalent, identical
from .._kinds.scheduler.merge import PER_GROUP, Node, describe_type

Entries = Mapping[str, Saved]


def _fields(saved: Saved) -> dict[str, Any]:
    return {field.name: getattr(saved, field.name) for field in fields(saved)}


def weight_names(saved: SavedModule) -> set[str]:
    return {*saved.weights, *saved.base}


def _layers(entries: Entries) -> frozenset[str]:
    modules = {entry: saved for entry, saved in entries.items() if isinstance(saved, SavedModule)}
    return frozenset(f"{entry}/{name}" for entry, saved in modules.items() for name in weight_names(saved))


def join_stages(snapshot: Snapshot, rank: int = 0) -> bool:
    """If stages saved it, make its entries the whole model's. Where stages have the same thing, `rank`'s is taken."""
    common = {name: saved for name, saved in snapshot.entries.items() if name not in snapshot.per_rank}
    ranks = [snapshot.entries, *(common | own() for own in snapshot.other_ranks)]
    by_layers: dict[frozenset[str], Entries] = {}  # Ranks with the same layers are replicas of one stage.
    for entries in (*ranks[rank : rank + 1], *ranks):
        by_layers.setdefault(_layers(entries), entries)
    stages = list(by_layers.values())
    if len(stages) == 1 or _reuse_names(stages):
        return False
    names = dict.fromkeys(name for entries in stages for name in entries)
    snapshot.entries = {name: _join([entries[name] for entries in stages if name in entries]) for name in names}
    snapshot.info = snapshot.info | {"rank": rank if rank < len(ranks) else snapshot.info.get("rank", 0)}
    return True


def _reuse_names(stages: Sequence[Entries]) -> bool:
    """Whether one name means different weights on two stages, as when each numbers its layers from 0."""
    seen: dict[tuple[str, str], Any] = {}
    for entry, saved in (item for entries in stages for item in entries.items()):
        for name, weight in saved.weights.items() if isinstance(saved, SavedModule) else ():
            other = seen.setdefault((entry, name), weight)
            if other is not weight and not identical(*realize([other, weight])):
                return True
    return False


def _join(versions: Sequence[Any]) -> Saved:
    """One entry, from the stages that have it."""
    first = next((saved for saved in versions if not SavedValue.is_none(saved)), versions[0])
    parts = list({id(saved): saved for saved in versions if type(saved) is type(first)}.values())
    if len(parts) > 1 and isinstance(first, SavedModule):
        return SavedModule(**{key: _union([getattr(part, key) for part in parts]) for key in _fields(first)})
    if len(parts) > 1 and isinstance(first, SavedOptimizer):
        return _join_optimizers(parts)
    if len(parts) > 1 and isinstance(first, SavedScheduler):
        return _join_schedulers(parts)
    return first


def _union(tables: Sequence[Any]) -> Any:
    """Of dicts or of lists, and the first table's value where several have a key. Of anything else, the first."""
    if all(type(table) is list for table in tables):
        return list(dict.fromkeys(item for table in tables for item in table))
    if not all(type(table) is dict for table in tables):
        return tables[0]
    union: dict[Any, Any] = {}
    for table in tables:
        union |= {key: value for key, value in table.items() if key not in union}
    return union


def _join_optimizers(parts: Sequence[SavedOptimizer]) -> SavedOptimizer:
    """The stages' groups follow one another. A load finds each parameter's group by its name."""
    if any((part.type, part.inner.keys()) != (parts[0].type, parts[0].inner.keys()) for part in parts):
        return parts[0]  # The other stages' parameters are then reported as new.
    inner = {key: [SavedOptimizer(**part.inner[key]) for part in parts] for key in parts[0].inner}
    return replace(
        parts[0],
        state=_union([part.state for part in parts]),
        parameters=_union([part.parameters for part in parts]),
        groups=[group for part in parts for group in part.groups],
        inner={key: vars(_join_optimizers(some)) for key, some in inner.items()},
        own=None,
    )


def _join_schedulers(parts: Sequence[SavedScheduler]) -> SavedScheduler:
    if len({describe_type(part.current) for part in parts}) > 1:
        return parts[0]
    counts = [len(part.groups or ()) for part in parts]
    built = [part.built for part in parts if part.built is not None]
    return SavedScheduler(
        _join_nodes([part.current for part in parts], counts),
        _join_nodes(built, counts) if len(built) == len(parts) else None,
        [names for part in parts for names in part.groups or ()],
    )


def _join_nodes(nodes: Sequence[Node], group_counts: list[int]) -> Node:
    state = dict(nodes[0]["state"])
    for key, first in nodes[0]["state"].items():
        values = [node["state"].get(key) for node in nodes]
        one_per_group = [len(value) if isinstance(value, list) else None for value in values] == group_counts
        if one_per_group and (key in PER_GROUP or not all(equivalent(value, first) for value in values)):
            state[key] = [item for value in values for item in value or ()]
    children = {
        key: [_join_nodes(some, group_counts) for some in zip(*(node["children"][key] for node in nodes), strict=True)]
        for key in nodes[0]["children"]
    }
    return {**nodes[0], "state": state, "children": children}


def without_layers(entries: Entries, unwanted: Collection[str]) -> Iterator[tuple[str, Saved]]:
    """The entries without the weights of these full names, and without their optimizer state."""
    for entry, saved in entries.items():
        if isinstance(saved, SavedModule) and unwanted:
            names = {name for name in weight_names(saved) if f"{entry}/{name}" in unwanted}
            saved = SavedModule(**{key: _without(table, names) for key, table in _fields(saved).items()})
        elif isinstance(saved, SavedOptimizer) and any(name in unwanted for name in saved.parameters):
            saved = _optimizer_without(saved, unwanted)
        yield entry, saved


def _without(table: Any, names: Collection[str]) -> Any:
    if type(table) is dict:
        return {name: value for name, value in table.items() if name not in names}
    return [name for name in table if name not in names] if type(table) is list else table


def _optimizer_without(saved: SavedOptimizer, unwanted: Collection[str]) -> SavedOptimizer:
    """A tied parameter stays under the first of its names that is wanted. A group stays in its place even if empty."""
    kept = {}
    for name, spec in saved.parameters.items():
        if wanted := [alias for alias in (name, *spec.get("aliases", ())) if alias not in unwanted]:
            kept[name] = wanted[0]
    return replace(
        saved,
        state={kept[name]: state for name, state in saved.state.items() if name in kept},
        parameters={kept[name]: spec for name, spec in saved.parameters.items() if name in kept},
        groups=[{**group, "params": [kept[n] for n in group["params"] if n in kept]} for group in saved.groups],
        inner={key: vars(_optimizer_without(SavedOptimizer(**some), unwanted)) for key, some in saved.inner.items()},
        own=None,
    )
