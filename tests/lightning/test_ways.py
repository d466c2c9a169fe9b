"""A callback with several reasons to stop, of which one has ended the job."""

import importlib.util
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

from resumable import ResumeWarning

from ..support import assert_same
from .jobs import fit, outcome, report_of
from .stops import job_with
from .test_stops import stopped

SOURCE = """
import math, os, pathlib, time, torch
from lightning.pytorch import Callback

def is_over(count):
    return count >= 2

class Mine(Callback):
    steps = bad = 0
    limit, far, file = 2, 1000, "STOP"
    reason, off, rows = None, None, [torch.ones(2)] * 2

    def __init__(self):
        self.began = time.time()

    def ask(self, reason):
        self.reason = reason

    def every(self):
        return len(sorted("abc"))

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.steps += 1
# A comment at the margin.
        next(module.parameters()).data += 1e-3 * self.steps
        loss = outputs["loss"].item()
        self.bad += loss > -1
{}
"""


def callback_class(lines, folder="project"):
    """Its source has to be in a file."""
    (file := Path(folder, f"mine_{uuid.uuid4().hex}.py").resolve()).parent.mkdir(exist_ok=True)
    file.write_text(SOURCE.format(textwrap.indent(lines, " " * 8)))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(sys.modules.setdefault(file.stem, importlib.util.module_from_spec(spec)))
    return sys.modules[file.stem].Mine


@pytest.fixture(autouse=True)
def _forget_the_modules():
    yield
    for name in [name for name in sys.modules if name.startswith("mine_")]:
        del sys.modules[name]


def stop_if(*conditions):
    return "\n".join(f"if {condition}:\n    trainer.should_stop = True" for condition in conditions)


FILE = "os.path.exists(self.file)"
SPENDS, ASKS = "self.steps >= self.limit", "trainer.should_stop = True"
SPENT = {  # The lines, and the step at which they stop a job.
    "a limit that cannot be read": (stop_if(f"self.steps >= len(sorted('ab')) or {FILE}"), 2),
    "an interval that cannot be read": (stop_if("index % self.every() == 0 and index and self.steps >= 2", FILE), 4),
    "a check at an epoch's end": (stop_if(f"trainer.is_last_batch and (self.steps >= 2 or {FILE})"), 4),
    "a gate that comes last": (stop_if("self.steps >= 2 and index == 3 and trainer.global_rank == 0", FILE), 4),
    "a function that is given the count": (stop_if(f"{FILE} or is_over(self.steps)"), 2),
    "a variable": (f"goes_on = self.steps < self.limit and not {FILE}\n{stop_if('not goes_on')}", 2),
    "a guard against NaN": (stop_if("math.isnan(loss) or self.steps >= self.limit"), 2),
    "an inner loop's continue": (f"if self.limit:\n    for _ in 'a':\n        continue\n{stop_if(SPENDS, FILE)}", 2),
    "a helper that notes the reason": (f"if {SPENDS}:\n    self.ask('budget')\n{stop_if('self.reason', FILE)}", 2),
    "a loop over limits": (f"for used in [self.steps]:\n    if used >= 2:\n        {ASKS}", 2),
    "a match": (f"match {SPENDS}:\n    case True:\n        {ASKS}", 2),
    "a walrus": (f"if (left := 2 - self.steps) > 0:\n    print(left)\n{stop_if('left <= 0', FILE)}", 2),
    "an inner function": (f"def is_due():\n    return {SPENDS}\n{stop_if('is_due()')}", 2),
    "an exception": (f"try:\n    if {SPENDS}:\n        raise EOFError\nexcept EOFError:\n    {ASKS}", 2),
    "too many ways": (stop_if(" and ".join(f"({SPENDS} or os.path.exists('{n}'))" for n in range(20))), 2),
    "a test that cannot be computed": (stop_if(f"{SPENDS} or (not self.limit and max(self.rows) > 0)"), 2),
}


@pytest.mark.parametrize(("name", "folder"), [*((name, "project") for name in SPENT), ("a variable", "site-packages")])
@pytest.mark.sampled(2)
def test_a_budget_beside_another_reason_starts_anew_and_is_named(name, folder):
    lines, steps = SPENT[name]
    kind = callback_class(lines, folder)
    assert stopped(job_with(), kind()) == steps
    with pytest.warns(ResumeWarning, match="callbacks/Mine/steps") as caught:
        assert stopped(job_with(), again := kind(), resume="stopped.ckpt") == 2 * steps
    assert again.steps == steps and not any("metrics" in str(warning.message) for warning in caught)


MAKES_THE_FILE = "if trainer.global_step == 3:\n    pathlib.Path(self.file).touch()\n"
OBEYS_THE_FILE = {
    "a limit that is far": stop_if(f"self.steps >= self.far // 2 or {FILE}"),
    "one that cannot be read": stop_if(f"self.steps >= len(sorted('ab' * 9)) or {FILE}"),
    "one in a variable": f"most = self.far * 2\n{stop_if('self.steps >= most', FILE)}\n    os.remove(self.file)",
    "a warm-up": f"if self.steps < 2:\n    return\n{stop_if(FILE)}\n    os.remove(self.file)",
    "patience": f"{stop_if('self.bad >= self.far', FILE)}\n    os.remove(self.file)",
    "a limit that is off": f"{stop_if('self.off and self.steps >= self.off', FILE)}\n    os.remove(self.file)",
    "a list of reasons": stop_if(f"any([self.steps >= self.far, {FILE}])"),
    "a warm-up that is tested last": stop_if(f"{FILE} and self.steps > 1"),
    "a check that there is a loss": f"if outputs is None:\n    return\n{stop_if(FILE)}\n    os.remove(self.file)",
    "a guard against NaN": stop_if("math.isnan(loss) or pathlib.Path(self.file).exists()"),
}


@pytest.mark.parametrize("name", OBEYS_THE_FILE)
@pytest.mark.sampled(2)
def test_a_stop_file_beside_another_reason_is_a_pause(name):
    assert stopped(job_with(), callback_class(MAKES_THE_FILE + OBEYS_THE_FILE[name])()) == 3
    Path("STOP").unlink(missing_ok=True)
    kind = callback_class(OBEYS_THE_FILE[name])
    resumed = fit(job_with(), kind(), resume="stopped.ckpt")
    assert_same(outcome(resumed), outcome(fit(job_with(), kind())))
    assert report_of(resumed).exact


EARLY_STOPPING = {
    "patience": stop_if("self.bad >= 2", FILE),
    "patience that is reset": f"{stop_if(FILE, 'self.bad >= 2')}\n    self.bad = 0",
    "patience that runs out with a budget": stop_if("self.steps >= 2 or self.bad >= 2"),
    "a threshold after a warm-up": stop_if("loss < 1e9 and self.steps >= 2", FILE),
    "a threshold beside a file after a warm-up": stop_if(f"{FILE} and self.steps >= 1", "loss < 1e9 and index"),
    "patience beside a time limit": stop_if("self.bad >= 2", "time.time() - self.began > 1000"),
    "a loop over the outputs": f"for it in outputs.values():\n    if index and it < 1e9:\n        {ASKS}",
    "a floor for the rate": stop_if("index and trainer.optimizers[0].param_groups[0]['lr'] < 1"),
    "a flag that waits a step": f"{stop_if('self.is_done', FILE)}\nself.is_done = self.bad == 1",
}


@pytest.mark.parametrize("name", EARLY_STOPPING)
@pytest.mark.sampled(2)
def test_early_stopping_beside_a_stop_file_is_not_exact(name):
    kind = type("Mine", (callback_class(EARLY_STOPPING[name]),), {"is_done": False})
    assert stopped(job_with(), kind()) == 2
    with pytest.warns(ResumeWarning):
        report = report_of(fit(job_with(), kind(), resume="stopped.ckpt"))
    assert not report.exact and "for its metrics" in str(report)
