"""What one rank takes from a checkpoint that several may have saved.

To tell a file that rank 0 saved alone from a file for each rank, rank 0's load waits up to five seconds for the others.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from .._distributed.group import Group, others_load_their_own, world
from .._format.snapshot import CHANGES, Saved, SavedModule, SavedOptimizer, Snapshot
from .._kinds import Live, Registry
from .._plan.options import Options
from .._plan.plan import Plan
from .stages import join_stages, weight_names, without_layers

_STAGED_KINDS = ("module", "optimizer", "scheduler")

Layers = dict[str, set[str]]  # Live entries, each with the names of its weights if it is a module.
Weight = tuple[str, str]  # A live entry, and a name in it.


@dataclass(frozen=True)
class RankView:
    snapshot: Snapshot  # With this rank's entries.
    rank: int
    same_on_all_ranks: frozenset[str]
    plan: Plan  # What differs because the ranks do.
    is_as_saved: bool = True  # Whether this very rank, of as many, saved the entries.


def view_for_rank(snapshot: Snapshot, registry: Registry, options: Options, group: Group) -> RankView:
    """Called on every rank, and unlike planning it may communicate."""
    plan, grouped = Plan(options), group.process_group is not None
    rank, size = (group.rank, group.size) if grouped else world()
    snapshot.share = slice(group.rank, None, group.size)
    resized = snapshot.info.get("world_size", size) != size
    split_changed = False
    if snapshot.other_ranks or group.size > 1:
        here = group.agree(lambda: _live_layers(registry))
        each = group.gather(here)
        anywhere = group.on_first_rank(lambda: _union(each))
        moved = group.agree(
            lambda: _take_own_layers(plan, snapshot, rank, here, anywhere, resized=resized, grouped=grouped)
        )
        split_changed = any(group.all_gather(moved))
        for option in plan.rename, plan.skip, plan.resize:  # One that has a use on another stage is no mistake here.
            option.used.update(*group.all_gather(option.used))
    if resized and not options.weights_only:
        detail = f"{snapshot.info['world_size']} saved, {size} here, so batches and draws will differ"
        plan.note("world-size", "", "world size", detail)
    elif split_changed and not options.weights_only:
        plan.note("rank", "", "stages", "the layers are split among the ranks in another way, so draws will differ")
    if not grouped and size > 1 and not resized and not options.weights_only:
        _note_ranks_left_out(plan, snapshot, rank)
    alike = snapshot.entries.keys() - snapshot.per_rank if snapshot.other_ranks else ()
    return RankView(snapshot, rank, frozenset(alike), plan, not resized and snapshot.info.get("rank", 0) == rank)


def _note_ranks_left_out(plan: Plan, snapshot: Snapshot, rank: int) -> None:
    """Rank 0's report is the one that people print, so it speaks for the ranks whose state was never saved."""
    is_whole_job = bool(snapshot.other_ranks)
    if is_whole_job or "rng" not in snapshot.entries or snapshot.foreign:
        return
    if not others_load_their_own(snapshot.info.get("rank") == rank):
        detail = "the checkpoint has no generators or buffers of the other ranks; process_group saves every rank's"
        plan.note("rank", "", "other ranks", detail)


def _live_layers(registry: Registry) -> Layers:
    live = Live(registry.entries())
    return {name: set(entry.shapes(live)) if entry.kind == "module" else set() for name, entry in live.entries.items()}


def _union(each: list[Layers]) -> Layers:
    entries = {entry for layers in each for entry in layers}
    return {entry: {name for layers in each for name in layers.get(entry, ())} for entry in entries}


def _pairs(layers: Layers) -> set[Weight]:
    return {(entry, name) for entry, names in layers.items() for name in names}


def _take_own_layers(
    plan: Plan, snapshot: Snapshot, rank: int, here: Layers, anywhere: Layers, *, resized: bool, grouped: bool
) -> bool:
    """Leave in the snapshot what this rank is to load. Returns whether those are other layers than it saved."""
    own = replace(snapshot)
    own.become(rank)
    held, held_by_others = _pairs(here), _pairs(anywhere) - _pairs(here)
    saved_here = set(_live_names(plan, own.entries, anywhere).values())
    # With fewer ranks, a stage that none of them saved might otherwise go unnoticed.
    joined = bool(held - saved_here or (resized and grouped)) and join_stages(snapshot, rank)
    if resized and not plan.options.weights_only:
        _note_what_differed(plan, snapshot, joined)
    if not joined:
        snapshot.entries, snapshot.info = own.entries, own.info

    live_names = _live_names(plan, snapshot.entries, anywhere)
    unwanted = {saved for saved, live in live_names.items() if live in held_by_others}
    targets, elsewhere = plan.rename.entries(snapshot.entries, anywhere), anywhere.keys() - here.keys()
    snapshot.entries = {
        entry: saved
        for entry, saved in without_layers(snapshot.entries, unwanted)
        if saved.kind not in _STAGED_KINDS or targets[entry] not in elsewhere
    }
    for entry, name in held.union(live_names.values()):  # Marks the globs that have a use on this stage.
        plan.skip.weight(entry, name)
        plan.resize.weight(entry, name)
    for entry, saved in snapshot.entries.items():
        if isinstance(saved, SavedOptimizer) and saved.own is None and getattr(own.entries.get(entry), "own", None):
            detail = "what it keeps beside its state and groups cannot move to another split; starts fresh"
            plan.note("fresh", entry, "", detail, warn=True)
    gained, lost = (held - saved_here).intersection(live_names.values()), saved_here & held_by_others
    return bool(gained or lost)


def _live_names(plan: Plan, entries: Mapping[str, Saved], anywhere: Layers) -> dict[str, Weight]:
    """For each saved weight's full name, its entry and its name after `rename`."""
    found: dict[str, Weight] = {}
    for entry, target in plan.rename.entries(entries, anywhere).items():
        if isinstance(saved := entries[entry], SavedModule):
            names = weight_names(saved)
            translate = plan.rename.weights((entry, target), names, anywhere.get(target, ()))
            found |= {f"{entry}/{name}": (target, translate(name)) for name in names}
    return found


def _note_what_differed(plan: Plan, snapshot: Snapshot, joined: bool) -> None:
    unshared = snapshot.unshared_weights()
    for name in dict.fromkeys([*snapshot.per_rank, *unshared]):
        made_whole = joined and name in snapshot.entries and snapshot.entries[name].kind in _STAGED_KINDS
        if name not in ("rng", CHANGES) and (name in unshared or not made_whole):
            detail = "differed by rank; each rank takes its old self's, and a new one rank 0's"
            plan.note("rank", name, "", detail, warn=name in unshared)
