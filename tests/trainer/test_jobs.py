"""Several jobs of one run, each of which a callback stops."""

import os
import signal

import pytest
from transformers import TrainerCallback

from ..lightning import budgets, limits
from .jobs import fit
from .test_stops import NotesTheSignal, as_callback

pytestmark = pytest.mark.slow


def test_a_budget_that_ends_a_resumed_job_before_its_first_save_starts_anew_in_the_next(tmp_path):
    fit(tmp_path, callbacks=[as_callback(budgets.LongerBudget)], save_steps=2)
    setup = {"resume": tmp_path / "checkpoint-2", "callbacks": [as_callback(budgets.LongerBudget)]}
    stuck = fit(tmp_path / "next", save_strategy="no", **setup)
    assert stuck.state["step"] == 5
    following = fit(tmp_path / "next", **setup)
    assert following.state["step"] == 6 and not following.warned
    assert "callbacks/Mine/steps had stopped the run" in str(following.report)


def test_a_callback_that_is_told_where_to_stop_keeps_its_counters_at_consecutive_steps(tmp_path):
    for step in 1, 2, 3, None:
        with limits.job(stops_at=step):
            last = fit(tmp_path, step != 1 or None, callbacks=[as_callback(limits.StopsAt)])
        assert last.state["step"] == (step or 6) and not last.warned
    assert last.report.exact and last.state == fit(tmp_path / "unbroken", callbacks=[as_callback(limits.StopsAt)]).state


@pytest.mark.parametrize("kind", [limits.BeginsAPhase, limits.BeginsAPhaseAtASignal])
def test_another_flag_that_turns_in_the_step_of_the_stop_is_named(kind, tmp_path):
    with limits.job(stops_at=2):
        fit(tmp_path, callbacks=[as_callback(kind)])
    report = fit(tmp_path / "next", tmp_path / "checkpoint-2", callbacks=[as_callback(kind)]).report
    assert not report.exact and 'ignore=["callbacks/Mine/is_warm"]' in str(report)
    cured = fit(tmp_path, True, callbacks=[as_callback(kind)], extra={"ignore": ["callbacks/Mine/is_warm"]})
    assert cured.report.exact


def test_a_signal_during_the_resume_stops_the_job(tmp_path):
    class Signals(TrainerCallback):
        def on_epoch_begin(self, *args, **kwargs):
            os.kill(os.getpid(), signal.SIGUSR1)

    fit(tmp_path, callbacks=[NotesTheSignal()])
    second = fit(tmp_path / "next", tmp_path / "checkpoint-2", callbacks=[NotesTheSignal(), Signals()])
    assert second.state["step"] == 3
    third = fit(tmp_path / "next", True, callbacks=[NotesTheSignal()])
    assert third.state["step"] == 6 and third.report.exact
