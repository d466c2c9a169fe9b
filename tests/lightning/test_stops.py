"""A run that the user's own callback has stopped."""

import os
import signal
import time

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from resumable import ResumeWarning

from ..support import assert_same
from .jobs import fit, outcome, plain_job, report_of
from .stops import job_with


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


def test_a_signal_stops_only_the_job_that_got_it(request):
    before = signal.getsignal(signal.SIGUSR2)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR2, before))
    assert fit(job_with(), Preemption(), Signals(), ModelCheckpoint(".", "stopped")).global_step == 1
    resumed = fit(job_with(), Preemption(), resume="stopped.ckpt")
    assert resumed.current_epoch == 2 and str(report_of(resumed)) == "Resumed exactly."


class GoodEnough(Callback):
    def on_validation_end(self, trainer, module):
        trainer.should_stop |= not trainer.sanity_checking and bool(trainer.callback_metrics["val_loss"] < 100)


def test_going_on_after_the_users_early_stopping_is_not_exact():
    assert fit(plain_job, GoodEnough(), ModelCheckpoint(".", "stopped")).current_epoch == 1
    with pytest.warns(ResumeWarning, match="callbacks/GoodEnough"):
        report = report_of(fit(plain_job, GoodEnough(), resume="stopped.ckpt"))
    assert not report.exact and "callbacks/GoodEnough had stopped the run" in str(report).split("\n")[0]
