"""Schedules of every kind, and a state that runs one."""

import torch
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

from resumable import ResumableState

from ..support import Net

# Each takes an optimizer and a length.
SCHEDULES = {
    "Lambda": lambda o, n: lr.LambdaLR(o, lambda step: 1 - step / (2 * n)),
    "Multiplicative": lambda o, n: lr.MultiplicativeLR(o, lambda step: 1 - 1 / n),
    "Step": lambda o, n: lr.StepLR(o, n // 4, 0.5),
    "MultiStep": lambda o, n: lr.MultiStepLR(o, [n // 4, n // 2]),
    "Constant": lambda o, n: lr.ConstantLR(o, 0.5, n // 2),
    "Linear": lambda o, n: lr.LinearLR(o, 0.1, total_iters=n),
    "Exponential": lambda o, n: lr.ExponentialLR(o, 1 - 1 / n),
    "Polynomial": lambda o, n: lr.PolynomialLR(o, n, 2),
    "Cosine": lambda o, n: lr.CosineAnnealingLR(o, n, 1e-5),
    "Restarts": lambda o, n: lr.CosineAnnealingWarmRestarts(o, n // 4, 2),
    "Cyclic": lambda o, n: lr.CyclicLR(o, 0.001, 0.01, n // 4),
    "CyclicFunction": lambda o, n: lr.CyclicLR(o, 0.001, 0.01, 4, scale_fn=lambda cycle: 1 / n),
    "OneCycle": lambda o, n: lr.OneCycleLR(o, 0.1, total_steps=n),
    "OneCyclePeak": lambda o, n: lr.OneCycleLR(o, 1 / n, total_steps=10**7),
    "SWA": lambda o, n: SWALR(o, 0.001, n),
    "Sequential": lambda o, n: lr.SequentialLR(
        o, [lr.LinearLR(o, 0.1, 1, n // 4), lr.CosineAnnealingLR(o, n)], [n // 4]
    ),
    "SequentialLambda": lambda o, n: lr.SequentialLR(o, [lr.ConstantLR(o), SCHEDULES["Lambda"](o, n)], [2]),
    "Chained": lambda o, n: lr.ChainedScheduler([lr.LinearLR(o, 0.1, 1, 3), lr.CosineAnnealingLR(o, n)]),
    "Nested": lambda o, n: lr.ChainedScheduler([SCHEDULES["Sequential"](o, n), lr.ExponentialLR(o, 0.999)]),
    "Custom": lambda o, n: Decay(o, n),
}


class Decay(lr.LRScheduler):
    def __init__(self, optimizer, length):
        self.length, self.calls = length, 0
        super().__init__(optimizer)

    def get_lr(self):
        self.calls += 1
        return [base * (1 - self.calls / (2 * self.length)) for base in self.base_lrs]


def build(schedule=None, length=12, rate=0.01, layout=(("fc1", "norm"), ("fc2", "head")), **options):
    model = Net()
    groups = [{"params": [p for name in names for p in getattr(model, name).parameters()]} for names in layout]
    optimizer = torch.optim.AdamW(groups, lr=rate, **options)
    return ResumableState(model, optimizer, SCHEDULES[schedule](optimizer, length) if schedule else None)


def rates(state, count=6):
    """The settings of the next steps."""
    seen = []
    for _ in range(count):
        seen.append([(group["lr"], group["betas"]) for group in state.optimizer.param_groups])
        assert state.scheduler.get_last_lr() == [rate for rate, _ in seen[-1]]
        state.scheduler.step()
    return seen


def stepped(state, count):
    for _ in range(count):
        state.scheduler.step()
    return state


def settings(state, key):
    return [group[key] for group in state.optimizer.param_groups]
