"""The settings that each live group gets."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..._format.lazy import realize
from ..._format.tree import equivalent
from ..._report import abridge, brief
from .context import Context, PartLoad
from .merge import CODE_KEYS, GroupPlan, merge_group, trace_groups
from .parts import Part, is_code
from .references import references_in
from .settings import Origins, settings_of, write_setting


class GroupLoad(NamedTuple):
    group_id: int
    planned: GroupPlan
    write: Callable[[GroupPlan], None]  # Takes the settings once the schedulers have had their say.


def plan_groups(context: Context, load: PartLoad, origins: Origins, planned: Collection[int]) -> Iterator[GroupLoad]:
    """`planned` are the ids of the groups that this optimizer shares with one that is planned already."""
    plan, part = context.plan, load.part
    saved = realize(load.saved.groups)
    schedule_keys = {key for entry in context.live.entries.values() for key in entry.group_arguments(part.groups)}
    lineages = trace_groups(load.saved_order, load.live_order)
    conflicts: dict[tuple[str, bool], list[str]] = {}  # The groups that have each.
    for index, (group, lineage) in enumerate(zip(part.groups, lineages, strict=True)):
        if id(group) in planned:
            continue
        current = settings_of(group, context.references.to_saved)
        merged = merge_group(lineage, current, origins.code(part, index), saved, plan.options.prefer, schedule_keys)
        label = abridge([name.removeprefix("model/") for name in load.live_order[index]], 2)
        if not lineage.same and lineage.sources:
            context.note("regrouped", label, "its group was split or merged", exact=True)
        for key, (there, here) in merged.conflicts.items():
            if key not in schedule_keys:
                restored = lineage.same and key not in merged.code_won
                outcome = 'the saved one is used; prefer="code" takes the other' if restored else "the one here is used"
                detail = f"{key} {brief(there)} saved, {brief(here)} here; {outcome}"
                conflicts.setdefault((detail, restored), []).append(label)
        yield GroupLoad(id(group), merged, partial(_write, context, part, index, current, origins))
    for (detail, restored), labels in conflicts.items():
        for label in [""] if len(labels) == len(part.groups) > 1 else labels:
            context.note("setting", label, detail, exact=restored, warn=plan.options.prefer == "auto")


def _write(
    context: Context, part: Part, index: int, before: dict[str, Any], origins: Origins, merged: GroupPlan
) -> None:
    group = part.groups[index]
    device = group["params"][0].device if group["params"] else "cpu"
    for key in group.keys() - CODE_KEYS - merged.values.keys():
        if not is_code(group[key]):
            del group[key]  # Left by steps of the run that is being abandoned.
    for key, value in merged.values.items():
        is_rate = key in ("lr", "initial_lr")
        if references_in(value):
            if not equivalent(value, before.get(key)) and context.can_make(value):
                group[key] = context.make(value, lambda _, item: item)
        elif not isinstance(value, Tensor):
            write_setting(group, key, value)
        elif is_rate and not isinstance(group["lr"], Tensor):
            group[key] = value.item()
        else:
            write_setting(group, key, value.to(device if is_rate or value.dim() else "cpu", copy=True))
    origins.loaded(part, index, merged.built)
