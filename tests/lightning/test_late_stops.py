"""A stop that comes after the last save, and what else a stopping callback assigns."""

import enum
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from ..support import assert_same
from . import limits
from .jobs import Learner, fit, loader, outcome, report_of, validation
from .stops import job_with
from .test_stops import stopped

LAST = "saved/last.ckpt"


class Limited(Callback):
    """`limit` is the steps of one job. It keeps the step that it has reached where no checkpoint sees it."""

    def __init__(self, limit):
        self.limit = limit

    def on_train_batch_start(self, trainer, *arguments):
        Path("reached").write_text(str(trainer.global_step + 1))


class Counts(Limited):
    steps = 0

    def on_train_batch_end(self, trainer, *arguments):
        self.steps += 1
        if self.steps >= self.limit:
            trainer.should_stop = True


class Exits(Limited):
    steps = 0

    def on_train_batch_end(self, trainer, *arguments):
        self.steps += 1
        if self.steps >= self.limit:
            sys.exit(0)


class MarksItsStart(Limited):
    def on_train_start(self, trainer, module):
        self.start = trainer.global_step

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step - self.start >= self.limit:
            trainer.should_stop = True


def every(steps):
    return ModelCheckpoint("saved", "last", every_n_train_steps=steps, enable_version_counter=False)


def reached(*callbacks):
    with suppress(SystemExit):
        fit(job_with(), *callbacks, resume=LAST if Path(LAST).exists() else None, max_epochs=4)
    return int(Path("reached").read_text())


@pytest.mark.parametrize("kind", [Counts, Exits, MarksItsStart])
def test_each_job_gets_its_whole_budget_from_an_earlier_checkpoint(kind):
    assert [reached(kind(3), every(2)) for _ in range(3)] == [3, 5, 7]


def test_the_resume_names_the_budget_and_is_exact():
    reached(Counts(3), every(2))
    resumed = fit(job_with(), Counts(3), resume=LAST)
    assert_same(outcome(resumed)["weights"], outcome(fit(job_with(), Counts(5)))["weights"])
    assert report_of(resumed).exact and "callbacks/Counts/steps had stopped the run" in str(report_of(resumed))


def test_a_job_that_never_saves_tells_the_checkpoint_that_it_began_from():
    fit(job_with(), Counts(3), every(2), max_steps=2)
    assert [reached(Counts(3), every(100)) for _ in range(2)] == [3, 5]


def test_another_runs_stop_in_the_same_folder_is_not_taken_for_ones_own():
    reached(Counts(3), every(2))
    Path(LAST).unlink()
    with pytest.warns(UserWarning, match="exists and is not empty"):
        fit(job_with(), Counts(3), every(2), max_steps=2)
    assert reached(Counts(3)) == 3


class StopsAtTheEpochsEnd(Callback):
    pending = False

    def on_train_batch_end(self, trainer, *arguments):
        if limits.is_due(trainer.global_step):
            self.pending = True

    def on_train_epoch_end(self, trainer, module):
        if self.pending:
            trainer.should_stop = True


class Drains(Callback):
    phase = "running"

    def on_train_batch_end(self, trainer, *arguments):
        if self.phase == "running" and limits.is_due(trainer.global_step):
            self.phase = "draining"

    def on_train_epoch_end(self, trainer, module):
        if self.phase == "draining":
            trainer.should_stop = True


@pytest.mark.parametrize("kind", [StopsAtTheEpochsEnd, Drains])
def test_a_request_that_waited_beyond_the_last_save_does_not_stop_the_next_job(kind):
    with limits.job(stops_at=2):
        assert fit(job_with(), kind(), every(3)).current_epoch == 1
    resumed = fit(job_with(), kind(), resume=LAST)
    assert_same(outcome(resumed), outcome(fit(job_with(), kind())))
    assert report_of(resumed).exact


def test_a_damaged_note_of_the_stop_is_named_and_replaced():
    reached(Counts(3), every(2))
    os.truncate("saved/.resumable-stop-0.json", 20)
    told = str(report_of(fit(job_with(), Counts(3), resume=LAST)))
    assert told.startswith("Resumed, but an unknown callback had stopped the run") and "is damaged" in told
    resumed = fit(job_with(), Counts(3), resume=LAST)
    assert resumed.global_step == 5 and "is damaged" not in str(report_of(resumed))


class EndsTheEpochAtASignal(StopsAtTheEpochsEnd):
    def on_train_start(self, trainer, module):
        self.earlier = signal.signal(signal.SIGUSR2, lambda *_: setattr(self, "pending", True))

    def on_train_batch_end(self, trainer, *arguments):
        if limits.is_due(trainer.global_step):
            os.kill(os.getpid(), signal.SIGUSR2)

    def on_train_end(self, trainer, module):
        signal.signal(signal.SIGUSR2, self.earlier)


class GivesGrace(Callback):
    steps, stop_at = 0, None

    def on_train_batch_end(self, trainer, module, *arguments):
        self.steps += 1
        trainer.optimizers[0].param_groups[0]["lr"] = self.steps / 1000
        if self.stop_at is None and limits.is_due(trainer.global_step):
            self.stop_at = self.steps + 2
        if self.stop_at is not None and self.steps >= self.stop_at:
            trainer.should_stop = True


@pytest.mark.parametrize("kind", [EndsTheEpochAtASignal, GivesGrace])
def test_a_stop_that_was_under_way_at_the_last_save_leaves_the_resume_exact(kind):
    with limits.job(stops_at=2):
        assert fit(job_with(), kind(), every(3)).global_step < 6
    resumed = fit(job_with(), kind(), resume=LAST)
    assert_same(outcome(resumed), outcome(fit(job_with(), kind())))
    assert report_of(resumed).exact


class StopsAtTheNextBatch(StopsAtTheEpochsEnd):
    def on_train_batch_start(self, trainer, *arguments):
        if self.pending and trainer.global_step > 3:
            trainer.should_stop = True


class CountsDown(Callback):
    left = None

    def on_train_batch_end(self, trainer, *arguments):
        if self.left is None and limits.is_due(trainer.global_step):
            self.left = 3
        if self.left is not None:
            self.left -= 1
            trainer.should_stop |= self.left <= 0


class Mode(enum.Enum):
    RUN, DRAIN = range(2)


class HasAMode(Callback):
    mode = Mode.RUN

    def on_train_batch_end(self, trainer, *arguments):
        if limits.is_due(trainer.global_step):
            self.mode = Mode.DRAIN

    def on_train_epoch_end(self, trainer, module):
        if self.mode is Mode.DRAIN:
            trainer.should_stop = True


class NamesItsLastEpoch(Callback):
    last = None

    def on_train_batch_end(self, trainer, *arguments):
        if limits.is_due(trainer.global_step):
            self.last = trainer.current_epoch

    def on_train_epoch_end(self, trainer, module):
        if self.last is not None and trainer.current_epoch >= self.last:
            trainer.should_stop = True


class HasATimer(StopsAtTheEpochsEnd):
    def on_train_batch_end(self, trainer, *arguments):
        if limits.is_due(trainer.global_step):
            (timer := threading.Timer(0, self.expire)).start()
            timer.join()

    def expire(self):
        self.pending = True


def resumed_without_the_note(kind):
    """As after a kill ahead of the stop, or a copy of the checkpoint alone."""
    with limits.job(stops_at=2):
        assert fit(job_with(), kind(), every(3)).global_step < 6
    for note in Path("saved").glob(".resumable-stop-*"):
        note.unlink()
    return fit(job_with(), kind(), resume=LAST)


@pytest.mark.parametrize(
    "kind",
    [StopsAtTheEpochsEnd, Drains, StopsAtTheNextBatch, GivesGrace, CountsDown, HasAMode, NamesItsLastEpoch, HasATimer],
)
@pytest.mark.sampled(2)
def test_the_checkpoint_itself_leaves_a_request_that_is_waiting(kind):
    resumed = resumed_without_the_note(kind)
    assert_same(outcome(resumed), outcome(fit(job_with(), kind())))
    assert report_of(resumed).exact and f"Resumed, but callbacks/{kind.__name__}/" in str(report_of(resumed))


class CoolsDown(StopsAtTheEpochsEnd):
    def on_train_batch_start(self, trainer, *arguments):
        if self.pending:
            trainer.optimizers[0].param_groups[0]["lr"] /= 2


def test_one_that_steers_more_than_the_stop_is_left_too_and_not_called_exact():
    with pytest.warns(UserWarning, match="was asking for a stop"):
        resumed = resumed_without_the_note(CoolsDown)
    assert str(report_of(resumed)).startswith("Resumed, but not exactly: callbacks/CoolsDown/pending had stopped")
    assert resumed.global_step == fit(job_with(), CoolsDown()).global_step


class Stops(Callback):
    def on_train_batch_end(self, trainer, *arguments):
        if limits.is_due(trainer.global_step):
            trainer.should_stop = True


def test_a_pause_that_waits_for_min_epochs_does_not_end_the_next_job():
    with limits.job(stops_at=2):
        assert fit(job_with(), Stops(), every(3), min_epochs=1).current_epoch == 1
    assert_same(outcome(fit(job_with(), Stops(), resume=LAST, min_epochs=1)), outcome(fit(job_with(), Stops())))


class StopsOnceWarm(Callback):
    is_warm, phase = False, "cold"

    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step == int(os.environ.get("WARM_UP", 2)):
            self.is_warm, self.phase = True, "running"
        if limits.is_due(trainer.global_step):
            self.phase = "draining"
        if self.phase != "draining":
            return
        if self.is_warm:
            trainer.should_stop = True


def test_a_flag_that_the_runs_own_progress_has_set_comes_back_in_silence():
    fit(job_with(), StopsOnceWarm(), every(3), max_steps=4)
    resumed = fit(job_with(), callback := StopsOnceWarm(), resume=LAST)
    assert str(report_of(resumed)).startswith("Resumed exactly.") and (callback.is_warm, callback.phase) == (
        True,
        "running",
    )


class Validates(Learner):
    is_leaving, validations = False, 0

    def on_validation_end(self):
        self.validations += not self.is_leaving


class SkipsValidation(Callback):
    def on_train_batch_end(self, trainer, module, *arguments):
        if limits.is_due(trainer.global_step):
            trainer.should_stop = True
            trainer.limit_val_batches = 0
            module.is_leaving = True


class SkipsValidationAtASignal(Callback):
    def on_train_start(self, trainer, module):
        def leave(*arguments):
            trainer.should_stop, trainer.limit_val_batches = True, 0

        self.earlier = signal.signal(signal.SIGUSR2, leave)

    def on_train_batch_end(self, trainer, *arguments):
        if limits.is_due(trainer.global_step):
            os.kill(os.getpid(), signal.SIGUSR2)

    def on_train_end(self, trainer, module):
        signal.signal(signal.SIGUSR2, self.earlier)


@pytest.mark.parametrize("kind", [SkipsValidation, SkipsValidationAtASignal])
def test_what_is_assigned_only_for_the_stop_does_not_come_back(kind):
    def job():
        return Validates(), {"train_dataloaders": loader(), "val_dataloaders": validation()}, {}

    assert stopped(job, kind()) == 2
    resumed, unbroken = fit(job, kind(), resume="stopped.ckpt"), fit(job, kind())
    assert_same(outcome(resumed), outcome(unbroken))
    assert resumed.lightning_module.validations == unbroken.lightning_module.validations >= 2
    assert report_of(resumed).exact
