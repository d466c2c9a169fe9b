"""An epoch loop with `save` and `load`: the first line says "exactly" just where the resume is an unbroken run."""

import contextlib
import warnings

import pytest
import torch

from resumable import ResumeWarning

SCRIPT = """
import numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from resumable import ResumableState, Run

torch.manual_seed(0)
data = torch.randn(16, 2)
loader, held_out = DataLoader(data, 4, shuffle=True), DataLoader(data, 8)
model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

class Meter:
    def __init__(self): self.reset()
    def reset(self): self.total = 0
    def update(self, value): self.total += value

def validate():
    return sum(model(x).sum().item() for x in held_out)

{setup}
state = ResumableState(model, optimizer, schedule, noise=1.0)
{load}
{after}
for epoch in range(state.epoch, 4):
    {top}
    for x in loader:
        loss = model(x).square().mean() * {weight}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        {step}
    {end}
    state.epoch = {count}
    {save}
    stop(epoch)
    {last}
"""
WAYS = {
    "save": {"load": "report = state.load(folder / 'a', missing_ok=True)", "save": "state.save(folder / 'a')"},
    "run": {"load": "run = Run(folder, state, background=False); report = run.resume()", "save": "run.save()"},
}
PLAIN = {**dict.fromkeys(["setup", "after", "top", "step", "end", "last"], ""), "weight": "1", "count": "epoch + 1"}


class Stop(Exception):
    pass


def start(parts, folder, stop_after=None):
    def stop(epoch):
        if epoch == stop_after:
            raise Stop

    names = {"__name__": "__main__", "folder": folder, "stop": stop, "reports": []}
    with contextlib.suppress(Stop), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile(SCRIPT.format(**PLAIN | parts), "<script>", "exec"), names)
    names["warnings"] = [str(it.message) for it in caught if it.category is ResumeWarning]
    return names


def resume(parts, folder):
    """Whether it ends like an unbroken run, and the script's variables."""
    unbroken = start(parts, folder / "unbroken")
    start(parts, folder / "stopped", stop_after=1)
    resumed = start(parts, folder / "stopped")
    return all(map(torch.equal, unbroken["model"].parameters(), resumed["model"].parameters())), resumed


DRAWN = "between the load and the loop"
DIFFERING = {
    "a validation after the load": ({"after": "validate()"}, DRAWN),
    "a look at a batch": ({"after": "next(iter(loader))"}, DRAWN),
    "a pass through dropout": ({"after": "with torch.no_grad(): model(data)"}, DRAWN),
    "a seed after the load": ({"after": "torch.manual_seed(1)"}, DRAWN),
    "a layer after the load": ({"after": "spare = nn.Linear(2, 2)"}, DRAWN),
    "a step after the save": ({"last": "schedule.step()"}, "scheduler: is moved on"),
    "a validation after the save": ({"last": "validate()"}, "rng: is used"),
    "a mode that stays": ({"end": "model.eval()"}, "another mode"),
    "a count that lags": ({"count": "epoch"}, "epoch: is set at <script>:35"),
    "a copy that is not written back": (
        {"after": "noise = state.noise", "weight": "noise", "end": "noise /= 2"},
        "no entry holds noise",
    ),
    "a buffer that builds on itself": (
        {"setup": "bank = torch.ones(2)", "top": "for t in range(2): bank[t] = bank[t] / 2", "weight": "bank[0]"},
        "no entry holds bank",
    ),
    "one that is read while it is filled": (
        {
            "setup": "bank = torch.ones(2)",
            "top": "for t in range(2): last = bank[t - 1].item(); bank[t] = last / 2",
            "weight": "bank[0]",
        },
        "no entry holds bank",
    ),
    "a meter that is never reset": (
        {"setup": "meter = Meter()", "step": "meter.update(0.1)", "weight": "meter.total"},
        "no entry holds meter",
    ),
}
ALIKE = {
    "a validation before the first epoch alone": {"after": "if state.epoch == 0: validate()"},
    "a new head for a new run alone": {"after": "if not report.found: model[2].reset_parameters(); validate()"},
    "the same by a copy": {"after": "first = int(state.epoch)\nif first == 0: validate()"},
    "the same by a flag": {"setup": "resumes = folder.exists()", "after": "if not resumes: validate()"},
    "a validation that is switched off": {"setup": "checks = False", "after": "if checks: validate()"},
    "a pass without dropout": {"after": "model.eval(); model(data); model.train()"},
    "a loss after the load": {"after": "criterion = nn.MSELoss()"},
    "a draw that is taken back": {"after": "with torch.random.fork_rng(): validate()"},
    "a draw from another generator": {"after": "torch.randn(1, generator=torch.Generator().manual_seed(0))"},
    "a seed that each epoch replaces": {"after": "torch.manual_seed(1)", "top": "torch.manual_seed(epoch)"},
    "the last batch's loss": {"end": "state.log(loss=loss.item())"},
    "a copy that is written back": {
        "after": "noise = state.noise",
        "weight": "noise",
        "end": "state.noise = noise = noise / 2",
    },
    "a meter": {
        "setup": "meter = Meter()",
        "top": "meter.reset()",
        "step": "meter.update(1)",
        "end": "print(meter.total)",
    },
    "a rollout": {
        "setup": "bank = torch.ones(2)",
        "top": "for t in range(2): bank[t] = t + epoch",
        "weight": "bank.mean()",
    },
    "a temporary in a with": {"top": "with torch.no_grad(): scale = model(data).abs().mean()", "weight": "scale"},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", DIFFERING)
def test_a_resume_that_differs_is_named(case, way, tmp_path):
    parts, text = DIFFERING[case]
    is_alike, names = resume(parts | WAYS[way], tmp_path)
    assert not is_alike and text in str(names["report"]) and str(names["report"]).startswith("Resumed, but")
    assert way == "run" or (names["report"].exact and not names["warnings"])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", ALIKE)
def test_one_that_does_not_is_silent(case, way, tmp_path):
    is_alike, names = resume(ALIKE[case] | WAYS[way], tmp_path)
    assert is_alike and str(names["report"]) == "Resumed exactly." and not names["warnings"]


LOAD = "reports.append(state.load(folder / 'a'))"
OWNER = f"""
class Owner:
    def __init__(self, state, at_once=True):
        self.state, self.head = state, nn.Linear(2, 2)
        if at_once: self.restore()
    def restore(self):
        if folder.exists(): {LOAD.replace("state", "self.state")}
"""
DRAWN_UNDER_A_CONDITION = {
    "on the report": {"after": "if report.found: validate()"},
    "on a flag": {"setup": "resumes = folder.exists()", "after": "if resumes: validate()"},
    "an eval that stays": {"after": "if report.found: model.eval()"},
    "on a call": {"after": "if len(loader) > 1: validate()"},
    "in a function": {"setup": "def look(at):\n  if at: validate()", "after": "look(state.epoch)"},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", DRAWN_UNDER_A_CONDITION)
def test_the_first_line_names_a_draw_under_a_condition(case, way, tmp_path):
    is_alike, names = resume(DRAWN_UNDER_A_CONDITION[case] | WAYS[way], tmp_path)
    assert not is_alike and DRAWN in str(names["report"]).splitlines()[0]


@pytest.mark.parametrize(
    ("load", "draws"),
    [
        (f"if folder.exists(): {LOAD}; validate()", True),
        (f"def restore():\n  if folder.exists(): {LOAD}; validate()\nrestore()", True),
        (f"{OWNER}\nowner = Owner(state); validate()", True),
        (f"{OWNER}\nowner = Owner(state)", False),
        (f"{OWNER}\nowner = Owner(state, False)\nowner.restore()\nvalidate()", True),
        (f"if folder.exists(): {LOAD}\nelse: validate()", False),
        (f"try: {LOAD}\nexcept OSError: validate()", False),
        (f"def restore():\n  validate()\n  if folder.exists(): {LOAD}\n  else: validate()\nrestore()", False),
        ("if not (it := state.load(folder / 'a', missing_ok=True)).found: validate()\nreports = [it]", False),
    ],
)
def test_only_a_draw_that_can_follow_the_load_counts(load, draws, tmp_path):
    is_alike, names = resume(WAYS["save"] | {"load": load}, tmp_path)
    is_named = DRAWN in str(names["reports"][0])
    assert (is_alike, is_named) == (not draws, draws)


@pytest.mark.parametrize("size", [12, 40])
def test_the_first_step_warns_of_a_split_without_a_seed(size, tmp_path):
    setup = f"loader = DataLoader(Subset(data, np.random.default_rng().integers(16, size={size}).tolist()), 4)"
    is_alike, names = resume({"setup": setup} | WAYS["save"], tmp_path)
    assert not is_alike and "loader differs" in "".join(names["warnings"])


def test_a_bare_loader_with_persistent_workers_is_named(tmp_path):
    setup = "loader = DataLoader(data, 8, num_workers=1, persistent_workers=True)"
    is_alike, names = resume({"setup": setup} | WAYS["save"], tmp_path)
    assert not is_alike and "persistent workers" in str(names["report"])


def test_a_save_that_no_load_leads_to_is_not_judged_by_its_place(tmp_path):
    start({"load": "", "save": WAYS["save"]["save"], "last": "schedule.step()"}, tmp_path, stop_after=1)
    assert str(start(WAYS["save"], tmp_path)["report"]) == "Resumed exactly."
