"""Weights that are not finite: passing over them, and going back."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import resumable
from resumable import CheckpointError, ResumableLoader, ResumableState, ResumeWarning, Run

from .small import damage, filled, learn, small, steps, weights


def poison(state):
    state.model.head.weight.data[0, 0] = math.nan


def diverged(folder):
    """Steps 1 and 2 are finite, and 3 and 4 are not."""
    with filled(folder, count=2, keep_last=None) as run:
        poison(run.state)
        run.step()
        run.step()
    return run


def test_resume_passes_over_them_with_a_warning(tmp_path):
    diverged(tmp_path)
    run = Run(tmp_path, small())
    with pytest.warns(ResumeWarning, match="(?s)step2.*not finite.*step4.*step3"):
        assert run.resume().exact
    assert run.state.step == 2


def test_if_none_is_finite_and_sound_the_newest_is_resumed(tmp_path):
    for path in diverged(tmp_path).checkpoints[:2]:
        damage(path)
    run = Run(tmp_path, small())
    with pytest.warns(ResumeWarning, match="damaged"):
        run.resume()
    assert run.state.step == 4


def test_rollback_loads_the_newest_finite_one_and_later_saves_are_newer(tmp_path):
    with diverged(tmp_path / "run") as run:
        assert run.rollback().exact
        assert (run.state.step, weights(run.state)) == (2, weights(filled(tmp_path / "unbroken", count=2).state))
        run.step()
    assert [(c.step, c.finite) for c in resumable.checkpoints(tmp_path / "run")][2:] == [
        (3, False),
        (4, False),
        (3, True),
    ]


def test_rollback_without_a_finite_checkpoint_changes_nothing(tmp_path):
    with Run(tmp_path, small()) as run:
        with pytest.raises(CheckpointError, match="no checkpoint to roll back to"):
            run.rollback()
        assert not run.rollback(missing_ok=True).found
        poison(run.state)
        run.save()
        run.step()
        with pytest.raises(CheckpointError, match="has finite weights"):
            run.rollback()
        assert (run.state.step, steps(run)) == (1, [0])


def test_rollback_goes_on_past_the_bad_batches_each_time_and_leaves_resume_alone(tmp_path):
    def build():
        model, data = nn.Linear(1, 1), torch.arange(10.0).view(10, 1)
        data[[3, 8]] = math.nan
        loader = ResumableLoader(DataLoader(data))
        return ResumableState(model, torch.optim.Adam(model.parameters()), loader=loader, rollbacks=0, used=[])

    skip, state = ["loader", "rng", "rollbacks"], build()
    with Run(tmp_path, state, every_steps=2, save_on_exit=True) as run:
        for batch in state.loader:
            state.optimizer.zero_grad()
            (loss := state.model(batch).sum()).backward()
            state.optimizer.step()
            if not loss.isfinite():
                state.rollbacks += 1
                assert not run.rollback(skip=skip).exact
                continue
            state.used.append(int(batch))
            run.step()
    assert (state.used, state.rollbacks) == ([0, 1, 4, 5, 6, 7, 9], 2)
    assert state.model.weight.isfinite().all()
    again = Run(tmp_path, build())
    again.resume(skip=["rollbacks"])
    assert (again.state.step, again.state.rollbacks) == (7, 0)


def test_rollback_to_a_checkpoint_from_before_a_rename_renames_again(tmp_path):
    with Run(tmp_path, small(classes=3)) as run:
        run.save()
    with Run(tmp_path, small(classes=3)) as run:
        run.resume(rename={"body": "head", "head": "body"})
        resumed = weights(run.state)
        learn(run.state)
        run.rollback()
    assert weights(run.state) == resumed


def test_ruined_weights_with_a_good_score_do_not_displace_the_best(tmp_path):
    state = small()
    with Run(tmp_path, state, keep_last=1, keep_best="loss") as run:
        for loss in 2.0, 3.0, 1.0:
            state.step += 1
            state.log(loss=loss)
            if loss == 1.0:
                state.model.head.weight.data.fill_(torch.nan)
            run.save()
    assert [(c.step, c.best) for c in resumable.checkpoints(tmp_path)] == [(1, True), (2, False), (3, False)]
