"""Every optimizer and scheduler in torch, against an unbroken run."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

from resumable import ResumableState

from ..support import Net, assert_same, contents, groups, loss_of, train, unbroken_and_resumed

OPTIMIZERS = sorted(
    name
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer) and cls is not torch.optim.Optimizer
)
OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5, "centered": True}, "Adam": {"amsgrad": True}}


def by_rate(optimizer, make):
    """An argument for each group that follows the group wherever it is."""
    return [make(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]


SCHEDULERS = {
    "LambdaLR": lambda o: lr.LambdaLR(o, by_rate(o, lambda r: lambda step: np.cos(step * r * 10))),
    "MultiplicativeLR": lambda o: lr.MultiplicativeLR(o, by_rate(o, lambda r: lambda step: 1 - r - step / 100)),
    "StepLR": lambda o: lr.StepLR(o, 3, 0.5),
    "MultiStepLR": lambda o: lr.MultiStepLR(o, [1, 4, 4, 6]),
    "ConstantLR": lambda o: lr.ConstantLR(o, 0.5, 4),
    "LinearLR": lambda o: lr.LinearLR(o, 0.1, total_iters=6),
    "ExponentialLR": lambda o: lr.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lr.PolynomialLR(o, 10, 2),
    "CosineAnnealingLR": lambda o: lr.CosineAnnealingLR(o, 10, 1e-4),
    "CosineAnnealingWarmRestarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "ReduceLROnPlateau": lambda o: lr.ReduceLROnPlateau(o, patience=1, factor=0.5, min_lr=by_rate(o, lambda r: r / 3)),
    "CyclicLR": lambda o: lr.CyclicLR(o, by_rate(o, lambda r: r), by_rate(o, lambda r: 3 * r), 2, mode="triangular2"),
    "OneCycleLR": lambda o: lr.OneCycleLR(o, by_rate(o, lambda r: 3 * r), total_steps=12),
    "SWALR": lambda o: SWALR(o, by_rate(o, lambda r: r / 2), anneal_epochs=6),
    "SequentialLR": lambda o: lr.SequentialLR(o, [lr.LinearLR(o, 0.1, total_iters=3), lr.CosineAnnealingLR(o, 9)], [3]),
    "ChainedScheduler": lambda o: lr.ChainedScheduler([lr.LinearLR(o, 0.1, total_iters=3), lr.ExponentialLR(o, 0.9)]),
}


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Embedding(5, 3, sparse=True), nn.Embedding(5, 3, sparse=True)

    def forward(self, x):
        ids = x.abs().long() % 5
        return self.a(ids) * self.b(ids.flip(0))


def closure_step(state):
    def closure():
        state.optimizer.zero_grad()
        loss = loss_of(state.model)
        loss.backward()
        return loss

    state.optimizer.step(closure)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(2)
def test_optimizer_resumes_bit_for_bit(name, reverse, dtype, path):
    def build(reverse=False):
        model = (Lookup() if name == "SparseAdam" else Net()).to(dtype)
        chosen = [g for g in groups(model, reverse=reverse) if name != "Muon" or g["params"][0].dim() == 2]
        if name == "LBFGS":  # One group, and an order that is part of its arithmetic.
            return ResumableState(model, torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3))
        return ResumableState(model, getattr(torch.optim, name)(chosen, **OPTIONS.get(name, {})))

    unbroken, resumed = unbroken_and_resumed(build, path, rebuild=lambda: build(reverse), step=closure_step)
    assert_same(contents(resumed), contents(unbroken))


def test_every_scheduler_in_torch_is_covered():
    assert set(lr.__all__) - {"LRScheduler"} <= SCHEDULERS.keys()


@pytest.mark.parametrize("stops", [(2, 5), (0, 3)])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.sampled(2)
def test_scheduler_resumes_bit_for_bit(name, reverse, stops, path):
    def build(reverse=False):
        model = Net()
        optimizer = torch.optim.SGD(groups(model, reverse=reverse), momentum=0.9)
        return ResumableState(model, optimizer, schedule=SCHEDULERS[name](optimizer))

    def step(state):
        train(state)
        state.schedule.step(*[1.0] * (name == "ReduceLROnPlateau"))

    unbroken, resumed = unbroken_and_resumed(build, path, rebuild=lambda: build(reverse), step=step, stops=stops)
    assert_same(contents(resumed), contents(unbroken))
    assert_same(resumed.schedule.get_last_lr(), unbroken.schedule.get_last_lr())
