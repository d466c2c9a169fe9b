"""The rate of the first resumed step, where the code's rate or schedule has won.

- Without a scheduler that counts steps, a new rate is used as given.
- Another package's scheduler is run forward only if doing so with its saved arguments gives the saved rate.
- A group that was added after the scheduler was built goes on from its saved rate.
- Once a `ReduceLROnPlateau` beside the others has lowered the rate, a changed schedule goes on from that rate.
- A new scheduler takes the code's base rate if the saved rate is zero.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from torch import Tensor
from torch.optim import lr_scheduler as lr

from ..._compat import optimizers as private
from ..._errors import UserCodeError, user_code
from ..._plan.plan import Plan
from ..._plan.problems import argument
from ..optimizer.merge import MOVING_KEYS, GroupPlan
from . import nodes
from .functions import functions_of
from .merge import Node, ScheduleMerge, steps_taken
from .replay import active, advance, counts_steps, note_rates, quietly, restart, stand_in, twin

_MAX_TURNS = 3  # Of schedulers whose order is searched for.


@dataclass(eq=False)
class Loading:
    """A scheduler that is being loaded."""

    entry: str
    scheduler: Any
    node: Node  # What it is to be restored to.
    built: Node  # The schedule that has won, before its first step.
    saved_built: Node  # The checkpoint's schedule, likewise.
    merge: ScheduleMerge
    start: list[dict[str, Any]] | None  # The groups before the first step, if they were seen.
    checkable: bool = False  # Its functions depend on the step alone, so they can be asked again.


def settle_rates(plan: Plan, siblings: Sequence[Loading]) -> None:
    """Finish the plans of all schedulers on one optimizer."""
    groups, warn = siblings[0].merge.groups, plan.options.prefer == "auto"
    counting = [loading for loading in siblings if counts_steps(loading.scheduler)]
    before, outcomes = describe_rates(groups), {}
    with quietly():
        for loading in counting:
            kept = loading.merge.keep_saved
            differs = (kept or not loading.merge.changes) and _function_differs(loading, alone=len(siblings) == 1)
            if differs is None or (differs and not loading.checkable and plan.options.prefer != "code"):
                detail = "a function in it reads other state, so a change could not be told; the saved rate is used"
                plan.note("schedule", loading.entry, "", detail, exact=True)
            elif differs:
                loading.merge.changes.append("a function in it, which is code and was not saved")
                if kept:
                    outcomes[loading] = "the saved rate is used for one step, and then the function here"
        changed = [loading for loading in siblings if loading.merge.changes and not loading.merge.keep_saved]
        try:
            whole = any(loading in counting for loading in changed)
            followed = move(counting, whole=whole, are_alone=len(counting) == len(siblings))
        except UserCodeError as error:
            entry, steps = counting[0].entry, steps_taken(counting[0].node)
            cure = (
                f'lengthen it, keep the old one with prefer="checkpoint", or restart it with {argument("skip", entry)}'
            )
            plan.refuse(entry, f"the schedule here cannot reach the saved step {steps} ({error.__cause__})", cure)
            return
    for loading in changed:
        outcomes[loading] = (
            f"the schedule here is used, and the next rate is {describe_rates(groups)} where it was {before}"
            if followed
            else f"it cannot be run again from its start, so it goes on with the new arguments from the rate {before}"
        )
    for loading in siblings:
        if loading.merge.changes:
            what = "; ".join(dict.fromkeys(loading.merge.changes))
            detail = f"the schedule has changed ({what}); {outcomes.get(loading, 'the saved schedule is used')}"
            plan.note("schedule", loading.entry, "", detail, exact=loading not in outcomes, warn=warn)


def describe_rates(groups: Sequence[GroupPlan]) -> str:
    rates = (group.values.get("lr") for group in groups)
    distinct = list(dict.fromkeys(f"{float(rate):.6g}" for rate in rates if rate is not None))
    return ", ".join(distinct[:4]) + ", ..." * (len(distinct) > 4)


def move(loadings: Sequence[Loading], *, whole: bool, are_alone: bool = True) -> bool:
    """Give the code's rate at the saved step to every group, or to those that need it. False if it cannot be told.

    Unless they `are_alone`, another scheduler may have changed the rate too, as at a plateau.
    """
    if not loadings:
        return True
    groups, keys = loadings[0].merge.groups, []
    for index, group in enumerate(groups):
        own = whole or not group.lineage.sources or any(index in loading.merge.rescheduled for loading in loadings)
        # A group that was added mid-run has not been through the whole schedule, and has no initial_lr.
        late = group.lineage.sources and "initial_lr" not in group.values
        keys.append([key for key in MOVING_KEYS if not late and (own or key in group.code_won)])
    if not any("lr" in some or (some and _cycles_momentum(loadings)) for some in keys):
        return True
    order = _faithful_order(loadings, are_alone=are_alone)
    if order is None:
        return False
    twins = _replayed(order, [loading.built for loading in order])
    for group, some, replayed in zip(groups, keys, twins[0].optimizer.param_groups, strict=True):
        group.values.update({key: replayed[key] for key in some if key in replayed})
    for loading, copied in zip(order, twins, strict=True):
        if whole:
            loading.node = nodes.to_node(copied)
        else:
            _patch_rates(loading.node, nodes.to_node(copied), {i for i, some in enumerate(keys) if "lr" in some})
    return True


def _faithful_order(loadings: Sequence[Loading], *, are_alone: bool) -> Sequence[Loading] | None:
    """An order in which to step them that gives the saved rate from the saved schedule. None if a replay would lie."""
    builtin = all(nodes.to_node(s)["builtin"] for loading in loadings for s in nodes.walk(loading.scheduler))
    is_known = builtin and are_alone
    if (is_known and len(loadings) == 1) or len(loadings) > _MAX_TURNS:
        return loadings
    groups = loadings[0].merge.groups
    for order in permutations(loadings):
        replayed = _replayed(order, [loading.saved_built for loading in order])[0].optimizer.param_groups
        if _agree(groups, [group["lr"] for group in replayed], [group.values["lr"] for group in groups]):
            return order
    return loadings if is_known else None


def _stand_in(loading: Loading) -> Any:
    optimizer = loading.scheduler.optimizer
    pairs = zip(optimizer.param_groups, loading.merge.groups, strict=True)
    return stand_in(
        [{**live, "params": [], **group.values} for live, group in pairs], getattr(optimizer, "defaults", {})
    )


def _replayed(loadings: Sequence[Loading], built: Sequence[Node]) -> list[Any]:
    """Copies of the schedulers, run from their first step to the saved one."""
    optimizer = _stand_in(loadings[0])
    twins = [twin(loading.scheduler, optimizer) for loading in loadings]
    for copied, node in zip(twins, built, strict=True):
        nodes.restore(copied, node)
    start = loadings[0].start or []
    if not built[0]["builtin"] and len(twins) == 1 and len(start) == len(optimizer.param_groups):
        _rewind(twins[0], stand_in(start, {}).param_groups)
    else:
        restart(twins)
    counts = [steps_taken(loading.node) or 0 for loading in loadings]
    if len(set(counts)) == 1:
        advance(twins, counts[0])
    else:  # They have taken turns, as a warm-up does before the main schedule.
        for copied, count in zip(twins, counts, strict=True):
            advance([copied], count)
    return twins


def _rewind(scheduler: Any, start: Sequence[dict[str, Any]]) -> None:
    """Another package's constructor may do more than take a first step, so its outcome is scaled to the base rate."""
    groups = scheduler.optimizer.param_groups
    for group, settings in zip(groups, start, strict=True):
        scale = group["initial_lr"] / settings["initial_lr"] if settings.get("initial_lr") else 1
        group.update({key: settings[key] for key in MOVING_KEYS if key in settings})
        group["lr"] = group["lr"] * scale
    for inner in nodes.walk(scheduler):
        bases = zip(getattr(inner, "base_lrs", ()), groups, start, strict=False)
        inner.base_lrs = [now["initial_lr"] if base == then.get("initial_lr") else base for base, now, then in bases]
    note_rates(scheduler)


def _cycles_momentum(loadings: Sequence[Loading]) -> bool:
    return any(getattr(s, "cycle_momentum", False) for loading in loadings for s in nodes.walk(loading.scheduler))


def _patch_rates(node: Node, replayed: Node, indices: set[int]) -> None:
    rates, new = node["state"].get(private.last_rates.name), replayed["state"].get(private.last_rates.name)
    if isinstance(rates, list) and isinstance(new, list):
        node["state"][private.last_rates.name] = [
            rate if i in indices or i >= len(rates) else rates[i] for i, rate in enumerate(new)
        ]
    for attribute, items in node["children"].items():
        for child, other in zip(items, replayed["children"][attribute], strict=True):
            _patch_rates(child, other, indices)


def _function_differs(loading: Loading, *, alone: bool) -> bool | None:
    """None if the function cannot be asked."""
    saved = loading.node["state"].get(private.last_rates.name)
    if not saved or not any(map(functions_of, nodes.walk(loading.scheduler))):
        return False
    try:
        copied = twin(loading.scheduler, _stand_in(loading))
        nodes.restore(copied, loading.node)
        current = active(copied)
        if isinstance(current, (lr.LambdaLR, lr.CyclicLR)) and functions_of(current):
            with user_code():
                rates = current.get_lr()
        elif alone and any(map(functions_of, nodes.walk(current))):
            rates = private.last_rates(_replayed([loading], [loading.built])[0])
        else:
            return False
    except UserCodeError:  # It may need state that has not been restored yet.
        return None
    return not _agree(loading.merge.groups, rates, saved)


def _agree(groups: Sequence[GroupPlan], rates: Sequence[Any], saved: Sequence[Any]) -> bool:
    """Whether recomputed rates are the saved ones, in the groups that have kept their saved base rate."""
    return all(
        math.isclose(float(now), float(then), rel_tol=1e-4 if isinstance(then, Tensor) else 1e-9)
        for group, now, then in zip(groups, rates, saved, strict=False)
        if group.lineage.sources and "lr" not in group.code_won and "initial_lr" in group.values
    )
