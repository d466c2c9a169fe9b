"""The promise as a property: whatever the set-up and the stop, a report that says exact means an equal continuation."""

import io
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, IterableDataset

import resumable
from resumable import MismatchError, ResumableLoader, ResumableState

from .kinds.test_buffers import WAYS, Drifting
from .support import assert_same, seed

MICRO_STEPS = 12
PARTS = {
    "optimizer": ["SGD", "AdamW", "NAdam", "RMSprop"],
    "window": [1, 2, 3],
    "set_to_none": [True, False],
    "clears_early": [True, False],
    "buffer": [None, *WAYS],
    "tied": [True, False],
    "frozen_base": [True, False],
    "data": ["noise", "spawned", "shuffled", "stream"],
    "schedule": [True, False],
    "scaler": [True, False],
    # Each of these may spoil a resume, and then the report has to say so.
    "fault": [None, None, None, "grads=False", "tie changed", "late scheduler", "late average", "random table"],
}


class Shuffling(IterableDataset):
    def __iter__(self):
        yield from (torch.full((3,), float(index)) + torch.rand(3) for index in random.sample(range(5), 5))


class Model(nn.Module):
    def __init__(self, parts, tied):
        super().__init__()
        self.base, self.first, self.sometimes = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.drifting = Drifting(parts["buffer"]) if parts["buffer"] else nn.Identity()
        self.register_buffer("table", torch.rand(3) if parts["fault"] == "random table" else torch.ones(3), False)
        if tied:
            self.sometimes.weight = self.first.weight
        if parts["frozen_base"]:
            nn.init.eye_(self.base.requires_grad_(False).weight)
            nn.init.ones_(self.base.bias)

    def forward(self, x, whole):
        x = self.first(nn.functional.dropout(self.base(self.drifting(x * self.table)), 0.2)).tanh()
        return self.sometimes(x) if whole else x


def build(parts, resumed=False):
    model = Model(parts, parts["tied"] != (resumed and parts["fault"] == "tie changed"))
    optimizer = getattr(torch.optim, parts["optimizer"])(model.parameters(), lr=0.05, weight_decay=0.1)
    data = {
        "noise": lambda: None,
        "spawned": lambda: np.random.default_rng(random.getrandbits(32)),
        "shuffled": lambda: ResumableLoader(DataLoader(torch.arange(15.0).view(5, 3), batch_size=None, shuffle=True)),
        "stream": lambda: ResumableLoader(DataLoader(Shuffling(), batch_size=None)),
    }
    return ResumableState(
        resumable.trainable(model) if parts["frozen_base"] else model,
        optimizer,
        lr_scheduler.CosineAnnealingLR(optimizer, 20) if parts["schedule"] else None,
        scaler=torch.amp.GradScaler("cpu", growth_interval=2, enabled=parts["scaler"]),
        data=data[parts["data"]](),
        late=None,
    )


def batches(state):
    if isinstance(state.data, ResumableLoader):
        yield from state.data.forever()
    while True:
        yield torch.randn(3) if state.data is None else torch.from_numpy(state.data.spawn(1)[0].random(3, np.float32))


def train(state, parts, until):
    source, window = batches(state), parts["window"]
    while state.step < until:
        if parts["clears_early"] and state.step % window == 0:
            state.optimizer.zero_grad(parts["set_to_none"])
        state.scaler.scale(state.model(next(source), whole=state.step // window % 3 == 0).square().sum()).backward()
        state.step += 1
        if state.step % window == 0:
            update(state, parts)
    return source  # A loop holds its iterator while it saves.


def update(state, parts):
    state.scaler.step(state.optimizer)
    state.scaler.update()
    if not parts["clears_early"]:
        state.optimizer.zero_grad(parts["set_to_none"])
    if state.scheduler:
        state.scheduler.step()
    if parts["fault"] == "late scheduler" and state.step > 4:
        state.late = state.late or swa_utils.SWALR(state.optimizer, 0.01, 4)
        state.late.step()
    if parts["fault"] == "late average" and state.step > 4:
        state.late = state.late or swa_utils.AveragedModel(state.model.first)
        state.late.update_parameters(state.model.first)


def outcome(state):
    average = state.late.state_dict() if isinstance(state.late, nn.Module) else None
    return [dict(state.model.state_dict()), average, torch.get_rng_state()]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("cases", [range(40), pytest.param(range(40, 5000), marks=pytest.mark.slow)])
def test_exact_implies_an_equal_continuation_and_a_sound_set_up_is_exact(cases):
    verdicts = set()
    for case in cases:
        chosen = random.Random(case)
        parts = {name: chosen.choice(options) for name, options in PARTS.items()}
        if parts["data"] == "spawned" and not hasattr(np.random.Generator, "spawn"):
            continue
        seed(0)
        unbroken = build(parts)
        train(unbroken, parts, MICRO_STEPS)
        expected = outcome(unbroken)
        seed(0)
        state, exact = build(parts), True
        for stop in sorted(chosen.sample(range(MICRO_STEPS), 2)):
            _source, file = train(state, parts, stop), io.BytesIO()
            state.save(file, grads=False if parts["fault"] == "grads=False" else None)
            seed(100 + stop)
            state = build(parts, resumed=True)
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                warnings.simplefilter("ignore", ResourceWarning)  # From the garbage of other tests.
                try:
                    exact &= state.load(io.BytesIO(file.getvalue())).exact
                except MismatchError:
                    exact = False
            assert parts["fault"] or (exact and not said), (case, parts)
        verdicts.add(exact)
        if exact:
            train(state, parts, MICRO_STEPS)
            assert_same(outcome(state), expected, f"{case} {parts}")
    assert verdicts == {True, False}
