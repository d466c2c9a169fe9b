"""The runs behind the frozen folders. Neither may change.

Release 0.1 wrote tests/data/v1/run-with-best with `train(folder, 7, keep_best="val")`. Release 0.2 wrote each folder in
tests/data/v0.2/folders with the function of its name.
"""

import os
import shutil
import warnings
from pathlib import Path

import torch
from torch import nn

from resumable import ResumableState, Run

SCORES = [0.9, 0.3, 0.5, 0.6, 0.4, 0.8, 0.7, 0.6, 0.5, 0.4, 0.35, 0.45]


def build():
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    return ResumableState(model, torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5))


def train(folder, steps, **options):
    """Only powers of two are multiplied, so every CPU computes the same weights."""
    state = build()
    with Run(folder, state, keep_last=2, **options) as run:
        run.resume()
        while state.step < steps:
            state.optimizer.zero_grad()
            state.model(torch.tensor([1.0, 2.0])).backward()
            state.optimizer.step()
            state.log(seen=state.step)
            state.step += 1
            state.log(val=SCORES[state.step - 1])
            run.save()
    return run


def ruled(folder):
    train(folder, 5, keep_best="val", best_k=2, keep_every=4)
    train(folder, 8, keep_every=3)


def damaged(folder):
    """A bit of step 5's weights is flipped, which the later checkpoint has noted."""
    newest = Path(train(folder, 5, keep_best="val", mode="max").latest)
    data = bytearray(newest.read_bytes())
    data[-200] ^= 1
    newest.write_bytes(data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        train(folder, 5)


def diverged(folder):
    with train(folder, 3, keep_best="val") as run:
        run.state.model.weight.data.fill_(torch.nan)
        for run.state.step in 4, 5:
            run.save()


def inherited(folder):
    """Release 0.1's folder, whose best could not be told, so that a rule spares each candidate."""
    shutil.copytree(Path(__file__).parents[1] / "data/v1/run-with-best", folder)
    os.remove(next(Path(folder).glob("*-step2-*")))
    train(folder, 10)
