"""What follows the call that saved is skipped by a resume, and the report names it."""

import warnings

import pytest
import torch  # noqa: F401 - for the script

from resumable import ResumableState, ResumeWarning, Run  # noqa: F401

from ..support import Net, loss_of  # noqa: F401

SCRIPT = """
def main():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = ResumableState(model, optimizer, schedule)
    def finish():
        run.step()
    with Run(folder, state, every_steps=2, background=False) as run:
        report = run.resume()
        for _ in range(1):
            {header}:
                {first}
                loss_of(model).backward()
                optimizer.step()
                optimizer.zero_grad()
                {last}
                if state.step % 2 == 0:
                    break
            schedule.step(), loss_of(model)
            return report
"""
EXACT, RESERVED, INEXACT = "Resumed exactly.", "uses model, is skipped.", "Resumed, but not exactly."
ENDINGS = {
    "schedule.step(); run.step()": EXACT,
    "run.step(); print(schedule.get_last_lr(), model.training, state.step); optimizer.zero_grad()": EXACT,
    "run.step(); schedule.step()": INEXACT,
    "finish(); state.scheduler.step()": INEXACT,
    "state.step += 1; run.save(); schedule.step()": INEXACT,
    "run.step(); state.step % 100 or loss_of(model)": RESERVED,
}


def resumed(folder, header, last, first=""):
    names = {**globals(), "folder": folder}
    exec(SCRIPT.format(header=header, first=first, last=last), names)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names["main"]()
        report = names["main"]()
    assert report.exact == all(warning.category is not ResumeWarning for warning in caught)
    return str(report)


@pytest.mark.parametrize("header", ["for _ in range(9)", "while state.step < 9", "while True"])
@pytest.mark.parametrize("last", ENDINGS)
def test_the_rest_of_the_iteration_is_named(header, last, tmp_path):
    report = resumed(tmp_path, header, last)
    assert report.split("\n")[0].endswith(ENDINGS[last]) and ("<string>:17" in report) == (ENDINGS[last] != EXACT)


def test_a_save_ahead_of_the_training_skips_nothing(tmp_path):
    assert resumed(tmp_path, "while True", "state.step += 1", first="run.save()") == EXACT
