"""A state names the script's modules, optimizers, schedulers, generators and mapped files that no entry holds."""

import copy
import gc
import sys
import threading
import types
import weakref
from collections import deque

import numpy as np
import pytest
import torch

from resumable import ResumableState

from ..support import Net, loss_of

SCRIPT = """
def main():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = ResumableState(model, optimizer)
    {setup}
    report = state.load(folder / "state", missing_ok=True)
    {after}
    while state.step < 2:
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
MAP = "bank = np.memmap(folder / 'map', mode='r+' if (folder / 'map').exists() else 'w+', shape=9)"


def resumed(folder, setup="", after="", body="", last="", in_loop=True, ignore=()):
    names = {
        "__name__": "__main__",
        "copy": copy,
        "np": np,
        "torch": torch,
        "types": types,
        "ResumableState": ResumableState,
    }
    names |= {"Net": Net, "loss_of": loss_of, "folder": folder, "in_loop": in_loop, "ignore": ignore}
    exec(SCRIPT.format(setup=setup, after=after, body=body, last=last), names)
    names["main"]()
    return names["main"]()


NAMED = {
    "ema": {"setup": "ema = copy.deepcopy(model)", "body": AVERAGE},
    "table": {"after": "table = torch.nn.Embedding(1000, 100)", "body": "table.weight.data[7] += 1"},
    "other": {"setup": "other = torch.optim.Adam(model.parameters())", "body": "other.step()"},
    "schedule": {"after": "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 9)", "body": "schedule.step()"},
    "game/dice": {"setup": "game = types.SimpleNamespace(dice=np.random.default_rng(0))", "body": "game.dice.random()"},
    "dice/999": {"setup": "dice = [torch.Generator() for _ in range(1000)]", "body": "dice[999].manual_seed(5)"},
    "late": {"setup": "late = None", "body": "if state.step: late = Net()\n        print(late)"},
    "draw/dice": {"setup": "draw = (lambda dice: lambda: dice.random())(np.random.default_rng(0))", "body": "draw()"},
    "Noise/dice": {"setup": "class Noise: dice = np.random.default_rng(0)", "body": "Noise.dice.random()"},
    "loader/generator": {
        "setup": "dice = torch.Generator(); loader = torch.utils.data.DataLoader(range(2), generator=dice)",
        "body": "list(loader)",
    },
    "rare": {"setup": "rare = torch.Generator()", "body": "state.step or rare.manual_seed(1); print(rare)"},
    "bank": {"setup": MAP, "body": "bank[0] += 1", "last": "bank[1] += 1"},
}
SILENT = {
    "a frozen teacher": {"setup": "teacher = Net()", "body": "loss_of(teacher.eval()).backward()"},
    "one built after the load": {"after": "teacher = Net()", "body": "loss_of(teacher.eval())"},
    "a wrapper of an entry": {"setup": "both = torch.nn.Sequential(model)", "body": "both.train()"},
    "a generator of one step": {
        "body": "dice = torch.Generator().manual_seed(state.step); torch.rand(1, generator=dice)"
    },
    "one that each step seeds": {
        "setup": "dice = torch.Generator(); held = [dice]",
        "body": "dice.manual_seed(state.step); print(held)",
    },
    "one that made the data": {"after": "dice = np.random.default_rng(0); data = dice.random(3)", "body": "data.sum()"},
    "one seeded from the state": {"after": "dice = np.random.default_rng(state.step)", "body": "dice.random()"},
    "what another state holds": {"setup": "ema = Net(); second = ResumableState(ema)", "body": AVERAGE},
    "what the code has restored": {
        "setup": "ema = Net(); (folder / 'ema').exists() and ema.load_state_dict(torch.load(folder / 'ema'))",
        "body": f"{AVERAGE}; torch.save(ema.state_dict(), folder / 'ema')",
    },
    "a map that is as it was": {"setup": MAP, "body": "bank[0] += 1"},
    "one that is unseeded and left alone": {"setup": "torch.seed(); critic = Net()", "body": "loss_of(critic.eval())"},
    "plain values": {"setup": "losses, total = [], 0", "body": "losses.append(total); total += 1"},
}


@pytest.mark.parametrize("name", NAMED)
def test_the_first_line_names_it_unless_it_is_ignored(name, tmp_path):
    (first := tmp_path / "a").mkdir(), (second := tmp_path / "b").mkdir()
    assert str(resumed(first, **NAMED[name])).splitlines()[0] == f"Resumed, but no entry holds {name}."
    assert str(resumed(second, **NAMED[name], ignore=[name])) == "Resumed exactly."


@pytest.mark.parametrize("name", ["ema", "schedule"])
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
