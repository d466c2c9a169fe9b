"""Stock Lightning opens what we write, and we resume from what it wrote."""

import os
import warnings

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader

from resumable import ResumableState, ResumeWarning

from ..support import assert_same
from .jobs import EPOCH, Learner, Noisy, SaveIn, fit, outcome, report_of
from .stops import job_with, saved, swapped


def test_stock_lightning_opens_the_checkpoint():
    path, _ = saved()
    weights = torch.load(path, weights_only=True)["state_dict"]
    assert_same(Learner.load_from_checkpoint(path).state_dict(), weights)
    assert fit(job_with(), resume=path, resumable=None).global_step == 2 * EPOCH
    state = ResumableState(Learner())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResumeWarning)
        state.load(path)
    assert_same(state.model.state_dict(), weights)


def wide():
    return Learner(nn.Sequential(nn.Linear(6, 400), nn.Linear(400, 400)))


def test_weights_and_moments_are_stored_once():
    ours, _ = saved(job_with(wide), max_steps=2)
    stock, _ = saved(job_with(wide), folder="stock", resumable=None, max_steps=2)
    assert os.path.getsize(ours) < 1.05 * os.path.getsize(stock)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_a_checkpoint_from_before_adoption(hook):
    path, _ = saved(hook=hook, index=0, resumable=None)
    before, saver = torch.load(path), SaveIn("later", ["on_train_batch_end"])
    with pytest.warns(ResumeWarning, match="saved without Resumable"):
        untrained = fit(job_with(), resume=path, max_steps=before["global_step"], start=1)
    assert_same(untrained.optimizers[0].state_dict(), before["optimizer_states"][0])
    assert_same(untrained.lightning_module.state_dict(), before["state_dict"])
    with pytest.warns(ResumeWarning):
        resumed = fit(job_with(), saver, resume=path, start=1)
    expected, report = outcome(resumed), report_of(resumed)
    assert not report.exact and {"rng", "loader"} <= {c.entry for c in report.changes if c.kind == "missing"}
    assert resumed.global_step == 2 * EPOCH
    assert_same(outcome(fit(job_with(), resume=saver.paths[0], start=2)), expected)


class Recorder(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)


@pytest.mark.parametrize("done", [1, EPOCH, EPOCH + 2])
def test_an_unshuffled_epoch_from_before_adoption_goes_on_where_it_was(done):
    job, whole, rest = job_with(train=lambda: DataLoader(Noisy(noise=0), batch_size=4)), Recorder(), Recorder()
    path, _ = saved(job, whole, index=done - 1, resumable=None)
    with pytest.warns(ResumeWarning):
        fit(job, rest, resume=path)
    assert_same(rest.batches, whole.batches[done:])


def test_moments_from_before_adoption_follow_swapped_layers():
    path, _ = saved(resumable=None)
    with pytest.warns(ResumeWarning):
        results = [outcome(fit(job_with(module), resume=path, max_steps=2)) for module in (Learner, swapped)]
    assert_same(results[0]["moments"], results[1]["moments"])
