"""The rate of the first resumed step, where the code's rate or schedule has won."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import lr_scheduler as lr

from ..._plan.groups import MOVING_KEYS, GroupPlan
from ..._plan.plan import Plan
from ..._plan.problems import argument
from ..._plan.schedule import Node, ScheduleMerge, steps_taken
from . import nodes
from .replay import active, advance, counts_steps, quietly, restart, stand_in, twin


@dataclass(eq=False)
class Loading:
    """A scheduler that is being loaded."""

    entry: str
    scheduler: Any
    node: Node  # What it is to be restored to.
    built: Node
    merge: ScheduleMerge
    start: list[dict[str, Any]] | None  # The groups before the first step, if they were seen.
    stateful: bool  # Its callables keep state, so their answers cannot be checked afterwards.


def settle_rates(plan: Plan, siblings: Sequence[Loading]) -> None:
    """Finish the plans of all schedulers on one optimizer."""
    groups = siblings[0].merge.groups
    counting = [loading for loading in siblings if counts_steps(loading.scheduler)]
    before = _rates(groups)
    changed = [loading for loading in siblings if loading.merge.changes and not loading.merge.keep_saved]
    try:
        with quietly():
            for loading in counting:
                if loading not in changed and _lambda_differs(loading, groups, alone=len(siblings) == 1):
                    loading.merge.changes.append("a function in it, which is code and was not saved")
                    changed.append(loading)
            _move(counting, groups, whole=any(loading in counting for loading in changed))
    except Exception as error:
        entry, steps = counting[0].entry, steps_taken(counting[0].node)
        cure = f'lengthen it, keep the old one with prefer="checkpoint", or restart it with {argument("skip", entry)}'
        plan.refuse(entry, f"the schedule here cannot reach the saved step {steps} ({error})", cure)
        return
    for loading in siblings:
        if loading.merge.changes:
            what = "; ".join(dict.fromkeys(loading.merge.changes))
            if loading in changed:
                outcome = f"the schedule here is used, and the next rate is {_rates(groups)} where it was {before}"
            else:
                outcome = "the saved schedule is used"
            detail = f"the schedule has changed ({what}); {outcome}"
            plan.note(
                "schedule", loading.entry, "", detail, exact=loading not in changed, warn=plan.options.prefer == "auto"
            )


def _rates(groups: Sequence[GroupPlan]) -> str:
    distinct = list(
        dict.fromkeys(f"{float(group.values['lr']):.6g}" for group in groups if group.values.get("lr") is not None)
    )
    return ", ".join(distinct[:4]) + ", ..." * (len(distinct) > 4)


def _stand_in(loading: Loading, groups: Sequence[GroupPlan]) -> Any:
    optimizer = loading.scheduler.optimizer
    values = [
        {**live, "params": [], **group.values} for live, group in zip(optimizer.param_groups, groups, strict=True)
    ]
    return stand_in(values, getattr(optimizer, "defaults", {}))


def _replayed(loadings: Sequence[Loading], groups: Sequence[GroupPlan]) -> list[Any]:
    """Copies of the schedulers, run from their first step to the saved one."""
    optimizer = _stand_in(loadings[0], groups)
    twins = [twin(loading.scheduler, optimizer) for loading in loadings]
    for copied, loading in zip(twins, loadings, strict=True):
        nodes.restore(copied, loading.built)
    start = loadings[0].start or []
    if not loadings[0].built["builtin"] and len(twins) == 1 and len(start) == len(groups):
        # Another package's constructor may do more than take a first step, so its outcome is scaled instead.
        for group, settings in zip(optimizer.param_groups, stand_in(start, {}).param_groups, strict=True):
            group.update({key: settings[key] for key in MOVING_KEYS if key in settings})
            if settings.get("initial_lr"):
                group["lr"] = group["lr"] * (group["initial_lr"] / settings["initial_lr"])
        twins[0].base_lrs = [group.get("initial_lr") for group in optimizer.param_groups]
        twins[0]._last_lr = [group["lr"] for group in optimizer.param_groups]
    else:
        restart(twins)
    counts = [steps_taken(loading.node) or 0 for loading in loadings]
    if len(set(counts)) == 1:
        advance(twins, counts[0])
    else:  # They have taken turns, as a warm-up does before the main schedule.
        for copied, count in zip(twins, counts, strict=True):
            advance([copied], count)
    return twins


def _move(loadings: Sequence[Loading], groups: Sequence[GroupPlan], *, whole: bool) -> None:
    """Give the code's rate at the saved step to every group, or to those that need it."""
    keys = []
    for index, group in enumerate(groups):
        own = whole or not group.lineage.sources or any(index in loading.merge.rescheduled for loading in loadings)
        keys.append([key for key in MOVING_KEYS if own or key in group.code_won])
    if not loadings or not any("lr" in some or (some and _cycles_momentum(loadings)) for some in keys):
        return
    twins = _replayed(loadings, groups)
    for group, some, replayed in zip(groups, keys, twins[0].optimizer.param_groups, strict=True):
        group.values.update({key: replayed[key] for key in some if key in replayed})
    for loading, copied in zip(loadings, twins, strict=True):
        if whole:
            loading.node = nodes.to_node(copied)
        else:
            _patch_rates(loading.node, nodes.to_node(copied), [i for i, some in enumerate(keys) if "lr" in some])


def _cycles_momentum(loadings: Sequence[Loading]) -> bool:
    return any(getattr(s, "cycle_momentum", False) for loading in loadings for s in nodes.walk(loading.scheduler))


def _patch_rates(node: Node, replayed: Node, indices: Sequence[int]) -> None:
    rates, new = node["state"].get("_last_lr"), replayed["state"].get("_last_lr")
    if isinstance(rates, list) and isinstance(new, list):
        node["state"]["_last_lr"] = [
            new[i] if i in set(indices) or i >= len(rates) else rates[i] for i in range(len(new))
        ]
    for attribute, items in node["children"].items():
        for child, other in zip(items, replayed["children"][attribute], strict=True):
            _patch_rates(child, other, indices)


def _has_function(scheduler: Any) -> bool:
    return (
        isinstance(scheduler, (lr.LambdaLR, lr.MultiplicativeLR))
        or getattr(scheduler, "_scale_fn_custom", None) is not None
    )


def _lambda_differs(loading: Loading, groups: Sequence[GroupPlan], *, alone: bool) -> bool:
    """Functions are not saved, so the only sign of a change is that they no longer give the saved rate."""
    saved = loading.node["state"].get("_last_lr")
    if loading.stateful or not saved or not any(map(_has_function, nodes.walk(loading.scheduler))):
        return False
    copied = twin(loading.scheduler, _stand_in(loading, groups))
    nodes.restore(copied, loading.node)
    current = active(copied)
    if isinstance(current, (lr.LambdaLR, lr.CyclicLR)) and _has_function(current):
        rates = current.get_lr()
    elif alone and any(map(_has_function, nodes.walk(current))):
        rates = _replayed([loading], groups)[0]._last_lr
    else:
        return False
    return any(
        not math.isclose(float(now), float(then), rel_tol=1e-4 if isinstance(then, Tensor) else 1e-9)
        for group, now, then in zip(groups, rates, saved, strict=False)
        if group.lineage.sources and "lr" not in group.code_won
    )
