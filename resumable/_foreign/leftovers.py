"""What no live entry has taken from another tool's checkpoint."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

from .._format.snapshot import Saved, SavedHistory, SavedModule, SavedObject, SavedValue
from .._format.tree import children, map_children
from .._plan.plan import Binding, Plan
from .candidates import Wanted
from .contents import Contents
from .recognize import Path, is_history, spell, unlinked

_GONE = object()


def with_leftovers(
    plan: Plan, contents: Contents, wanted: Mapping[str, Wanted], matched: Mapping[str, Binding]
) -> dict[str, Binding]:
    """The bindings, and one for each thing left. Plain data and histories become entries; other kinds are unused."""
    bindings = dict(matched)

    def unused(name: str, saved: Saved) -> None:
        occupied = name in bindings or (name in wanted and not wanted[name].placeholder)
        bindings[f"{name} (as saved)" if occupied else name] = Binding(name, saved)

    def plain_data(path: Path, value: Any) -> Any:
        """The value without what was taken, and without weights and optimizer state."""
        kind = contents.kinds.get(path)
        if path in contents.taken:
            return _GONE
        if path in contents.taken_prefixes:
            if left := contents.free_prefixes(path):
                plan.note("unused", spell(path), ", ".join(left), "no module here has this name", warn=True)
            return _GONE
        if kind in ("module", "optimizer") or (kind == "scheduler" and path[0] in wanted):
            unused(spell(path), SavedModule(dict(value)) if kind == "module" else SavedObject(None))
            return _GONE
        if not any((*path, key) in contents.values for key, _ in children(value) or ()):
            return unlinked(value)
        return _without_gone(map_children(value, lambda key, item: plain_data((*path, key), item)))

    for name, value in contents.top.items():
        rest = plain_data((name,), value)
        if name == "metrics" and isinstance(rest, dict):
            for key in [key for key, item in rest.items() if is_history(item, or_number=True)]:
                bindings.setdefault(f"metrics/{key}", Binding(f"metrics/{key}", SavedHistory(rest[key])))
            rest = {key: item for key, item in rest.items() if f"metrics/{key}" not in bindings} or _GONE
        if rest is _GONE or (rest is None and name in (*wanted, "metrics")):
            continue
        if name in bindings or (name in wanted and wanted[name].kind in ("optimizer", "scheduler")):
            unused(name, SavedObject(None))
        else:  # `metrics` holds only histories here.
            bindings["metrics (as saved)" if name == "metrics" else name] = Binding(name, SavedValue(rest))
    return bindings


def _without_gone(container: Any) -> Any:
    items = dict(children(container) or ())
    gone = [key for key, item in items.items() if item is _GONE]
    if len(gone) == len(items):
        return _GONE
    if isinstance(container, (list, tuple, deque)):  # The other items keep their places.
        return map_children(container, lambda _, item: None if item is _GONE else item)
    for key in gone:
        del (container if isinstance(container, dict) else vars(container))[key]
    return container
