"""The programs behind the frozen checkpoints in tests/data/v0.2/states. Neither may change.

Release 0.2 ran `freeze` for each. All their arithmetic is exact, so an unbroken run gives the same bits on any machine.
"""

import random

import numpy as np
import safetensors.torch
import torch
from torch import nn

import resumable
from resumable import ResumableState

SAVED_AT, STEPS = 5, 12


def noise(length=3):
    return torch.randint(-4, 5, (length,)).float()


class Scale(nn.Module):
    def __init__(self, start=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(3.0) + start)

    def forward(self, x):
        return (self.weight * x).sum()


class Cached(Scale):
    """Like a rotary embedding: a cache that is not persistent, and plain attributes that describe it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.ones(3), persistent=False)
        self.register_buffer("table", torch.arange(3.0), persistent=False)
        self.length, self.mode, self.offset, self.calls = 3, "short", torch.zeros(3), 0

    def forward(self, x):
        self.calls += 1
        wanted = [3, 6, 4, 7, 5, 6, 4, 9, 3, 8, 5, 4][self.calls - 1]
        if wanted > self.length:
            self.cache, self.length, self.mode, self.offset = noise(wanted), wanted, "long", noise()
        return super().forward(x + self.cache[-3:] + self.table + self.offset * len(self.mode))


class Drifting(Scale):
    """Buffers that are not persistent: changed in place, parted from a twin, set late, and registered late."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3), persistent=False)
        self.register_buffer("start", torch.ones(3))
        self.register_buffer("present", self.start, persistent=False)
        self.register_buffer("first", None, persistent=False)

    def forward(self, x):
        if self.first is None:
            self.first = x.clone()
            self.register_buffer("late", noise(), persistent=False)
        self.total.data += x
        self.present = self.present + 1
        return super().forward(self.total + self.start + self.present + self.first + self.late)


class Growing(Scale):
    """Persistent buffers: one that gets longer, one registered late, and one that changes its dtype."""

    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(1))
        self.register_buffer("count", torch.zeros(3, dtype=torch.int64))

    def forward(self, x):
        if not hasattr(self, "centres"):
            self.register_buffer("centres", noise())
        self.queue, self.count = torch.cat([self.queue, noise(1)]), self.count + x / 2
        return super().forward(self.queue.sum() + self.centres + self.count)


class Replay:
    """Has no `state_dict`, so it is registered."""

    def __init__(self):
        self.rows, self.numpy, self.python = [], np.random.default_rng(1), random.Random(2)

    def draw(self, x):
        self.rows.append((x.numpy().copy(), len(self.rows), self.python.random() < 0.5))
        values, number, flag = self.rows[self.numpy.integers(len(self.rows))]
        return torch.from_numpy(values) + number + flag


def with_sgd(model, register=lambda model: model, **entries):
    trained = [p for p in (*model.parameters(), *entries.values()) if getattr(p, "requires_grad", False)]
    return ResumableState(register(model), torch.optim.SGD(trained, lr=0.25, momentum=0.5), **entries)


def plain_step(state, x=None):
    state.optimizer.zero_grad()
    state.model(noise() if x is None else x).backward()
    state.optimizer.step()


def build_trainable():
    model = nn.ModuleDict({"base": Scale(2), "averaged": Scale(3), "head": Growing()})
    model.base.requires_grad_(False)
    model.averaged.requires_grad_(False)
    return with_sgd(model, resumable.trainable)


def step_trainable(state):
    model = state.model
    state.optimizer.zero_grad()
    x = noise()
    (model.head(x) + (model.head.weight * model.base.weight * x).sum()).backward()
    state.optimizer.step()
    model.averaged.weight.data += x


def build_windows():
    return with_sgd(nn.ModuleList([Scale(), Scale(2)]), gain=torch.ones((), requires_grad=True))


def window_step(length, *, set_to_none):
    """The second layer takes part in the first window and in every third."""

    def step(state):
        if state.step % length == 0:
            state.optimizer.zero_grad(set_to_none)
        loss = state.model[0](noise()) + state.gain * noise().sum()
        (loss + state.model[1](noise()) if state.step // length % 3 == 0 else loss).backward()
        if (state.step + 1) % length == 0:
            state.optimizer.step()

    return step


def step_without_clearing(state):
    state.model(noise()).backward()
    state.optimizer.step()


def build_registered():
    resumable.register(Replay, get_state=vars, set_state=lambda replay, data: vars(replay).update(data))
    return with_sgd(Scale(), replay=Replay(), more={"a": [Replay()]})


def step_registered(state):
    plain_step(state, state.replay.draw(noise()) + state.more["a"][0].draw(noise()))


PROGRAMS = {
    "trainable": (build_trainable, step_trainable),
    "open-window": (build_windows, window_step(3, set_to_none=True)),
    "open-window-with-zeros": (build_windows, window_step(3, set_to_none=False)),
    "zeroed-gradients": (build_windows, window_step(1, set_to_none=False)),
    "uncleared-gradients": (lambda: with_sgd(Scale()), step_without_clearing),
    "cache": (lambda: with_sgd(Cached()), plain_step),
    "transient-buffers": (lambda: with_sgd(Drifting()), plain_step),
    "grown-buffers": (lambda: with_sgd(Growing()), plain_step),
    "registered": (build_registered, step_registered),
}


def advance(state, step, until):
    while state.step < until:
        step(state)
        state.step += 1


def tensors(state):
    """All that a module or the optimizer holds, taken with plain torch."""
    found = {"rng": torch.get_rng_state(), **dict(state.model.named_buffers(remove_duplicate=False))}
    found |= state.model.named_parameters()
    for index, parameter in enumerate(state.optimizer.param_groups[0]["params"]):
        found |= {
            f"{index}/weight": parameter,
            f"{index}/momentum": state.optimizer.state[parameter]["momentum_buffer"],
        }
    return {name: tensor.detach().clone() for name, tensor in found.items()}


def freeze(name, folder):
    """Beside the checkpoint go the tensors at the save, and at the end of the run that was never stopped."""
    build, step = PROGRAMS[name]
    torch.manual_seed(0)
    state = build()
    advance(state, step, SAVED_AT)
    state.save(folder / name)
    safetensors.torch.save_file(tensors(state), folder / f"{name}.saved")
    advance(state, step, STEPS)
    safetensors.torch.save_file(tensors(state), folder / f"{name}.final")
