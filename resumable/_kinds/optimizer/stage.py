"""The second stage of a load: optimizer state, and the settings of the groups."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from ..._plan.plan import Plan, Step
from ..base import AfterWeights
from .entry import OptimizerEntry
from .load import OptimizerLoad
from .merge import Groups


@dataclass(frozen=True)
class Optimizers:
    loads: list[OptimizerLoad]

    @property
    def groups(self) -> Groups:
        """The settings that have won, before any scheduler has moved a rate."""
        return {group.group_id: group.planned for load in self.loads for group in load.groups}

    def settings_steps(self, final: Groups) -> list[Step]:
        return [Step(load.context.entry, partial(load.write_settings, final)) for load in self.loads]


def plan_optimizers(load: AfterWeights) -> tuple[Plan, Optimizers]:
    plan, optimizers = Plan(load.options), Optimizers([])
    for entry in load.live.of(OptimizerEntry):
        if loading := entry.plan(plan, load, optimizers.groups):
            optimizers.loads.append(loading)
    return plan, optimizers
