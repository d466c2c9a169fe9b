from typing import NamedTuple

import pytest
import torch

from resumable import ResumableState
from resumable._tools.cli import main
from tests.foreign import models


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def trained(tmp_path):
    """A state after six steps, saved as a.safetensors."""
    torch.manual_seed(0)
    model = models.ConvNet()
    optimizer = models.adamw_decay_groups(torch.nn.Sequential(model.conv, model.bn, model.head))
    state = ResumableState(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5), best=0.25)
    for step in range(6):
        state.log(loss=models.train_step(model, optimizer, step))
        state.scheduler.step()
    state.epoch, state.step = 2, 6
    state.save(tmp_path / "a.safetensors")
    return state
