"""Changed schedules."""

import warnings

import pytest
import torch
from torch.optim import lr_scheduler as lr

from resumable import MismatchError, ResumableState, ResumeWarning
from resumable._kinds.scheduler import replay

from ..support import Net, assert_same, contents, kinds, train, unbroken_and_resumed
from .schedules import SCHEDULES, build, rates, settings, stepped

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:The epoch parameter")


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_changed_schedule_continues_as_the_code_has_it(name, path):
    train(build(name), 7).save(path)
    state = build(name, 40)
    with pytest.warns(ResumeWarning, match=r"schedule has changed.*next rate is [\d.e-]+ where it was [\d.e-]+"):
        assert not state.load(path).exact
    state.save(path)
    again = build(name, 40)
    assert again.load(path).changes == []
    assert rates(state) == rates(again) == rates(stepped(build(name, 40), 7))


@pytest.mark.parametrize(
    "name", [n for n in SCHEDULES if not any(x in n for x in ("Lambda", "Multiplicative", "Function"))]
)
def test_prefer_checkpoint_restores_the_old_schedule(name, path):
    saved, state = train(build(name), 5), build(name, 40)
    saved.save(path)
    assert state.load(path, prefer="checkpoint").exact
    assert rates(state) == rates(saved)


@pytest.mark.parametrize("name", SCHEDULES)
def test_prefer_code_runs_the_schedule_from_the_new_rate(name, path):
    train(build(name, 20), 7).save(path)
    state = build(name, 20, rate=0.02)
    state.load(path, prefer="code")
    assert rates(state) == rates(stepped(build(name, 20, rate=0.02), 7))


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_changed_schedule_runs_from_the_saved_rate(name, path):
    train(build(name), 7).save(path)
    state = build(name, 40, rate=0.02)
    with pytest.warns(ResumeWarning):
        state.load(path)
    assert rates(state) == rates(stepped(build(name, 40), 7))


@pytest.mark.parametrize("name", SCHEDULES)
def test_skipping_the_optimizer_keeps_past_decay(name, path):
    saved, state = train(build(name, 20), 7), build(name, 20)
    saved.save(path)
    state.load(path, skip=["optimizer"])
    assert rates(state) == rates(saved) and not state.optimizer.state


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("layout", [[("fc1", "norm", "fc2", "head")], [("head",), ("fc1",), ("fc2", "norm")]])
@pytest.mark.sampled(2)
def test_split_and_merged_groups_resume_bit_for_bit(name, layout, path):
    unbroken, resumed = unbroken_and_resumed(lambda: build(name), path, rebuild=lambda: build(name, layout=layout))
    assert_same(contents(resumed), contents(unbroken))


@pytest.mark.parametrize("name", SCHEDULES)
def test_an_added_group_joins_the_schedule(name, path):
    train(build(name, 20, layout=[("head",)]), 7).save(path)
    state, reference = (build(name, 20, layout=[("fc1",), ("head",)]) for _ in range(2))
    with pytest.warns(ResumeWarning, match=r"fc1\.weight.*new in the optimizer"):
        state.load(path)
    assert rates(state) == rates(stepped(reference, 7))


@pytest.mark.parametrize("name", SCHEDULES)
def test_formulas_for_far_steps_agree_with_stepping(name, path, monkeypatch):
    stepped(build(name, 1000), 900).save(path)
    monkeypatch.setattr(replay, "_STEP_BUDGET", 10)
    state = build(name, 1200)
    state.load(path, prefer="code")
    for actual, expected in zip(rates(state), rates(stepped(build(name, 1200), 900)), strict=True):
        assert actual[0][0] == pytest.approx(expected[0][0], rel=1e-9)


def test_a_schedule_that_ends_before_the_saved_step_is_refused(path):
    train(build("OneCycle", 20), 15).save(path)
    with pytest.raises(MismatchError, match="cannot reach the saved step 15"):
        build("OneCycle", 10).load(path)


def test_another_scheduler_is_refused_or_skipped(path):
    train(build("Exponential"), 3).save(path)
    state = build("Step")
    with pytest.raises(MismatchError, match="ExponentialLR saved, StepLR here"):
        state.load(path)
    assert "with the saved rate as its base" in str(state.load(path, skip=["scheduler"], dry_run=True))
    state.load(path, skip=["scheduler"], prefer="code")
    assert rates(state) == rates(build("Step"))


def test_plateau_keeps_its_progress_under_a_new_patience(path):
    def make(patience):
        state = build()
        state.plateau = lr.ReduceLROnPlateau(state.optimizer, patience=patience)
        return state

    saved, state = make(1), make(5)
    for loss in (1, 2, 2, 2):
        saved.plateau.step(loss)
    saved.save(path)
    with pytest.warns(ResumeWarning, match="patience 1 saved, 5 here"):
        assert kinds(state.load(path)) == {"schedule"}
    assert (state.plateau.patience, state.plateau.best, state.plateau.num_bad_epochs) == (5, 1, 1)
    assert settings(state, "lr") == [0.001, 0.001]


def test_a_scheduler_that_holds_another_and_a_function(path):
    class Warmup(lr.LRScheduler):
        def __init__(self, optimizer, after):
            self.after, self.shape = after, lambda step: step / 3
            super().__init__(optimizer)

        def get_lr(self):
            if self.last_epoch <= 3:
                return [base * self.shape(self.last_epoch) for base in self.base_lrs]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.after.step()
            return self.after.get_last_lr()

    def make():
        state = build()
        state.scheduler = Warmup(state.optimizer, lr.CosineAnnealingLR(state.optimizer, 10))
        return state

    unbroken, resumed = unbroken_and_resumed(make, path)
    assert_same(contents(resumed), contents(unbroken))
    assert resumed.scheduler.after.optimizer is resumed.optimizer


@pytest.mark.parametrize("name", ["Linear", "Constant", "Lambda", "Sequential", "Custom"])
@pytest.mark.parametrize(("old", "base"), [("Step", 0.000625), ("Polynomial", 0.01)])
def test_a_new_schedule_takes_the_saved_rate_as_its_base_unless_that_is_zero(name, old, base, path):
    train(build(old), 12).save(path)
    state = build(name, 20)
    state.load(path, skip=["scheduler"])
    state.save(path)
    again = build(name, 20)
    assert again.load(path).changes == []
    expected = [step[0][0] for step in rates(build(name, 20, rate=base))]
    for either in (state, again):
        assert [step[0][0] for step in rates(either)] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("cls", [lr.LambdaLR, lr.MultiplicativeLR])
def test_a_function_that_reads_the_state_is_not_taken_for_a_changed_one(cls, path):
    def make():
        state = build()
        state.scheduler = cls(state.optimizer, lambda _: 0.9**state.step)
        return state

    unbroken, resumed = unbroken_and_resumed(make, path)
    assert_same(contents(resumed), contents(unbroken))


def test_a_scheduler_that_asks_its_optimizer_for_the_rate(path):
    optimization = pytest.importorskip("transformers.optimization")

    def make():
        model = Net()
        optimizer = optimization.Adafactor(model.parameters())
        return ResumableState(model, optimizer, optimization.AdafactorSchedule(optimizer))

    unbroken, resumed = unbroken_and_resumed(make, path)
    assert_same(contents(resumed), contents(unbroken))


@pytest.mark.parametrize("name", ["CosineAnnealingWarmupRestarts", "REXScheduler"])
def test_a_longer_schedule_from_another_package(name, path):
    cls = getattr(pytest.importorskip("pytorch_optimizer"), name)

    def make(length):
        state = build()
        state.scheduler = cls(state.optimizer, length, max_lr=0.1, min_lr=0.001)
        return state

    train(make(15), 7).save(path)
    state = make(30)
    with pytest.warns(ResumeWarning, match="schedule has changed"):
        state.load(path)
    assert settings(stepped(state, 1), "lr") == settings(stepped(make(30), 8), "lr")


def test_schedulers_that_took_turns_are_run_in_the_order_that_gave_the_saved_rate(path):
    def make(length, steps):
        state = build("Cosine", length)
        state.warmup = lr.LambdaLR(state.optimizer, lambda step: min(1, (step + 1) / 3))
        for count in range(steps):
            (state.warmup if count < 3 else state.scheduler).step()
        return state

    make(10, 8).save(path)
    state = make(30, 0)
    state.load(path, prefer="code")
    assert rates(state) == rates(make(30, 8))


class Trainer:
    def __init__(self, length, reads_state=False):
        self.length, self.state = length, build()
        self.state.scheduler = lr.LambdaLR(self.state.optimizer, self.by_state if reads_state else self.by_step)

    def by_step(self, step):
        return max(0, 1 - step / self.length)

    def by_state(self, _):
        return self.by_step(self.steps())

    def steps(self):
        return self.state.step


def test_a_method_is_checked_unless_it_reads_the_state_that_its_object_holds(path):
    train(Trainer(10).state, 10).save(path)
    state = Trainer(20).state
    with pytest.warns(ResumeWarning, match="a function in it"):
        state.load(path)
    assert settings(state, "lr") == [0.005, 0.005]
    unbroken, resumed = unbroken_and_resumed(lambda: Trainer(20, reads_state=True).state, path)
    assert_same(contents(resumed), contents(unbroken))


@pytest.mark.parametrize(("patience", "rate"), [(0, 0.9**3 / 100), (9, 0.8**3)])
def test_a_changed_schedule_keeps_the_reductions_at_a_plateau(patience, rate, path):
    def build(gamma):
        optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 1.0)
        decay, plateau = lr.ExponentialLR(optimizer, gamma), lr.ReduceLROnPlateau(optimizer, patience=patience)
        return ResumableState(model, optimizer, decay, plateau=plateau)

    saved, resumed = build(0.9), build(0.8)
    for _ in range(3):
        saved.optimizer.step(), saved.scheduler.step(), saved.plateau.step(1.0)
    saved.save(path)
    with pytest.warns(ResumeWarning, match="the schedule has changed"):
        resumed.load(path)
    resumed.optimizer.step(), resumed.scheduler.step()
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(rate * 0.8)
