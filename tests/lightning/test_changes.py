"""State follows names, and what does not fit is refused."""

import logging
import os
import pickle
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from resumable import CorruptError, MismatchError, UnsupportedError
from resumable.lightning import Resumable

from ..support import Net, assert_same, kinds
from .jobs import QUIET, Learner, Noisy, fit, ours, outcome, report_of
from .stops import assert_named, job_with, saved, swapped


def test_moments_follow_swapped_layers():
    path, expected = saved()
    resumed = fit(job_with(swapped), resume=path, start=1)
    assert report_of(resumed).exact
    assert_same(outcome(resumed), expected)


def test_a_rename_is_asked_for_and_applies_once():
    path, expected = saved()
    renamed = job_with(lambda: Learner(Net(second="body")))
    with pytest.raises(MismatchError, match="rename"):
        fit(renamed, resume=path)
    callback = partial(ours, rename={"net.fc2": "net.body"})
    later, _ = saved(renamed, folder="later", resume=path, resumable=callback)
    resumed = fit(renamed, resume=later, resumable=callback, start=1)
    assert report_of(resumed).exact and not report_of(resumed).changes
    assert_same(outcome(resumed)["moments"]["net.body.weight"], expected["moments"]["net.fc2.weight"])


def test_a_skip_applies_once():
    path, _ = saved()
    callback = partial(ours, skip=["net.head.*"])
    skipping = fit(job_with(), resume=path, resumable=callback, max_steps=2, start=1)
    torch.manual_seed(1)
    assert_same(skipping.lightning_module.net.head.weight, Net().head.weight)
    later, expected = saved(folder="later", resume=path, resumable=callback)
    assert_same(outcome(fit(job_with(), resume=later, resumable=callback, start=1)), expected)


def test_only_leaves_the_other_weights_alone():
    path, _ = saved()
    resumed = fit(job_with(), resume=path, resumable=partial(ours, only=["net.fc1.*"]), max_steps=2, start=1)
    torch.manual_seed(1)
    assert_same(resumed.lightning_module.net.head.weight, Net().head.weight)


def test_a_head_is_resized():
    path, _ = saved()
    wider = job_with(lambda: Learner(Net(classes=5)))
    resumed = fit(wider, resume=path, resumable=partial(ours, resize=["net.head.*"]), max_steps=2)
    assert "resized" in kinds(report_of(resumed)) and not report_of(resumed).exact
    old = torch.load(path)["state_dict"]["net.head.weight"]
    assert_same(resumed.lightning_module.net.head.weight.detach()[:3], old)


def test_weights_that_fit_are_put_back_if_the_optimizer_does_not():
    path, _ = saved()
    module = Learner()
    module.configure_optimizers = lambda: torch.optim.RMSprop(module.parameters())
    before = {name: value.clone() for name, value in module.state_dict().items()}
    with pytest.raises(MismatchError, match="optimizer"):
        fit(job_with(lambda: module), resume=path)
    assert_same(dict(module.state_dict()), before)


def test_an_unfitting_checkpoint_changes_nothing_and_is_not_saved_over():
    path, _ = saved()
    os.replace(path, "on_exception.ckpt")
    before, module = torch.load("on_exception.ckpt"), Learner(Net(classes=5))
    weights = {name: value.clone() for name, value in module.state_dict().items()}
    with pytest.raises(MismatchError, match="resize"):
        fit(job_with(lambda: module), OnExceptionCheckpoint("."), resume="on_exception.ckpt")
    assert_same(dict(module.state_dict()), weights)
    assert_same(torch.load("on_exception.ckpt"), before)


@pytest.mark.parametrize("damage", ["flipped bit", "cut short"])
def test_damage_to_lightnings_own_file_is_noticed(damage):
    path = Path(saved()[0])
    data = bytearray(path.read_bytes())
    weight = data.index(torch.load(path)["state_dict"]["net.fc1.weight"].numpy().tobytes())
    data[weight] ^= 1
    path.write_bytes(data if damage == "flipped bit" else data[:weight])
    with pytest.raises(CorruptError):
        fit(job_with(), resume=path)


class Witness(Callback):
    def on_fit_start(self, trainer, module):
        self.weight = module.net.fc1.weight.detach().clone()


def test_hooks_before_training_see_the_loaded_weights():
    path, _ = saved()
    fit(job_with(), witness := Witness(), resume=path, start=1)
    assert_same(witness.weight, torch.load(path)["state_dict"]["net.fc1.weight"])


def test_the_report_is_logged_once(caplog):
    path, _ = saved()
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name):
            assert not report_of(fit(job_with())).found
            fit(job_with(), resume=path)
    finally:
        logger.removeHandler(caplog.handler)
    assert len({id(record) for record in caplog.records if record.message.startswith("Resumed exactly")}) == 1


class FrozenBase(Learner):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(6, 50_000).requires_grad_(False), nn.AdaptiveAvgPool1d(6), Net()))
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.0.weight"]


def test_weights_that_a_hook_leaves_out_are_not_stored():
    path, expected = saved(job_with(FrozenBase))
    assert os.path.getsize(path) < 6 * 50_000 * 4
    assert_same(outcome(assert_named("net.0.weight", job_with(FrozenBase), path)), expected)


class Halve(Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["state_dict"] = {name: value / 2 for name, value in checkpoint["state_dict"].items()}


def test_weights_that_a_hook_replaces_are_not_trained_on():
    path, expected = saved(None, Halve())
    assert_same(outcome(fit(job_with(), resume=path, start=1)), expected)


class Tunable(Learner):
    lr, batch_size = 0.01, 2

    def train_dataloader(self):
        return DataLoader(Noisy(), batch_size=self.batch_size, shuffle=True)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def test_the_tuner_and_later_calls_work_as_ever():
    module, callback = Tunable(), Resumable()
    trainer = pl.Trainer(**QUIET, callbacks=[callback], max_epochs=1, limit_val_batches=0)
    weight = module.net.fc1.weight.detach().clone()
    Tuner(trainer).scale_batch_size(module, max_trials=1)
    Tuner(trainer).lr_find(module, num_training=3, update_attr=False)
    assert_same(module.net.fc1.weight.detach(), weight)
    trainer.fit(module)
    assert trainer.global_step == len(module.train_dataloader())
    assert not any(map(callable, vars(trainer.fit_loop).values()))
    assert pickle.loads(pickle.dumps(callback)).report is None


@pytest.mark.parametrize(
    "finder", [partial(LearningRateFinder, num_training_steps=14), partial(BatchSizeFinder, max_trials=1)]
)
@pytest.mark.sampled(2)
def test_a_resume_does_not_repeat_the_tuners_search(finder):
    def job():
        return Tunable(), {}, {"callbacks": [finder()], "limit_val_batches": 0}

    path, expected = saved(job, hook="on_train_epoch_end", index=0)
    later, result = saved(job, hook="on_train_epoch_end", index=0, folder="later", resume=path, start=1)
    assert torch.load(later)["epoch"] == 1
    assert_same(result, expected)


class LoadsItsOwnWay(DDPStrategy):
    lightning_restore_optimizer = False


@pytest.mark.parametrize("strategy", [FSDPStrategy, DeepSpeedStrategy, LoadsItsOwnWay])
def test_other_strategies_are_refused_by_name(strategy):
    trainer = pl.Trainer(**QUIET)
    trainer._accelerator_connector.strategy = object.__new__(strategy)  # They would ask for a GPU, or DeepSpeed.
    with pytest.raises(UnsupportedError, match=strategy.__name__):
        Resumable().setup(trainer, Learner(), "fit")


def test_bad_options_are_refused_at_once():
    with pytest.raises(TypeError, match="rename maps"):
        Resumable(rename=["fc2"])
    with pytest.raises(ValueError, match="dry_run"):
        Resumable(dry_run=True)
    with pytest.raises(ValueError, match="two Resumable"):
        fit(job_with(), Resumable())


def test_a_newer_checkpoint_is_refused():
    checkpoint = torch.load(saved()[0])
    checkpoint["resumable"]["lightning"] += 1
    torch.save(checkpoint, "newer.ckpt")
    with pytest.raises(UnsupportedError, match="Upgrade"):
        fit(job_with(), resume="newer.ckpt")
