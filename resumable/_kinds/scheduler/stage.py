"""The third stage of a load: schedulers, and the rate of the first resumed step."""

from __future__ import annotations

from ..._plan.plan import Plan
from ..base import AfterWeights
from ..optimizer.merge import Groups
from .entry import SchedulerEntry
from .rates import Loading, settle_rates


def plan_schedulers(load: AfterWeights, settings: Groups) -> tuple[Plan, Groups]:
    """Takes the groups' settings as the optimizers have planned them, and returns them with their final rates."""
    plan, groups = Plan(load.options), {key: group.copy() for key, group in settings.items()}
    entries = load.live.of(SchedulerEntry)
    loaded: dict[int, list[Loading]] = {}  # By the id of their optimizer's first group.
    starting: list[SchedulerEntry] = []
    for entry in entries:
        if source := entry.source(plan, load):
            if loading := entry.plan(plan, load, source.saved, groups):
                loaded.setdefault(id(entry.groups[0]), []).append(loading)
        elif entry.name not in load.left_out and all(id(group) in groups for group in entry.groups):
            starting += [entry] * entry.plan_fresh([groups[id(group)] for group in entry.groups])
    for entry in entries:  # A rate depends on all the schedulers of its optimizer, so this waits until all are known.
        siblings = loaded.get(id(entry.groups[0]), [])
        if entry in starting:
            entry.start_from_saved_rate(plan, [groups[id(group)] for group in entry.groups], alone=not siblings)
        elif siblings and siblings[0].entry == entry.name:
            settle_rates(plan, siblings)
    return plan, groups
