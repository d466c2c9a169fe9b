"""A state names the variables that the training loop carries and no entry holds."""

import copy
import gc
import random
import sys
import threading
import weakref
from collections import deque

import numpy as np
import pytest
import torch

from resumable import ResumableState, ResumeWarning, Run

from ..support import Net, loss_of

SCRIPT = """
import copy, functools, sys, threading, types
import numpy as np, torch
from resumable import ResumableLoader, ResumableState

def main():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = ResumableState(model, optimizer)
    {setup}
    report = state.load(folder / "state", missing_ok=True)
    {after}
    for _ in range(2):
        {before}
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        {body}
        state.step += 1
        if in_loop:
            state.save(folder / "state", ignore=ignore)
            {last}
    if not in_loop:
        state.save(folder / "state", ignore=ignore)
    return report
"""
AVERAGE = "torch._foreach_lerp_([p.data for p in ema.parameters()], [p.data for p in model.parameters()], 0.5)"
KIT = """
FIRST, CALLS = {}, 0
def relative(loss):
    if "loss" not in FIRST:
        FIRST["loss"] = loss
    return loss / FIRST["loss"]
def count():
    global CALLS
    CALLS += 1
    return CALLS
"""
MAP = "bank = np.memmap(folder / 'map', mode='r+' if (folder / 'map').exists() else 'w+', shape=9)"


def resumed(folder, setup="", after="", body="", last="", before="", in_loop=True, ignore=()):
    names = {"__name__": "__main__", "Net": Net, "loss_of": loss_of}
    names |= {"folder": folder, "in_loop": in_loop, "ignore": ignore}
    exec(SCRIPT.format(setup=setup, after=after, body=body, last=last, before=before), names)
    names["main"]()
    return names["main"]()


NAMED = {
    "ema": {"setup": "ema = copy.deepcopy(model)", "body": AVERAGE},
    "table": {"setup": "table = torch.nn.Embedding(1000, 100)", "body": "table.weight.data[7] += 1"},
    "other": {"setup": "other = torch.optim.Adam(model.parameters())", "body": "other.step()"},
    "schedule": {"after": "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 9)", "body": "schedule.step()"},
    "game/dice": {"setup": "game = types.SimpleNamespace(dice=np.random.default_rng(0))", "body": "game.dice.random()"},
    "dice": {"setup": "dice = [torch.Generator() for _ in range(1000)]", "body": "dice[999].manual_seed(5)"},
    "late": {"setup": "late = None", "body": "if state.step: late = Net()\n        id(late)"},
    "draw/dice": {"setup": "draw = (lambda dice: lambda: dice.random())(np.random.default_rng(0))", "body": "draw()"},
    "Noise/dice": {"setup": "class Noise: dice = np.random.default_rng(0)", "body": "Noise.dice.random()"},
    "loader/generator": {
        "setup": "dice = torch.Generator(); loader = torch.utils.data.DataLoader(range(2), generator=dice)",
        "body": "list(loader)",
    },
    "rare": {"setup": "rare = torch.Generator()", "body": "state.step or rare.manual_seed(1); id(rare)"},
    "noise": {"after": "noise = 1.0", "body": "noise *= 0.9; torch.randn(1) * noise"},
    "hidden": {"setup": "hidden = torch.zeros(3)", "body": "hidden = hidden.tanh() + 1"},
    "phase": {"setup": "phase = 'warm'", "body": "len(phase); phase = 'main' if state.step else phase[:]"},
    "args/decay": {"setup": "args = types.SimpleNamespace(decay=1.0, out='a')", "body": "args.decay /= 2"},
    "seen": {"setup": "seen = {}", "body": "seen[len(seen)] = 1"},
    "shadow/w": {"setup": "shadow = {'w': torch.zeros(3)}", "body": "shadow['w'] += 1"},
    "stream": {"setup": "stream = (i for i in range(9))", "body": "next(stream)"},
    "sobol/num_generated, sobol/quasi": {
        "setup": "sobol = torch.quasirandom.SobolEngine(2, seed=0)",
        "body": "sobol.draw(2)",
    },
    "get": {"setup": "get = functools.cache(lambda: np.random.default_rng(0))", "body": "get().random()"},
    "memory": {"setup": "memory, cell = 0, types.SimpleNamespace(step=hash)", "body": "memory = cell.step(memory + 1)"},
    "count": {
        "setup": "count = 0\n    def tick():\n        nonlocal count; count += 1; return count",
        "body": "tick()",
    },
    "bank": {"setup": MAP, "body": "bank[0] += 1", "last": "bank[1] += 1"},
}
SILENT = {
    "a frozen teacher": {"setup": "teacher = Net()", "body": "loss_of(teacher.eval()).backward()"},
    "one built after the load": {
        "after": "with torch.random.fork_rng(): torch.manual_seed(1); teacher = Net()",
        "body": "loss_of(teacher.eval())",
    },
    "a wrapper of an entry": {"setup": "both = torch.nn.Sequential(model)", "body": "both.train()"},
    "a generator of one step": {
        "body": "dice = torch.Generator().manual_seed(state.step); torch.rand(1, generator=dice)"
    },
    "one that each step seeds": {
        "setup": "dice = torch.Generator(); held = [dice]",
        "body": "dice.manual_seed(state.step); len(held)",
    },
    "one that made the data": {"after": "dice = np.random.default_rng(0); data = dice.random(3)", "body": "data.sum()"},
    "one seeded from the state": {"after": "dice = np.random.default_rng(state.step)", "body": "dice.random()"},
    "what another state holds": {"setup": "ema = Net(); second = ResumableState(ema)", "body": AVERAGE},
    "what the code has restored": {
        "setup": "ema = Net(); (folder / 'ema').exists() and ema.load_state_dict(torch.load(folder / 'ema'))",
        "body": f"{AVERAGE}; torch.save(ema.state_dict(), folder / 'ema')",
    },
    "a map that is as it was": {"setup": MAP, "body": "bank[0] += 1"},
    "logs": {
        "setup": "losses, total, history = [], 0, {'loss': []}",
        "body": "losses.append(1); total += 1; history['loss'].append(1)",
    },
    "a log that is printed": {"setup": "losses = []", "body": "losses.append(1); print(f'{losses[-1]}', sum(losses))"},
    "a log that a function adds to": {"setup": "losses = []; log = lambda: losses.append(1)", "body": "log()"},
    "a copy of an entry": {"after": "step = state.step", "body": "abs(step); step += 1"},
    "one in an attribute": {"after": "args = types.SimpleNamespace(); args.at = state.step", "body": "args.at += 1"},
    "a closure's batch": {"body": "x = torch.randn(1); optimizer.step(lambda: x.sum())"},
    "views of the weights": {"setup": "weights = model.state_dict()", "body": "sum(map(torch.sum, weights.values()))"},
    "the optimizer's group": {"after": "group = optimizer.param_groups[0]", "body": "group['lr'] /= 2"},
    "a model that is filled anew": {"setup": "twin = Net()", "body": "twin.load_state_dict(model.state_dict())"},
    "a cache": {"setup": "mask = functools.cache(lambda n: torch.ones(n))", "body": "mask(state.step)"},
    "an entry's iterator": {
        "setup": "state.loader = ResumableLoader(torch.utils.data.DataLoader(range(9)))",
        "after": "batches = iter(state.loader)",
        "body": "next(batches, None)",
    },
    "a sampler that is told its epoch": {
        "setup": "sampler = torch.utils.data.DistributedSampler(range(4), 1, 0)",
        "body": "sampler.set_epoch(state.step)",
    },
}


@pytest.mark.parametrize("name", NAMED)
def test_the_first_line_names_it_unless_it_is_ignored(name, tmp_path):
    (first := tmp_path / "a").mkdir(), (second := tmp_path / "b").mkdir()
    assert str(resumed(first, **NAMED[name])).splitlines()[0] == f"Resumed, but no entry holds {name}."
    assert str(resumed(second, **NAMED[name], ignore=name.split(", "))) == "Resumed exactly."


@pytest.mark.parametrize("name", ["ema", "schedule", "noise"])
def test_so_too_after_a_single_save_behind_the_loop(name, tmp_path):
    assert f"no entry holds {name}." in str(resumed(tmp_path, **NAMED[name], in_loop=False))


def test_so_too_a_generator_that_drew_only_before_the_first_step(tmp_path):
    setup, body = "dice = np.random.default_rng(0)", "state.step == 9 and dice.random()"
    assert "no entry holds dice." in str(resumed(tmp_path, setup, after="order = dice.permutation(9)", body=body))


def test_so_too_in_another_module_of_the_users(tmp_path, monkeypatch):
    (tmp_path / "noise.py").write_text("import random\ndice = random.Random(0)\n")
    monkeypatch.syspath_prepend(tmp_path)
    setup = "import importlib, noise; importlib.reload(noise)"
    try:
        assert "no entry holds noise.dice." in str(resumed(tmp_path, setup, body="noise.dice.random()"))
    finally:
        del sys.modules["noise"]


def test_so_too_if_another_thread_saves(tmp_path):
    setup = "dice = np.random.default_rng(0); save = functools.partial(state.save, folder / 'state')"
    last = "(saver := threading.Thread(target=save)).start(); saver.join()"
    assert "no entry holds dice." in str(resumed(tmp_path, setup, body="dice.random()", last=last))


def test_so_too_a_bare_loader_in_the_middle_of_an_epoch(tmp_path):
    setup, last = "loader = torch.utils.data.DataLoader(range(2))", "for _ in loader: state.save(folder / 'state')"
    assert "is a DataLoader in the middle of an epoch" in str(resumed(tmp_path, setup, last=last))


@pytest.mark.parametrize("use", ["kit.relative(2.0)", "kit.count()"])
def test_so_too_what_only_the_loop_keeps_in_a_package(use, tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "kit.py").write_text(KIT)
    monkeypatch.syspath_prepend(packages)
    try:
        report = resumed(tmp_path, "sys.modules.pop('kit', None); import kit", before=use)
    finally:
        del sys.modules["kit"]
    assert "no entry holds kit." in str(report)


def test_no_digest_of_a_text_is_stored(tmp_path):
    def saved(secret):
        (folder := tmp_path / secret).mkdir()
        random.seed(0), np.random.seed(0)
        resumed(folder, f"args = types.SimpleNamespace(n=0, word='{secret}', also={{'{secret}'}})", body="args = args")
        return (folder / "state").read_bytes()

    assert saved("abc") == saved("xyz")


FIXED = {
    "a copy of the model": {"after": "fixed = copy.deepcopy(model)", "body": "loss_of(fixed.eval())"},
    "one that is filled after the load": {
        "setup": "fixed = Net()",
        "after": "fixed.load_state_dict(model.state_dict())",
        "body": "loss_of(fixed.eval())",
    },
    "the first weights": {"after": "fixed = [p.detach().clone() for p in model.parameters()]", "body": "len(fixed)"},
    "an unseeded critic": {"setup": "torch.seed(); fixed = Net()", "body": "loss_of(fixed.eval())"},
    "unseeded data": {"setup": "fixed = np.random.default_rng().random(3)", "body": "fixed.sum()"},
}


@pytest.mark.parametrize("case", FIXED)
def test_the_first_step_names_what_training_leaves_alone_and_differs(case, tmp_path):
    (first := tmp_path / "a").mkdir(), (second := tmp_path / "b").mkdir()
    with pytest.warns(ResumeWarning, match="fixed differs from the saved run's"):
        resumed(first, **FIXED[case])
    assert str(resumed(second, **FIXED[case], ignore=["fixed"])) == "Resumed exactly."


def test_a_part_that_is_ignored_is_not_compared(tmp_path):
    case = {"setup": "data = {'x': torch.ones(3), 'noise': np.random.default_rng().random(3)}", "body": "len(data)"}
    assert str(resumed(tmp_path, **case, ignore=["data/noise"])) == "Resumed exactly."


def test_so_too_under_a_run(tmp_path):
    def train(steps):
        torch.manual_seed(0)
        model = Net()
        state = ResumableState(model, torch.optim.SGD(model.parameters(), 0.1))
        with Run(tmp_path, state, every_steps=1) as run:
            run.resume()
            reference = copy.deepcopy(model).eval()
            while state.step < steps:
                (loss_of(model) - loss_of(reference).detach()).backward()
                state.optimizer.step()
                state.optimizer.zero_grad()
                run.step()

    train(2)
    with pytest.warns(ResumeWarning, match="reference differs"):
        train(3)


def test_a_loop_that_builds_one_state_after_another_keeps_its_own_variables(tmp_path):
    done = 0
    for stop in (1, 2, 3):
        model = Net()
        state = ResumableState(model, torch.optim.SGD(model.parameters(), 0.1))
        assert not state.load(tmp_path / "state", missing_ok=True).changes and state.step == done
        state.optimizer.step()
        state.step += 1
        state.save(tmp_path / "state")
        done = stop


def test_a_map_that_is_first_written_after_the_last_save_is_named(tmp_path):
    assert "no entry holds bank." in str(resumed(tmp_path, MAP, last="bank[0] = state.step == 2"))


@pytest.mark.parametrize("case", SILENT)
def test_nothing_is_named_without_need(case, tmp_path):
    assert str(resumed(tmp_path, **SILENT[case])) == "Resumed exactly."


def test_a_generator_that_lives_on_to_the_load_is_not_named(tmp_path):
    cases = np.random.default_rng(0)
    for _ in range(2):
        ResumableState(Net()).save(tmp_path / "state")
        assert cases.random() < 1 and str(ResumableState(Net()).load(tmp_path / "state")) == "Resumed exactly."


@pytest.mark.parametrize("is_listed", [False, True])
def test_another_thread_may_add_to_a_long_container(is_listed, tmp_path):
    replay, done = deque([(np.zeros(4), 1.0)] * 20_000, maxlen=20_000), threading.Event()

    def act():
        while not done.wait(0.0001):
            replay.append((np.zeros(4), 1.0))

    (actor := threading.Thread(target=act)).start()
    try:
        model = Net()
        model.replay = replay if is_listed else None
        state = ResumableState(model, torch.optim.SGD(model.parameters(), 0.1))
        state.optimizer.step()
        state.save(tmp_path / "state")
    finally:
        done.set(), actor.join()
    assert state.load(tmp_path / "state").found and len(replay) == 20_000


def test_a_module_that_the_script_lets_go_of_is_freed(tmp_path):
    model, teacher = Net(), Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state, weight = ResumableState(model, optimizer), weakref.ref(next(teacher.parameters()))
    for _ in range(2):
        loss_of(teacher).item(), optimizer.step(), state.save(tmp_path / "state")
    teacher = None
    gc.collect()
    assert weight() is None
