"""A variable that training binds to another function, class or module; and advice that works when it is followed."""

import pytest

from .scripts import assert_same_result, assert_survives_every_kill, start
from .test_unlisted import resumed

SCRIPT = """
import math
import torch.nn.functional as F
{setup}
for epoch in loop(range(4), RUN):
    {change}
    for i in loop(range(2)):
        learn(weight=float({use}))
"""
CODE = {
    "function": ("F.softsign", "F.tanhshrink", "chosen(data[0, 0])"),
    "builtin": ("torch.sin", "torch.cos", "chosen(data[0, 0])"),
    "class": ("nn.Tanh", "nn.Sigmoid", "chosen()(data[0, 0])"),
    "module": ("math", "np", "chosen.e + len(chosen.__name__) / 9"),
    "nothing at first": ("None", "F.tanhshrink", "chosen(data[0, 0]) if chosen else 1"),
}


def script(kind, setup="", change="if epoch == 1: chosen = {1}"):
    parts = CODE[kind]
    return SCRIPT.format(
        setup=f"chosen = {parts[0]}\n{setup.format(*parts)}", change=change.format(*parts), use=parts[2]
    )


@pytest.mark.parametrize("kind", CODE)
@pytest.mark.sampled(2)
def test_what_the_walk_does_not_reach_is_named(kind, tmp_path):
    unbroken = start(script(kind), tmp_path / "unbroken")
    start(script(kind), tmp_path, kill_at=6)
    again = start(script(kind), tmp_path)
    assert not again.report.exact and [change.entry for change in again.report.changes] == ["chosen"]
    with pytest.raises(AssertionError):
        assert_same_result(again, unbroken)


@pytest.mark.parametrize("kind", CODE)
@pytest.mark.sampled(2)
def test_what_a_variable_has_held_from_the_start_is_restored(kind, tmp_path):
    assert_survives_every_kill(script(kind, "later = {1}", "if epoch == 1: chosen = later"), tmp_path, stride=3)


@pytest.mark.parametrize("kind", CODE)
@pytest.mark.sampled(2)
def test_what_each_epoch_chooses_again_is_not_named(kind, tmp_path):
    assert_survives_every_kill(script(kind, change="chosen = {1} if epoch else {0}"), tmp_path, stride=3)


def test_a_late_import_is_not_named(tmp_path):
    setup, change = (
        "def half(): return mean([0, 1]) * statistics.mean([1])",
        "import statistics; from statistics import mean",
    )
    assert_survives_every_kill(SCRIPT.format(setup=setup, change=change, use="half()"), tmp_path, stride=3)


@pytest.mark.parametrize("name", ["chosen", "box.chosen"])
@pytest.mark.parametrize(
    ("first", "later"),
    [("torch.nn.functional.mse_loss", "torch.nn.functional.l1_loss"), ("abs", "len"), ("Net", "Run"), ("np", "torch")],
)
@pytest.mark.sampled(2)
def test_a_run_names_it_in_the_first_line(name, first, later, tmp_path):
    setup, body = (
        f"box = type('Box', (), {{}})(); {name} = {first}",
        f"id({name})\n{' ' * 12}if state.step == 1: {name} = {{}}",
    )
    report, _ = resumed(tmp_path / "a", setup, body=body.format(later))
    assert str(report).splitlines()[0] == f"Resumed, but no entry holds {name.replace('.', '/')}."
    assert str(resumed(tmp_path / "b", setup, body=body.format(first))[0]) == "Resumed exactly."


def test_a_run_does_not_name_a_function_that_each_step_defines_again(tmp_path):
    assert str(resumed(tmp_path, "hook = lambda: 1", body="hook(); hook = lambda: 1")[0]) == "Resumed exactly."


FRAME = """
class Weights:
    def __init__(self):
        self.frame = pandas.DataFrame({"w": [1.0]})

    def state_dict(self):
        return {"frame": self.frame.w.tolist()}

    def load_state_dict(self, saved):
        self.frame = pandas.DataFrame({"w": saved["frame"]})

weights = Weights()
"""
REGISTER = "resumable.register(Weights, get_state=Weights.state_dict, set_state=Weights.load_state_dict)"
IN_A_FRAME = {"change": "weights.frame.loc[0, 'w'] *= 0.9", "use": "weights.frame.w[0]"}
ADVICE = {
    "ResumableLoader(dataloader).forever()": (
        {"setup": "batches = iter(DataLoader(range(99)))", "use": "next(batches) / 9"},
        {"setup": "batches = resumable.ResumableLoader(DataLoader(range(99))).forever()"},
    ),
    "resumable.register": (
        {"setup": "frame = pandas.DataFrame({'w': [1.0]})", "change": "frame.loc[0, 'w'] *= 0.9", "use": "frame.w[0]"},
        {"setup": FRAME + REGISTER, **IN_A_FRAME},
    ),
}


@pytest.mark.parametrize("advice", ADVICE)
def test_the_advice_for_what_cannot_be_stored_works(advice, tmp_path):
    def source(setup, use, change="pass"):
        return SCRIPT.format(setup="import pandas\n" * ("pandas" in setup) + setup, change=change, use=use)

    naive, cured = ADVICE[advice]
    if "pandas" in naive["setup"]:
        pytest.importorskip("pandas")
    start(source(**naive), tmp_path / "naive", kill_at=6)
    report = str(start(source(**naive), tmp_path / "naive").report)
    assert advice in report and "before the load" not in report
    assert_survives_every_kill(source(**naive | cured), tmp_path, stride=3)


def test_a_state_dict_can_hold_a_data_frame(tmp_path):
    pytest.importorskip("pandas")
    assert_survives_every_kill(SCRIPT.format(setup="import pandas" + FRAME, **IN_A_FRAME), tmp_path, stride=3)


def test_what_is_set_in_each_iteration_or_cached_in_a_dict_needs_no_saving(tmp_path, monkeypatch):
    monkeypatch.setenv("PHASE", "1")
    setup = "import os\ncache = {}\ndef drawn(): return cache.get(0) or cache.setdefault(0, random.random())"
    change, use = "os.environ['PHASE'] = str(1 + (epoch > 0))", "drawn() / int(os.environ['PHASE'])"
    assert_survives_every_kill(SCRIPT.format(setup=setup, change=change, use=use), tmp_path, stride=3)


def test_a_generator_without_a_loader_is_not_told_of_one(tmp_path):
    source = """
        rows, other = np.random.rand(99, 2).astype("float32"), DataLoader(data)
        def batches():
            {}
            for i in range(4):
                yield torch.tensor(order[i])
        for epoch in loop(range(2), RUN):
            for x in loop(batches()):
                learn(x)
    """
    naive = source.format("np.random.shuffle(order := rows)")
    start(naive, tmp_path / "naive", kill_at=7)
    report = str(start(naive, tmp_path / "naive").report)
    assert "shuffle indices" in report and "DataLoader" not in report
    assert_survives_every_kill(source.format("order = rows[np.random.permutation(99)]"), tmp_path, stride=3)


def test_a_generator_with_a_loader_is_told_to_wrap_it(tmp_path):
    source = """
        loader = DataLoader(data, 2)
        def batches():
            yield from (x + random.SystemRandom().random() for x in loader)
        for x in loop(batches(), RUN):
            learn(x)
    """
    start(source, tmp_path, kill_at=3)
    assert "wrap the DataLoader" in str(start(source, tmp_path).report)


@pytest.mark.parametrize(
    "scheduler", ["swa_utils.SWALR(optimizer, 0.05, 2)", "lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)"]
)
def test_a_scheduler_that_the_loop_builds_comes_back_in_silence(scheduler, tmp_path):
    script = f"""
    for epoch in loop(range(4), RUN):
        if epoch == 1:
            late = torch.optim.{scheduler}
        for i in loop(range(2)):
            learn()
            if epoch:
                late.step()
    """
    assert_survives_every_kill(script, tmp_path)


def test_an_iterator_that_is_used_up_is_not_taken_to_be_read_by_name(tmp_path):
    script = """
    loader = DataLoader(data, 6)
    for epoch in loop(range(3), RUN):
        batches = iter(loader)
        for x in batches:
            learn(x)
    for name in ["log"]:
        locals()[name].append(1)
    """
    assert_survives_every_kill(script, tmp_path, stride=2)
