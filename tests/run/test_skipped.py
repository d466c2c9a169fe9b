"""What follows the call that saved is skipped by a resume, and the report names it."""

import warnings

import pytest
import torch

from resumable import ResumableState, ResumeWarning, Run

from ..support import Net, loss_of


class Agent:
    def __init__(self, net, rate):
        self.net, self.rate = net, rate

    def tick(self):
        self.rate.step()

    @torch.no_grad()
    def evaluate(self):
        return loss_of(self.net)

    def log(self):
        print(self.rate.get_last_lr())


def decay(of, factor):
    for group in of.param_groups:
        group["lr"] *= factor


SCRIPT = """
def main():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = ResumableState(model, optimizer, schedule)
    def finish():
        run.step()
    def tick(schedule):
        schedule.step()
    agent, weights, spares = Agent(model, schedule), [*model.parameters()], [p.data * 1 for p in model.parameters()]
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
    "run.step(); agent.evaluate()": RESERVED,
    "run.step(); agent.log(); Agent(None, None).step = state.step": EXACT,
    "run.step(); tick(schedule)": INEXACT,
    "run.step(); agent.tick()": INEXACT,
    "run.step(); agent.rate.step()": INEXACT,
    "run.step(); state.epoch += 1": INEXACT,
    "run.step(); state['epoch'] += 1": INEXACT,
    "run.step(); optimizer.param_groups[0]['lr'] *= 0.9": INEXACT,
    "run.step(); decay(factor=0.9, of=optimizer)": INEXACT,
    "run.step(); [p.data.clamp_(-1, 1) for p in model.parameters()]": INEXACT,
    "run.step(); state.step < 0 and torch._foreach_mul_(weights, 0.9)": INEXACT,
    "run.step(); [a.data.lerp_(b.data, 0.1) for a, b in zip(weights, spares)]": INEXACT,
    "run.step(); [b.copy_(a.data) for a, b in zip(weights, spares) if state.step < 0]": EXACT,
    "run.step(); model.steps = state.step": INEXACT,
    "run.step(); [p.grad.zero_() for p in model.parameters() if p.grad is not None]": EXACT,
    "run.step(); rate = optimizer.param_groups[0]['lr']; rate *= 2; shown = {}; shown['lr'] = rate": EXACT,
    "run.step(); sum(p.detach().clone().mul_(2).sum() for p in model.parameters())": EXACT,
    "run.step(); state.log(loss=1.0)": "uses metrics, is skipped.",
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
    assert report.split("\n")[0].endswith(ENDINGS[last]) and ("<string>:20" in report) == (ENDINGS[last] != EXACT)


def test_a_save_ahead_of_the_training_skips_nothing(tmp_path):
    assert resumed(tmp_path, "while True", "state.step += 1", first="run.save()") == EXACT


def test_what_stands_ahead_of_the_training_is_done_again(tmp_path):
    assert resumed(tmp_path, "while True", "state.step += 1", first="run.save(); schedule.step()") == EXACT


LINES = {
    "an inner loop": "run.step()\nfor _ in range(2):\n    schedule.step()",
    "an inner while": "run.step()\nwhile state.step < 0:\n    schedule.step()",
    "before a continue": "run.step()\nif state.step < 0:\n    schedule.step()\n    continue",
    "lines after a save": "state.step += 1\nrun.save()\nprint()\nschedule.step()",
    "the run's own step": "state.step += 1\nrun.save()\nif state.step < 0:\n    run.step()",
}


@pytest.mark.parametrize("header", ["for _ in range(9)", "while state.step < 9"])
@pytest.mark.parametrize("name", LINES)
def test_all_lines_of_the_iteration_count(header, name, tmp_path):
    assert resumed(tmp_path, header, LINES[name].replace("\n", "\n" + " " * 16)).startswith(INEXACT)


@pytest.mark.parametrize("header", ["for _ in range(9)", "while state.step < 9", "while True"])
@pytest.mark.parametrize("leave", ["break", "return report"])
@pytest.mark.parametrize(("last", "ending"), [("schedule.step()", "uses scheduler, is skipped."), ("model(0)", EXACT)])
def test_a_branch_that_leaves_the_loop_is_on_the_first_line_if_it_moves_an_entry(header, leave, last, ending, tmp_path):
    lines = f"run.step()\nif state.step < 0:\n    {last}\n    {leave}".replace("\n", "\n" + " " * 16)
    assert resumed(tmp_path, header, lines).split("\n")[0].endswith(ending)


def test_a_loop_over_several_runs_skips_nothing(tmp_path):
    def sweep():
        for stage in "ab":
            state = ResumableState(model := Net(), optimizer := torch.optim.SGD(model.parameters(), 0.1))
            with Run(tmp_path / stage, state, every_steps=5, background=False) as run:
                yield str(run.resume())
                while state.step < 2:
                    loss_of(model).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    run.step()
            state.epoch += 1

    list(sweep())
    assert list(sweep()) == [EXACT, EXACT]
