"""Plain attributes that training changes come back, or are named."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, Subset

from resumable import MismatchError
from resumable.lightning import CheckpointIO

from ..support import Net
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
        self.is_set_up = False

    def on_train_epoch_start(self):
        self.hparams.beta = 2.0 + self.current_epoch
        self.weights["loss"] += np.cos(self.current_epoch)
        self.net.shift += 1
        self.trainer.gradient_clip_val = 0.5 + self.current_epoch

    def training_step(self, batch, index):
        if not self.is_set_up:
            self.is_set_up, self.helper = True, nn.functional.relu
        self.count += 1
        self.total += batch.mean()
        factor = self.count + self.total + self.noise.random() + self.hparams.beta + self.average + self.net.shift
        loss = self.helper(super().training_step(batch, index)) * factor * self.weights["loss"]
        self.outputs.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.average = torch.stack(self.outputs).mean().item()
        self.outputs.clear()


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
    "data": lambda: (
        Learner(monitor="train_loss"),
        {"datamodule": Growing()},
        {"callbacks": [Curriculum()], "reload_dataloaders_every_n_epochs": 1, "plugins": [CheckpointIO()]},
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_they_come_back_in_each_hook_and_at_a_second_stop(name, tmp_path):
    job, first, second = JOBS[name], SaveIn(tmp_path / "first"), SaveIn(tmp_path / "second", ["on_train_batch_end"])
    unbroken = fit(job, first)
    expected = outcome(unbroken)
    fit(job, second, resume=first.paths[1], start=1)
    for path in [*first.paths[2:7], second.paths[1]]:
        assert_goes_on(unbroken, expected, fit(job, resume=path, start=2), path)


def test_an_unfitting_checkpoint_leaves_them_alone():
    module = Forgetful(Net(classes=5))
    with pytest.raises(MismatchError):
        fit(job_with(lambda: module), resume=saved(job_with(Forgetful))[0])
    assert (module.count, module.outputs, module.hparams.beta) == (0, [], 1.0)


class NewFunction(Learner):
    def on_train_epoch_start(self):
        self.activation = nn.Tanh()


def test_an_object_is_named_unless_the_next_epoch_replaces_it():
    job = job_with(NewFunction)
    assert_named("model/activation: was changed by a hook", job, saved(job)[0])
    at_the_end, _ = saved(job, hook="on_train_epoch_end", index=0, folder="end")
    assert report_of(fit(job, resume=at_the_end)).exact


class Noisier(Callback):
    def on_train_epoch_start(self, trainer, module):
        self.noise = trainer.train_dataloader.dataset.noise = 1 + trainer.current_epoch


def test_a_callback_that_is_gone_is_named():
    assert_named("Noisier/noise: was changed by a hook, and its owner", job_with(), saved(None, Noisier())[0])


def test_a_change_that_persistent_workers_did_not_see_is_named():
    job = job_with(train=lambda: loader(num_workers=1, persistent_workers=True))
    assert_named("loader.dataset/noise", job, saved(job, Noisier(), index=EPOCH)[0])
