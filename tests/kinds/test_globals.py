"""A state names the globals that its entries' code reads, if training has changed them."""

import textwrap
import warnings

import pytest

HEAD = """
import os, random, time
import numpy as np
import torch
from resumable import ResumableLoader, ResumableState

os.environ.pop("PHASE", None)
DICE, SCALE, SETTINGS, HISTORY, CACHE, CALLS, BEGAN = np.random.default_rng(0), 1.0, {"tau": 1}, [], {}, 0, time.time()
epoch, best, PASSWORD = 0, 9.0, "first"
BANK, WEIGHTS, ORDER, SEEN = {}, np.ones(100_000), [(i, "a") for i in range(2000)], set()

class CFG:
    tau = 1.0

def remember(loss):
    if "first" not in CACHE:
        CACHE["first"] = loss.item()
    return CACHE["first"]

def mask(x):
    if (size := x.size(0)) not in CACHE:
        CACHE[size] = torch.ones(size, x.shape[0], device=x.device)
    return CACHE[size]

LAZY, CRITIC = None, torch.nn.Linear(1, 1)

class Meter:
    def update(self, value):
        self.latest = value

def slot(key):
    if key not in BANK:
        BANK[key] = torch.zeros(3)
    return BANK[key]

def anchor(weight):
    if weight not in BANK:
        BANK[weight] = weight.detach().clone()
    return BANK[weight]

def helper():
    return SCALE

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.head, self.width, self.tau = torch.nn.Parameter(torch.ones(1)), torch.nn.Linear(1, 1), 3, 1.0
        self.register_buffer("angles", torch.ones(3)), self.register_buffer("average", torch.ones(3))

    def follow(self):
        self.average.lerp_(self.angles, 0.5)

    def through_the_head(self):
        return self.head(torch.ones(1))

    def scaled(self):
        return self.gain * 2

    def table(self):
        return torch.arange(self.width) * self.angles

    def forward(self):
        global CALLS
        %s

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return %s

model, loader = Layer(), ResumableLoader(torch.utils.data.DataLoader(Data()))
state = ResumableState(model, loader=loader, best=best)
"""


def resumed(folder, forward="pass", item="index", training="pass", before_load="pass", ignore=(), first=""):
    head, names = first + HEAD % (forward, item), {"__name__": "__main__", "path": folder / "state.safetensors"}
    steps = f"for epoch in range(2):\n    model(), list(loader)\n{textwrap.indent(training, '    ')}\n"
    exec(f"{head}{steps}    state.save(path, ignore={ignore!r})", dict(names))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(f"{head}{before_load}\nreport = state.load(path)", names)
    assert bool(caught) != names["report"].exact
    return names["report"]


NAMED = {
    "SCALE": {"forward": "helper()", "training": "SCALE /= 2"},
    "SETTINGS/tau": {"item": "SETTINGS['tau']", "training": "SETTINGS['tau'] += 1"},
    "CALLS": {"forward": "CALLS += 1; return 1 / CALLS"},
    "HISTORY": {"forward": "HISTORY.append(1); return sum(HISTORY)"},
    "BANK": {"forward": "BANK[len(BANK)] = BANK.get(len(BANK) - 1, 0) + 1"},
    "CACHE": {"forward": "if 1 not in CACHE: CACHE[1] = torch.rand(())"},
    "SETTINGS": {"item": "SETTINGS.get('new', 0)", "training": "SETTINGS['new'] = 1"},
    "SEEN": {"forward": "if 1 not in SEEN: SEEN.add(1)"},
    "WEIGHTS": {"item": "WEIGHTS[index]", "training": "WEIGHTS[-1] /= 2"},
    "ORDER": {"item": "ORDER[index][0]", "training": "ORDER.append(ORDER.pop(0))"},
    "STREAM": {"first": "STREAM = (i for i in range(9))\n", "forward": "next(STREAM)"},
    "get": {
        "first": "import functools\nget = functools.cache(lambda: random.Random(0))\n",
        "forward": "get().random()",
    },
    "CFG/tau": {"forward": "CFG.tau", "training": "CFG.tau /= 2"},
    "os.environ.PHASE": {"item": "len(os.getenv('PHASE', ''))", "training": "os.environ['PHASE'] = 'late'"},
}
SILENT = {
    "unread": {"training": "SCALE /= 2"},
    "a log": {"forward": "HISTORY.append(1)"},
    "a count of calls": {"forward": "CALLS += 1"},
    "a cache": {"forward": "return CACHE.setdefault(1, 2)"},
    "a cache that is asked first": {"forward": "if 1 not in CACHE: CACHE[1] = torch.ones(3)\n        return CACHE[1]"},
    "large data that is only read": {"item": "WEIGHTS[index] + ORDER[index][0]"},
    "a cache of masks": {"forward": "mask(torch.ones(3))"},
    "made on first use": {"forward": "global LAZY\n        if LAZY is None: LAZY = torch.ones(3)\n        return LAZY"},
    "a frozen model": {"forward": "CRITIC.eval()(torch.ones(1)).sum().backward()"},
    "a clock": {"forward": "return BEGAN", "training": "BEGAN = time.time()"},
    "the loop's item": {"forward": "return epoch"},
    "a copy of an entry": {"forward": "return best", "training": "state.best -= 1\nbest = state.best"},
    "set again": {"forward": "helper()", "training": "SCALE = 0.5", "before_load": "SCALE = 0.5"},
    "seeded for each batch": {"item": "DICE.random()"},
    "listed": {"forward": "DICE.random()", "training": "state.dice = DICE", "before_load": "state.dice = DICE"},
    "ignored": {"forward": "DICE.random()", "ignore": ["DICE"]},
}


@pytest.mark.parametrize(("name", "parts"), NAMED.items(), ids=NAMED)
def test_the_first_line_names_a_changed_value(tmp_path, name, parts):
    assert str(resumed(tmp_path, **parts)).startswith(f"Resumed, but no entry holds {name}.")


def test_a_first_loss_is_no_cache(tmp_path):
    assert "no entry holds CACHE." in str(resumed(tmp_path, forward="remember(torch.ones(()))"))


MOMENTS = [
    *("self.gain.item()", "self.head.weight.sum()", "self.head(torch.ones(1))", "self.average.clone()", "self.tau"),
    *("self.scaled()", "model.gain.item()", "CRITIC(torch.ones(1))", "epoch + 1", "state.step + 1", "state.best"),
    *("torch.nn.Linear(1, 1)", "torch.Generator().manual_seed(1)", "Meter()", "self.through_the_head()"),
]
SETTLED = ["torch.ones(self.width)", "self.angles.cos()", "self.table()", "SETTINGS['tau'] * helper()"]
SETTLED += ["torch.ones(self.head.in_features).to(self.gain)", "self.gain.new_ones(3)"]


@pytest.mark.parametrize("value", [*MOMENTS, *SETTLED])
def test_a_table_is_a_cache_unless_it_is_filled_from_what_training_changes(tmp_path, value):
    forward = f"if 1 not in CACHE: CACHE[1] = {value}\n        return CACHE[1]"
    report = resumed(tmp_path, forward=forward, training="model.tau /= 2")
    assert str(report).startswith("Resumed exactly." if value in SETTLED else "Resumed, but no entry holds CACHE.")


@pytest.mark.parametrize(
    ("size", "mode", "training", "said"),
    [
        (9, "r+", "MAP[0] = 1", "was changed by training"),
        (9, "r+", "pass", "Resumed exactly."),
        (2**30 + 1, "r+", "pass", "open it read-only"),
        (2**30 + 1, "r", "pass", "Resumed exactly."),
    ],
)
def test_a_memory_map_is_named_if_it_has_changed_or_is_too_large_to_tell(tmp_path, size, mode, training, said):
    first = f"import numpy\nwith open(file := path.with_name('map'), 'wb') as new: new.truncate({size})\n"
    first += f"MAP = numpy.memmap(file, mode={mode!r})\n"
    assert said in str(resumed(tmp_path, "return MAP[0]", training=training, first=first))


@pytest.mark.parametrize(
    "forward",
    ["slot(1).add_(1)", "it = slot(1); it += 1", "slot(1); it = BANK.get(1); it[0] = it[0] + 1", "anchor(self.gain)"],
)
def test_nor_is_one_whose_items_are_edited_or_are_copies_of_their_keys(tmp_path, forward):
    assert "no entry holds BANK." in str(resumed(tmp_path, forward=forward))


OF_PACKAGES = {
    "pandas": ("TABLE = pandas.DataFrame({'weight': [1.0, 2.0]})", "TABLE.loc[0, 'weight'] /= 2"),
    "scipy.sparse": ("TABLE = scipy.sparse.lil_matrix((2, 2))", "TABLE[0, epoch] = 1"),
    "sklearn.preprocessing": ("TABLE = sklearn.preprocessing.StandardScaler()", "TABLE.partial_fit(np.eye(2))"),
    "torch": ("TABLE = torch.nn.Embedding(1000, 100)", "TABLE.weight.data[0] += 1"),
    "argparse": ("TABLE = argparse.Namespace()", "TABLE.phase = 2"),
    "transformers": ("TABLE = transformers.GenerationConfig(max_length=9)", "TABLE.max_length += 1"),
    "gymnasium": ("TABLE = gymnasium.spaces.Discrete(3, seed=0)", "TABLE.sample()"),
}


@pytest.mark.parametrize("package", OF_PACKAGES)
def test_a_change_to_an_object_of_a_package_is_named(tmp_path, package):
    pytest.importorskip(package)
    made, training = OF_PACKAGES[package]
    report = resumed(tmp_path, "return TABLE", training=training, first=f"import {package}\n{made}\n")
    assert "no entry holds TABLE" in str(report)


def test_a_generator_spoils_the_resume(tmp_path):
    report = resumed(tmp_path, forward="DICE.random()")
    assert str(report).startswith("Resumed, but not exactly: no entry holds DICE.")


@pytest.mark.parametrize("parts", SILENT.values(), ids=SILENT)
def test_what_cannot_matter_is_not_named(tmp_path, parts):
    assert str(resumed(tmp_path, **parts)).startswith("Resumed exactly.")


def test_nothing_of_a_text_is_stored(tmp_path):
    parts = {"forward": "return PASSWORD", "training": "PASSWORD = 'second'"}
    assert "PASSWORD" in str(resumed(tmp_path, **parts, before_load="PASSWORD = 'second'"))
    assert b"second" not in (tmp_path / "state.safetensors").read_bytes()


def test_a_module_that_an_entrys_code_imports_in_training_is_watched_too(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("import random\ndice, SIZE = random.Random(0), 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    forward, forget = "import late; late.dice.random() * late.SIZE", "import sys; sys.modules.pop('late', None)\n"
    assert [change.entry for change in resumed(tmp_path, forward, first=forget).changes] == ["late.dice"]
