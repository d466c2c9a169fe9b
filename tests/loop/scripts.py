"""Running scripts in this process. A kill is an exception in the loop's body, which saves nothing."""

import io
import linecache
import textwrap
import warnings
from dataclasses import dataclass

import torch

import resumable
from resumable._loop import Loop

from ..support import assert_same

HEAD = """
import collections, copy, itertools, random, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import resumable
from resumable import loop

torch.manual_seed(0); random.seed(0); np.random.seed(0)
model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
data = torch.linspace(-1, 1, 24).view(12, 2)
log = []

def learn(x=None, weight=1.0):
    tick()
    optimizer.zero_grad()
    loss = (model(data[:4] if x is None else x) - 1).square().mean() * weight
    loss.backward()
    optimizer.step()
    return loss.item()
"""
TAIL = "\nresult = [log, list(model.parameters()), torch.rand(1), random.random(), np.random.rand()]\n"


class Killed(BaseException):
    pass


class Outside(io.IOBase):
    """What a script gets from outside. Like a file, it is no part of the script's state."""

    def __init__(self, folder, kill_at, options):
        self.folder, self.kill_at, self.options, self.ticks, self.loops = folder, kill_at, options, 0, []

    def __call__(self):
        self.ticks += 1
        if self.ticks == self.kill_at:
            raise Killed


@dataclass
class Start:
    names: dict
    ticks: int
    report: resumable.LoadReport | None
    warnings: list
    was_killed: bool

    @property
    def result(self):
        return self.names["result"]

    @property
    def said(self):
        return "\n".join([*self.warnings, str(self.report)])


def start(body, folder, kill_at=None, head=HEAD, tail=TAIL, **options):
    """`RUN` in the script stands for the folder and the options. It is killed as it calls `tick` for that time."""
    outside = Outside(str(folder), kill_at, {"every_steps": 1, "background": False, **options})
    source = (head + textwrap.dedent(body) + tail).replace("RUN", "tick.folder, **tick.options")
    file = f"<script {hash(source)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names = {"__name__": "script", "__file__": file, "tick": outside}
    made, was_killed = Loop.__init__, False

    def remember(self, *arguments):
        made(self, *arguments)
        outside.loops += [self] * (self.run is not None)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Loop.__init__ = remember
        try:
            exec(compile(source, file, "exec"), names)
        except Killed:
            was_killed = True
        finally:
            Loop.__init__ = made
    said = [str(warning.message) for warning in caught if warning.category is resumable.ResumeWarning]
    return Start(names, outside.ticks, outside.loops[-1].report if outside.loops else None, said, was_killed)


def assert_same_result(resumed, unbroken):
    with torch.no_grad():
        assert_same(resumed.result, unbroken.result)


def assert_survives_every_kill(body, folder, stride=1, **options):
    """One run is killed again and again, each time a little further on. It must end like an unbroken one."""
    unbroken = start(body, folder / "unbroken", **{**options, "every_steps": 1000})
    assert unbroken.ticks and not unbroken.warnings, unbroken.warnings
    kill_at, reached = 1 + stride, None
    for _ in range(4 * unbroken.ticks + 2):
        again = start(body, folder / "killed", kill_at, **options)
        assert not again.warnings, again.warnings
        assert not again.report.found or str(again.report).startswith("Resumed exactly."), str(again.report)
        if not again.was_killed:
            break
        newest = sorted(map(str, (folder / "killed").rglob("*.safetensors")))
        kill_at, reached = (kill_at + 1 if newest == reached else 1 + stride), newest
    assert again.report.found
    assert_same_result(again, unbroken)
    finished = start(body, folder / "killed", **options)
    assert not finished.ticks and not finished.warnings, finished.warnings
    assert_same_result(finished, unbroken)
    return unbroken
