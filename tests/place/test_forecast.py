"""A load judges the conditions ahead of it. The first line names a draw just where the resumed run makes one."""

import contextlib
import textwrap

import pytest
import torch

HEAD = """
import argparse, copy, enum, itertools, os, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split
from resumable import ResumableState

class Settings(dict):
    __getattr__ = dict.__getitem__

torch.manual_seed(0)
data = torch.randn(16, 2)
loader, held_out = DataLoader(data, 4, shuffle=True), DataLoader(data, 8)
model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.3), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
state, path = ResumableState(model, optimizer), folder / "a"
args = argparse.Namespace(resume=path if path.exists() else None, start=0, checks=False)
config = Settings(start=0, checks=False)

Mode = enum.Enum("Mode", "TRAIN EVAL")
mode = Mode.TRAIN

class Noisy(Dataset):
    def __getitem__(self, at): return data[at] + torch.randn(2)

def cycle(batches):
    while True: yield from batches

def validate(batches=held_out):
    return sum(model(x).sum().item() for x in batches)

def load():
    reports.append(report := state.load(path, missing_ok=True))
    return report

def epoch_of(number):
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    state.epoch = number + 1
    if state.epoch % 2 == 0:
        state.save(path)
    stop(number)

def train():
    for number in range(state.epoch, 4):
        epoch_of(number)
"""
# In each, `{new}` and `{resumed}` stand in a branch that only such a run takes.
BRANCH = "if {test}: {{new}}\nelse: {{resumed}}\ntrain()"
SCRIPTS = {
    "an entry": "load()\n" + BRANCH.format(test="state.epoch == 0"),
    "a flag that is a path": "load()\n" + BRANCH.format(test="not args.resume"),
    "a flag that is None": "load()\n" + BRANCH.format(test="args.resume is None"),
    "a file": "load()\n" + BRANCH.format(test="not os.path.isfile(path)"),
    "a path's method": "load()\n" + BRANCH.format(test="not (args.checks or path.exists())"),
    "a helper's report": BRANCH.format(test="not load().found"),
    "an attribute": "load(); args.start = state.epoch\n" + BRANCH.format(test="args.start == 0"),
    "an item": "load(); config['start'] = state.epoch\n" + BRANCH.format(test="config['start'] < 1"),
    "an item by get": "load(); config['at'] = state.epoch\n" + BRANCH.format(test="not config.get('at', 0)"),
    "an item as an attribute": "load()\n" + BRANCH.format(test="config.checks or not state.epoch"),
    "a choice": "report = load(); first = state.epoch if report.found else 0\n" + BRANCH.format(test="first == 0"),
    "a tuple that is returned": """
def restore():
    if not args.resume:
        return 0, 0.0
    load()
    return int(state.epoch), 1.0
first, best = restore()
"""
    + BRANCH.format(test="first == 0"),
    "a global": """
first = 0
def restore():
    global first
    load()
    first = state.epoch
def look():
    if first == 0: {new}
    else: {resumed}
restore(); look(); train()
""",
    "a closure": """
def main():
    first = 0
    def look():
        if first == 0: {new}
        else: {resumed}
    load()
    first = state.epoch
    look(); train()
main()
""",
    "the function that trains": """
@torch.enable_grad()
def fit(first):
    if first == 0: {new}
    else: {resumed}
    while state.epoch < 4:
        epoch_of(state.epoch)
load(); fit(state.epoch)
""",
    "a trainer that loads as it is built": """
class Trainer:
    def __init__(self, state):
        self.state, self.first = state, 0
        if args.resume:
            reports.append(self.state.load(path))
            self.first = self.state.epoch
    def fit(self):
        if self.first == 0: {new}
        else: {resumed}
        train()
Trainer(state).fit()
""",
    "a trainer that is built after the load": """
class Trainer:
    def __init__(self, state):
        self.first = state.epoch
    def fit(self):
        if self.first == 0: {new}
        else: {resumed}
        train()
load(); trainer = Trainer(state); trainer.fit()
""",
    "a branch with a loop of its own": "if not args.resume:\n    {new}; train()\nelse:\n    load(); {resumed}; train()",
    "a loop on the way": """
load()
for split in ("val", "test"):
    if state.epoch == 0: {new}
    else: {resumed}
train()
""",
}
DEEDS = {
    "a validation": ("validate()", "rng"),
    "a loader that is built for it": ("validate(DataLoader(data, 8))", "rng"),
    "a seed": ("torch.manual_seed(3)", "rng"),
}


class Stop(Exception):
    pass


def start(script, folder, stop_after=None):
    def stop(epoch):
        if epoch == stop_after:
            raise Stop

    names = {"__name__": "__main__", "folder": folder, "stop": stop, "reports": []}
    with contextlib.suppress(Stop):
        exec(compile(HEAD + textwrap.dedent(script), "<script>", "exec"), names)
    return names


def resume(script, folder, edited=None):
    """Whether it ends like an unbroken run, and the report's first line."""
    unbroken = start(script, folder / "unbroken")
    start(script, folder / "stopped", stop_after=1)
    resumed = start(edited or script, folder / "stopped")
    is_alike = all(map(torch.equal, unbroken["model"].parameters(), resumed["model"].parameters()))
    return is_alike, str(resumed["reports"][0]).splitlines()[0]


def naming(name):
    return False, f"Resumed, but the code between the load and the loop may change {name}."


@pytest.mark.parametrize("deed", DEEDS)
@pytest.mark.parametrize("case", SCRIPTS)
def test_a_draw_of_the_resumed_run_is_named(case, deed, tmp_path):
    code, name = DEEDS[deed]
    assert resume(SCRIPTS[case].format(new="pass", resumed=code), tmp_path) == naming(name)


@pytest.mark.parametrize("case", SCRIPTS)
def test_one_of_a_new_run_alone_is_not(case, tmp_path):
    assert resume(SCRIPTS[case].format(new="validate()", resumed="pass"), tmp_path) == (True, "Resumed exactly.")


@pytest.mark.parametrize(
    "change",
    [
        "setattr(args, 'checks', bool(args.resume))",
        "vars(args).update(checks=bool(args.resume))",
        "args.__dict__.update(checks=bool(args.resume))",
        "if len(loader) > 1: args.checks = bool(args.resume)",
        "for _ in range(state.epoch): args.checks = True",
        "args.checks = 'y' in os.path.join('x', 'y' * state.epoch)",
    ],
)
def test_a_flag_that_may_have_been_set_since_counts(change, tmp_path):
    assert resume(f"load()\n{change}\nif args.checks: validate()\ntrain()", tmp_path) == naming("rng")


@pytest.mark.parametrize(
    "draw",
    [
        "next(cycle(loader))",
        "for x in itertools.islice(held_out, 1): pass",
        "random_split(data, [8, 8])",
        "torch.empty(2).normal_()",
        "nn.init.uniform_(torch.empty(2))",
        "torch.distributions.Normal(0.0, 1.0).sample((3,))",
        "print(noisy[0])",
        "copy.deepcopy(model)(data)",
    ],
)
def test_each_way_to_draw_is_named(draw, tmp_path):
    assert resume(f"noisy = Noisy()\nload()\n{draw}\ntrain()", tmp_path) == naming("rng")


@pytest.mark.parametrize(
    "harmless",
    [
        "batches = cycle(loader)",
        "copy.deepcopy(model).eval()(data)",
        "random_split(data, [8, 8], generator=torch.Generator().manual_seed(0))",
        "if getattr(args, 'looks', False) or hasattr(args, 'seed'): validate()",
        "if 'seed' in config or os.getenv('NO_SUCH_FLAG') or os.environ.get('NO_SUCH_FLAG'): validate()",
        "for it in model.modules():\n  if isinstance(it, nn.Dropout): it.eval()",
        "if mode == Mode.EVAL: validate()",
        "if len(optimizer.param_groups) > 1: validate()",
    ],
)
def test_and_what_only_looks_like_one_is_not(harmless, tmp_path):
    assert resume(f"load()\n{harmless}\ntrain()", tmp_path) == (True, "Resumed exactly.")


def test_a_step_of_an_entry_is_named_too(tmp_path):
    script = "state.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)\nload()\n{}\ntrain()"
    assert resume(script.format("if args.resume: state.schedule.step()"), tmp_path) == naming("schedule")


def test_so_is_a_batch_that_is_taken_from_one(tmp_path):
    script = """
    from resumable import ResumableLoader
    state.loader = loader = ResumableLoader(loader)
    load()
    fixed = next(cycle(loader))
    train()
    """
    assert "the code between the load and the loop may change loader" in resume(script, tmp_path)[1]


def test_a_draw_that_is_added_after_the_stop_is_named(tmp_path):
    assert resume("load(); train()", tmp_path, edited="load(); validate(); train()") == naming("rng")


def test_an_eval_is_named_only_if_a_step_feels_it(tmp_path):
    script = "load()\nif args.resume: model.eval()\n"
    assert resume(script + "train()", tmp_path / "a") == naming("model/training")
    for number, way in enumerate(["for it in model.modules(): it.eval()", "nn.DataParallel(model).eval()"]):
        script_of_way = f"load()\nif args.resume:\n  {way}\ntrain()"
        assert resume(script_of_way, tmp_path / str(number)) == naming("model/training")
    loop = "for number in range(state.epoch, 4):\n    model.train(); epoch_of(number)"
    assert resume(script + loop, tmp_path / "b") == (True, "Resumed exactly.")
    assert resume("load()\nif len(loader): model.eval()\ntrain()", tmp_path / "c") == (True, "Resumed exactly.")


@pytest.mark.parametrize(
    "script",
    [
        "def main():\n  load()\n  if len(loader) > 9:\n    validate()\n    return\n  train()\nmain()",
        "load()\nif args.resume: validate()\nload(); train()",
        "load(); train(); validate()",
    ],
)
def test_a_draw_that_no_step_follows_is_not_named(script, tmp_path):
    assert resume(script, tmp_path) == (True, "Resumed exactly.")


def test_it_compares_no_tensors(tmp_path):
    script = "old, new = {'a': data}, {'a': data + 1}\nload()\nif len(loader) > 9 and old == new: pass\ntrain()"
    assert resume(script, tmp_path) == (True, "Resumed exactly.")


FROM_A_FACTORY = """
import pydoc
class Trainer:
    def fit(self):
        if args.resume: {}
        train()
load()
pydoc.locate("copy.copy")(Trainer()).fit()
"""


@pytest.mark.parametrize(("deed", "name"), [("validate()", "rng"), ("model.eval()", "model/training")])
def test_where_the_load_cannot_find_the_loop_every_branch_counts(deed, name, tmp_path):
    assert resume(FROM_A_FACTORY.format(deed), tmp_path) == naming(name)
