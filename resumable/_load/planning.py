"""Planning the load of a whole state."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from .._distributed.group import Group, world
from .._distributed.shares import needs_group
from .._foreign.matching import refusing_odd_forms
from .._format.native import malformed
from .._format.snapshot import Saved, SavedConfig, SavedHistory, SavedValue, Snapshot
from .._garbage import collection_postponed
from .._kinds import Entry, Live, Registry
from .._kinds.containers import reassemble, saved_key
from .._kinds.registry import OWN_RNG
from .._kinds.values.entry import ValueEntry
from .._kinds.values.history import HistoryEntry
from .._plan.names import prefixes
from .._plan.options import Options
from .._plan.plan import Plan, Step
from .._plan.problems import mismatch_error
from .advice import refuse_idle_options, suggest_entry_renames
from .binding import Bindings, bind
from .drift import note_versions


@collection_postponed()
def make_plan(
    registry: Registry, snapshot: Snapshot, options: Options, group: Group, disposable: Collection[str]
) -> Plan:
    """Raises `MismatchError` with all that does not fit. `disposable` are histories that only logging created."""
    grouped = group.process_group is not None
    rank, size = (group.rank, group.size) if grouped else world()
    resized_world = not options.weights_only and snapshot.info.get("world_size", size) != size
    unshared = snapshot.unshared_weights() if resized_world else []
    snapshot.become(rank)
    snapshot.share = slice(group.rank, None, group.size)
    plan = Plan(options, snapshot.info, foreign=snapshot.foreign)
    plan.same_on_all_ranks = snapshot.entries.keys() - snapshot.per_rank if snapshot.other_ranks else set()
    entries = registry.entries()
    if containers := snapshot.info.get("containers"):
        with malformed(snapshot.name):
            snapshot.entries = reassemble(snapshot.entries, containers, registry.containers)
        entries = registry.entries(split=containers.keys() - snapshot.entries.keys())
    live = Live(entries, rank=rank, group=group.process_group, values=registry.values)
    bindings = bind(plan, snapshot, live, registry)
    names = list(dict.fromkeys([*entries, *bindings, *snapshot.entries]))
    if options.weights_only:
        live.entries = entries = {name: entry for name, entry in entries.items() if entry.phase == 0}
        bindings = {name: binding for name, binding in bindings.items() if name in entries}
    if resized_world:
        _note_world_size(plan, snapshot, size, unshared)
    plan.weights.absent = {name for name in entries if name not in bindings}
    note_versions(plan)
    epoch = getattr(bindings.get("epoch", ("", None))[1], "value", None)
    plan.epoch = epoch if isinstance(epoch, (int, float)) else None

    for name, entry in sorted(entries.items(), key=lambda item: item[1].phase):
        if name in disposable and name not in bindings and not plan.skip.entry(name):
            plan.steps.append(Step(name, entry.value.clear))
        else:
            with refusing_odd_forms(plan, name):
                _plan_entry(plan, live, entry, bindings.get(name))
    for name in sorted(bindings.keys() - entries.keys(), key=lambda name: (len(name), name)):  # Items in their order.
        if not plan.skip.entry(name):
            _plan_leftover(plan, live, registry, name, bindings)
    if not grouped and live.is_sharded:
        raise needs_group("load(path)")
    for finish in plan.afterwards:
        with refusing_odd_forms(plan, next((entry.name for entry in live.of_kind("scheduler")), "")):
            finish()
    suggest_entry_renames(plan, entries, bindings)
    refuse_idle_options(plan, live, bindings, names)
    raise_mismatches(plan, snapshot.name)
    return plan


def _note_world_size(plan: Plan, snapshot: Snapshot, size: int, unshared: list[str]) -> None:
    detail = f"{snapshot.info['world_size']} saved, {size} here, so batches and draws will differ"
    plan.note("world-size", "", "world size", detail)
    for name in dict.fromkeys([*snapshot.per_rank, *unshared]):
        if name != "rng":
            detail = "differed by rank; each rank takes its old self's, and a new one rank 0's"
            plan.note("rank", name, "", detail, warn=name in unshared)


def raise_mismatches(plan: Plan, source: str) -> None:
    if plan.problems:
        plan.release()
        options = plan.options
        raise mismatch_error(
            source, plan.problems, {"rename": options.rename, "resize": options.resize, "skip": options.skip}
        )


def _plan_entry(plan: Plan, live: Live, entry: Entry, binding: tuple[str, Saved] | None) -> None:
    saved_name, saved = binding or ("", None)
    plain = isinstance(entry, ValueEntry)
    skipped = plan.skip.entry(entry.name)
    if skipped or saved is None or (isinstance(saved, SavedValue) and saved.value is None and not plain):
        entry.plan_fresh(plan, live, skipped=skipped)
    elif saved.kind == entry.kind or (isinstance(saved, SavedValue) and entry.name != "rng"):
        entry.plan(plan, live, saved, saved_name)
    elif plain and entry.value is None:
        _note_unused(plan, entry.name, saved)
    else:
        plan.refuse(entry.name, f"is of kind {entry.kind} here, and was saved as {saved.kind}")


def _plan_leftover(plan: Plan, live: Live, registry: Registry, name: str, bindings: Bindings) -> None:
    """Plain data and histories that only the checkpoint has become entries, so that the next save keeps them."""
    saved = bindings[name][1]
    parent, key = saved_key(plan.info.get("containers", {}), name) or name.rpartition("/")[::2]
    holders = {*plan.info.get("containers", ()), *registry.containers}
    holder = registry.containers.get(parent, [None])[0]
    entry: Entry
    if isinstance(saved, SavedHistory):
        assign = partial(registry.values["metrics"].__setitem__, name.removeprefix("metrics/"))
        entry = HistoryEntry(name, [], assign)
    elif isinstance(saved, SavedConfig):
        return plan.note("config", name, "", "saved, but there is none here to compare", exact=True)
    elif not isinstance(saved, SavedValue) or name in ("metrics", "rng"):
        return _note_unused(plan, name, saved)
    elif not holders.intersection(prefixes(parent, "/")):
        entry = ValueEntry(name, None, partial(registry.adopt, "rng" if name == OWN_RNG else name))
    elif isinstance(holder, dict):
        entry = ValueEntry(name, None, partial(holder.__setitem__, key))
    elif isinstance(holder, list) and isinstance(key, int) and _continues(holder, parent, key, bindings):
        entry = ValueEntry(name, None, holder.append)
    else:
        return None if saved.value is None else _note_unused(plan, name, saved)
    if getattr(saved, "value", True) is not None:
        plan.note("added", name, "", "only in the checkpoint; it is an entry now", exact=True)
    return _plan_entry(plan, live, entry, (name, saved))


def _continues(holder: list[Any], path: str, index: int, bindings: Bindings) -> bool:
    """Whether appending the saved items up to this one puts it in its old place."""
    return all(isinstance(bindings.get(f"{path}/{i}", ("", None))[1], SavedValue) for i in range(len(holder), index))


def _note_unused(plan: Plan, name: str, saved: Saved) -> None:
    plan.note("unused", name, "", "only in the checkpoint; register an entry of this name to load it")
    plan.unused.append(name)
    for weight in getattr(saved, "weights", ()):  # A glob may name a weight on either side.
        plan.skip.weight(name, weight)
