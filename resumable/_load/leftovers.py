"""What only the checkpoint has. Plain data and histories become entries, so that the next save keeps them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from .._format.snapshot import SavedConfig, SavedHistory, SavedValue
from .._kinds import Load, Registry
from .._kinds.base import Assign, IndependentEntry
from .._kinds.containers import saved_key
from .._kinds.registry import OWN_RNG
from .._kinds.values.entry import ValueEntry
from .._kinds.values.history import HistoryEntry
from .._plan.names import prefixes
from .._plan.plan import Plan


def adopted_entries(
    plan: Plan, load: Load, registry: Registry, containers: Mapping[str, Any]
) -> Iterator[IndependentEntry]:
    """`containers` are the checkpoint's lists and dicts whose items are entries."""
    names = sorted(load.bindings.keys() - load.live.entries.keys(), key=lambda name: (len(name), name))
    for name in (name for name in names if not plan.skip.entry(name)):  # A list's items come in their order.
        saved = load.bindings[name].saved
        entry: IndependentEntry | None = None
        if isinstance(saved, SavedHistory):
            entry = HistoryEntry(
                name, [], partial(registry.values["metrics"].__setitem__, name.removeprefix("metrics/"))
            )
        elif isinstance(saved, SavedValue) and (assign := _place_for(name, load, registry, containers)):
            entry = ValueEntry(name, None, assign)
        if isinstance(saved, SavedConfig):
            plan.note("config", name, "", "saved, but there is none here to compare", exact=True)
        elif entry and not SavedValue.is_none(saved):
            plan.note("added", name, "", "only in the checkpoint; it is an entry now", exact=True)
        elif not SavedValue.is_none(saved):
            plan.note_unused(name)
        if entry:
            yield entry


def _place_for(name: str, load: Load, registry: Registry, containers: Mapping[str, Any]) -> Assign | None:
    if name in ("metrics", "rng"):
        return None
    parent, key = saved_key(containers, name) or name.rpartition("/")[::2]
    holder = registry.containers.get(parent, [None])[0]
    if {*containers, *registry.containers}.isdisjoint(prefixes(parent, "/")):
        return partial(registry.adopt, "rng" if name == OWN_RNG else name)
    if isinstance(holder, dict):
        return partial(holder.__setitem__, key)
    if isinstance(holder, list) and isinstance(key, int):
        between = (load.bindings.get(f"{parent}/{index}") for index in range(len(holder), key))
        lands_in_its_place = all(binding and isinstance(binding.saved, SavedValue) for binding in between)
        return holder.append if lands_in_its_place else None
    return None
