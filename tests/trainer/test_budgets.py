"""A callback's budget for one job."""

import pytest
import torch
import torch.distributed as dist

from ..lightning import budgets
from .jobs import fit, forked, train
from .test_stops import as_callback


@pytest.mark.slow
@pytest.mark.parametrize("kind", budgets.BUDGETS)
def test_each_job_gets_its_whole_budget(kind, tmp_path):
    jobs = [fit(tmp_path, resume, callbacks=[as_callback(kind)]) for resume in (None, True)]
    assert [job.state["step"] for job in jobs] == [2, 4] and jobs[1].report.exact and not jobs[1].warned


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
