"""`Run(verify=True)`: steps that a crash makes a run repeat."""

import os
import random
import shutil
import time

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from resumable import ResumableLoader, ResumableState, ResumeWarning, Run
from tests.support import Net, assert_same, contents, loss_of, seed

from . import job
from .small import learn, small

ORDER = ["self.rounding"]  # It stands for the order in which a kernel adds.
OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    "slow adam": lambda parameters: torch.optim.Adam(parameters, lr=1e-5),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.01),
}


class Script:
    """One start of a training script. `count` is in no entry, so a resume sets it back to 0."""

    optimizer, dtype, autocast, every_steps = "adamw", torch.float32, False, 10

    def __init__(self, order=1, **settings):
        vars(self).update(settings)
        seed(0)
        self.count, self.rounding = 0, random.Random(order)
        model = Net().to(self.dtype)  # The bias before its norm has a gradient that is all rounding.
        ema = AveragedModel(model)
        self.state = ResumableState(model, OPTIMIZERS[self.optimizer](model.parameters()), ema=ema, total=0.0)

    def loss(self):
        return loss_of(self.state.model)

    def before_update(self):
        pass

    def step(self):
        state = self.state
        state.optimizer.zero_grad()
        with torch.autocast("cpu", enabled=self.autocast):
            loss = self.loss()
        loss.backward()
        self.before_update()
        state.optimizer.step()
        state.ema.update_parameters(state.model)
        state.log(loss=loss, clock=time.perf_counter_ns() % 1000)
        self.count += 1

    def train(self, folder, until, **options):
        with Run(
            folder, self.state, every_steps=self.every_steps, save_on_exit=False, verify=True, ignore=ORDER
        ) as run:
            self.report = run.resume(**options)
            assert run.verified is None
            while self.state.step < until:
                self.step()
                run.step()
        return run.verified


def crash_and_resume(script, folder, **settings):
    assert script(**settings).train(folder, 16) is None
    return script(order=2, **settings).train(folder, 22)


def test_a_sound_run_is_verified_and_trains_as_it_would_without(tmp_path):
    assert Script().train(tmp_path, 13) is None
    resumed = Script()
    assert resumed.train(tmp_path, 15) is True
    plain = Script()
    for plain.state.step in range(1, 16):
        plain.step()
    assert_same(contents(resumed.state), contents(plain.state))


class OtherBatch(Script):
    def loss(self):
        inputs = torch.randn(8, 6, generator=torch.Generator().manual_seed(self.count))
        return self.state.model(inputs.to(self.dtype)).square().mean()


class OtherMask(Script):
    def loss(self):
        mask = torch.rand(8, 6, generator=torch.Generator().manual_seed(self.count)) > 0.1
        return self.state.model(torch.randn(8, 6).to(self.dtype) * mask).square().mean()


class OtherRate(Script):
    def before_update(self):
        group = self.state.optimizer.param_groups[0]
        group["lr"] = self.state.optimizer.defaults["lr"] * (1 - self.count / 10_000)


class OtherScale(Script):
    def loss(self):
        return super().loss() * (1 + self.count / 100)


class OneBias(Script):
    def before_update(self):
        self.state.model.head.bias.data += self.count / 10_000


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("script", [OtherBatch, OtherMask, OtherRate, OtherScale, OneBias])
@pytest.mark.sampled(4)
def test_a_counter_that_no_entry_holds_warns_once_with_the_step_and_the_entries(tmp_path, script, optimizer):
    with pytest.warns(
        ResumeWarning, match=r"likely cause is self/count,.*\nAt step 11 these entries differ: (model|optimizer)"
    ) as caught:
        assert crash_and_resume(script, tmp_path, optimizer=optimizer) is False
    assert len(caught) == 1


def test_a_penalty_that_changes_the_gradients_slightly_is_noticed(tmp_path):
    class Annealing(Script):
        def before_update(self):
            grad = self.state.model.head.weight.grad
            grad += self.count * 2e-4 * grad.abs().mean()

    with pytest.warns(ResumeWarning, match="At step 11 these entries differ: (model, )?optimizer"):
        crash_and_resume(Annealing, tmp_path)


class Rounding(Script):
    """Sums over the batch in an order of its own, as a kernel with atomic additions does."""

    def loss(self):
        self.state.model.drop.p = 0.0
        inputs = self.inputs()[self.rounding.sample(range(32), 32)].to(self.dtype)
        loss = (self.state.model(inputs).float() - inputs[:, :3].abs()).square().mean()
        self.state.total += loss.item()
        return loss

    def inputs(self):
        return torch.randn(32, 6)


class RoundingAndOtherBatch(Rounding):
    def inputs(self):
        other = self.state.step == 12 and self.count < 10
        return torch.randn(2, 32, 6)[int(other)]


PRECISIONS = {"float32": {}, "autocast": {"autocast": True}, "bfloat16": {"dtype": torch.bfloat16}}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.sampled(4)
def test_rounding_is_told_from_another_batch(tmp_path, optimizer, precision):
    runs = []
    for order, verdict in (1, None), (2, True):
        runs.append(Rounding(order, optimizer=optimizer, **PRECISIONS[precision]))
        assert runs[-1].train(tmp_path / "rounding", 16) is verdict
    first, second = runs
    if precision == "float32":
        assert not all(map(torch.equal, first.state.model.parameters(), second.state.model.parameters()))
    with pytest.warns(ResumeWarning, match="At step 13"):
        crash_and_resume(RoundingAndOtherBatch, tmp_path / "batch", optimizer=optimizer, **PRECISIONS[precision])


def test_statistics_are_compared_although_adam_widens_the_rounding(tmp_path):
    """A norm cancels a shift of its inputs. The gradients then differ by rounding alone, and its mean by much more."""

    class Shifted(Script):
        def loss(self):
            return self.state.model(torch.randn(8, 6) + self.count / 10).square().mean()

    def start():
        script = Shifted()
        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        script.state = ResumableState(model, torch.optim.Adam(model.parameters()), ema=AveragedModel(model))
        return script

    start().train(tmp_path, 12)
    with pytest.warns(ResumeWarning, match="At step 11 these entries differ: model"):
        start().train(tmp_path, 12)


def test_a_counter_that_acts_only_now_and_then_is_noticed(tmp_path):
    class Syncing(Script):
        every_steps = 30

        def before_update(self):
            if self.count % 20 == 19:
                self.state.total += 1

    Syncing().train(tmp_path, 47)
    with pytest.warns(ResumeWarning, match="At step 46 these entries differ: total"):
        assert Syncing().train(tmp_path, 47) is False


def test_late_steps_are_not_compared_once_the_runs_have_rounded_differently(tmp_path):
    class Chaotic(Rounding):
        def before_update(self):
            self.state.total += (self.state.step > 14) * self.rounding.random()

    Chaotic(1).train(tmp_path, 19)
    assert Chaotic(2).train(tmp_path, 19) is True


@pytest.mark.parametrize(("change", "verdict"), [("reordered", True), ("regrouped", None), ("renamed", None)])
def test_an_exact_resume_of_changed_code_does_not_warn(tmp_path, change, verdict):
    def start(change):
        state = small(names=("trunk" if change == "renamed" else "body", "head"))
        groups = [
            {"params": list(layer.parameters()), "lr": 0.1 / i} for i, layer in enumerate(state.model.values(), 1)
        ]
        if change == "regrouped":
            groups = [{**group, "params": [parameter]} for group in groups for parameter in group["params"]]
        optimizer = torch.optim.Adam(groups[::-1] if change == "reordered" else groups)
        state = ResumableState(state.model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
        with Run(tmp_path, state, every_steps=3, save_on_exit=False, verify=True) as run:
            report = run.resume(rename={"body": "trunk"} if change == "renamed" else {})
            while state.step < 5:
                learn(state)
                state.scheduler.step()
                run.step()
        return report.exact, run.verified

    start(None)
    assert start(change) == (True, verdict)


def test_other_rows_of_a_large_table_are_noticed(tmp_path):
    def start(until):
        seed(0)
        table = nn.Embedding(50_000, 8)
        state = ResumableState(table, torch.optim.SGD(table.parameters(), lr=0.1))
        with Run(tmp_path, state, every_steps=2, save_on_exit=False, verify=True) as run:
            run.resume()
            for row in range(1, until):
                state.optimizer.zero_grad()
                table(torch.tensor(row)).square().sum().backward()
                state.optimizer.step()
                run.step()

    start(4)
    with pytest.warns(ResumeWarning, match="At step 3 these entries differ: model"):
        start(2)


def test_a_difference_inside_an_accumulation_window_is_noticed(tmp_path):
    class Accumulating(OtherBatch):
        def step(self):
            self.state.model.eval()
            self.loss().backward()
            self.count += 1

    with pytest.warns(ResumeWarning, match="At step 11 these entries differ: model"):
        crash_and_resume(Accumulating, tmp_path)


@pytest.mark.parametrize("value", [int, float, str, lambda n: {"a": [torch.tensor([n, 1.0])]}, lambda n: {n}])
@pytest.mark.sampled(2)
def test_a_plain_entry_that_differs_is_named_alone(tmp_path, value):
    class Noting(Script):
        def before_update(self):
            self.state.note = value(self.count)

    with pytest.warns(ResumeWarning, match=r"differ: note\."):
        crash_and_resume(Noting, tmp_path)


def test_neither_a_clock_nor_a_loader_that_served_the_same_batches_is_blamed(tmp_path):
    def start(workers, shift):
        state = small()
        state.loader = ResumableLoader(DataLoader(range(8), shuffle=True, num_workers=workers))
        with Run(tmp_path, state, every_steps=3, save_on_exit=False, verify=True) as run:
            run.resume()
            for _ in state.loader:
                learn(state)
                state.started, state.stats = time.time(), {"step_time": random.SystemRandom().random()}
                state.total = shift
                run.step()
                if state.step == 5:
                    break
        return run.verified

    assert [start(1, 0), start(0, 0)] == [None, True]
    with pytest.warns(ResumeWarning, match=r"differ: total\."):
        start(0, 1)


def test_a_counter_inside_an_entry_is_named(tmp_path):
    class Counter:
        calls = 0

    def start(calls):
        state = small()
        state.counter = Counter()
        with Run(tmp_path, state, every_steps=2, save_on_exit=False, verify=True) as run:
            run.resume()
            while state.step < 3:
                state.counter.calls += calls
                run.step()

    start(1)
    with pytest.warns(ResumeWarning, match="differ: counter/calls"):
        start(2)


def test_nothing_is_compared_after_an_inexact_load(tmp_path):
    OtherBatch().train(tmp_path, 16)
    script = OtherBatch()
    assert script.train(tmp_path, 16, skip=["total"]) is None and not script.report.exact


def test_nothing_is_compared_or_recorded_after_a_rollback(tmp_path):
    Script().train(tmp_path, 12)
    script = Script()
    with Run(tmp_path, script.state, verify=True) as run:
        run.resume()
        script.loss()
        run.rollback(skip=["rng"])
        for _ in range(4):
            script.step()
            run.step()
    assert run.verified is None
    assert Script().train(tmp_path, 16) is True


def test_a_resume_that_finds_no_fingerprints_records_its_own(tmp_path):
    assert [Script().train(tmp_path, until) for until in (10, 12, 12)] == [None, None, True]


@pytest.mark.parametrize("harm", ["lost", "empty", "cut", "flipped", "blocked"])
@pytest.mark.sampled(2)
def test_lost_or_damaged_fingerprints_never_stop_a_run(tmp_path, harm):
    OtherBatch().train(tmp_path, 16)
    (file,) = (tmp_path / ".fingerprints").iterdir()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= harm == "flipped"
    file.write_bytes(data[: {"empty": 0, "cut": 100}.get(harm)])
    if harm in ("lost", "blocked"):
        shutil.rmtree(file.parent)
    if harm == "blocked":
        file.parent.touch()
    assert OtherBatch().train(tmp_path, 22) is None


def test_fingerprints_are_small_and_go_with_their_checkpoints(tmp_path):
    state = ResumableState(nn.Linear(1000, 1000), data=list(range(100_000)))
    with Run(tmp_path, state, every_steps=5, keep_last=2, save_on_exit=False, verify=True) as run:
        for _ in range(24):
            run.step()
    files = sorted((tmp_path / ".fingerprints").iterdir())
    assert [file.name.partition(".rank")[0] for file in files] == list(map(os.path.basename, run.checkpoints))
    assert all(file.stat().st_size < 30_000 for file in files)


def test_a_job_is_verified_after_each_sigkill(tmp_path):
    for verdict in None, True, True:
        with job.Job(tmp_path, epochs=9, verify=True, background=False) as process:
            process.allow(4)
            steps = [process.next_step() for _ in range(5)]
            assert steps[-1] % 3 == 2 and process.verified is verdict
