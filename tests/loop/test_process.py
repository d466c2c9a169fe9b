"""State that a script keeps in an installed package, or in the environment."""

import importlib
import os
import sys
import warnings
from unittest import mock

import pytest
import torch

from resumable import ResumableLoader, ResumableState, ResumeWarning, Run

from .scripts import assert_same_result, assert_survives_every_kill, start

PACKAGE = """
import contextlib, functools, os, random, threading
import numpy as np
import torch

for name in ("PHASE", "PHASE_2", "ITS_OWN", "SCRATCH_FOLDER", "PL_TAU"):  # So that an import is like a new process.
    os.environ.pop(name, None)
temperature, options, _steps, _tau, _table = 1.0, {"tau": 1.0}, 0, 1.0, {"tau": 1.0}
_backend, _is_ready, _has_warned = "a", False, False
_dice = random.Random(0)

def noise():
    return _roll()

def _roll():
    _prepare()
    return _dice.random()

def _prepare():
    global _is_ready
    _is_ready, os.environ["ITS_OWN"] = True, str(id(object()))

def set_tau(tau):
    global _tau
    _tau = tau

def set_backend(name):
    global _backend
    _backend = name
    _prepare()

_bank, _mean, _bindings = [], torch.zeros(()), {}

def remember(number):
    _bank.append(number)
    return sum(_bank) / len(_bank) + _mean.lerp_(torch.tensor(float(number)), 0.5).item()

def bind(name, value):
    _prepare()
    _bindings.setdefault("scope", {})[name] = value

def set_phase(phase):
    os.environ["PHASE"] = str(phase)

def set_option(name, value):
    _table[name] = value

def weight():
    return temperature * options["tau"] * _tau * _table["tau"] * Layer.gain * float(os.environ.get("PHASE", 1))

_initial_tau, _progress = 1.0, 0.0

def anneal(tau, progress):
    global _initial_tau, _progress
    _initial_tau, _progress = tau, progress

def annealed():
    return _initial_tau + _progress

class _Inner:
    gain, sizes, store = 1.0, {}, {"deep": {"tau": 1.0}}

    def count(self):
        _tallies["calls"] = _tallies.get("calls", 0) + 1

    def size(self, key):
        if key not in self.sizes:
            self.sizes[key] = key / 2
        return self.sizes[key]

_inner, _tallies, _queue, _backends, _lazy, _depth, _is_fast = _Inner(), {}, [], {}, None, 0, False
_local = threading.local()

def _make_counter():
    count = 0
    def _next():
        nonlocal count
        count += 1
    return _next

_next = _make_counter()

def _push(number):
    if _queue:
        number += _queue[-1]
    _queue.append(number)

def _speed_up():
    global _is_fast
    _is_fast = True

def _look_up(key):
    global _lazy
    if _lazy is None:
        _lazy = np.arange(4.0)
    _backends[key] = "imported"

@contextlib.contextmanager
def _entered():
    global _depth
    _depth = 1
    yield
    _depth = 0

def inside(what, *arguments):
    return globals()[what](*arguments)

def _tune(tau):
    table = _Inner.store
    table["deep"]["tau"] = tau

def _set_local(key, value):
    setattr(_local, key, value)

def _set_gain():
    _Inner.gain = 0.5

_first = {}

def _relative(loss):
    return loss / _first.setdefault("loss", loss)

_anchors, _first_step = {}, {}

class _Anchored(torch.nn.Linear):
    def drift(self):
        if "start" not in _anchors:
            _anchors["start"] = self.weight.detach().clone()

_centres = {}

def _centre(key):
    if key not in _centres:
        _centres[key] = torch.zeros(2)
    return _centres[key]

def _follow():
    _centre(0).add_(1)

def _anchor(step):
    _Anchored(1, 1).drift() if step is None else _first_step.setdefault("seen", step)

@functools.lru_cache
def _own_dice():
    return random.Random(0)

def _draw():
    return _own_dice().random()

class _Node:
    pass

_nodes = [_Node(), _Node()]
for _node in _nodes:
    _node.neighbours = set(_nodes)

def _walk():
    return _nodes

def _count():
    _inner.count()

def _size(key):
    return _inner.size(key)

class Layer(torch.nn.Module):
    gain, calls, shared = 1.0, 0, np.random.RandomState(0)

    def forward(self):
        global _steps, _has_warned
        _steps += 1
        _has_warned = True
        Layer.calls += 1
        return self.shared.rand() / (_steps + Layer.calls)

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return noise()
"""
SCRIPT = """
import importlib, os, sys
sys.modules.pop("kit", None)
import kit
layer = kit.Layer()
for epoch in loop(range(3), RUN):
    {top}
    for step in loop(range(2)):
        learn(weight=kit.weight() * {weight})
        if (epoch, step) == (0, 1):
            {once}
"""


@pytest.fixture(autouse=True)
def kit(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "kit.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder)
    with mock.patch.dict(os.environ):
        yield lambda: (sys.modules.pop("kit", None), importlib.import_module("kit"))[1]
    sys.modules.pop("kit", None)


def script(top="pass", weight="1", once="pass"):
    return SCRIPT.format(top=top, weight=weight, once=once)


RESTORED = {
    "an attribute": {"once": "kit.temperature = 0.5"},
    "setattr": {"once": "setattr(kit, 'temperature', 0.5)"},
    "a decay at the top": {"top": "kit.temperature *= 0.5"},
    "a table": {"once": "kit.options.update(tau=0.5)"},
    "a class's attribute": {"once": "kit.Layer.gain = 0.5"},
    "a generator": {"weight": "kit.noise()"},
    "a layer's generator and counters": {"weight": "layer()"},
    "the environment": {"once": "os.environ['PHASE'] = '0.5'"},
    "the environment by update": {"once": "os.environ.update(PHASE='0.5')"},
    "a setter in each epoch": {"top": "kit.set_tau(1 / (1 + epoch))"},
    "a list and a tensor that a function edits": {"weight": "kit.remember(step) / 4"},
    "the environment by a function": {"once": "kit.set_phase(0.5)"},
    "a setter": {"once": "kit.set_tau(0.5)"},
    "numbers named like notes": {"once": "kit.anneal(0.5, 0.25)", "weight": "kit.annealed()"},
    "a name like Lightning's": {"once": "os.environ['PL_TAU'] = '.5'", "weight": "len(os.getenv('PL_TAU', '1'))"},
    "a setter of a table": {"once": "kit.set_option('tau', 0.5)"},
}


@pytest.mark.parametrize("parts", RESTORED.values(), ids=RESTORED)
@pytest.mark.sampled(3)
def test_it_comes_back(tmp_path, parts):
    assert_survives_every_kill(script(**parts), tmp_path)


def test_a_removed_variable_of_the_environment_stays_removed(tmp_path):
    body = script(once="del os.environ['PHASE']").replace("import kit\n", "import kit\nos.environ['PHASE'] = '2'\n")
    assert_survives_every_kill(body, tmp_path)


NAMED = {
    "kit._backend": "kit.set_backend('b')",
    "kit._bindings": "kit.bind('tau', 2)",
    "kit._Inner.store": "kit.inside('_tune', 0.5)",
    "kit._Inner.gain": "kit.inside('_set_gain')",
    "kit._tallies": "kit.inside('_count')",
    "kit._queue": "kit.inside('_push', 0.5)",
    "kit._is_fast": "kit.inside('_speed_up')",
    "kit._local": "kit.inside('_set_local', 'mode', 'hard')",
    "kit._first": "kit.inside('_relative', 0.5)",
    "kit._anchors": "kit.inside('_anchor', None)",
    "kit._first_step": "kit.inside('_anchor', step)",
    "kit._centres": "kit.inside('_follow')",
    "kit._own_dice": "kit.inside('_draw')",
    "kit._next": "kit.inside('_next')",
    "os.environ.SCRATCH_FOLDER": "os.environ['SCRATCH_FOLDER'] = '/no/such/scratch'",
    "os.environ.PHASE_2": "os.environ[f'PHASE_{step + 1}'] = '1'",
}


@pytest.mark.parametrize(("name", "once"), NAMED.items(), ids=NAMED)
def test_what_a_resume_must_not_set_is_named(tmp_path, name, once):
    start(script(once=once), tmp_path, kill_at=4)
    resumed = start(script(once=once), tmp_path)
    assert str(resumed.report).startswith("Resumed, but")
    assert [change.entry for change in resumed.report.changes] == [name]
    assert resumed.names["kit"]._backend == "a" and "PHASE_2" not in os.environ


@pytest.mark.parametrize(
    "once", ["kit.inside('_size', 3)", "kit.inside('_look_up', str(step))", "kit.inside('_entered').__enter__()"]
)
def test_a_cache_or_a_registry_deep_in_it_is_not(tmp_path, once):
    start(script(once=once), tmp_path, kill_at=4)
    assert str(start(script(once=once), tmp_path).report) == "Resumed exactly."


REAL = {
    "sklearn": ("sklearn.set_config(working_memory={})", 1024, "sklearn._config._threadlocal"),
    "matplotlib": ("matplotlib.rcParams['font.size'] = {}", 10, "matplotlib.rcParams"),
    "pandas": ("pandas.options.display.precision = {}", 6, "pandas._config._global_config"),
}


@pytest.mark.parametrize("package", REAL)
def test_a_real_packages_setting_is_named(tmp_path, package):
    pytest.importorskip(package)
    line, default, name = REAL[package]
    body = script(once=line.format(3)).replace("import kit\n", f"import kit, {package}\n{line.format(default)}\n")
    start(body, tmp_path, kill_at=4)
    assert [change.entry for change in start(body, tmp_path).report.changes] == [name]


def test_drawing_a_figure_changes_no_setting(tmp_path):
    pytest.importorskip("matplotlib")
    body = script(once="plt.plot([1]), plt.savefig(os.devnull, format='png'), plt.close()")
    body = body.replace("import kit\n", "import kit, matplotlib.pyplot as plt\n")
    start(body, tmp_path, kill_at=4)
    assert str(start(body, tmp_path).report) == "Resumed exactly."


@pytest.mark.parametrize(
    "top",
    [
        "kit.set_backend(str(epoch))",
        "kit.inside('_tune', epoch / 2)",
        "os.environ[f'PHASE_{len(data) - 10}'] = str(epoch)",
    ],
)
def test_it_is_not_named_once_the_top_of_the_epoch_has_set_it_again(tmp_path, top):
    start(script(top=top), tmp_path, kill_at=4)
    assert str(start(script(top=top), tmp_path).report) == "Resumed exactly."


def test_a_package_sets_itself_up_anew_and_secrets_stay_out(tmp_path):
    token = "hf_" + "a1" * 17
    body = script(weight="(kit.noise() if epoch == 0 else 1)", once=f"os.environ['HF_TOKEN'] = {token!r}")
    start(body, tmp_path / "killed", kill_at=4)
    resumed = start(body, tmp_path / "killed")
    assert not resumed.names["kit"]._is_ready and "ITS_OWN" not in os.environ
    assert all(token.encode() not in file.read_bytes() for file in (tmp_path / "killed").glob("*.safetensors"))
    assert_same_result(resumed, start(body, tmp_path / "unbroken"))


@pytest.mark.parametrize(
    "once",
    [
        "os.environ['SMTP_PASS'] = {}",
        "os.environ['GITLAB_PAT'] = {}",
        "os.environ['AZURE_STORAGE_CONNECTION_STRING'] = 'AccountKey=' + {}",
        "kit.api_key = {}",
        "kit.options['Cookie'] = 'session=' + {}",
    ],
)
def test_no_text_that_may_be_a_secret_is_stored(tmp_path, once):
    start(script(once=once.format("'Hunter2-Hunter2'")), tmp_path)
    files = list(tmp_path.glob("*.safetensors"))
    assert files and all(b"Hunter2" not in file.read_bytes() for file in files)


def test_a_cycle_in_it_is_named_since_its_position_cannot_be_seen(tmp_path):
    body = script(weight="kit.inside('turn')")
    with open(tmp_path / "site-packages" / "kit.py", "a") as kit:
        kit.write("import itertools\n_turns = itertools.cycle([1, 2, 3])\ndef turn(): return next(_turns)")
    start(body, tmp_path, kill_at=4)
    assert "no entry holds kit._turns" in str(start(body, tmp_path).report)


def test_a_package_that_only_training_imports_is_named(tmp_path):
    body = """
    import sys
    sys.modules.pop("kit", None)
    def noise():
        from kit import noise
        return noise()
    for step in loop(range(4), RUN):
        learn(weight=noise())
    """
    start(body, tmp_path, kill_at=3)
    assert "kit._dice: was changed by training, and kit has not been imported yet" in start(body, tmp_path).said


def test_so_is_a_setter_whose_work_was_done_before_its_package_was_seen(tmp_path):
    body = """
    import sys
    sys.modules.pop("kit", None)
    def switch():
        from kit import set_option
        set_option("tau", 0.5)
    for step in loop(range(4), RUN):
        learn()
        if step == 1:
            switch()
    """
    start(body, tmp_path, kill_at=3)
    assert "kit.set_option: was changed by training, and kit has not been imported yet" in start(body, tmp_path).said


def test_a_run_names_it(tmp_path, kit):
    def job():
        package = kit()
        state = ResumableState(torch.nn.Linear(1, 1), layer=package.Layer())
        with Run(tmp_path / "run", state, every_steps=2, background=False) as run:
            report = run.resume()
            for _ in range(2):
                state.layer()
                os.environ["PHASE"] = str(state.step)
                package.inside("_tune", state.step / 4)
                run.step()
        return report

    job()
    with pytest.warns(ResumeWarning, match="kit.Layer.shared"):
        report = job()
    expected = {"kit.Layer.shared", "kit.Layer.calls", "kit._steps", "kit._Inner.store", "os.environ.PHASE"}
    assert {change.entry for change in report.changes} == expected and not report.exact


def test_a_generator_that_workers_draw_from_is_named(tmp_path, kit):
    loader = ResumableLoader(torch.utils.data.DataLoader(kit().Noisy(), num_workers=1))
    batches = iter(loader)
    next(batches)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ResumableState(loader=loader).save(tmp_path / "state.safetensors")
    assert "kit._dice" in str([warning.message for warning in caught])
