"""The run behind tests/data/v1/run-with-best, which release 0.1 wrote with `train(folder, 7, keep_best="val")`."""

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
