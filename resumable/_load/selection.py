"""Which entries a load touches: what `only` and `ignore` leave, and those that only the checkpoint has."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from .._format.snapshot import SavedConfig, SavedHistory, SavedValue
from .._graph import Ignored
from .._kinds import Live, Load, Registry
from .._kinds.base import Assign, IndependentEntry
from .._kinds.containers import saved_key
from .._kinds.ignoring import is_ignored_entry
from .._kinds.module.entry import ModuleEntry
from .._kinds.registry import OWN_RNG
from .._kinds.values.entry import ValueEntry
from .._kinds.values.history import HistoryEntry
from .._plan.names import Globs, prefixes
from .._plan.plan import Plan
from .._plan.problems import Problem
from .._report import abridge


def select(load: Load) -> tuple[Plan, Load]:
    """An entry stays if a glob names it or one of its weights."""
    plan, live = Plan(load.options), load.live
    if elsewhere := load.options.other_stage:
        bindings = {name: binding for name, binding in load.bindings.items() if name not in elsewhere}
        return plan, replace(load, bindings=bindings, left_out=frozenset(elsewhere))
    if load.options.only is None:
        return plan, load
    left_out = {name for name, entry in live.entries.items() if not entry.is_named_by(plan.only, live)}
    left_out |= {name for name in load.bindings if name not in live.entries and not plan.only.entry(name)}
    for name, binding in load.bindings.items():
        if name in left_out and not SavedValue.is_none(binding.saved):
            plan.note("skipped", "", name, "left out by only")
    known = list(dict.fromkeys([*live.entries, *load.bindings]))
    for glob in load.options.only:
        if glob not in plan.only.used:
            close = _respelled(glob, live) or difflib.get_close_matches(glob, known, 1)
            cure = f'did you mean "{close[0]}"?' if close else f'name weights as in "head.*", or {abridge(known, 12)}'
            plan.problems.append(Problem("only", f'"{glob}" matches no entry, and no weight here', cure))
    bindings = {name: binding for name, binding in load.bindings.items() if name not in left_out}
    return plan, replace(load, bindings=bindings, left_out=frozenset(left_out))


def leave_out_ignored(load: Load, ignored: Ignored) -> Load:
    """Unlike what `only` and `skip` leave out, this is not told of."""
    if not ignored:
        return load
    entries = {name for name in load.live.entries if is_ignored_entry(name, ignored)}
    bindings = dict(load.bindings)
    for module in load.live.of(ModuleEntry):
        if (binding := bindings.get(module.name)) is not None:
            weights = {name for name in module.weights()[0] if ignored(f"{module.name}/{name}")}
            bindings[module.name] = replace(binding, left_out=binding.left_out | weights)
    return replace(load, bindings=bindings, left_out=load.left_out | entries)


def _respelled(glob: str, live: Live) -> list[str]:
    """The globs that would match, for one that lacks its `.*` or has a dot after its entry."""
    guesses = (start + end for start in (glob, glob.replace(".", "/", 1)) for end in ("", ".*"))
    return [guess for guess in guesses if any(e.is_named_by(Globs([guess]), live) for e in live.entries.values())]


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
