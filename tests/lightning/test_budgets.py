"""Budgets that another object counts, or that are checked in other ways than by a comparison after each step."""

import pytest
import torch
from lightning.pytorch import Callback

from resumable import ResumeWarning

from .jobs import Learner, fit, loader, plain_job, report_of
from .stops import job_with
from .test_stops import stopped


class Counts(Learner):
    seen = 0

    def on_train_batch_start(self, *arguments):
        self.seen += 1


class WarmsUp(Counts):
    def on_before_backward(self, loss):
        next(self.parameters()).data += 1e-3 * self.seen


class AsksTheModule(Callback):
    def on_train_batch_end(self, trainer, pl_module, *arguments):
        trainer.should_stop |= pl_module.seen >= 2


def test_a_budget_that_the_module_counts_is_whole_in_each_job():
    assert stopped(job_with(Counts), AsksTheModule()) == 2
    resumed = fit(job_with(Counts), AsksTheModule(), resume="stopped.ckpt")
    assert resumed.global_step == 4 and report_of(resumed).exact
    assert fit(job_with(Counts), resume="stopped.ckpt").lightning_module.seen == 8  # Without its limit it comes back.


def test_it_is_named_if_the_module_trains_by_it():
    assert stopped(job_with(WarmsUp), AsksTheModule()) == 2
    with pytest.warns(ResumeWarning, match="model/seen"):
        assert stopped(job_with(WarmsUp), AsksTheModule(), resume="stopped.ckpt") == 4


class CountsBadSteps(Learner):
    seen = 0

    def on_train_batch_end(self, outputs, *arguments):
        self.seen += bool(outputs["loss"] > -1)


def test_patience_that_the_module_counts_comes_back():
    stopped(job_with(CountsBadSteps), AsksTheModule())
    with pytest.warns(ResumeWarning, match="for its metrics"):
        resumed = fit(job_with(CountsBadSteps), AsksTheModule(), resume="stopped.ckpt")
    assert resumed.lightning_module.seen == resumed.global_step


def halt(trainer):
    trainer.should_stop = True


class CallsAFunction(Callback):
    steps = 0

    def on_train_batch_end(self, trainer, *arguments):
        self.steps += 1
        if self.steps >= 2:
            halt(trainer)


def test_a_function_may_ask_for_the_stop():
    assert stopped(job_with(), CallsAFunction()) == 2
    resumed = fit(job_with(), CallsAFunction(), resume="stopped.ckpt")
    assert resumed.global_step == 4 and report_of(resumed).exact


def test_a_budget_that_a_schedules_function_reads_is_named():
    def job_and_callback():
        callback = CallsAFunction()

        class Scheduled(Learner):
            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), 0.1)
                return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, rate)]

        def rate(_):
            return 1 / (1 + callback.steps)

        return job_with(Scheduled), callback

    assert stopped(*job_and_callback()) == 2
    with pytest.warns(ResumeWarning) as caught:
        assert stopped(*job_and_callback(), resume="stopped.ckpt") == 4
    assert any("callbacks/CallsAFunction/steps" in str(warning.message) for warning in caught)


class CountsSamples(Callback):
    steps = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.steps += 1
        next(module.parameters()).data += 1e-3 * self.steps
        trainer.should_stop |= self.steps * 100 * trainer.world_size >= 200


def test_a_count_that_alone_decides_the_stop_is_a_budget_however_it_is_compared():
    assert stopped(job_with(), CountsSamples()) == 2
    with pytest.warns(ResumeWarning, match="callbacks/CountsSamples/steps"):
        assert stopped(job_with(), CountsSamples(), resume="stopped.ckpt") == 4


class AlsoWatchesTheLoss(Callback):
    steps = bad_steps = 0

    def on_train_batch_end(self, trainer, module, outputs, *arguments):
        self.steps += 1
        self.bad_steps += bool(outputs["loss"] > -1)
        trainer.should_stop |= self.steps >= 2 or self.bad_steps >= 100


def test_a_callback_that_also_watches_the_loss_keeps_its_patience_and_gets_its_budget():
    assert stopped(job_with(), AlsoWatchesTheLoss()) == 2
    resumed = fit(job_with(), again := AlsoWatchesTheLoss(), resume="stopped.ckpt")
    assert resumed.global_step == again.bad_steps == 4 and report_of(resumed).exact


class SumsItsOutputs(Callback):
    tokens = 0

    def on_train_batch_end(self, trainer, module, outputs, *arguments):
        self.tokens += 8 * outputs["loss"].numel()
        trainer.should_stop |= self.tokens >= 16


def test_a_sum_over_the_outputs_is_no_patience():
    assert stopped(job_with(), SumsItsOutputs()) == 2
    with pytest.warns(ResumeWarning, match="callbacks/SumsItsOutputs"):
        assert stopped(job_with(), SumsItsOutputs(), resume="stopped.ckpt") == 4


class ClipsByItsBudget(CallsAFunction):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 1 + self.steps)
        print(norm)


class IsReadyFirst(Callback):
    steps, is_ready = 0, False

    def on_train_batch_end(self, trainer, module, *arguments):
        self.steps += 1
        if self.steps >= 1:
            self.is_ready = True
            next(module.parameters()).data += 1e-3
        trainer.should_stop |= self.is_ready and self.steps >= 2


@pytest.mark.parametrize("kind", [ClipsByItsBudget, IsReadyFirst])
def test_a_budget_that_steers_a_call_or_a_phase_is_named(kind):
    assert stopped(job_with(), kind()) == 2
    with pytest.warns(ResumeWarning, match=f"callbacks/{kind.__name__}/steps"):
        assert stopped(job_with(), kind(), resume="stopped.ckpt") == 4


class ChecksAfterValidation(Callback):
    steps = 0

    def on_train_batch_end(self, *arguments):
        self.steps += 1

    def on_validation_end(self, trainer, module):
        trainer.should_stop |= not getattr(trainer, "sanity_checking", False) and self.steps >= 2


class AsksTheModuleAfterValidation(Callback):
    def on_validation_end(self, trainer, pl_module):
        trainer.should_stop |= pl_module.seen >= 2


def test_a_budget_that_is_checked_after_validation_is_no_early_stopping():
    first = stopped(plain_job, ChecksAfterValidation())
    resumed = fit(plain_job, again := ChecksAfterValidation(), resume="stopped.ckpt")
    assert again.steps == resumed.global_step - first > 0 and report_of(resumed).exact


def test_another_objects_count_may_be_either_so_it_starts_anew_and_is_named():
    def job():
        return Counts(), {"train_dataloaders": loader(), "val_dataloaders": loader()}, {}

    first = stopped(job, AsksTheModuleAfterValidation())
    with pytest.warns(ResumeWarning, match="callbacks/AsksTheModule"):
        resumed = fit(job, AsksTheModuleAfterValidation(), resume="stopped.ckpt")
    assert resumed.lightning_module.seen == resumed.global_step - first > 0
