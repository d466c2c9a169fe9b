"""Objects of other packages in an optimizer's state. The oracle is an unbroken run."""

import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import resumable
from resumable import ResumableState, UnsupportedError


class Projector:
    __module__ = "another_package"

    def __init__(self):
        self.basis, self.calls = torch.rand(()), 0

    def scale(self):
        self.calls += 1
        self.basis.mul_(0.9)
        return self.basis.item() * self.calls


class Slotted:
    __slots__ = ("calls",)

    def scale(self):
        self.calls = getattr(self, "calls", 0) + 1
        return self.calls


class Linked(Projector):
    def __init__(self):
        super().__init__()
        self.left = self.right = self

    def scale(self):
        return Projector.scale(self.left) + self.right.calls


class Noisy:
    def __init__(self):
        self.torch, self.python = torch.Generator().manual_seed(1), random.Random(3)
        self.numpy = np.random.default_rng(2)

    def scale(self):
        return torch.rand((), generator=self.torch).item() + self.numpy.random() + self.python.random()


class Projected(torch.optim.Optimizer):
    def __init__(self, parameters, helper, sharing):
        super().__init__(parameters, {"lr": 0.01})
        self.helper, self.sharing = helper, sharing

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                first = next((other["helper"] for other in self.state.values() if other), None)
                state["helper"] = first if self.sharing and first else self.helper()
            parameter.sub_(parameter.grad, alpha=0.01 * state["helper"].scale())


def build(helper, sharing=False):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    return ResumableState(model, Projected(model.parameters(), helper, sharing))


def train(state):
    for _ in range(2):
        state.model(torch.ones(2)).square().sum().backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
    return state


def assert_resumes(path, *how):
    unbroken = train(build(*how))
    unbroken.save(path)
    train(unbroken)
    resumed = build(*how)
    assert resumed.load(path).exact
    assert torch.equal(train(resumed).model.bias, unbroken.model.bias)


@pytest.mark.parametrize("sharing", [False, True], ids=["one each", "one for all"])
@pytest.mark.parametrize("helper", [Projector, Slotted, Linked, Noisy])
def test_a_helper_comes_back(helper, sharing, path):
    assert_resumes(path, helper, sharing)


def test_a_helper_that_the_optimizer_has_too_stays_one_object(path):
    saved, resumed = build(None), build(None)
    for state in (saved, resumed):
        state.optimizer.own = Projector()
    saved.optimizer.state[saved.model.bias]["helper"] = saved.optimizer.own
    ResumableState(saved.model, saved.optimizer).save(path)
    ResumableState(resumed.model, resumed.optimizer).load(path)
    assert resumed.optimizer.state[resumed.model.bias]["helper"] is resumed.optimizer.own


def test_the_advice_for_a_helper_that_cannot_be_stored_works(path):
    class Locked(Projector):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

        def scale(self):
            with self.lock:
                return super().scale()

    def set_state(helper, basis):
        helper.basis, helper.lock = basis.clone(), threading.Lock()

    with pytest.raises(UnsupportedError, match=r"lock inside a .*Locked.*resumable\.register\(Locked,"):
        train(build(Locked)).save(path)
    resumable.register(Locked, get_state=lambda helper: helper.basis, set_state=set_state)
    assert_resumes(path, Locked)
