"""Loading a late checkpoint under a changed schedule, which has to be moved to the saved step.

The model is tiny, and the schedule has doubled in length, for each of torch's schedulers that counts steps.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

from resumable import ResumableState

from .results import Result
from .timing import interleave, seconds
from .workload import Setup

Schedule = Callable[[torch.optim.Optimizer, int], Any]  # From an optimizer and the planned number of steps.

_SHOWN = 3
_SCHEDULES: dict[str, Schedule] = {
    "LambdaLR": lambda o, n: lr.LambdaLR(o, lambda step: 1 - step / n),
    "MultiplicativeLR": lambda o, n: lr.MultiplicativeLR(o, lambda step: 1 - 1 / n),
    "StepLR": lambda o, n: lr.StepLR(o, n // 10),
    "MultiStepLR": lambda o, n: lr.MultiStepLR(o, [n // 3, n // 2]),
    "ConstantLR": lambda o, n: lr.ConstantLR(o, total_iters=n // 3),
    "LinearLR": lambda o, n: lr.LinearLR(o, total_iters=n),
    "ExponentialLR": lambda o, n: lr.ExponentialLR(o, 1 - 1 / n),
    "PolynomialLR": lambda o, n: lr.PolynomialLR(o, n),
    "CosineAnnealingLR": lambda o, n: lr.CosineAnnealingLR(o, n),
    "CosineAnnealingWarmRestarts": lambda o, n: lr.CosineAnnealingWarmRestarts(o, n // 7),
    "CyclicLR": lambda o, n: lr.CyclicLR(o, 0.01, 0.1, n // 7),
    "OneCycleLR": lambda o, n: lr.OneCycleLR(o, 0.1, n),
    "SWALR": lambda o, n: SWALR(o, 0.01, n),
    "SequentialLR": lambda o, n: lr.SequentialLR(
        o, [lr.LinearLR(o, total_iters=n // 100), lr.CosineAnnealingLR(o, n)], [n // 100]
    ),
    "ChainedScheduler": lambda o, n: lr.ChainedScheduler(
        [lr.LinearLR(o, total_iters=n // 100), lr.ExponentialLR(o, 1 - 1 / n)]
    ),
}


def _state(schedule: Schedule, planned: int) -> ResumableState:
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return ResumableState(model, optimizer, schedule(optimizer, planned))


def _skip(scheduler: Any, count: int) -> None:
    """Only the position matters, since the saved schedule is replaced. Real steps would take minutes."""
    for counter in vars(scheduler).keys() & {"last_epoch", "_step_count"}:
        vars(scheduler)[counter] += count
    if isinstance(scheduler, lr.SequentialLR):
        _skip(scheduler._schedulers[0], scheduler._milestones[0] - 1)
        _skip(scheduler._schedulers[1], count - scheduler._milestones[0] + 1)
    elif isinstance(scheduler, lr.ChainedScheduler):
        for child in scheduler._schedulers:
            _skip(child, count)


def _checkpoint(schedule: Schedule, step: int) -> bytes:
    state, file = _state(schedule, 2 * step), io.BytesIO()
    state.optimizer.step()
    _skip(state.scheduler, step - 1)
    state.scheduler.step()
    state.save(file)
    return file.getvalue()


def _load(name: str, step: int, checkpoint: bytes) -> float:
    state, reports = _state(_SCHEDULES[name], 4 * step), []
    taken = seconds(lambda: reports.append(state.load(io.BytesIO(checkpoint), prefer="code")))
    if not reports[0].changes:
        raise AssertionError(f"The change of {name} was not noticed, so its time means nothing.")
    return taken


def measure(setup: Setup) -> Iterator[Result]:
    step = setup.size.records
    trials = {name: partial(_load, name, step, _checkpoint(make, step)) for name, make in _SCHEDULES.items()}
    samples = interleave(trials, setup.rounds, warm_up=False)
    slowest = sorted(samples, key=lambda name: -min(samples[name]))[:_SHOWN]
    title = f"Load at step {step:,} under a changed schedule: the slowest of torch's {len(trials)} step schedulers"
    yield Result("schedule", title, {name: samples[name] for name in slowest})
