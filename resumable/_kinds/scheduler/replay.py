"""Running a copy of a schedule forward, to learn the rate that the code gives at a step.

Up to 300,000 group updates it is stepped, which rounds exactly as training would have. Beyond that, torch's schedulers
use their formulas; other classes are still stepped. Schedulers side by side on one optimizer are run in step if their
counts are equal, and else one after the other.
"""

from __future__ import annotations

import copy
import inspect
import math
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

from ..._compat import optimizers as private
from ..._errors import user_code
from ..._format.tree import detached_copy, map_leaves
from ..._generators import preserved
from ..optimizer.parts import is_code, is_optimizer
from ..optimizer.settings import write_setting
from .nodes import is_scheduler, nested

# Up to this many group updates are stepped through, which rounds exactly as training does. Beyond it formulas are
# used where a scheduler has one.
_STEP_BUDGET = 300_000
_ABSOLUTE = (lr.LambdaLR, lr.CyclicLR, lr.OneCycleLR)  # Their rate depends on the step alone.
_SCALING = (lr.StepLR, lr.MultiStepLR, lr.ConstantLR, lr.LinearLR, lr.ExponentialLR, lr.PolynomialLR)


def counts_steps(scheduler: object) -> bool:
    """Whether the rate follows from the number of steps, rather than from a metric."""
    if not isinstance(scheduler, lr.LRScheduler) or isinstance(scheduler, lr.ReduceLROnPlateau):
        return False
    required = [p for p in inspect.signature(scheduler.step).parameters.values() if p.default is p.empty]
    inner = (child for items in nested(scheduler).values() for child in items)
    return all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in required) and all(map(counts_steps, inner))


def stand_in(groups: Sequence[Mapping[str, Any]], defaults: Mapping[str, Any]) -> Any:
    return private.stand_in_optimizer(detached_copy(list(groups)), defaults)


def twin(scheduler: Any, optimizer: Any) -> Any:
    """A copy that drives `optimizer` and shares no state with the original."""
    copied = object.__new__(type(scheduler))

    def convert(leaf: Any) -> Any:
        if is_optimizer(leaf):
            return optimizer
        if is_scheduler(leaf):
            return twin(leaf, optimizer)
        if isinstance(leaf, MethodType) and leaf.__self__ is scheduler:
            return MethodType(leaf.__func__, copied)
        if callable(leaf) and not is_code(leaf) and hasattr(leaf, "__dict__"):
            leaf = copy.copy(leaf)
            vars(leaf).update(detached_copy(vars(leaf)))
        return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

    vars(copied).update(map_leaves(vars(scheduler), convert))
    return copied


@contextmanager
def quietly() -> Iterator[None]:
    """Without warnings, and without a trace in the global generators."""
    with warnings.catch_warnings(), preserved():
        warnings.simplefilter("ignore")
        yield


def restart(schedulers: Sequence[lr.LRScheduler]) -> None:
    """Do again what their constructors did, from each group's `initial_lr`."""
    _reset_rates(schedulers[0])
    for scheduler in schedulers:
        _restart(scheduler)


def _reset_rates(scheduler: lr.LRScheduler) -> None:
    for group in scheduler.optimizer.param_groups:
        write_setting(group, "lr", group.setdefault("initial_lr", detached_copy(group["lr"])))


def _restart(scheduler: lr.LRScheduler) -> None:
    for items in nested(scheduler).values():
        for child in items:
            _restart(child)
    if isinstance(scheduler, lr.SequentialLR):
        scheduler.last_epoch = 0
        _reset_rates(scheduler)
        _undo_first_step(scheduler)
        _first_step(active(scheduler, depth=1))
    elif not isinstance(scheduler, lr.ChainedScheduler):
        scheduler.base_lrs = detached_copy([group["initial_lr"] for group in scheduler.optimizer.param_groups])
        scheduler.last_epoch = -1
        if isinstance(scheduler, lr.CosineAnnealingWarmRestarts):
            scheduler.T_cur, scheduler.T_i = -1, scheduler.T_0
        _first_step(scheduler)
    note_rates(scheduler)


def _first_step(scheduler: lr.LRScheduler) -> None:
    with user_code():
        private.first_step(scheduler)()


def _undo_first_step(scheduler: lr.LRScheduler) -> None:
    for child in private.members(scheduler):
        if hasattr(child, private.members.name):
            _undo_first_step(child)
        else:
            child.last_epoch -= 1


def note_rates(scheduler: Any) -> None:
    vars(scheduler)[private.last_rates.name] = detached_copy(
        [group["lr"] for group in scheduler.optimizer.param_groups]
    )


def active(scheduler: Any, depth: int = -1) -> Any:
    """The scheduler in a sequence whose turn it is."""
    if not depth or not isinstance(scheduler, lr.SequentialLR):
        return scheduler
    return active(
        private.members(scheduler)[bisect_right(private.milestones(scheduler), scheduler.last_epoch)], depth - 1
    )


def advance(schedulers: Sequence[lr.LRScheduler], count: int) -> None:
    """Step all of them `count` times, as a chain does."""
    first = schedulers[0]
    work = count * len(schedulers) * len(first.optimizer.param_groups)
    alone = len(schedulers) == 1
    if count <= 2:
        _step(schedulers, count)
    elif alone and type(first) is lr.SequentialLR:
        _advance_sequence(first, count)
    elif alone and type(first) is lr.ChainedScheduler:
        advance(private.members(first), count)
        note_rates(first)
    elif alone and _is_absolute(first):
        _skip(first, count - 1)
        _step([first], 1)
    elif work <= _STEP_BUDGET or not all(_has_formula(scheduler, alone, count) for scheduler in schedulers):
        _step(schedulers, count)
    else:
        _step(schedulers, 1)  # A first step may be special.
        for scheduler in schedulers:
            _jump(scheduler, count - 1, alone)


def _step(schedulers: Sequence[lr.LRScheduler], count: int) -> None:
    steps = [scheduler.step for scheduler in schedulers]
    with user_code():
        for _ in range(count):
            for step in steps:
                step()


def _skip(scheduler: lr.LRScheduler, count: int) -> None:
    scheduler.last_epoch += count
    private.step_count.set(scheduler, private.step_count(scheduler) + count)


def _advance_sequence(sequence: lr.SequentialLR, count: int) -> None:
    end = sequence.last_epoch + count
    while sequence.last_epoch < end:
        stop = min([end, *(milestone for milestone in private.milestones(sequence) if milestone > sequence.last_epoch)])
        between = int(stop - sequence.last_epoch - 1)
        advance([active(sequence, depth=1)], between)
        sequence.last_epoch += between
        _step([sequence], 1)


def _is_absolute(scheduler: lr.LRScheduler) -> bool:
    functions = [*getattr(scheduler, "lr_lambdas", ()), getattr(scheduler, private.scale_function.name, None)]
    # A callable object may count its calls.
    return type(scheduler) in _ABSOLUTE and all(function is None or is_code(function) for function in functions)


def _has_formula(scheduler: Any, alone: bool, count: int) -> bool:
    kind = type(scheduler)
    if kind is lr.CosineAnnealingLR:
        return alone or (scheduler.eta_min == 0 and scheduler.last_epoch + count <= scheduler.T_max)
    return kind in (*_SCALING, lr.MultiplicativeLR) or (alone and kind in (lr.CosineAnnealingWarmRestarts, SWALR))


def _jump(scheduler: Any, count: int, alone: bool) -> None:
    groups = scheduler.optimizer.param_groups
    if isinstance(scheduler, lr.CosineAnnealingWarmRestarts):
        position = scheduler.T_cur + count - 1
        while position >= scheduler.T_i:
            position, scheduler.T_i = position - scheduler.T_i, scheduler.T_i * scheduler.T_mult
        scheduler.T_cur, scheduler.last_epoch = position, scheduler.last_epoch + count - 1
        _step([scheduler], 1)
    elif isinstance(scheduler, SWALR) and min(count, scheduler.anneal_epochs - scheduler.last_epoch) > _STEP_BUDGET:
        steps = range(scheduler.last_epoch, scheduler.last_epoch + count + 1)
        then, now = (1 - scheduler.anneal_func(min(1, steps[end] / scheduler.anneal_epochs)) for end in (0, -1))
        _skip(scheduler, count)
        for group in groups:
            write_setting(group, "lr", group["swa_lr"] + (group["lr"] - group["swa_lr"]) * now / then)
    elif isinstance(scheduler, SWALR):
        annealing = min(count, scheduler.anneal_epochs + 2)
        _step([scheduler], annealing)
        _skip(scheduler, count - annealing)
    elif isinstance(scheduler, lr.MultiplicativeLR):
        steps = range(scheduler.last_epoch + 1, scheduler.last_epoch + count + 1)
        with user_code():
            factors = {function: math.prod(map(function, steps)) for function in set(scheduler.lr_lambdas)}
        _skip(scheduler, count)
        for group, function in zip(groups, scheduler.lr_lambdas, strict=True):
            write_setting(group, "lr", group["lr"] * factors[function])
    else:
        before = private.closed_form_rates(scheduler)()
        _skip(scheduler, count)
        for group, then, now in zip(groups, before, private.closed_form_rates(scheduler)(), strict=True):
            write_setting(group, "lr", now if alone or not then else group["lr"] * now / then)
    note_rates(scheduler)
