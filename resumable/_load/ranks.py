"""What one rank takes from a checkpoint that several may have saved."""

from __future__ import annotations

from dataclasses import dataclass

from .._distributed.group import Group, world
from .._format.snapshot import Snapshot
from .._kinds import Registry
from .._plan.options import Options
from .._plan.plan import Plan


@dataclass(frozen=True)
class RankView:
    snapshot: Snapshot  # With this rank's entries.
    rank: int
    same_on_all_ranks: frozenset[str]
    plan: Plan  # What differs because the ranks do.


def view_for_rank(snapshot: Snapshot, registry: Registry, options: Options, group: Group) -> RankView:
    """Called on every rank, and unlike planning it may communicate."""
    return group.agree(lambda: _view(snapshot, options, group))


def _view(snapshot: Snapshot, options: Options, group: Group) -> RankView:
    plan = Plan(options)
    rank, size = world() if group.process_group is None else (group.rank, group.size)
    if not options.weights_only and snapshot.info.get("world_size", size) != size:
        detail = f"{snapshot.info['world_size']} saved, {size} here, so batches and draws will differ"
        plan.note("world-size", "", "world size", detail)
        unshared = snapshot.unshared_weights()
        for name in dict.fromkeys([*snapshot.per_rank, *unshared]):
            if name != "rng":
                detail = "differed by rank; each rank takes its old self's, and a new one rank 0's"
                plan.note("rank", name, "", detail, warn=name in unshared)
    snapshot.become(rank)
    snapshot.share = slice(group.rank, None, group.size)
    alike = snapshot.entries.keys() - snapshot.per_rank if snapshot.other_ranks else ()
    return RankView(snapshot, rank, frozenset(alike), plan)
