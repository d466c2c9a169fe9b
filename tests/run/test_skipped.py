"""What follows the call that saved is skipped by a resume, and the report names it."""

import logging  # noqa: F401
import warnings
from collections import OrderedDict  # noqa: F401
from contextlib import contextmanager
from functools import lru_cache, partial
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils.data import DataLoader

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

    def __enter__(self):
        pass

    def __exit__(self, *error):
        self.rate.step()

    def log(self):
        print(self.rate.get_last_lr())


class Heir(Agent):
    def __call__(self):
        super().tick()

    @property
    def schedule(self):
        return self.rate

    @classmethod
    def tick_one(cls, schedule):
        schedule.step()


def clip(layer):
    if hasattr(layer, "weight"):
        layer.weight.data.clamp_(-1, 1)


def size(model):
    return sum(p.numel() for p in model.parameters())


def unwrap(model):
    return model.module if hasattr(model, "module") else model


@contextmanager
def stepping(after, before=None):
    before and before.step()
    yield
    after and after.step()


@lru_cache
def cached_tick(schedule):
    schedule.step()


class Unbuilt(torch.nn.Sequential):
    def __init__(self):
        pass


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
    agent, weights, spares = Agent(model, schedule), [*model.parameters()], [p.data**0 for p in model.parameters()]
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
EXACT, RESERVED, INEXACT = "Resumed exactly.", "uses rng, model, is skipped.", "Resumed, but not exactly."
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
@pytest.mark.sampled(2)
def test_the_rest_of_the_iteration_is_named(header, last, tmp_path):
    report = resumed(tmp_path, header, last)
    assert report.split("\n")[0].endswith(ENDINGS[last]) and ("<string>:20" in report) == (ENDINGS[last] != EXACT)


IN_A_FUNCTION = """
import torch
def later(model, optimizer, schedule, heir, loader):
    {}
"""
MODEL, RNG = "uses model, is skipped.", "uses rng, is skipped."
STATEMENTS = {
    "heir()": INEXACT,
    "heir.schedule.step()": INEXACT,
    "Heir.tick_one(schedule)": INEXACT,
    "for it in [heir]: getattr(it, 'tick')()": INEXACT,
    "for name, it in {'a': schedule}.items(): it.step()": INEXACT,
    "(schedule if heir else None).step()": INEXACT,
    "DECAYS[0](optimizer)": INEXACT,
    "decay(*(optimizer, 0.9))": INEXACT,
    "list(map(lambda _: schedule.step(), [0]))": INEXACT,
    "model.apply(clip)": INEXACT,
    "for p in unwrap(model).parameters(): torch.nn.init.zeros_(p)": INEXACT,
    "for p in model.parameters(): torch.clamp(p.data, -1, 1, out=p.data)": INEXACT,
    "torch._foreach_mul_([p.data for p in model.parameters()], 0.9)": INEXACT,
    "sum(p.data.mul_(0.9).sum() * bool(heir) for p in model.parameters())": INEXACT,
    "named = OrderedDict(model.named_parameters()); [named[name].data.mul_(0.9) for name in named]": INEXACT,
    "setattr(model, 'steps', 1)": INEXACT,
    "heir or schedule.step_update(1)": INEXACT,
    "heir or MagicMock()(model)": "uses a computed function, model, is skipped.",
    "for batch in loader: batch /= 2": RNG,
    "torch.randn(1)": RNG,
    "print(model, size(model), isinstance(model, Net)); heir or torch.save({'model': model}, '')": EXACT,
    "logs = {'lr': optimizer.param_groups[0]['lr']}; logs['loss'] = 1; logs.update(a=1)": EXACT,
    "saved = {'model': model.state_dict()}; saved['epoch'] = 1; saved['model'].clear()": EXACT,
    "for group in optimizer.param_groups: rate = group['lr']; rate *= 100": EXACT,
    "for p in model.parameters(): p = p.detach().abs(); p /= 2": EXACT,
    "groups = optimizer.param_groups[:]; groups.pop()": EXACT,
    "model.train()": EXACT,
    "cached_tick(schedule)": INEXACT,
    "getattr(schedule, 'STEP'.lower())()": "uses scheduler, is skipped.",
    "getattr(heir, 'TICK'.lower())()": "uses scheduler, rng, model, is skipped.",
    "globals()['CACHED_TICK'.lower()](schedule)": "uses a computed function, is skipped.",
    "__import__('operator').methodcaller('step')(schedule)": "uses a computed function, is skipped.",
    "exec('schedule.step()')": "uses a computed function, is skipped.",
    "with torch.no_grad(), warnings.catch_warnings(): print(f'{1:d}')": EXACT,
    "assert all(it >= 0 for it in map(len, ['a'])), 'no'; logging.getLogger().debug('a')": EXACT,
    "print(getattr(schedule, 'GAMMA'.lower()))": EXACT,
    "heir or torch.optim.swa_utils.update_bn(optimizer)": "uses optimizer, is skipped.",
    "logging.debug('%s', optimizer); list(enumerate([optimizer, schedule])); vars(schedule)": EXACT,
    "name = 'og'; getattr(heir, f'l{name}')()": EXACT,
    "name = 'one'; getattr(heir, 'tick_%s' % name)(schedule)": "uses scheduler, is skipped.",
    "for hook in HOOKS: hook(schedule)": INEXACT,
    "with stepping(schedule): pass": INEXACT,
    "with heir: pass": INEXACT,
    "heir or [(layer.weight.zero_(), UNBUILT[0]) for layer in UNBUILT]": EXACT,
}
HOOKS = [*[id] * 9, cached_tick.__wrapped__, id]
DECAYS, UNBUILT = [partial(decay, factor=0.9)], Unbuilt()


def first_line(folder, later, before_the_save=lambda state: None, saves=lambda run: run.step()):
    for _ in range(2):
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        state = ResumableState(model, optimizer, schedule := torch.optim.lr_scheduler.StepLR(optimizer, 1))
        heir, loader = Heir(model, schedule), DataLoader(torch.ones(2))
        with warnings.catch_warnings(), Run(folder, state, every_steps=1, save_on_exit=False, background=False) as run:
            warnings.simplefilter("ignore")
            report = run.resume()
            while state.step < 1:
                loss_of(model).backward()
                optimizer.step()
                before_the_save(state)
                saves(run)
                later(model, optimizer, schedule, heir, loader)
    return str(report).split("\n")[0]


def function_of(statement):
    exec(IN_A_FUNCTION.format(statement), names := dict(globals()))
    return names["later"]


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.sampled(2)
def test_what_a_statement_acts_on_is_followed(statement, tmp_path):
    assert first_line(tmp_path, function_of(statement)).endswith(STATEMENTS[statement])


def test_a_save_in_the_mode_of_a_validation_is_named(tmp_path):
    assert first_line(tmp_path, function_of("model.train()"), lambda state: state.model.eval()).endswith(MODEL)


def test_a_loop_over_callbacks_is_part_of_the_iteration(tmp_path):
    def call_back(run):
        for callback in [run.step]:
            callback()

    assert first_line(tmp_path, function_of("schedule.step()"), saves=call_back) == INEXACT


def test_a_comprehension_outside_any_function_is_read(tmp_path):
    script = """
state = ResumableState(model := Net())
with Run(folder, state, every_steps=1, background=False) as run:
    report = run.resume()
    while state.step < 1:
        run.step()
        [p.data.clamp_(-1, 1) for p in model.parameters()]
"""
    exec(script, {**globals(), "folder": tmp_path})
    with pytest.warns(ResumeWarning, match="model"):
        exec(script, {**globals(), "folder": tmp_path})


def test_no_code_is_too_deep_or_too_odd_to_read(tmp_path):
    chain = None
    for _ in range(500):
        chain = [chain]
    lazy, mock = torch.nn.LazyLinear(1), MagicMock(spec=Net)

    def walk(link):
        walk(link[0])

    def later(model, *others):
        if not others:
            walk(chain), print(lazy.weight.shape), mock.forward().step()
            deep()

    walk.__wrapped__, deep = walk, eval("lambda: print(torch" + ".torch" * 400 + ")")
    assert "skipped" not in first_line(tmp_path, later)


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


HANDLERS = {
    "run.step()\ntry:\n    print()\nexcept OSError:\n    schedule.step()": "uses scheduler, is skipped.",
    "run.step()\ntry:\n    print()\nexcept OSError:\n    schedule.step()\n    break": "uses scheduler, is skipped.",
    "try:\n    run.step()\n    print()\nexcept OSError:\n    schedule.step()": "uses scheduler, is skipped.",
    "try:\n    print()\n    run.step()\nexcept OSError:\n    schedule.step()": EXACT,
    "try:\n    print()\nexcept OSError:\n    schedule.step()\nrun.step()\nprint()": EXACT,
    "run.step()\ntry:\n    print()\nexcept OSError:\n    break": EXACT,
    "run.step()\ntry:\n    {}[0]\nexcept KeyError:\n    torch.rand(1)": "uses rng, is skipped.",
    "with stepping(schedule):\n    run.step()": INEXACT,
    "with agent, torch.no_grad():\n    run.step()": INEXACT,
    "with Agent(None, schedule):\n    run.step()": "uses scheduler, is skipped.",
    "with stepping(0, before=schedule):\n    run.step()": EXACT,
    "with stepping(schedule):\n    pass\nwith torch.no_grad():\n    run.step()": EXACT,
    "run.step()\nwith torch.no_grad():\n    print()": EXACT,
}


@pytest.mark.parametrize("header", ["for _ in range(9)", "while state.step < 9", "while True"])
@pytest.mark.parametrize("lines", HANDLERS)
@pytest.mark.sampled(2)
def test_handlers_and_the_exits_of_with_blocks_belong_to_the_rest(header, lines, tmp_path):
    assert resumed(tmp_path, header, lines.replace("\n", "\n" + " " * 16)).split("\n")[0].endswith(HANDLERS[lines])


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
