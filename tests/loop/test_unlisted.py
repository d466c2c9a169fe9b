"""A `Run` over a hand-listed state names the script's variables that it lacks."""

import itertools
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from resumable import ResumableLoader, ResumableState, ResumeWarning, Run

from ..support import Net, loss_of

SCRIPT = """
def main():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = ResumableState(model, optimizer, loader=ResumableLoader(DataLoader(range(9))), best=9.0)
    {setup}
    with Run(folder, state, every_steps=2, background=False, ignore=ignore) as run:
        report = run.resume()
        {after}
        for {header}:
            optimizer.zero_grad()
            loss = loss_of(model)
            loss.backward()
            optimizer.step()
            {body}
            run.step()
            if state.step % 4 == 0:
                return report
"""


def resumed(folder, setup="", after="", header="_ in range(4)", body="", ignore=()):
    names = {**globals(), "folder": folder, "ignore": ignore}
    exec(SCRIPT.format(setup=setup, after=after, header=header, body=body), names)
    names["main"]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = names["main"]()
    return report, [str(warning.message) for warning in caught if warning.category is ResumeWarning]


PLAIN = {
    "lowest": {"setup": "lowest = 9.0", "body": "lowest = min(lowest, loss.item())"},
    "patience": {"after": "patience = 0", "body": "patience += state is not None"},
    "losses": {"setup": "losses = []", "body": "losses.append(loss.item())"},
    "queue": {"setup": "queue = torch.zeros(100_000)", "body": "queue[0] += 1"},
    "bank": {"setup": "bank = np.zeros(100_000)", "body": "bank[0] += 1"},
    "rows": {"setup": "rows = torch.zeros(100_000)", "body": "rows.data[0] += 1"},
    "mapped": {"setup": "mapped = np.memmap(folder / 'map', mode='w+', shape=9)", "body": "mapped[0] += 1"},
    "late": {
        "setup": "late = np.memmap(folder / 'map', mode='r+' if (folder / 'map').exists() else 'w+', shape=9)",
        "body": "late[0] = state.step >= 2\n            if late[0]: return report",
    },
    "vast": {"setup": "vast = np.memmap(folder / 'map', mode='w+', shape=2**30 + 1)", "body": "vast[0] += 1"},
    "i": {"header": "i, batch in enumerate(state.loader)", "body": "print(i)"},
}
SERIOUS = {
    "teacher": {"setup": "teacher = Net()", "body": "teacher.load_state_dict(model.state_dict())"},
    "table": {"setup": "table = torch.nn.Embedding(1000, 100)", "body": "table.weight.data[7] += 1"},
    "other": {"setup": "other = torch.optim.Adam(model.parameters())", "body": "other.step()"},
    "schedule": {"setup": "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)", "body": "schedule.step()"},
    "game/dice": {"setup": "game = {'dice': np.random.default_rng(0)}", "body": "game['dice'].random()"},
    "rows": {"setup": "rows = (row for row in itertools.count())", "body": "next(rows)"},
    "bare": {"setup": "bare = DataLoader(range(9))", "header": "batch in bare"},
    "held_out": {
        "setup": "held_out = DataLoader(range(2), num_workers=1, persistent_workers=True)",
        "body": "list(held_out)",
    },
}
HARMLESS = {
    "temporaries and constants": {
        "setup": "torch.manual_seed(1); scale, teacher = 2, Net().eval()",
        "body": "x = loss_of(teacher).item() * scale",
    },
    "a clock": {"setup": "last = time.time()", "body": "print(time.time() - last); last = time.time()"},
    "a copy of an entry": {"after": "best = state.best", "body": "state.best = best = min(best, loss.item())"},
    "a count that goes on": {
        "header": "i, _ in enumerate(iter(state.loader), state.loader.position)",
        "body": "print(i)",
    },
    "a slice of an entry": {"after": "batches = itertools.islice(state.loader.forever(), 9)", "body": "next(batches)"},
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_value_is_named_in_the_first_line_and_leaves_the_resume_exact(name, tmp_path):
    report, warned = resumed(tmp_path, **PLAIN[name])
    assert str(report).splitlines()[0] == f"Resumed, but no entry holds {name}."
    assert report.exact and not warned


@pytest.mark.parametrize("name", SERIOUS)
@pytest.mark.sampled(2)
def test_what_trains_or_draws_spoils_the_resume_and_warns_unless_it_is_ignored(name, tmp_path):
    report, (warning,) = resumed(tmp_path / "a", **SERIOUS[name])
    assert str(report).splitlines()[0] == f"Resumed, but not exactly: no entry holds {name}."
    assert not report.exact and name in warning
    assert resumed(tmp_path / "b", **SERIOUS[name], ignore=[name])[0].exact


@pytest.mark.parametrize("case", HARMLESS)
def test_nothing_is_named_without_need(case, tmp_path):
    report, warned = resumed(tmp_path, **HARMLESS[case])
    assert str(report) == "Resumed exactly." and not warned


_ = itertools, time, np, torch, DataLoader, ResumableLoader, ResumableState, Run, Net, loss_of  # For the scripts.
