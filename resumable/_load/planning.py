"""Planning the load of a whole state, in stages. Each takes the results of those before it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from .._distributed.group import Group
from .._distributed.parts import needs_group
from .._format.damage import parsing
from .._format.snapshot import CHANGES
from .._garbage import collection_postponed
from .._graph import Ignored, Undo
from .._kinds import AfterWeights, Live, Load, Registry
from .._kinds.base import IndependentEntry, WeightsEntry
from .._kinds.containers import reassemble
from .._kinds.ignoring import without_ignored
from .._kinds.optimizer.stage import plan_optimizers
from .._kinds.scheduler.entry import plan_schedulers
from .._kinds.weights import Weights, note_changed_ties
from .._place.notes import read_notes, tell
from .._plan.options import Options
from .._plan.plan import Plan, Step
from .._plan.problems import mismatch_error
from .advice import refuse_idle_options, suggest_entry_renames
from .binding import bind
from .changes import restore_changes
from .drift import note_surroundings, note_switches, note_versions
from .ranks import RankView
from .selection import adopted_entries, leave_out_ignored, select


@collection_postponed()
def make_plan(
    registry: Registry, view: RankView, options: Options, group: Group, logged: Collection[str], undo: Undo
) -> Plan:
    """Raises `MismatchError` with all that does not fit. `logged` are the histories that only logging has created.

    The first stage writes slots of live objects. Unless the plan is carried out, the caller must `undo` that.
    """
    snapshot = view.snapshot
    with parsing(snapshot.name):
        ignored = Ignored([*snapshot.info.get("ignore", ()), *options.ignore])
    changes_plan = restore_changes(registry, snapshot, options, undo, compares=view.is_as_saved)
    snapshot = replace(snapshot, entries=without_ignored(snapshot.entries, ignored))
    snapshot.entries.pop(CHANGES, None)
    entries = registry.entries()
    if containers := snapshot.info.get("containers", {}):
        with parsing(snapshot.name):
            snapshot = replace(snapshot, entries=reassemble(snapshot.entries, containers, registry.containers))
        entries = registry.entries(split=containers.keys() - snapshot.entries.keys())
    live = Live(entries, rank=view.rank, group=group.process_group, values=registry.values)
    binding_plan, bindings = bind(snapshot, options, live, registry.containers)
    note_versions(binding_plan, snapshot.info.get("versions", {}))
    if not options.weights_only:
        note_surroundings(binding_plan, snapshot.info.get("surroundings", {}), registry.tracker.baseline.device)
        note_switches(binding_plan, snapshot.info.get("switches", {}))
        with parsing(snapshot.name):
            registry.tracker.note_unlisted(binding_plan, snapshot.info, entries, ignored)
            tell(binding_plan, read_notes(snapshot.info.get("place", {}), snapshot), ignored, is_sure=False)
    known = list(dict.fromkeys([*entries, *bindings, *snapshot.entries, *registry.tracker.baseline.roots]))
    if options.weights_only:
        live = replace(live, entries={name: e for name, e in entries.items() if isinstance(e, WeightsEntry)})
        bindings = {name: binding for name, binding in bindings.items() if name in live.entries}
    start = Load(options, live, bindings, snapshot.foreign, snapshot.info.get("rank", 0), view.same_on_all_ranks)

    selection_plan, start = select(start)
    start = leave_out_ignored(start, ignored)
    weights_plan, load = _plan_weights(start)
    training_plan = plan_training(load)
    rest_plan = _plan_rest(load, registry, containers, logged)

    if group.process_group is None and any(entry.is_sharded() for entry in live.entries.values()):
        raise needs_group("load(path)")
    plan = Plan.join(view.plan, binding_plan, selection_plan, weights_plan, training_plan, changes_plan, rest_plan)
    suggest_entry_renames(plan, load)
    if not options.other_stage:
        refuse_idle_options(plan, load, known)
    return fitting(plan, snapshot.name)


def _plan_weights(load: Load) -> tuple[Plan, AfterWeights]:
    plan = Plan(load.options)
    entries = [entry for entry in load.live.entries.values() if isinstance(entry, WeightsEntry)]
    weights = Weights.join(entry.plan(plan, load) for entry in entries)
    note_changed_ties(plan, weights, foreign=load.foreign)
    return plan, AfterWeights(**vars(load), weights=weights)


def plan_training(load: AfterWeights) -> Plan:
    """Optimizer state follows the weights, and the rates follow the groups."""
    optimizers_plan, optimizers = plan_optimizers(load)
    schedulers_plan, groups = plan_schedulers(load, optimizers.groups)
    optimizers_plan.steps += optimizers.settings_steps(groups)
    return Plan.join(optimizers_plan, schedulers_plan)


def _plan_rest(load: AfterWeights, registry: Registry, containers: Mapping[str, Any], logged: Collection[str]) -> Plan:
    plan = Plan(load.options)
    entries = [entry for entry in load.live.entries.values() if isinstance(entry, IndependentEntry)]
    for entry in (*entries, *adopted_entries(plan, load, registry, containers)):
        logged_since = entry.name in logged and entry.name not in load.bindings and entry.name not in load.left_out
        if logged_since and not plan.skip.entry(entry.name):
            plan.steps.append(Step(entry.name, entry.value.clear))
        elif source := entry.source(plan, load):
            entry.plan(plan, load, source.saved)
    return plan


def fitting(plan: Plan, source: str) -> Plan:
    """The plan, unless it has mismatches."""
    if plan.problems:
        raise mismatch_error(source, plan.problems, plan.options)
    return plan
