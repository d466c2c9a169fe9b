"""Flags that turn around a stop, in a callback or in the module that it obeys."""

import json
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from ..support import assert_same
from . import limits
from .jobs import Learner, fit, outcome, plain_job, report_of
from .stops import assert_named, job_with
from .test_stops import stopped


def assert_is_a_pause(job, kind):
    assert stopped(job, kind()) == 2
    resumed = fit(job, callback := kind(), resume="stopped.ckpt")
    assert_same(outcome(resumed), outcome(fit(job, kind())))
    assert report_of(resumed).exact
    return callback


class Records(Callback):
    triggered = False

    def on_train_batch_end(self, trainer, *arguments):
        if limits.is_due(trainer.global_step):
            self.triggered = True
            trainer.should_stop = True


class RecordsInAMethod(Callback):
    triggered = False

    def end(self, trainer):
        self.triggered = True
        trainer.should_stop = True

    def on_train_batch_end(self, trainer, *arguments):
        if limits.is_due(trainer.global_step):
            self.end(trainer)


@pytest.mark.parametrize("kind", [Records, RecordsInAMethod])
def test_a_flag_that_only_records_the_stop_starts_anew(kind):
    assert not assert_is_a_pause(job_with(), kind).triggered


class Notices(Learner):
    is_over = False

    def on_train_batch_start(self, *arguments):
        if limits.is_due(self.global_step + 1):
            self.is_over = True


class Diverges(Learner):
    is_over = False

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        if loss > -1 and limits.is_due(self.global_step + 1):
            self.is_over = True
        return loss


class Obeys(Callback):
    def on_train_batch_end(self, trainer, pl_module, *arguments):
        if pl_module.is_over:
            trainer.should_stop = True


class ObeysByAnotherName(Callback):
    def on_train_batch_end(self, trainer, learner, *arguments):
        trainer.should_stop |= learner.is_over


class ObeysThroughTheTrainer(Callback):
    def on_train_batch_end(self, trainer, *arguments):
        if trainer.lightning_module.is_over:
            trainer.should_stop = True


@pytest.mark.parametrize("kind", [Obeys, ObeysByAnotherName, ObeysThroughTheTrainer])
def test_a_request_in_the_module_does_not_stop_the_next_job(kind):
    assert_is_a_pause(job_with(Notices), kind)


def test_a_request_that_the_module_takes_from_its_loss_is_early_stopping():
    assert stopped(job_with(Diverges), Obeys()) == 2
    assert_named("for its metrics", job_with(Diverges, callbacks=[Obeys()]), "stopped.ckpt")


class WritesALog(Callback):
    steps = 0

    def __init__(self):
        self.limit = 2

    def on_train_batch_end(self, trainer, *arguments):
        self.steps += 1
        with Path("steps.jsonl").open("a") as log:
            log.write(json.dumps({"steps": self.steps}))
        if self.steps >= self.limit:
            trainer.should_stop = True


def test_a_budget_that_is_written_to_a_log_starts_anew():
    assert stopped(job_with(), WritesALog()) == 2
    resumed = fit(job_with(), WritesALog(), resume="stopped.ckpt")
    assert resumed.global_step == 4 and report_of(resumed).exact


class WatchesAFile(Callback):
    def on_validation_end(self, trainer, module):
        if trainer.sanity_checking:
            return
        if trainer.strategy.reduce_boolean_decision(Path("STOP").exists(), all=False):
            trainer.should_stop = True


def test_a_stop_file_that_the_ranks_agree_on_is_a_pause():
    Path("STOP").touch()
    stopped(plain_job, WatchesAFile())
    Path("STOP").unlink()
    resumed = fit(plain_job, WatchesAFile(), resume="stopped.ckpt")
    assert_same(outcome(resumed), outcome(fit(plain_job)))
    assert report_of(resumed).exact


class StopsOnlyWhenWarm(Callback):
    is_warm = False

    def on_train_batch_end(self, trainer, module, *arguments):
        if trainer.global_step == 1:
            self.is_warm = True
        if self.is_warm:
            next(module.parameters()).data += 1e-3
        if limits.is_due(trainer.global_step):  # noqa: SIM102
            if self.is_warm:
                trainer.should_stop = True


def test_a_phase_that_the_stop_waits_for_is_not_reset_in_silence():
    assert stopped(job_with(), StopsOnlyWhenWarm()) == 2
    assert_named("is_warm", job_with(callbacks=[StopsOnlyWhenWarm()]), "stopped.ckpt")
