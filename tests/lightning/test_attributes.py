"""What training changes in the module, the callbacks and the datamodule comes back, or is named."""

import copy
import os
import warnings

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Subset

from resumable import MismatchError, ResumeWarning
from resumable.lightning import CheckpointIO

from ..support import Net, assert_same
from .jobs import EPOCH, Learner, Noisy, SaveIn, fit, loader, outcome, report_of
from .stops import assert_named, job_with, saved
from .test_exact import assert_goes_on


class Forgetful(Learner):
    """All of its state is in plain attributes."""

    def __init__(self, net=None, beta=1.0):
        super().__init__(net)
        self.save_hyperparameters("beta")
        self.outputs, self.count, self.total, self.weights = [], 0, torch.zeros(()), {"loss": 1.0}
        self.noise, self.average = np.random.default_rng(0), 0.0
        self.net.register_buffer("shift", torch.zeros(()), persistent=False)

    def on_train_start(self):
        self.net.fc1.requires_grad_(False)

    def on_train_epoch_start(self):
        self.net.fc1.requires_grad_(self.current_epoch > 0)
        self.activation = nn.LeakyReLU(self.current_epoch / 4)
        self.hparams.beta = 2.0 + self.current_epoch
        self.weights["loss"] += np.cos(self.current_epoch)
        self.net.shift += 1
        self.trainer.gradient_clip_val = 0.5 + self.current_epoch

    def training_step(self, batch, index):
        self.count += 1
        self.total += batch.mean()
        factor = self.count + self.total + self.noise.random() + self.hparams.beta + self.average + self.net.shift
        loss = super().training_step(self.activation(batch), index) * factor * self.weights["loss"]
        self.outputs.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.average = torch.stack(self.outputs).mean().item()
        self.outputs.clear()


class SteeredByLogs(Learner):
    def loss(self, batch):
        self.log("shown", batch.mean(), prog_bar=True, on_step=False, on_epoch=True)
        logged, shown = self.trainer.logged_metrics, self.trainer.progress_bar_metrics
        return super().loss(batch) * (1 + logged.get("train_loss_epoch", 0) + shown.get("shown", 0))


def test_the_values_for_loggers_and_the_progress_bar_come_back(tmp_path):
    job, saver = job_with(SteeredByLogs), SaveIn(tmp_path, ["on_train_batch_end"])
    unbroken = fit(job, saver)
    assert_same(outcome(fit(job, resume=saver.paths[EPOCH])), outcome(unbroken))


class Growth(Callback):
    size = 8

    def on_train_epoch_end(self, trainer, module):
        self.size += 4


def test_a_loader_is_built_from_a_callback_as_it_was_then(tmp_path):
    def job():
        module, growth = Learner(), Growth()
        module.train_dataloader = lambda: loader(growth.size)
        return module, {}, {"callbacks": [growth], "reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}

    saver = SaveIn(tmp_path, ["on_train_batch_end"])
    expected = outcome(fit(job, saver))
    resumed = fit(job, resume=saver.paths[2])
    assert_same(outcome(resumed), expected)
    assert report_of(resumed).exact


class Distilled(Learner):
    """It makes helpers when training starts, and keeps Lightning's own objects at hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def on_train_start(self):
        self.teachers = [copy.deepcopy(self.net).eval()]
        self.activation = lambda x: x.tanh()
        self.net.fc1.register_forward_hook(self.note)

    def note(self, layer, inputs, output):
        self.features = output

    def training_step(self, batch, index):
        self.optimizer = self.optimizers()
        self.toggle_optimizer(self.optimizer)
        self.optimizer.zero_grad()
        self.manual_backward(
            self.loss(batch) + (self.net(batch) - self.activation(self.teachers[0](batch))).square().sum()
        )
        self.optimizer.step()
        self.untoggle_optimizer(self.optimizer)

    def on_train_epoch_end(self):
        self.teachers.insert(0, copy.deepcopy(self.teachers[0]))


class Scale:
    factor = 1

    def __call__(self, rows):
        return torch.stack(rows) * self.factor


class Growing(LightningDataModule):
    size = 8

    def train_dataloader(self):
        return DataLoader(Subset(Noisy(), list(range(self.size))), batch_size=4, shuffle=True, collate_fn=Scale())


class Curriculum(Callback):
    def on_train_epoch_start(self, trainer, module):
        self.push = 1 + trainer.current_epoch
        data = trainer.train_dataloader
        data.collate_fn.factor, data.dataset.dataset.noise = self.push, self.push / 10
        data.dataset.indices = np.random.permutation(len(data.dataset))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.net.head.bias.grad += self.push

    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.size += 4


JOBS = {
    "module": job_with(Forgetful, lambda: loader(8)),
    "helpers": job_with(Distilled, lambda: loader(8)),
    "data": lambda: (
        Learner(monitor="train_loss"),
        {"datamodule": Growing()},
        {"callbacks": [Curriculum()], "reload_dataloaders_every_n_epochs": 1, "plugins": [CheckpointIO()]},
    ),
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sampled(2)
def test_they_come_back_in_each_hook_and_at_a_second_stop(name, tmp_path):
    job, first, second = JOBS[name], SaveIn(tmp_path / "first"), SaveIn(tmp_path / "second", ["on_train_batch_end"])
    unbroken = fit(job, first)
    expected = outcome(unbroken)
    fit(job, second, resume=first.paths[1], start=1)
    for path in [*first.paths[2:6], second.paths[1]]:
        assert_goes_on(unbroken, expected, fit(job, resume=path, start=2), path)


def test_an_unfitting_checkpoint_leaves_them_alone():
    module = Forgetful(Net(classes=5))
    with pytest.raises(MismatchError):
        fit(job_with(lambda: module), resume=saved(job_with(Forgetful))[0])
    assert (module.count, module.outputs, module.hparams.beta) == (0, [], 1.0)


class SetsUpOnce(Learner):
    is_set_up = False

    def training_step(self, batch, index):
        if not self.is_set_up:
            self.is_set_up, self.activation = True, lambda x: x.relu()
        return super().training_step(self.activation(batch), index)


def test_a_new_function_is_named_and_the_run_still_goes_on():
    with pytest.warns(ResumeWarning, match="model/activation"):
        path, expected = saved(job_with(SetsUpOnce))
    assert_same(outcome(assert_named("model/activation", job_with(SetsUpOnce), path)), expected)


class Noisier(Callback):
    def on_train_epoch_start(self, trainer, module):
        self.noise = trainer.train_dataloader.dataset.noise = 1 + trainer.current_epoch


def test_a_callback_that_is_gone_is_named():
    assert_named("callbacks/Noisier", job_with(), saved(None, Noisier())[0])


class Newcomer(Callback):
    def __init__(self):
        self.sizes = []

    def on_fit_start(self, trainer, module):
        self.sizes.append(1)
        module.unit = torch.ones(())

    def on_train_batch_start(self, trainer, module, batch, index):
        batch *= module.unit * self.sizes[0]


def test_callbacks_may_be_added_and_idle_ones_removed():
    path, expected = saved(None, Callback())
    resumed = fit(job_with(), Newcomer(), resume=path, start=1)
    assert str(report_of(resumed)) == "Resumed exactly."
    assert_same(outcome(resumed), expected)


def test_a_change_that_persistent_workers_did_not_see_is_named():
    job = job_with(train=lambda: loader(num_workers=1, persistent_workers=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResumeWarning)
        path, _ = saved(job, Noisier(), index=EPOCH)
    assert_named("workers", job, path)


class Careful(Learner):
    """It saves its own state, in the way that Lightning asks for."""

    def __init__(self):
        super().__init__(nn.Linear(6, 4000))
        self.count, self.was_loaded = 0, False

    def on_train_batch_end(self, *arguments):
        self.count += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["count"] = self.count

    def on_load_checkpoint(self, checkpoint):
        self.count, self.was_loaded = checkpoint.pop("count"), True


class Average(Callback):
    def __init__(self):
        self.mean, self.decay = torch.zeros(4000, 6), 0.5

    def on_train_batch_end(self, trainer, module, *arguments):
        self.mean.lerp_(module.net.weight.detach(), self.decay)

    def state_dict(self):
        return {"mean": self.mean.clone(), "decay": self.decay}

    def load_state_dict(self, state):
        self.mean, self.decay = state["mean"].clone(), state["decay"]
        LOADS.append(self)


LOADS = []


def test_state_that_the_user_saves_is_stored_and_loaded_once():
    job, first, second = job_with(Careful), Average(), Average()
    path, _ = saved(job, first)
    stock, _ = saved(job, Average(), folder="stock", resumable=None)
    assert os.path.getsize(path) < os.path.getsize(stock) + first.mean.nbytes
    assert str(report_of(fit(job, second, resume=path, start=1))) == "Resumed exactly."
    assert LOADS.count(second) == 1 and torch.equal(first.mean, second.mean)


class Deferred(Callback):
    """It keeps a loaded state until it has a model to apply that to."""

    def __init__(self):
        self.pending, self.epochs = None, 0

    def apply(self, *arguments):
        if self.pending is not None:
            self.epochs, self.pending = self.pending["finished"], None

    on_fit_start = on_train_epoch_start = apply

    def on_train_epoch_end(self, *arguments):
        self.epochs += 1

    def state_dict(self):
        return {"finished": self.epochs}

    def load_state_dict(self, state):
        self.pending = state


def test_a_loaded_state_that_a_hook_has_used_up_is_not_put_back():
    path, _ = saved(None, Deferred())
    assert str(report_of(fit(job_with(), deferred := Deferred(), resume=path))) == "Resumed exactly."
    assert deferred.epochs == 2


@pytest.mark.parametrize("edit", [lambda states: states["Average"].update(decay=0.25), dict.clear])
def test_an_edit_of_a_callbacks_saved_state_takes_effect(edit):
    checkpoint = torch.load(saved(job_with(Careful), Average())[0])
    edit(checkpoint["callbacks"])
    torch.save(checkpoint, "edited.ckpt")
    average = Average()
    assert_named("callbacks/Average", job_with(Careful, callbacks=[average]), "edited.ckpt")
    assert average.decay == checkpoint["callbacks"].get("Average", {"decay": 0.5})["decay"]


class AveragesAndSaves(ModelCheckpoint):
    def on_fit_start(self, trainer, module):
        self.average = {name: weight.detach().clone() for name, weight in module.named_parameters()}

    def on_before_zero_grad(self, trainer, module, optimizer):
        for name, weight in module.named_parameters():
            self.average[name].lerp_(weight.detach(), 0.1)


def test_what_a_subclass_adds_to_a_stock_saver_comes_back():
    fit(job_with(), unbroken := AveragesAndSaves("first", "{step}", every_n_train_steps=3, save_top_k=-1))
    saver = AveragesAndSaves("second", "{step}", every_n_train_steps=2, save_top_k=-1)
    resumed = fit(job_with(), saver, resume="first/step=3.ckpt")
    assert_same(saver.average, unbroken.average)
    assert str(report_of(resumed)) == "Resumed exactly." and saver.dirpath.endswith("second")
