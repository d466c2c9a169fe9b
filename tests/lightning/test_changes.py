"""State follows names, and what cannot be exact is named."""

import logging
import os
import pickle
import warnings
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import CorruptError, MismatchError, ResumableState, ResumeWarning, UnsupportedError
from resumable.lightning import CheckpointIO, Resumable

from ..support import Net, assert_same, kinds
from .jobs import EPOCH, QUIET, Hooked, Learner, Noisy, SaveIn, Stream, fit, loader, outcome, plain_job, report_of


def job_with(module=Learner, train=loader, **settings):
    return lambda: (module(), {"train_dataloaders": train()}, dict(settings))


def saved(job=None, *callbacks, hook="on_train_batch_end", index=1, folder="saved", **settings):
    """The path of a checkpoint in mid-epoch, and the outcome of the run that went on after it."""
    saver = SaveIn(folder, [hook])
    expected = outcome(fit(job or job_with(), saver, *callbacks, **settings))
    return saver.paths[index], expected


def swapped():
    net = Net()
    net._modules = {name: net._modules[name] for name in reversed(net._modules)}
    return Learner(net)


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
    callback = partial(Resumable, rename={"net.fc2": "net.body"})
    later, _ = saved(renamed, folder="later", resume=path, resumable=callback)
    resumed = fit(renamed, resume=later, resumable=callback, start=1)
    assert report_of(resumed).exact and not report_of(resumed).changes
    assert_same(outcome(resumed)["moments"]["net.body.weight"], expected["moments"]["net.fc2.weight"])


def test_a_skip_applies_once():
    path, _ = saved()
    callback = partial(Resumable, skip=["net.head.*"])
    skipping = fit(job_with(), resume=path, resumable=callback, max_steps=2, start=1)
    torch.manual_seed(1)
    assert_same(skipping.lightning_module.net.head.weight, Net().head.weight)
    later, expected = saved(folder="later", resume=path, resumable=callback)
    assert_same(outcome(fit(job_with(), resume=later, resumable=callback, start=1)), expected)


def test_only_leaves_the_other_weights_alone():
    path, _ = saved()
    resumed = fit(job_with(), resume=path, resumable=partial(Resumable, only=["net.fc1.*"]), max_steps=2, start=1)
    torch.manual_seed(1)
    assert_same(resumed.lightning_module.net.head.weight, Net().head.weight)


def test_a_head_is_resized():
    path, _ = saved()
    wider = job_with(lambda: Learner(Net(classes=5)))
    resumed = fit(wider, resume=path, resumable=partial(Resumable, resize=["net.head.*"]), max_steps=2)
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


def test_stock_lightning_opens_the_checkpoint():
    path, _ = saved()
    weights = torch.load(path, weights_only=True)["state_dict"]
    assert_same(Learner.load_from_checkpoint(path).state_dict(), weights)
    assert fit(job_with(), resume=path, resumable=None).global_step == 2 * EPOCH
    state = ResumableState(Learner())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResumeWarning)
        state.load(path)
    assert_same(state.model.state_dict(), weights)


def wide():
    return Learner(nn.Sequential(nn.Linear(6, 400), nn.Linear(400, 400)))


def test_weights_and_moments_are_stored_once():
    ours, _ = saved(job_with(wide), max_steps=2)
    stock, _ = saved(job_with(wide), folder="stock", resumable=None, max_steps=2)
    assert os.path.getsize(ours) < 1.05 * os.path.getsize(stock)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end"])
def test_a_checkpoint_from_before_adoption(hook):
    path, _ = saved(hook=hook, index=0, resumable=None)
    before, saver = torch.load(path), SaveIn("later", ["on_train_batch_end"])
    with pytest.warns(ResumeWarning, match="saved without Resumable"):
        untrained = fit(job_with(), resume=path, max_steps=before["global_step"], start=1)
    assert_same(untrained.optimizers[0].state_dict(), before["optimizer_states"][0])
    assert_same(untrained.lightning_module.state_dict(), before["state_dict"])
    with pytest.warns(ResumeWarning):
        resumed = fit(job_with(), saver, resume=path, start=1)
    expected, report = outcome(resumed), report_of(resumed)
    assert not report.exact and {"rng", "loader"} <= {c.entry for c in report.changes if c.kind == "missing"}
    assert resumed.global_step == 2 * EPOCH
    assert_same(outcome(fit(job_with(), resume=saver.paths[0], start=2)), expected)


class Recorder(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)


@pytest.mark.parametrize("done", [1, EPOCH, EPOCH + 2])
def test_an_unshuffled_epoch_from_before_adoption_goes_on_where_it_was(done):
    job, whole, rest = job_with(train=lambda: DataLoader(Noisy(noise=0), batch_size=4)), Recorder(), Recorder()
    path, _ = saved(job, whole, index=done - 1, resumable=None)
    with pytest.warns(ResumeWarning):
        fit(job, rest, resume=path)
    assert_same(rest.batches, whole.batches[done:])


def test_moments_from_before_adoption_follow_swapped_layers():
    path, _ = saved(resumable=None)
    with pytest.warns(ResumeWarning):
        results = [outcome(fit(job_with(module), resume=path, max_steps=2)) for module in (Learner, swapped)]
    assert_same(results[0]["moments"], results[1]["moments"])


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


class Opaque(Hooked):
    def training_step(self, batch, index):
        return {"loss": super().training_step(batch, index), "other": object()}


class NewRate(Learner):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["eps"] = 0.5


INEXACT = {
    "A Batches is no DataLoader": job_with(train=Batches),
    "OwnIteration iterates in its own way": job_with(train=lambda: OwnIteration(Noisy(), batch_size=4)),
    "fetched a batch early": job_with(train=lambda: StatefulDataLoader(Stream(), batch_size=4)),
    "validation: is shuffled": lambda: (
        Learner(),
        {"train_dataloaders": loader(), "val_dataloaders": loader(generator=torch.Generator())},
        {},
    ),
    "dataloader_iter": job_with(TakesIterator),
    "LightningModule: its on_train_batch_end had yet to run": job_with(Opaque),
    "optimizer: was changed in the checkpoint": job_with(NewRate),
}


def assert_named(cause, job, path, **settings):
    with pytest.warns(ResumeWarning) as caught:
        resumed = fit(job, resume=path, **settings)
    assert any(cause in str(warning.message) for warning in caught)
    assert not report_of(resumed).exact and cause in str(report_of(resumed))
    assert resumed.current_epoch == 2
    return resumed


@pytest.mark.parametrize("cause", INEXACT)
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


def test_a_changed_setting_is_named():
    assert_named("accumulate_grad_batches: 1 saved, 2 here", job_with(accumulate_grad_batches=2), saved()[0])


def test_a_save_during_validation_is_named():
    path, expected = saved(plain_job, hook="on_validation_batch_end", index=0)
    assert_same(outcome(assert_named("during validation", plain_job, path, start=1)), expected)


def test_an_epoch_end_that_a_stop_has_added_is_named():
    fit(job_with(Hooked), ModelCheckpoint(".", "stopped"), max_steps=2)
    assert_named("on_train_epoch_end: ran once more", job_with(Hooked), "stopped.ckpt")


def test_going_on_after_early_stopping_is_named():
    def job():
        module, data, _ = plain_job()
        return module, data, {"callbacks": [EarlyStopping("val_loss", min_delta=100, patience=1)]}

    assert fit(job, ModelCheckpoint(".", "stopped"), max_epochs=5).current_epoch == 2
    assert_named("had ended this run", job, "stopped.ckpt")


def test_a_save_by_an_unknown_callback_is_named():
    def save(path, trainer, *arguments):
        if trainer.global_step == 2:
            trainer.save_checkpoint(path)

    fit(job_with(), LambdaCallback(on_train_batch_end=partial(save, "partial.ckpt")))
    assert_named("some may not have run yet", job_with(), "partial.ckpt")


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


class LoadsItsOwnWay(DDPStrategy):
    lightning_restore_optimizer = False


@pytest.mark.parametrize("strategy", [FSDPStrategy, ModelParallelStrategy, LoadsItsOwnWay])
def test_other_strategies_are_refused_by_name(strategy):
    trainer = pl.Trainer(**QUIET)
    trainer._accelerator_connector.strategy = strategy()  # The first two would ask for a GPU.
    with pytest.raises(UnsupportedError, match=strategy.__name__):
        Resumable().setup(trainer, Learner(), "fit")


def test_the_other_package_is_refused_by_name():
    trainer = pytest.importorskip("pytorch_lightning").Trainer(**QUIET)
    with pytest.raises(UnsupportedError, match="in place of pytorch_lightning"):
        Resumable().setup(trainer, Learner(), "fit")
    with pytest.raises(Exception, match="not for pytorch_lightning"):
        type(trainer)(**QUIET, plugins=[CheckpointIO()])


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
