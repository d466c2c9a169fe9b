"""The settings that each live group gets."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from ..._format.lazy import realize
from ..._format.tree import equivalent
from ..._report import abridge, brief
from .context import Context, PartLoad
from .merge import CODE_KEYS, GroupPlan, merge_group, trace_groups
from .parts import Part, is_code
from .references import references_in
from .settings import Origins, settings_of, write_setting


def plan_groups(context: Context, load: PartLoad, origins: Origins) -> Iterator[Callable[[], None]]:
    """Yields a function that writes each group, from a `GroupPlan` that its scheduler may still change."""
    plan, part = context.plan, load.part
    saved = realize([{key: group[key] for key in ("settings", "built", "unknown")} for group in load.saved.groups])
    schedulers = [entry for entry in context.live.of_kind("scheduler") if entry.drives(part.groups)]
    schedule_keys = {key for entry in schedulers for key in entry.group_arguments()}
    lineages = trace_groups(load.saved_order, load.live_order)
    for index, (group, lineage) in enumerate(zip(part.groups, lineages, strict=True)):
        if id(group) in plan.groups:  # Shared with the optimizer that wraps this one.
            continue
        current = settings_of(group, context.references.to_saved)
        merged = merge_group(lineage, current, origins.code(part, index), saved, plan.options.prefer, schedule_keys)
        plan.groups[id(group)] = merged
        label = abridge([name.removeprefix("model/") for name in load.live_order[index]], 2)
        if not lineage.same and lineage.sources:
            context.note("regrouped", label, "its group was split or merged", exact=True)
        for key, (there, here) in merged.conflicts.items():
            if key not in schedule_keys:
                restored = lineage.same and key not in merged.code_won
                outcome = 'the saved one is used; prefer="code" takes the other' if restored else "the one here is used"
                detail = f"{key} {brief(there)} saved, {brief(here)} here; {outcome}"
                context.note("setting", label, detail, exact=restored, warn=plan.options.prefer == "auto")
        yield partial(_write, context, part, index, merged, current, origins)


def _write(
    context: Context, part: Part, index: int, merged: GroupPlan, before: dict[str, Any], origins: Origins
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
