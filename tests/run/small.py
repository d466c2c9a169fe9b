"""A small state to keep in a run, and ways to look at and to harm its checkpoints."""

import errno
import os
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from resumable import ResumableState, Run


def small(seed=0, names=("body", "head"), classes=2, **entries):
    torch.manual_seed(seed)
    model = nn.ModuleDict({names[0]: nn.Linear(3, 3), names[1]: nn.Linear(3, classes)})
    return ResumableState(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), **entries)


def learn(state):
    state.optimizer.zero_grad()
    sum(parameter.square().sum() for parameter in state.model.parameters()).backward()
    state.optimizer.step()


def weights(state):
    return [parameter.tolist() for parameter in state.model.parameters()]


def step_of(path):
    state = small()
    state.load(path)
    return state.step


def steps(run):
    return [step_of(path) for path in run.checkpoints]


def filled(folder, count=3, **options):
    with Run(folder, small(), every_steps=1, **options) as run:
        for _ in range(count):
            learn(run.state)
            run.step()
    return run


def damage(path, offset=-200):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


@contextmanager
def handled(number):
    received = []
    previous = signal.signal(number, lambda number, frame: received.append(number))
    try:
        yield received
    finally:
        signal.signal(number, previous)


def full_disk():
    """Every write to a local file fails."""
    return mock.patch("resumable._storage.local.write_all", side_effect=OSError(errno.ENOSPC, "No space left"))


def killed(work):
    """Run `work` in a forked child, which is to end by calling its argument."""
    if (child := os.fork()) == 0:
        try:
            work(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
