"""A resume goes through the top of its epoch again. The report names what that changes, and a mode that it lacks."""

import textwrap
import warnings
from itertools import cycle

import pytest

from resumable import ResumableState, ResumeWarning, Run

SCRIPT = """
import random, torch
from collections import defaultdict
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from resumable import ResumableLoader, ResumableState, Run

torch.manual_seed(0); random.seed(0)
model = nn.Sequential(nn.Linear(2, 4), {layer}, nn.Linear(4, 1))
model.register_buffer("gain", torch.ones(()))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

class Rows:
    def __init__(self):
        self.rows, self.order, self.rng = torch.randn(8, 2), list(range(8)), random.Random(0)
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return self.rows[self.order[index]]

loader = ResumableLoader(DataLoader(rows := Rows(), 2, sampler=(sampler := DistributedSampler(rows, 1, 0))))
average = torch.optim.swa_utils.AveragedModel(model)
state = ResumableState(model, optimizer, schedule, loader=loader, average=average, total=0.0, seen=[])
groups, milestones = optimizer.param_groups, [0, 2]

def rate():
    return optimizer.param_groups[0]["lr"]

def set_rate(value):
    for group in optimizer.param_groups:
        group["lr"] = value

def decay_at(epoch, epochs):
    if epoch in epochs:
        set_rate(rate() / 2)

def cap():
    weight = model[0].weight.data
    weight[weight > 0] = 0.1

def freeze(layer):
    if isinstance(layer, nn.Dropout):
        layer.eval()

def noisy():
    for x in state.loader:
        yield x + torch.rand(1)

def learn(x):
    optimizer.zero_grad()
    (loss := (model(x) * model.gain).square().mean()).backward()
    optimizer.step()
    state.total += loss.item()
    state.seen.append(loss.item())
    stop()

def stop():
    if state.step == kill_at:
        raise KeyboardInterrupt

def one_epoch(epoch):
{epoch}

with Run(folder, state, every_steps={every}, background=False) as run:
    report = run.resume()
    {once}
    {header}:
        {body}
        state.epoch += 1
        state.log(total=state.total, seen=len(state.seen))
        {end}
        run.save()
result = [p.tolist() for p in model.parameters()], dict(state.metrics)
"""
EPOCH = "{top}\nfor x in {batches}:\n    {first}\n    learn(x)\n    {last}\n    run.step()"
EXACT, INEXACT = "Resumed exactly.", "Resumed, but not exactly."
MODE = "Resumed, but not exactly: no entry holds model/training."


def outcome(folder, top="", *, first="", last="", batches="state.loader", inline=True, kill_at=6, **parts):
    """The report's first line, and whether the run has ended like an unbroken one. It stops in its second epoch."""
    epoch = EPOCH.format(top=top, batches=batches, first=first, last=last)
    body = textwrap.indent(epoch, " " * 8).lstrip() if inline else "one_epoch(state.epoch)"
    usual = {"layer": "nn.Dropout(0.3)", "every": 1, "once": "", "end": "", "header": "while state.epoch < 3"}
    source = SCRIPT.format(epoch=textwrap.indent(epoch, "    "), body=body, **usual | parts)

    def start(name, kill_at=None):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            exec(source, names := {"folder": folder / name, "kill_at": kill_at, "__name__": "script"})
        return names, [warning for warning in caught if warning.category is ResumeWarning]

    unbroken, _ = start("unbroken")
    with pytest.raises(KeyboardInterrupt):
        start("killed", kill_at)
    resumed, warned = start("killed")
    assert resumed["report"].exact == (not warned)
    return str(resumed["report"]).split("\n")[0], resumed["result"] == unbroken["result"]


def reserved(name):
    return f"Resumed, but the top of the epoch, which changes {name}, is run again."


TOPS = {
    "for g in optimizer.param_groups: g['lr'] *= 0.9": INEXACT,
    "for g in optimizer.param_groups: g['lr'] = max(g['lr'] * 0.9, 1e-6)": INEXACT,
    "set_rate(rate() * 0.9)": INEXACT,
    "old = rate(); set_rate(old / 2)": INEXACT,
    "schedule.step()": INEXACT,
    "model.gain.mul_(0.9)": INEXACT,
    "model.gain = model.gain * 0.9": INEXACT,
    "for p in model.parameters(): p.data = p.data * 0.9": INEXACT,
    "decay_at(state.epoch, [1])": reserved("optimizer/param_groups.0"),
    "if state.epoch % 2 == 1: schedule.step()": reserved("scheduler"),
    "if len(groups): schedule.step()": reserved("scheduler"),
    "set_rate(0.1 / (1 + state.step))": reserved("optimizer/param_groups.0"),
    "random.Random(state.epoch).shuffle(rows.order)": INEXACT,
    "rows.rng.shuffle(rows.order)": INEXACT,
    "rows.order = rows.rng.sample(range(8), 8)": reserved("loader/dataset"),
    "rows.order = list(range(8)); random.Random(state.epoch).shuffle(rows.order)": EXACT,
    "state.loader.dataset.rng.shuffle(loader.dataset.order)": INEXACT,
    "cap()": reserved("model/0.weight"),
    "for p in model.parameters(): p.data[0] = 0.5": reserved("model"),
    "optimizer.state.clear()": reserved("optimizer"),
    "optimizer.state = defaultdict(dict)": reserved("optimizer/state"),
    "for p in model[0].parameters(): p.requires_grad = state.epoch > 0": EXACT,
    "for layer in model.modules(): layer.p = 0.1 * state.epoch": EXACT,
    "state.total = 0.0": reserved("total"),
    "state.seen = []": reserved("seen"),
    "state.seen.clear()": reserved("seen"),
    "state.log(lr=rate())": reserved("metrics"),
    "torch.rand(1)": reserved("rng"),
    "torch.manual_seed(state.epoch)": reserved("rng"),
    "set_rate(0.1 * 0.9**state.epoch)": EXACT,
    "print(rate()); set_rate(0.1 / (1 + state.epoch))": EXACT,
    "for g in optimizer.param_groups: g['lr'] = g['initial_lr'] * 0.9**state.epoch": EXACT,
    "for g in optimizer.param_groups: g.update(lr=0.1 * 0.9**state.epoch)": EXACT,
    "model.train(); loader.set_epoch(state.epoch); optimizer.zero_grad()": EXACT,
    "model.gain.fill_(1 + state.epoch); model[0].requires_grad_(state.epoch > 0)": EXACT,
    "schedule.step(state.epoch + 1)": EXACT,
    "if loader.position == 0: schedule.step()": EXACT,
    "if not state.loader.position: state.total = 0.0": EXACT,
    "if state.epoch and state.epoch % 2 == 0: schedule.step()": EXACT,
    "if state.epoch in [0, 2]: schedule.step()": EXACT,
    "decay_at(state.epoch, milestones)": EXACT,
}


@pytest.mark.parametrize(("top", "inline"), [*zip(TOPS, cycle([True, False])), ("schedule.step()", False)])
@pytest.mark.sampled(3)
def test_the_top_of_the_epoch_is_named_if_it_makes_the_run_differ(top, inline, tmp_path):
    assert outcome(tmp_path, top, inline=inline) == (TOPS[top], TOPS[top] == EXACT)


@pytest.mark.parametrize(("epoch", "line"), [(1, reserved("scheduler")), (2, EXACT)])
def test_a_condition_on_the_loops_own_item_is_decided(epoch, line, tmp_path):
    top, header = f"if epoch == {epoch}: schedule.step()", "for epoch in range(state.epoch, 3)"
    assert outcome(tmp_path, top, header=header) == (line, line == EXACT)


def test_a_save_at_the_end_of_an_epoch_repeats_nothing(tmp_path):
    assert outcome(tmp_path, "schedule.step(); state.total = 0.0", every=None) == (EXACT, True)


def test_a_save_ahead_of_the_training_repeats_what_stands_before_it(tmp_path):
    assert outcome(tmp_path, "schedule.step(); run.save()", every=None) == (INEXACT, False)


def test_what_a_generator_does_for_each_batch_is_not_repeated(tmp_path):
    assert outcome(tmp_path, batches="noisy()") == (EXACT, True)


@pytest.mark.parametrize("clearing", ["optimizer.zero_grad()", "for p in model.parameters(): p.grad = None"])
@pytest.mark.parametrize(("kill_at", "line"), [(5, INEXACT), (6, EXACT)])
@pytest.mark.sampled(2)
def test_clearing_the_gradients_is_named_where_some_have_been_summed(clearing, kill_at, line, tmp_path):
    once = "def learn(x): model(x).square().mean().backward(); stop()"
    last = "if state.step % 2: optimizer.step(); optimizer.zero_grad()"
    assert outcome(tmp_path, clearing, once=once, last=last, kill_at=kill_at) == (line, line == EXACT)


@pytest.mark.parametrize(("line", "verdict"), [("rows.rows *= 0.9", INEXACT), ("sampler.set_epoch(9)", EXACT)])
def test_an_edit_of_the_data_after_the_save_is_named(line, verdict, tmp_path):
    end = f"run.save(); {line}; continue"
    assert outcome(tmp_path, end=end, kill_at=4, every=None) == (verdict, verdict == EXACT)


def test_an_edit_after_the_load_holds_and_is_not_named(tmp_path):
    assert outcome(tmp_path, once="if report.found: set_rate(rate() / 2)") == (EXACT, False)


MODES = {
    "eval for good": ({"end": "model.eval()"}, MODE),
    "train only before the loop": ({"once": "model.train()", "end": "model.train(False)"}, MODE),
    "eval for the rest of the epoch": ({"top": "model.train()", "last": "state.step == 4 and model.eval()"}, MODE),
    "train at the top of the epoch": ({"top": "model.train()", "end": "model.eval()"}, EXACT),
    "train at the top of the step": ({"first": "model.train()", "last": "model.eval()"}, EXACT),
    "train after the validation": ({"end": "model.eval(); model.train()"}, EXACT),
    "eval before the loop": ({"once": "model.eval()"}, EXACT),
    "no layer asks": ({"end": "model.eval()", "layer": "nn.Tanh()"}, EXACT),
    "frozen by apply": ({"top": "model.train(); model.apply(freeze)", "end": "model.eval()"}, EXACT),
    "frozen in a loop": ({"top": "model.train()\nfor layer in model.modules(): freeze(layer)"}, EXACT),
    "one layer from mid-epoch": (
        {"top": "model.train()", "last": "state.step == 4 and model[1].eval()"},
        MODE.replace("model/", "model/1."),
    ),
    "one layer": ({"end": "model[1].eval()"}, EXACT),
    "an average": (
        {"last": "average.update_parameters(model)", "end": "average.eval(); average(torch.ones(2))"},
        EXACT,
    ),
}


@pytest.mark.parametrize("inline", [True, False])
@pytest.mark.parametrize("case", MODES)
@pytest.mark.sampled(3)
def test_a_mode_that_the_resume_does_not_set_again_is_named(case, inline, tmp_path):
    parts, line = MODES[case]
    assert outcome(tmp_path, **parts, inline=inline) == (line, line == EXACT)


@pytest.mark.parametrize(("top", "line"), [("", MODE), ("model.train()", EXACT)])
def test_the_mode_after_a_save_at_the_end_of_an_epoch(top, line, tmp_path):
    assert outcome(tmp_path, top, end="model.eval()", every=None) == (line, line == EXACT)


def test_what_a_loop_over_several_runs_does_before_each_is_not_repeated(tmp_path):
    def sweep():
        for stage in "ab":
            state = ResumableState(best=0.0)
            with Run(tmp_path / stage, state, every_steps=1, background=False) as run:
                yield str(run.resume())
                state.best += 1
                while state.epoch < 1:
                    for _ in range(2):
                        run.step()
                    state.epoch += 1

    list(sweep())
    assert list(sweep()) == [EXACT, EXACT]


LEAVES = """
with Run(folder, state, every_steps=100, background=False) as run:
    report = run.resume()
    while state.epoch < 3 and state.step != leaves_at:
        {top}
        for x in state.loader:
            learn(x)
            run.step()
            if state.step == leaves_at:
                break
        else:
            state.epoch += 1
result = [p.tolist() for p in model.parameters()]
"""


@pytest.mark.parametrize(
    ("top", "leaves_at", "first_line"),
    [
        ("schedule.step()", 6, INEXACT),
        ("if state.epoch == 1: schedule.step()", 6, reserved("scheduler")),
        ("if state.epoch == 1: schedule.step()", 2, EXACT),
        ("if state.loader.position == 0: schedule.step()", 6, EXACT),
        ("schedule.step()", None, EXACT),
    ],
)
def test_the_save_at_the_end_of_the_block_knows_what_a_resume_repeats(tmp_path, top, leaves_at, first_line):
    source = SCRIPT.partition("def one_epoch")[0].format(layer="nn.ReLU()") + LEAVES.format(top=top)

    def start(name, leaves_at=-1):
        names = {"folder": tmp_path / name, "kill_at": None, "leaves_at": leaves_at, "__name__": "script"}
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            exec(source, names)
        return names

    start("left", leaves_at)
    resumed = start("left")
    assert str(resumed["report"]).startswith(first_line)
    assert (resumed["result"] == start("unbroken")["result"]) == (first_line == EXACT)
