"""A run that the user's own callback has stopped."""

import os
import signal
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from resumable import ResumeWarning
from resumable._integrations.interface import PluginState

from ..support import assert_same
from . import budgets, limits
from .jobs import Learner, SaveIn, fit, outcome, plain_job, report_of
from .stops import assert_named, job_with, saved


class TimeLimit(Callback):
    def __init__(self, seconds):
        self.seconds = str(seconds)

    def on_train_start(self, trainer, module):
        self.deadline = time.time() + float(self.seconds)

    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop |= time.time() >= self.deadline


def test_a_time_limit_starts_anew_and_is_named():
    assert fit(job_with(), TimeLimit(0), ModelCheckpoint(".", "stopped")).global_step == 1
    resumed = fit(job_with(), TimeLimit(3600), resume="stopped.ckpt")
    assert_same(outcome(resumed), outcome(fit(job_with())))
    assert report_of(resumed).exact and "callbacks/TimeLimit had stopped the run" in str(report_of(resumed))


class Preemption(Callback):
    def __init__(self):
        self.is_asked = False

    def on_train_start(self, trainer, module):
        signal.signal(signal.SIGUSR2, self.ask)

    def ask(self, *arguments):
        self.is_asked = True

    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop |= self.is_asked


class Signals(Callback):
    def on_train_batch_start(self, *arguments):
        os.kill(os.getpid(), signal.SIGUSR2)


@pytest.fixture(autouse=True)
def _handlers():
    before = signal.getsignal(signal.SIGUSR2)
    yield
    signal.signal(signal.SIGUSR2, before)


def test_a_signal_stops_only_the_job_that_got_it():
    assert fit(job_with(), Preemption(), Signals(), ModelCheckpoint(".", "stopped")).global_step == 1
    resumed = fit(job_with(), Preemption(), resume="stopped.ckpt")
    assert resumed.current_epoch == 2 and str(report_of(resumed)) == "Resumed exactly."


class SignalledAtOnce(Preemption):
    def on_train_start(self, trainer, module):
        super().on_train_start(trainer, module)
        if limits.is_due(2):
            os.kill(os.getpid(), signal.SIGUSR2)


def test_so_does_one_that_comes_while_its_handler_is_being_installed():
    assert stopped(job_with(), SignalledAtOnce()) == 1
    resumed = fit(job_with(), SignalledAtOnce(), resume="stopped.ckpt")
    assert resumed.current_epoch == 2 and report_of(resumed).exact
    assert stopped(job_with(), SignalledAtOnce(), resume="stopped.ckpt") == 2


class GoodEnough(Callback):
    def on_validation_end(self, trainer, module):
        trainer.should_stop |= not trainer.sanity_checking and bool(trainer.callback_metrics["val_loss"] < 100)


def test_going_on_after_the_users_early_stopping_is_not_exact():
    assert fit(plain_job, GoodEnough(), ModelCheckpoint(".", "stopped")).current_epoch == 1
    with pytest.warns(ResumeWarning, match="callbacks/GoodEnough"):
        report = report_of(fit(plain_job, GoodEnough(), resume="stopped.ckpt"))
    assert not report.exact and "callbacks/GoodEnough had stopped the run" in str(report).split("\n")[0]


class AsCallback(Callback):
    def on_train_start(self, trainer, module):
        self.start()

    def on_train_batch_end(self, trainer, module, *arguments):
        trainer.should_stop |= self.step(trainer.global_step, list(module.parameters())[-1].data)


def as_callback(kind):
    return type("Mine", (kind, AsCallback), {})()


def stopped(job, *callbacks, resume=None, at=2):
    """Returns the number of steps. The checkpoint is stopped.ckpt."""
    with limits.job(stops_at=at):
        saver = ModelCheckpoint(".", "stopped", enable_version_counter=False)
        return fit(job, *callbacks, saver, resume=resume).global_step


@pytest.mark.parametrize("name", limits.STOPS)
@pytest.mark.sampled(2)
def test_a_request_to_stop_ends_only_its_own_job(name):
    kind, verdict = limits.STOPS[name]
    assert stopped(job_with(), as_callback(kind)) == 2
    resumed = fit(job_with(), as_callback(kind), resume="stopped.ckpt")
    assert_same(outcome(resumed), outcome(fit(job_with(), as_callback(kind))))
    assert report_of(resumed).exact and str(report_of(resumed)).split("\n")[0] == verdict


@pytest.mark.parametrize("kind", limits.TIMERS)
def test_a_killed_job_leaves_no_time_to_the_next(kind):
    path, _ = saved(None, as_callback(kind))
    with limits.later():
        resumed = fit(job_with(), as_callback(kind), resume=path)
    assert resumed.global_step == 8 and str(report_of(resumed)) == "Resumed exactly."


@pytest.mark.parametrize("kind", budgets.BUDGETS)
@pytest.mark.sampled(2)
def test_each_job_gets_its_whole_budget(kind):
    assert stopped(job_with(), as_callback(kind)) == 2
    assert stopped(job_with(), as_callback(kind), resume="stopped.ckpt") == 4
    third = fit(job_with(), as_callback(kind), resume="stopped.ckpt")
    assert third.global_step == 6 and report_of(third).exact
    assert f"callbacks/Mine/{budgets.BUDGETS[kind]}" in str(report_of(third)).split("\n")[0]


@pytest.mark.parametrize("kind", budgets.NO_BUDGETS)
@pytest.mark.sampled(2)
def test_a_number_that_the_stop_reads_comes_back_if_it_is_no_budget(kind, monkeypatch):
    with monkeypatch.context() as first_job:
        first_job.setenv("STOP_AT", "3")
        assert stopped(job_with(), as_callback(kind), at=3) == 3
    resumed = fit(job_with(), as_callback(kind), resume="stopped.ckpt")
    assert_same(outcome(resumed), outcome(fit(job_with(), as_callback(kind))))
    assert report_of(resumed).exact


def test_a_warm_up_that_ends_at_the_stop_is_named():
    assert stopped(job_with(), as_callback(budgets.WarmsUpFirst)) == 2
    assert_named("callbacks/Mine/count", job_with(callbacks=[as_callback(budgets.WarmsUpFirst)]), "stopped.ckpt")


class Patience(Callback):
    waited = 0

    def on_train_batch_end(self, trainer, module, outputs, *arguments):
        self.waited += bool(outputs["loss"] > -1)
        trainer.should_stop |= self.waited == 2


def test_patience_is_no_budget_in_any_hook():
    assert stopped(job_with(), Patience()) == 2
    assert_named("callbacks/Patience", job_with(callbacks=[patience := Patience()]), "stopped.ckpt")
    assert patience.waited == 8


class ReadsTheBudget(Callback):
    def on_train_batch_start(self, trainer, module, *arguments):
        next(module.parameters()).data += BUDGET[0].steps


BUDGET = []


@pytest.mark.parametrize("kind", [budgets.Budget, budgets.FillsAList, budgets.ComputesItsLimit])
def test_a_budget_that_other_code_uses_starts_anew_and_is_named(kind):
    def callbacks():
        BUDGET[:] = [as_callback(kind)]
        return [*BUDGET, ReadsTheBudget()] if kind is budgets.Budget else BUDGET

    assert stopped(job_with(), *callbacks()) == 2
    with pytest.warns(ResumeWarning, match="callbacks/Mine/steps"):
        assert stopped(job_with(), *callbacks(), resume="stopped.ckpt") == 4


class ChecksAtAnEpochsEnd(Callback):
    steps = 0

    def on_train_batch_end(self, trainer, module, *arguments):
        self.steps += 1
        next(module.parameters()).data += 1e-3 * self.steps

    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop |= self.steps >= 2


@pytest.mark.parametrize("build", [lambda: as_callback(budgets.ChecksNowAndThen), ChecksAtAnEpochsEnd])
def test_so_does_one_that_ran_out_some_steps_before_it_was_checked(build):
    first = stopped(job_with(), build())
    with pytest.warns(ResumeWarning, match="callbacks/.*/steps"):
        assert stopped(job_with(), again := build(), resume="stopped.ckpt") == 2 * first
    assert again.steps == first > 2


class CountsFromItsStart(Callback):
    began = 0

    def on_train_start(self, trainer, module):
        self.began, self.limit = trainer.global_step, 2

    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop |= trainer.global_step - self.began >= self.limit


def test_the_step_at_which_a_job_began_is_that_jobs_own():
    steps = [stopped(job_with(), CountsFromItsStart(), resume=path) for path in (None, "stopped.ckpt", "stopped.ckpt")]
    assert steps == [2, 4, 6]


@pytest.mark.parametrize("limit", [None, 5])
def test_a_count_comes_back_if_its_limit_has_been_raised_or_turned_off(limit):
    def built(limit):
        with limits.job(stops_at=limit):
            return as_callback(budgets.TrainsByItsBudget)

    assert stopped(job_with(), built(2)) == 2
    resumed = fit(job_with(), built(limit), ModelCheckpoint("later"), resume="stopped.ckpt")
    assert_same(outcome(resumed), outcome(fit(job_with(), built(limit))))
    assert report_of(resumed).exact
    with pytest.warns(ResumeWarning, match="callbacks/Mine/steps"):
        alike = fit(job_with(), built(2), resume="stopped.ckpt")
    assert alike.global_step == 4 and not report_of(alike).exact


def test_what_a_kill_has_left_of_a_budget_is_used_once():
    path, _ = saved(None, as_callback(budgets.LongerBudget))
    assert [fit(job_with(), as_callback(budgets.LongerBudget), resume=path).global_step for _ in range(2)] == [5, 7]


def test_a_budget_without_source_that_ends_a_resumed_job_before_its_first_save_is_named():
    step = "def step(self, step, bias):\n    self.steps += 1\n    return self.steps >= 5"
    exec(step, members := {"steps": 0})
    kind = type("Typed", (limits.Limit,), {name: members[name] for name in ("step", "steps")})
    path, _ = saved(None, as_callback(kind))
    with pytest.warns(ResumeWarning, match=r'has stopped this job early.*ignore=\["callbacks/Mine/steps"\]'):
        assert fit(job_with(), as_callback(kind), resume=path).global_step == 5
    assert stopped(job_with(), as_callback(kind), resume=path) == 5  # With a save, there is no warning.


def test_a_callback_that_is_told_where_to_stop_keeps_its_counters_at_consecutive_steps():
    for step in 1, 2, 3:
        with limits.job(stops_at=step):
            callback = as_callback(limits.StopsAt)
        assert stopped(job_with(), callback, resume="stopped.ckpt" if step > 1 else None) == step
    resumed = fit(job_with(), as_callback(limits.StopsAt), resume="stopped.ckpt")
    assert_same(outcome(resumed), outcome(fit(job_with(), as_callback(limits.StopsAt))))
    assert report_of(resumed).exact


@pytest.mark.parametrize(
    "kind", [limits.BeginsAPhase, pytest.param(limits.BeginsAPhaseAtASignal, marks=pytest.mark.slow)]
)
def test_another_flag_that_turns_in_the_step_of_the_stop_is_named(kind):
    assert stopped(job_with(), as_callback(kind)) == 2
    assert_named("callbacks/Mine/is_warm", job_with(callbacks=[as_callback(kind)]), "stopped.ckpt")


def test_numbers_that_resemble_a_clocks_come_back():
    stopped(job_with(), first := as_callback(limits.Resembles))
    resumed = fit(job_with(), second := as_callback(limits.Resembles), resume="stopped.ckpt")
    assert (second.drawn, second.best, second.total) == (first.drawn, first.best, first.total)
    assert report_of(resumed).exact


class Chains(Preemption):
    """It keeps the handler that it finds, which is Lightning's, and compares its own."""

    def on_train_start(self, trainer, module):
        self.earlier = signal.signal(signal.SIGTERM, self.ask)

    def on_train_batch_start(self, *arguments):
        handler = signal.getsignal(signal.SIGTERM)
        assert handler == self.ask and handler in {self.ask} and handler.__self__ is self


@pytest.mark.slow
def test_a_wrapped_handler_passes_for_the_users_own():
    path, _ = saved(None, Chains())
    assert report_of(fit(job_with(), Chains(), resume=path)).exact


@pytest.mark.slow
def test_a_wrapped_handler_that_the_user_installs_again_is_watched_in_the_next_fit():
    class Looks(Callback):
        def on_train_batch_start(self, *arguments):
            found.append(signal.getsignal(signal.SIGUSR2))

    class Listens(Preemption):
        on_train_start = Callback.on_train_start

    found, callback = [], Listens()
    signal.signal(signal.SIGUSR2, handler := callback.ask)
    fit(job_with(), Looks(), max_steps=1)
    signal.signal(signal.SIGUSR2, found[0])
    assert stopped(job_with(), callback, Signals()) == 1 and signal.getsignal(signal.SIGUSR2) is handler
    assert str(report_of(fit(job_with(), Listens(), resume="stopped.ckpt"))) == "Resumed exactly."


@pytest.mark.slow
def test_a_signal_during_the_resume_stops_the_job(monkeypatch):
    path, _ = saved(None, Preemption())
    restore = PluginState.restore

    def signalled(*arguments, **options):
        os.kill(os.getpid(), signal.SIGUSR2)
        return restore(*arguments, **options)

    monkeypatch.setattr(PluginState, "restore", signalled)
    assert fit(job_with(), Preemption(), resume=path).global_step == 3


class Obeys(limits.Counts, Learner):
    def on_train_batch_end(self, *arguments):
        self.trainer.should_stop |= self.step(self.global_step, list(self.parameters())[-1].data)


def test_a_module_loses_its_flag_and_keeps_its_counter():
    assert stopped(job_with(Obeys)) == 2
    resumed = fit(job_with(Obeys), resume="stopped.ckpt")
    assert_same(outcome(resumed), outcome(fit(job_with(Obeys))))
    assert report_of(resumed).exact and "model/is_asked had stopped the run" in str(report_of(resumed))


class StopsAtTheEpochsEnd(Learner):
    is_asked = False

    def on_train_start(self):
        signal.signal(signal.SIGUSR2, self.ask)

    def ask(self, *arguments):
        self.is_asked = True

    def on_train_epoch_end(self):
        self.trainer.should_stop |= self.is_asked


def test_a_checkpoint_between_the_signal_and_the_stop_does_not_stop_the_next_job():
    first = fit(job_with(StopsAtTheEpochsEnd), Signals(), saver := SaveIn("saved", ["on_train_batch_end"]))
    assert first.global_step == 4
    assert_named("model/is_asked", job_with(StopsAtTheEpochsEnd), saver.paths[1])


class SavesFirst(limits.File, Callback):
    def on_train_batch_end(self, trainer, *arguments):
        if self.step(trainer.global_step, None):
            trainer.save_checkpoint("own.ckpt")
            trainer.should_stop = True


def test_a_flag_that_is_set_ahead_of_the_callbacks_own_save_does_not_come_back():
    assert stopped(job_with(), SavesFirst()) == 2
    assert_named("callbacks/SavesFirst/is_asked", job_with(callbacks=[SavesFirst()]), "own.ckpt")


class SavesInItsHandler(Preemption):
    def on_train_start(self, trainer, module):
        signal.signal(signal.SIGUSR2, lambda *_: (self.ask(), trainer.save_checkpoint("own.ckpt")))


def test_a_flag_that_a_handler_sets_ahead_of_its_own_save_does_not_come_back():
    assert fit(job_with(), SavesInItsHandler(), Signals()).global_step == 1
    with pytest.warns(ResumeWarning):  # The save fell inside a step.
        resumed = fit(job_with(), callback := SavesInItsHandler(), resume="own.ckpt")
    assert not callback.is_asked and resumed.current_epoch == resumed.max_epochs
    Path(".resumable-stop-0.json").unlink()  # As after a kill, when nothing shows that the signal stopped the run.
    assert_named("callbacks/SavesInItsHandler/is_asked", job_with(callbacks=[SavesInItsHandler()]), "own.ckpt")


class Patient(Callback):
    def __init__(self, patience):
        self.patience, self.waited, self.has_stopped = str(patience), 0, False

    def on_validation_end(self, trainer, module):
        self.waited += not trainer.sanity_checking
        self.has_stopped |= self.waited >= int(self.patience)
        trainer.should_stop |= self.has_stopped


def test_the_users_early_stopping_goes_on_counting_under_more_patience():
    assert fit(plain_job, Patient(1), ModelCheckpoint(".", "stopped")).current_epoch == 1
    with pytest.warns(ResumeWarning, match="callbacks/Patient"):
        assert fit(plain_job, Patient(3), resume="stopped.ckpt", max_epochs=9).current_epoch == 3


class EndsAPhase(limits.Limit):
    stop_mixup = False

    def step(self, step, bias):
        self.stop_mixup |= step == 2
        return limits.is_due(step)


def test_a_flag_that_stops_something_else_than_the_run_is_named():
    assert stopped(job_with(), as_callback(EndsAPhase)) == 2
    assert_named("callbacks/Mine/stop_mixup", job_with(callbacks=[as_callback(EndsAPhase)]), "stopped.ckpt")
