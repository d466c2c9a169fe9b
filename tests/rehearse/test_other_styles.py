"""Scripts that keep their state in an object or in bare tensors, or that validate less often than they save."""

import pytest

from .scripts import Script

SOLVER = Script(
    """\
import os, sys, torch

class Solver:
    def __init__(self):
        self.net = torch.nn.Linear(4, 1)
        self.opt = torch.optim.Adam(self.net.parameters())
        self.step, self.lowest, self.history = 0, 1e9, []

    def fit(self, path):
        if os.path.exists(path):
            saved = torch.load(path)
            self.net.load_state_dict(saved["net"])
            self.opt.load_state_dict(saved["opt"])
            self.lowest = saved["lowest"]
            self.step = saved["step"]
        while self.step < 30:
            loss = self.net(torch.ones(4)).square().sum()
            self.opt.zero_grad(), loss.backward(), self.opt.step()
            self.history.append(loss.item())
            self.step += 1
            if self.step % 12 == 0:
                value = loss.item()
                if value < self.lowest:
                    self.lowest = value
            if self.step % 5 == 0:
                torch.save(vars(self) | {"net": self.net.state_dict(), "opt": self.opt.state_dict()}, path)

solver = Solver()
solver.fit(sys.argv[1] + "/last.pt")
"""
)
BARE = Script(
    """\
import os, sys, torch
path, w = sys.argv[1] + "/last.pt", torch.eye(3, requires_grad=True)
optimizer, hidden, baseline, first = torch.optim.SGD([w], 0.1), torch.zeros(3), 0.0, 0
if os.path.exists(path):
    w.data, _, baseline, first = torch.load(path)
for step in range(first, 12):
    hidden = (w @ hidden.detach() + 1).tanh()
    loss = (hidden.sum() - baseline).square()
    baseline = 0.9 * baseline + 0.1 * hidden.sum().item()
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    if step % 4 == 3:
        torch.save((w.data, hidden.detach(), baseline, step + 1), path)
"""
)
DRAWN = Script(
    """\
import sys, torch
import resumable
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.linspace(0, 1, 20)[:, None])
batches = iter(loader)
for _ in resumable.loop(range(12), "runs/a", every_steps=4):
    optimizer.zero_grad(), model(next(batches)).square().sum().backward(), optimizer.step()
"""
)
COUNTED = Script(
    """\
import os, sys, torch
path, model, saves_at, first = sys.argv[1] + "/last.pt", torch.nn.Linear(2, 1), 0, 0
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if os.path.exists(path):
    weights, first, generator = torch.load(path)
    model.load_state_dict(weights), torch.set_rng_state(generator), torch.rand(1)
for step in range(first, 12):
    optimizer.zero_grad(), model(torch.rand(2)).square().sum().backward(), optimizer.step()
    saves_at += 1
    if saves_at % 4 == 0:
        torch.save((model.state_dict(), step + 1, torch.get_rng_state()), path)
"""
)
PHASES = Script(
    """\
import copy, os, sys, torch
from torch.nn import functional as F
path, first, done, count = sys.argv[1] + "/last.pt", 0, 0, 0
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
optimizer, criterion = torch.optim.SGD(model.parameters(), 0.1), F.mse_loss
if os.path.exists(path):
    weights, rest, first, done, generator = torch.load(path)
    model.load_state_dict(weights), optimizer.load_state_dict(rest), torch.set_rng_state(generator)
for epoch in range(first, 6):
    pass  # top
    for i in range(done, 4):
        loss = criterion(model(torch.rand(2)).float(), torch.ones(1))
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        pass  # step
    done = 0
    torch.save((model.state_dict(), optimizer.state_dict(), epoch + 1, 0, torch.get_rng_state()), path)
    pass  # end
"""
)


def names(verdict):
    return [cause.name for cause in verdict.causes]


def test_steps_that_change_no_weight_prove_nothing(verdict_on):
    diverged = SOLVER.without("self.opt.load_state_dict").edited("torch.ones(4)", "torch.full([4], torch.nan)")
    verdict = verdict_on(diverged)
    assert verdict.verdict == "unknown" and "change no weight" in verdict.reason, str(verdict)


@pytest.mark.slow
def test_a_resumed_script_that_hangs_is_not_exact(verdict_on):
    hangs = "    while first and step == 6: __import__('time').sleep(1)\n"
    script = COUNTED.edited(", torch.rand(1)", "", "    saves_at += 1\n", f"{hangs}    saves_at += 1\n")
    verdict = verdict_on(script, time_limit=5)
    assert verdict.verdict == "unknown" and "hangs" in str(verdict), str(verdict)


def test_an_optimizer_in_an_attribute_goes_by_the_scripts_name_for_it(verdict_on):
    verdict = verdict_on(SOLVER.without("self.opt.load_state_dict"))
    assert names(verdict) == ["solver.opt.state"]
    assert verdict.causes[0].fix.startswith("Save solver.opt.state_dict()")


def test_a_best_value_that_first_changes_after_the_stop_is_tried_at_a_later_one(verdict_on):
    assert names(verdict_on(SOLVER.without('saved["lowest"]'))) == ["solver.lowest"]
    verdict = verdict_on(SOLVER)
    assert verdict.verdict == "exact" and "second resume" in verdict.notes[-1]


@pytest.mark.parametrize(
    ("switch", "cause"),
    [
        ("criterion = F.l1_loss", "criterion"),
        ("model.eval()", "model.training"),
        ("torch.set_autocast_enabled('cpu', True), torch.set_autocast_cache_enabled(False)", "torch.is_autocast"),
        ("criterion = torch.nn.L1Loss()", "criterion"),
        ("model[1].p = 0.1", "model.1.p"),
    ],
)
@pytest.mark.sampled(2)
def test_so_is_a_switch(switch, cause, verdict_on):
    verdict = verdict_on(PHASES.edited("pass  # top", f"if epoch == 1: {switch}"))
    assert verdict.verdict == "differs" and names(verdict)[0].startswith(cause), str(verdict)


@pytest.mark.slow
def test_a_switch_that_the_resume_makes_again_is_exact(verdict_on):
    verdict = verdict_on(PHASES.edited("pass  # top", "if epoch >= 1: criterion = F.l1_loss; model.eval()"))
    assert verdict.verdict == "exact" and "second resume" in verdict.notes[-1], str(verdict)


@pytest.mark.parametrize(
    ("made", "counted", "read", "causes"),
    [
        ("", "count += 1", "count", ["count"]),
        ("tally = {'n': 0}", "tally['n'] += 1", "max(tally.values())", ["tally.n"]),
        ("memo = {}", "if epoch not in memo: memo[epoch] = 1", "memo.get(epoch, 1)", []),
    ],
)
@pytest.mark.sampled(3)
def test_a_lost_count_that_a_function_turns_into_a_later_phase_matters(made, counted, read, causes, verdict_on):
    script = PHASES.edited(
        *("for epoch", f"{made}\ndef adopt(at):\n    return 2 if at > 99 else 1\nfor epoch"),
        *("pass  # step", counted),
        *("torch.ones(1))", f"torch.ones(1)) * adopt({read})"),
    )
    verdict = verdict_on(script)
    assert (verdict.status, names(verdict)) == (len(causes), causes), str(verdict)


def test_an_update_that_a_resume_in_mid_epoch_repeats_is_told_so(verdict_on):
    script = PHASES.without("torch.save").edited(
        *("pass  # top", "for group in optimizer.param_groups: group['lr'] *= 0.9"),
        "pass  # step",
        "if i == 1: torch.save((model.state_dict(), optimizer.state_dict(), epoch, 2, torch.get_rng_state()), path)",
    )
    (cause,) = verdict_on(script).causes
    assert cause.fix.startswith(f"A resume in mid-epoch runs train.py:{script.line_of('*= 0.9')} again.")


def test_a_variable_that_comes_and_goes_does_not_rename_what_it_holds(verdict_on):
    script = PHASES.edited(
        *("    done = 0\n", "    done = 0\n    if path: tested = average['net']\n"),
        *("pass  # end", "print(tested)"),
        *(", torch.set_rng_state(generator)", ""),
        *("if os.path", "average = {'net': copy.deepcopy(model)}\nif os.path"),
    )
    assert names(verdict_on(script)) == ["torch's generator"]


def test_without_a_module_what_follows_from_the_cause_is_left_out(verdict_on):
    assert names(verdict_on(BARE)) == ["hidden"]


def test_a_count_that_only_times_the_saves_does_not_hide_the_cause(verdict_on):
    assert names(verdict_on(COUNTED))[0] == "torch's generator"


@pytest.mark.parametrize(
    "deed",
    [
        "open('weights.npy', 'wb')",
        "os.remove('weights.npy')",
        "open('latest', 'w')",
        "__import__('shutil').copy(path, 'copy')",
    ],
)
def test_state_in_other_formats_is_guarded_and_a_new_curve_is_not(deed, verdict_on, project):
    files = {"weights.npy": "1", "latest": "2", "old.pt": "3"}
    for name, text in files.items():
        (project / name).write_text(text)
    curves = "open('curve.npy', 'wb'), open('curve.npy', 'wb')"
    verdict = verdict_on(COUNTED.edited("state()), path)", f"state()), path), {curves}, {deed}"))
    assert verdict.verdict == "unknown" and "was about to" in verdict.reason and "curve" not in verdict.reason
    kept = {path.name: path.read_text() for path in project.iterdir() if path.stem not in ("train", "curve")}
    assert kept == files


def test_an_iterator_read_with_next_gets_a_fix_that_mends_it(verdict_on):
    assert "train.py:8   next() of resumable.ResumableLoader(dataloader).forever()" in str(verdict_on(DRAWN))
    assert verdict_on(DRAWN.edited("iter(loader)", "resumable.ResumableLoader(loader).forever()")).verdict == "exact"


@pytest.mark.slow
def test_the_fingerprints_of_a_run_that_verifies_are_no_checkpoint(verdict_on):
    script = DRAWN.edited("every_steps=4", "every_steps=4, verify=True", "next(batches)", "torch.rand(1)")
    verdict = verdict_on(script, after=5)
    assert verdict.verdict == "exact" and "after step 8" in str(verdict), str(verdict)


@pytest.mark.parametrize(
    ("name", "change", "use"),
    [
        ("os.environ.PHASE", "os.environ['PHASE'] = '2'", "float(os.getenv('PHASE', 1))"),
        ("string.gain", "string.gain = 2.0", "getattr(string, 'gain', 1)"),
    ],
)
def test_a_value_in_the_environment_or_a_package_is_named(name, change, use, verdict_on):
    script = BARE.edited(
        *("os, sys,", "os, string, sys,", "w.data, _,", "w.data, hidden,"),
        *("torch.zeros(3), 0.0, 0\n", "torch.zeros(3), 0.0, 0\nstring.gain = 1.0\n"),
        *("baseline).square()\n", f"baseline).square() * {use}\n    if step == 1: {change}\n"),
    )
    assert names(verdict_on(script))[0] == name


def test_a_value_that_comes_from_a_file_outside_the_folder_cannot_be_judged(verdict_on):
    script = BARE.edited(
        *(
            "w.data, _, baseline, first = torch.load(path)",
            "w.data, hidden, baseline, first = torch.load(path)\n    READ",
        ),
        *("READ", "gain = float(open('gain.txt').read())"),
        *("if os.path.exists(path):", "gain = 1.0\nif os.path.exists(path):"),
        *("baseline).square()", "baseline).square() * gain"),
        *(
            "    if step % 4 == 3:\n",
            "    if step % 4 == 3:\n        open('gain.txt', 'w').write(repr(gain := gain / 3))\n",
        ),
    )
    verdict = verdict_on(script)
    assert verdict.verdict == "unknown" and "read gain.txt as later steps had left it" in str(verdict)
    assert verdict_on(script.edited("gain = float(open", "_ = float(open")).verdict == "differs"


def test_draws_that_a_cache_has_kept_from_later_steps_are_not_called_exact(verdict_on):
    script = BARE.edited(
        *("w.data, _, baseline", "w.data, hidden, baseline"),
        *("import os, sys, torch", "import os, sys, torch, numpy as np\nnp.random.seed(0)"),
        *(
            "    hidden = (w",
            "    os.path.exists(f := f'cache{step}.npy') or np.save(f, np.random.rand())\n    hidden = (w",
        ),
        *("baseline).square()", "baseline - np.load(f).item()).square()"),
    )
    verdict = verdict_on(script)
    assert verdict.verdict == "unknown" and "numpy's generator is not restored" in verdict.reason, str(verdict)
