"""A callback's budget for one job."""

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback

from resumable.transformers import ResumableTrainer

from ..lightning import budgets
from .jobs import Net, fit, forked, train
from .test_stops import as_callback


@pytest.mark.slow
@pytest.mark.parametrize("kind", budgets.BUDGETS)
def test_each_job_gets_its_whole_budget(kind, tmp_path):
    jobs = [fit(tmp_path, resume, callbacks=[as_callback(kind)]) for resume in (None, True)]
    assert [job.state["step"] for job in jobs] == [2, 4] and jobs[1].report.exact and not jobs[1].warned


class Tracker:
    tokens = 0


TRACKER = Tracker()  # Each job is a new process.


class Counting(ResumableTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tracker = TRACKER

    def training_step(self, *args, **kwargs):
        self.tracker.tokens += 8
        return super().training_step(*args, **kwargs)


class AsksAtALog(TrainerCallback):
    def __init__(self):
        self.tracker = TRACKER

    def on_log(self, args, state, control, **kwargs):
        if self.tracker.tokens >= 16:
            control.should_training_stop = control.should_save = True


class WarmsUp(Net):
    def scale(self):
        return min(1, TRACKER.tokens / 100)


@pytest.mark.slow
@pytest.mark.parametrize("model", [Net, WarmsUp])
def test_the_trainer_may_count_for_a_callback_that_checks_at_a_log(model, tmp_path):
    setup = {"cls": Counting, "model": model, "logging_steps": 1, "gradient_accumulation_steps": 1}
    jobs = [fit(tmp_path, resume, callbacks=[AsksAtALog()], **setup) for resume in (None, True)]
    assert [job.state["step"] for job in jobs] == [2, 4] and jobs[1].report.exact == (model is Net)


class SharesItsBudget(budgets.Budget):
    def step(self, step, bias):
        is_spent = torch.tensor(int(dist.get_rank() == 0 and super().step(step, bias)))
        dist.broadcast(is_spent, 0)
        return bool(is_spent)


@pytest.mark.slow
def test_a_budget_that_one_rank_counts_is_whole_in_each_job(tmp_path):
    forked(lambda: train(tmp_path, callbacks=[as_callback(SharesItsBudget)]), ranks=2)
    for resumed in forked(lambda: train(tmp_path, True, callbacks=[as_callback(SharesItsBudget)]), ranks=2):
        assert resumed.state["step"] == 4 and resumed.report.exact


class MarksItsStart(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.last = state.global_step + 3

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step >= self.last:
            control.should_training_stop = True


def test_a_budget_that_ran_out_after_the_last_save_is_whole_in_the_next_job(tmp_path):
    jobs = [fit(tmp_path, resume, callbacks=[MarksItsStart()], save_steps=2) for resume in (None, True)]
    assert [job.state["step"] for job in jobs] == [3, 5] and jobs[1].report.exact and not jobs[1].warned
