"""The state: what is found, what is left out, what is named, and what happens when the code changes."""

import sys

import pytest
import torch

import resumable
from resumable import MismatchError

from .scripts import HEAD, assert_same_result, assert_survives_every_kill, start

STEPS = "for step in loop(range(4), RUN):\n    {}\n"
EPOCHS = """
def train(loader, scale):
    total = 0.0
    for x in loop(loader):
        total += learn(x, scale)
    return total

loader, best, scale = DataLoader(data, 4, shuffle=True), 100.0, 0.75
for epoch in loop(range(2), RUN):
    best = min(best, train(loader, scale))
    log.append(best)
"""


def test_temporaries_are_not_saved(tmp_path):
    script = """
        def train():
            for i in loop(range(2)):
                hidden = torch.randn(100_000)
                learn(weight=hidden.mean())

        scratch = torch.randn(100_000)
        for epoch in loop(range(2), RUN):
            logits = torch.randn(100_000)
            log.append(logits.sum().item())
            train()
    """
    start(script, tmp_path, keep_last=None)
    assert max(file.stat().st_size for file in tmp_path.glob("*.safetensors")) < 100_000


def test_a_module_that_skips_its_bases_init_is_an_ordinary_object(tmp_path):
    script = """
        class Ramp(nn.Module):
            def __init__(self):
                self.calls = 0

            def __call__(self, *batch):
                self.calls += 1
                return torch.stack(*batch) * self.calls if batch else 1 / self.calls

        ramp, loader = Ramp(), DataLoader(data, 4, collate_fn=copy.deepcopy(Ramp()))
        for epoch in loop(range(2), RUN):
            for x in loop(loader):
                learn(x, ramp())
    """
    assert_survives_every_kill(script, tmp_path, stride=2)


def test_what_it_finds_are_ordinary_entries(tmp_path):
    done = start("scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)\n" + EPOCHS + "scheduler.step()", tmp_path)
    saved = resumable.read(tmp_path)
    assert {"model", "optimizer", "scheduler", "loader"} <= saved.keys() and (saved["step"], saved["epoch"]) == (6, 2)
    resumable.export(tmp_path, tmp_path / "out" / "weights.safetensors")
    assert torch.equal(saved["model"]["0.weight"], done.names["model"][0].weight)


def test_globals_of_another_module_and_a_loop_in_it(tmp_path, monkeypatch):
    (tmp_path / "helpers.py").write_text(
        "from resumable import loop\ncalls = 0\n"
        "def weights():\n    global calls\n    calls += 1\n    return 1 / calls\n"
        "def train(learn):\n    for i in loop(range(2)):\n        learn(weight=weights())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "helpers", None)
    script = "import sys\ndel sys.modules['helpers']\nfrom helpers import train\n" + STEPS.format("train(learn)")
    assert_survives_every_kill(script, tmp_path, stride=3)


def test_a_module_that_the_body_imports(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("calls = 0\ndef count():\n    global calls\n    calls += 1\n    return calls\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "late", None)
    body = "import late\n    for i in loop(range(2)): learn(weight=1 / late.count())"
    script = "import sys\ndel sys.modules['late']\n" + STEPS.format(body)
    start(script, tmp_path / "a", kill_at=4)
    assert_same_result(start(script, tmp_path / "a"), start(script, tmp_path / "b"))


def test_a_model_that_training_has_replaced_is_not_left_in_the_checkpoint(tmp_path):
    body = "if step == 2: model = nn.Linear(2, 1); optimizer = torch.optim.Adam(model.parameters())\n    learn()"
    assert_survives_every_kill(STEPS.format(body), tmp_path)
    assert "model" not in resumable.read(tmp_path / "killed")


def test_verify_compares_the_steps_that_a_kill_makes_it_repeat(tmp_path):
    script = EPOCHS.replace("for epoch in loop(range(2), RUN)", "epochs = loop(range(2), RUN)\nfor epoch in epochs")
    start(script, tmp_path, kill_at=6, every_steps=4, verify=True)
    resumed = start(script, tmp_path, every_steps=4, verify=True)
    assert resumed.names["epochs"].run.verified and not resumed.warnings


def test_another_librarys_loader_that_is_left_early(tmp_path):
    pytest.importorskip("torchdata")
    script = """
        from torchdata.stateful_dataloader import StatefulDataLoader
        loader = StatefulDataLoader(data, 3)
        for epoch in loop(range(3), RUN):
            for i, x in enumerate(loop(loader)):
                learn(x)
                if i == 1 and epoch == 0:
                    break
    """
    assert_survives_every_kill(script, tmp_path, stride=2, every_steps=2)


def test_unseeded_fixed_noise_comes_back(tmp_path):
    script = "noise = torch.from_numpy(np.random.default_rng().random((4, 2))).float()\n" + STEPS.format("learn(noise)")
    killed, resumed = start(script, tmp_path, kill_at=3), start(script, tmp_path)
    assert torch.equal(killed.names["noise"], resumed.names["noise"])
    assert resumed.report.exact and "noise" in str(resumed.report)


@pytest.mark.parametrize("through", ["validation", "loop(ahead(validation))"])
@pytest.mark.sampled(2)
def test_a_bare_loader_with_persistent_workers(through, tmp_path):
    script = f"""
        def ahead(loader):
            yield from list(loader)

        validation = DataLoader(data, 6, shuffle=True, num_workers=1, persistent_workers=True)
        for epoch in loop(range(3), RUN):
            learn()
            for x in {through}:
                log.append(model(x).sum().item())
    """
    assert_survives_every_kill(script, tmp_path)


def test_loggers_and_clocks_are_left_alone(tmp_path):
    script = """
        import logging, tempfile
        logger, file, began = logging.getLogger("script"), tempfile.TemporaryFile("w"), time.time()
        last = time.perf_counter()
        for step in loop(range(3), RUN):
            print(learn(), time.time() - began, time.perf_counter() - last, file=file)
            logger.debug("step")
            last = time.perf_counter()
        file.close()
    """
    assert_survives_every_kill(script, tmp_path)


UNSTORABLE = {
    "batches": ("batches = (data[i : i + 2] for i in range(9))", "learn(next(batches))", "ResumableLoader"),
    "rows": ("rows = iter(DataLoader(data, 2))", "learn(next(rows))", "ResumableLoader"),
    "simulator": ("import ctypes\nsimulator = ctypes.CDLL(None)", "learn(weight=simulator.abs(1))", "register"),
    "env/worker": (
        "import subprocess, types\nenv = types.SimpleNamespace(worker=subprocess.Popen('true'))\nenv.worker.wait()",
        "learn(weight=env.worker.returncode + 1)",
        "register",
    ),
}


@pytest.mark.parametrize("name", UNSTORABLE)
def test_what_cannot_be_stored_is_named_at_the_first_save(name, tmp_path):
    setup, body, fix = UNSTORABLE[name]
    script = f"{setup}\n{STEPS.format(body)}"
    (warning,) = start(script, tmp_path / "a", kill_at=2).warnings
    assert name in warning and fix in warning
    assert not start(script, tmp_path / "a").report.exact
    assert not start(script, tmp_path / "b", kill_at=2, ignore=[name]).warnings
    assert start(script, tmp_path / "b", ignore=[name]).report.exact


def test_an_iterable_that_gives_other_items_when_it_is_read_again_is_named(tmp_path):
    script = "import os\nfor x in loop((os.urandom(8) for _ in range(4)), RUN):\n    learn()"
    start(script, tmp_path, kill_at=3)
    resumed = start(script, tmp_path)
    assert not resumed.report.exact and "gave other items" in resumed.warnings[0] and resumed.ticks == 2


def test_a_token_in_a_variable_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE", "from-the-environment")
    script = """
        import os
        def train(handed_down):
            fetched, password = os.environ["SERVICE"], "typed-into-the-code"
            for i in loop(range(2)):
                learn(weight=len(fetched + password + handed_down))
            for j in loop(range(2)):
                learn(weight=len(fetched + password + handed_down))

        key = "-".join(["set", "at", "the", "start"])
        for epoch in loop(range(1), RUN):
            train(key)
    """
    assert_survives_every_kill(script, tmp_path, keep_last=None)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*.safetensors"))
    assert not any(text in stored for text in (b"from-the-environment", b"typed-into", b"set-at-the"))


def test_a_text_that_training_changes_comes_back_whatever_its_name(tmp_path):
    script = """
        token, password_hint = "<start>", "password: none"
        for i in loop(range(4), RUN):
            learn(weight=len(token + password_hint))
            token, password_hint = token + "a", password_hint + "b"
    """
    assert_survives_every_kill(script, tmp_path)


@pytest.mark.parametrize(
    "choice",
    [
        "token = 'positive' if model[0].bias.sum() == first else 'negative'",
        "token = sources[0] if model[0].bias.sum() == first else 'none of them'",
        "if epoch == 0: token = os.environ['DATASET']",
    ],
    ids=["spelled out", "also in the environment", "fetched once"],
)
def test_a_text_that_one_line_sets_comes_back_if_training_had_a_say(choice, tmp_path, monkeypatch):
    monkeypatch.setenv("DATASET", "wikitext-103")
    script = f"""
        import os
        sources, first = [os.environ["DATASET"]], model[0].bias.sum().item()
        for epoch in loop(range(2), RUN):
            {choice}
            for i in loop(range(2)):
                log.append(learn(weight=ord(token[0]) / 100))
    """
    assert_survives_every_kill(script.replace(": token", ":\n                token"), tmp_path)


def resumed_after(edit, folder, kill_at=5, script=EPOCHS, **options):
    start(script, folder, kill_at)
    return start(edit(script), folder, **options)


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: s.replace("    total = 0.0", "    print('training')\n\n    total = 0.0"),
        lambda s: s.replace("for x in", "for batch in").replace("learn(x", "learn(batch"),
        lambda s: s.replace("for epoch in", "for _ in"),
        lambda s: s.replace("train(", "one_epoch("),
        lambda s: s.replace("in loop(loader)", "in loop(iter(loader))"),
    ],
    ids=["new lines", "inner target", "outer target", "function", "operand"],
)
@pytest.mark.sampled(2)
def test_edits_that_change_nothing_resume_exactly(edit, tmp_path):
    resumed = resumed_after(edit, tmp_path / "a")
    assert resumed.report.exact and not resumed.warnings
    assert_same_result(resumed, start(EPOCHS, tmp_path / "b"))


def test_a_new_variable_starts_as_the_code_sets_it_and_is_named(tmp_path):
    resumed = resumed_after(lambda s: "extra = 7\n" + s + "    extra += 1", tmp_path)
    assert resumed.names["extra"] == 8 and "extra" in str(resumed.report).splitlines()[0]


@pytest.mark.parametrize(("old", "new"), [("best", "lowest"), ("total", "summed")])
def test_a_renamed_variable_is_named_and_follows_rename(old, new, tmp_path):
    lost = resumed_after(lambda s: s.replace(old, new), tmp_path / "a")
    assert not lost.report.exact and old in lost.warnings[0]
    followed = resumed_after(lambda s: s.replace(old, new), tmp_path / "b", resume_options={"rename": {old: new}})
    assert followed.report.exact and not followed.warnings
    assert_same_result(followed, start(EPOCHS, tmp_path / "c"))


def test_a_renamed_model_is_refused_with_the_rename_that_fits(tmp_path):
    start(EPOCHS, tmp_path / "a", kill_at=5)
    renamed = {"head": HEAD.replace("model", "net"), "tail": "\nresult = log"}
    with pytest.raises(MismatchError, match=r"rename=\{'model': 'net'\}"):
        start(EPOCHS, tmp_path / "a", **renamed)
    followed = start(EPOCHS, tmp_path / "a", resume_options={"rename": {"model": "net"}}, **renamed)
    assert followed.report.exact and followed.result == start(EPOCHS, tmp_path / "b", **renamed).result


def test_another_argument_holds_from_the_next_step_on_and_is_named(tmp_path):
    script = EPOCHS.replace("        total +=", "        log.append(scale)\n        total +=")
    resumed = resumed_after(lambda s: s.replace("0.75", "0.25"), tmp_path, script=script)
    assert [value for value in resumed.names["log"] if value in (0.75, 0.25)] == [0.75] * 4 + [0.25] * 2
    assert "scale" in str(resumed.report).splitlines()[0]


def test_a_new_inner_loop_is_not_taken_for_the_saved_one(tmp_path):
    def edit(script):
        return script.replace("    best = min", "    for warm in loop(range(3)):\n        model(data)\n    best = min")

    resumed = resumed_after(edit, tmp_path / "a")
    assert resumed.ticks == 2 and "for warm" in str(resumed.report)
    assert_same_result(resumed, start(EPOCHS, tmp_path / "b"))


def test_a_loop_that_is_not_reached_again_is_named(tmp_path):
    resumed = resumed_after(lambda s: s.replace("loop(loader)", "loader"), tmp_path)
    assert not resumed.report.exact and "for x in train" in resumed.warnings[0]


def test_two_loops_that_read_alike_are_not_confused_in_silence(tmp_path):
    inner = "    for i in loop(range(2)):\n        learn()\n"
    script = "for epoch in loop(range(2), RUN):\n" + inner
    resumed = resumed_after(lambda s: s + inner, tmp_path, kill_at=2, script=script)
    assert "reads like another loop" in resumed.warnings[0]


def test_resize_and_skip(tmp_path):
    start(EPOCHS, tmp_path, kill_at=5)
    options = {"resize": ["2.*"], "skip": ["best"]}
    resumed = start(EPOCHS, tmp_path, kill_at=1, head=HEAD.replace("(4, 1)", "(4, 2)"), resume_options=options)
    assert resumed.names["best"] == 100.0 and not resumed.report.exact and len(resumed.names["log"]) == 1
