"""Small real models, a training step that draws random numbers, and bit-for-bit comparison."""

import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from resumable._frames.interiors import Interiors
from resumable._frames.packages import with_bases

ROOT = Path(__file__).parent.parent


class Net(nn.Module):
    """fc1 and fc2 have the same shape, so state that goes by position can swap in silence."""

    def __init__(self, classes=3, second="fc2"):
        super().__init__()
        self.second = second
        self.fc1 = nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(6)
        self.add_module(second, nn.Linear(6, 6))
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(6, classes)

    def forward(self, x):
        x = torch.tanh(self.norm(self.fc1(x)))
        return self.head(self.drop(torch.tanh(getattr(self, self.second)(x))))


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def loss_of(model):
    first = next(model.parameters())
    x = torch.randn(8, 6) * (1 + random.random() + np.random.rand())
    return (model(x.to(first.device, first.dtype)) - 1).square().mean()


def train(state, steps=1):
    for _ in range(steps):
        state.optimizer.zero_grad()
        loss_of(state.model).backward()
        state.optimizer.step()
        if state.scheduler is not None:
            state.scheduler.step()
        state.step += 1
    return state


def groups(model, *, reverse=False, lr=0.01):
    """One group for each parameter, each with a rate of its own."""
    made = [{"params": [p], "lr": lr * (1 + index / 10)} for index, p in enumerate(model.parameters())]
    return made[::-1] if reverse else made


def named_parameters(model):
    """Without wrappers' segments."""
    wrappers = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
    return {".".join(s for s in n.split(".") if s not in wrappers): p for n, p in model.named_parameters()}


def contents(state):
    """A copy of the weights, and of optimizer state and settings by name, taken with plain torch."""
    found = {"weights": list(state.model.state_dict().values()), "step": state.step}
    if state.optimizer is not None:
        settings = {id(p): group for group in state.optimizer.param_groups for p in group["params"]}
        for name, parameter in named_parameters(state.model).items():
            options = {k: v for k, v in settings.get(id(parameter), {}).items() if k not in ("params", "param_names")}
            found[name] = {"state": dict(state.optimizer.state.get(parameter, {})), "options": options}
    return copy.deepcopy(found)


def assert_same(actual, expected, path=""):
    """The same types and the same bits, all the way down."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.layout) == (expected.dtype, expected.shape, expected.layout), path
        assert _bits(actual) == _bits(expected), f"{path}: {actual} is not {expected}"
    elif isinstance(expected, (np.ndarray, np.generic)):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}/{index}")
    elif isinstance(expected, (float, complex)):
        assert repr(actual) == repr(expected), f"{path}: {actual} is not {expected}"
    else:
        assert actual == expected, f"{path}: {actual} is not {expected}"


def _bits(tensor):
    dense = tensor.detach().to_dense().cpu().resolve_conj().resolve_neg()
    return torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1)).view(torch.uint8).numpy().tobytes()


def unbroken_and_resumed(build, path, *, rebuild=None, step=train, stops=(2, 5), steps=8):
    """The same training twice: straight through, and with a save, new objects and a load at each stop."""
    seed(0)
    unbroken = build()
    for _ in range(steps):
        step(unbroken)
    seed(0)
    state = build()
    for count in range(steps):
        if count in stops:
            state.save(path, durable=False)
            seed(100 + count)
            state = (rebuild if rebuild and count == stops[0] else build)()
            report = state.load(path)
            assert report.exact, report
        step(state)
    return unbroken, state


def kinds(report):
    return {change.kind for change in report.changes}


def run_python(code, *arguments, **options):
    """Run code in a new process that can import this package of tests."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment, **options)


def read_packages(*used):
    """Before a fork. A process's first state reads the globals of the packages in use, which takes most of a second."""
    Interiors().follow(with_bases(used))
