"""What cannot be exact is named."""

import logging
import os
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumeWarning

from ..support import assert_same
from .jobs import EPOCH, QUIET, Hooked, Learner, Noisy, Opaque, SaveIn, Stream, fit, outcome, plain_job
from .stops import assert_named, job_with, saved


class Batches:
    def __iter__(self):
        return iter(torch.randn(EPOCH, 4, 6))

    def __len__(self):
        return EPOCH


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class TakesIterator(Learner):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class NewRate(Learner):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["eps"] = 0.5


class NewOptimizer(Learner):
    """The schedulers stay with the first one."""

    def on_train_epoch_start(self):
        self.trainer.optimizers = [torch.optim.AdamW(self.parameters())]


INEXACT = {
    "on an optimizer that is not in use saved": job_with(NewOptimizer),
    "A Batches is no DataLoader": job_with(train=Batches),
    "OwnIteration iterates in its own way": job_with(train=lambda: OwnIteration(Noisy(), batch_size=4)),
    "fetched a batch early": job_with(train=lambda: StatefulDataLoader(Stream(), batch_size=4)),
    "dataloader_iter": job_with(TakesIterator),
    "optimizer: was changed in the checkpoint": job_with(NewRate),
}


@pytest.mark.parametrize("cause", INEXACT)
@pytest.mark.sampled(2)
def test_what_cannot_be_exact_is_named(cause):
    assert_named(cause, INEXACT[cause], saved(INEXACT[cause])[0])


class Unseeded(Stream):
    def __iter__(self):
        return iter(
            torch.randn(4 * EPOCH, 6, generator=torch.Generator().manual_seed(int.from_bytes(os.urandom(7), "big")))
        )


def test_data_that_does_not_repeat_is_named():
    job = job_with(train=lambda: DataLoader(Unseeded(), batch_size=4))
    assert_named("does not serve the data that it served", job, saved(job)[0])


def test_a_hooks_edit_takes_effect():
    resumed = assert_named("was changed", job_with(NewRate), saved()[0])
    assert resumed.optimizers[0].param_groups[0]["eps"] == 0.5


def remove_counters(checkpoint):
    del checkpoint["loops"]


def reset_counters(checkpoint):
    checkpoint["loops"]["fit_loop"] = Trainer(**QUIET).fit_loop.state_dict()


@pytest.mark.parametrize("edit", [remove_counters, reset_counters])
def test_edited_counters_take_effect(edit):
    checkpoint = torch.load(saved(index=EPOCH + 1)[0])
    edit(checkpoint)
    torch.save(checkpoint, "edited.ckpt")
    saver = SaveIn("later", ["on_train_epoch_end"])
    resumed = assert_named("its counters were changed", job_with(callbacks=[saver]), "edited.ckpt")
    assert len(resumed.lightning_module.batches) == torch.load(saver.paths[-1])["global_step"] == 2 * EPOCH


def test_a_changed_setting_is_named():
    assert_named("accumulate_grad_batches: 1 saved, 2 here", job_with(accumulate_grad_batches=2), saved()[0])


def test_a_save_during_validation_is_named():
    path, expected = saved(plain_job, hook="on_validation_batch_end", index=0)
    assert_same(outcome(assert_named("during validation", plain_job, path, start=1)), expected)


def test_an_epoch_end_that_a_stop_has_added_is_named():
    fit(job_with(Hooked), ModelCheckpoint(".", "stopped"), max_steps=2)
    assert_named("on_train_epoch_end: ran once more", job_with(Hooked), "stopped.ckpt")


@pytest.mark.parametrize(
    ("rule", "epochs"),
    [({"min_delta": 100, "patience": 1}, 2), ({"stopping_threshold": 1e9}, 1), ({"divergence_threshold": -1}, 1)],
)
def test_going_on_after_early_stopping_is_named(rule, epochs):
    def job():
        module, data, _ = plain_job()
        return module, data, {"callbacks": [EarlyStopping("val_loss", **rule)]}

    assert fit(job, ModelCheckpoint(".", "stopped"), max_epochs=5).current_epoch == epochs
    assert_named("had ended this run", job, "stopped.ckpt")


def test_a_hook_that_lacks_its_arguments_is_named():
    def save(trainer, *arguments):
        if trainer.global_step == 2:
            trainer.save_checkpoint("early.ckpt")

    fit(job_with(Opaque), LambdaCallback(on_train_batch_end=save))
    assert_named("LightningModule: its on_train_batch_end had yet to run", job_with(Opaque), "early.ckpt")


class Fail(Callback):
    def __init__(self, hook):
        setattr(self, hook, self.fail)

    def fail(self, trainer, *arguments):
        if trainer.global_step == 2:
            raise ZeroDivisionError


@pytest.mark.parametrize("hook", ["on_before_backward", "on_train_batch_end"])
def test_a_save_on_an_exception_is_named(hook):
    with pytest.raises(ZeroDivisionError):
        fit(job_with(), Fail(hook), OnExceptionCheckpoint("."))
    assert_named("saved on a ZeroDivisionError", job_with(), "on_exception.ckpt")


class Experience(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return self.source()


class Plays(Learner):
    def act(self, state):
        return self.net(state).sum()

    def play(self):
        for _ in range(EPOCH):
            with torch.no_grad():
                batch = torch.randn(4, 6) + self.act(torch.randn(4, 6))
            yield batch

    def train_dataloader(self):
        return DataLoader(Experience(self.play), batch_size=None)


class ReadsItsWeights(Plays):
    def act(self, state):
        return self.net.fc1.weight.sum()  # No layer runs, so only the resume's first batch shows it.


@pytest.mark.parametrize("module", [pytest.param(Plays, marks=pytest.mark.slow), ReadsItsWeights])
def test_data_that_the_model_makes_is_not_logged_as_exact(module, caplog):
    def job():
        return module(), {}, {}

    with pytest.warns(ResumeWarning, match="makes the stream's data") if module is Plays else nullcontext():
        path, _ = saved(job)
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name), pytest.warns(ResumeWarning, match="stream"):
            fit(job, resume=path)
    finally:
        logger.removeHandler(caplog.handler)
    assert "Resumed, but not exactly" in caplog.text and "Resumed exactly" not in caplog.text
    assert module is ReadsItsWeights or "makes the stream's data" in caplog.text
