"""A Lightning script in which everything draws random numbers, and the ways in which it can be set up."""

import logging
import random
import warnings

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics import MeanMetric

from resumable import ResumeWarning
from resumable.lightning import Resumable

from ..support import Net, seed

EPOCH = 4  # Batches.
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Noisy(Dataset):
    def __init__(self, size=4 * EPOCH, noise=0.1):
        self.rows, self.noise = torch.randn(size, 6, generator=torch.Generator().manual_seed(size)), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.noise * (torch.randn(6) + random.random() + np.random.rand())


class Stream(IterableDataset):
    def __iter__(self):
        rows = Noisy()
        return (rows[index] for index in torch.randperm(len(rows)).tolist())


def loader(size=4 * EPOCH, **options):
    return DataLoader(Noisy(size), batch_size=4, shuffle=True, **options)


def validation(**options):
    return DataLoader(Noisy(8, noise=0), batch_size=4, **options)


class Learner(pl.LightningModule):
    def __init__(self, net=None, monitor="val_loss", plateau_interval="epoch"):
        super().__init__()
        self.net, self.monitor, self.plateau_interval = net or Net(), monitor, plateau_interval
        self.mean = MeanMetric()
        self.batches = []

    def loss(self, batch):
        batch = torch.cat(list(batch.values())) if isinstance(batch, dict) else batch
        noise = random.random() + np.random.rand() + torch.rand(())
        return (self.net(batch).float() - noise).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.batches.append((self.current_epoch, index, self.global_step, loss.item()))
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=4, sync_dist=True)
        self.mean(loss)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        # With this threshold no value is an improvement, so each call of the scheduler shows in the rate.
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.99)
        schedulers = [
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "interval": self.plateau_interval, "monitor": self.monitor, "strict": False},
        ]
        return [optimizer], schedulers


class Hooked(Learner):
    """Each hook draws a number and leaves a trace, and the epoch's first sets attributes that nothing else saves."""

    def __init__(self):
        super().__init__()
        self.register_buffer("trace", torch.zeros(()))
        self.scale = 1.0

    def mark(self, amount=0):
        self.trace.mul_(0.9).add_(torch.rand(()) + amount)

    def loss(self, batch):
        return super().loss(batch) * self.scale

    def on_train_start(self):
        self.mark()

    def on_train_epoch_start(self):
        self.mark()
        self.scale = 2.0 + self.current_epoch
        self.net.norm.train(self.current_epoch != 1)

    def on_train_batch_end(self, outputs, batch, index):
        self.mark(outputs["loss"] + batch.sum() + index)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.mark()

    def on_train_epoch_end(self):
        self.mark(self.trainer.callback_metrics["train_loss_epoch"] + self.trainer.callback_metrics["mean"])


class Opaque(Hooked):
    def training_step(self, batch, index):
        return {"loss": super().training_step(batch, index), "other": object()}


class Rivals(Learner):
    """Two optimizers under manual optimization."""

    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = nn.Linear(3, 1), False

    def training_step(self, batch, index):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            loss = self.loss(batch) + sign * self.critic(self.net(batch)).tanh().mean()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        self.batches.append((self.current_epoch, index, self.global_step, loss.item()))

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first, second = torch.optim.Adam(self.net.parameters(), 0.01), torch.optim.RMSprop(self.critic.parameters())
        return [first, second], [lr_scheduler.ExponentialLR(second, 0.5)]


class Data(pl.LightningDataModule):
    """Each time it is asked, it draws another subset, whose size depends on the epoch."""

    def train_dataloader(self):
        chosen = torch.randperm(40)[: 4 * (EPOCH - self.trainer.current_epoch % 3)].tolist()
        return DataLoader(torch.utils.data.Subset(Noisy(40), chosen), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return validation()


class SaveIn(ModelCheckpoint):
    """Saves in each of these hooks, where `ModelCheckpoint` has its turn, and keeps every file."""

    HOOKS = ("on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")

    def __init__(self, folder, hooks=HOOKS):
        super().__init__(folder)
        self.hooks, self.paths = hooks, []

    def save(self, trainer, hook):
        if hook in self.hooks and not trainer.sanity_checking:
            self.paths.append(f"{self.dirpath}/{len(self.paths):02}-{hook}.ckpt")
            trainer.save_checkpoint(self.paths[-1], weights_only=False)

    def state_dict(self):
        return {}

    def on_train_epoch_start(self, trainer, module):
        self.save(trainer, "on_train_epoch_start")

    def on_train_batch_end(self, trainer, module, *arguments):
        self.save(trainer, "on_train_batch_end")

    def on_validation_batch_end(self, trainer, module, *arguments):
        self.save(trainer, "on_validation_batch_end")

    def on_validation_end(self, trainer, module):
        self.save(trainer, "on_validation_end")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "on_train_epoch_end")

    def on_train_end(self, trainer, module):
        self.save(trainer, "on_train_end")


def plain_job():
    return Learner(), {"train_dataloaders": loader(), "val_dataloaders": validation()}, {}


def ours(**options):
    """`batches` lists what this one call of `fit` has trained on."""
    return Resumable(ignore=["model/batches"], **options)


def fit(job=plain_job, *callbacks, resume=None, start=0, resumable=ours, **settings):
    """Run a job, which gives a module, the data and the trainer's settings, and return the trainer."""
    seed(start)
    module, data, own = job()
    callbacks = [*([resumable()] if resumable else []), *own.pop("callbacks", ()), *callbacks]
    saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
    trainer = pl.Trainer(
        **{**QUIET, "max_epochs": 2, "enable_checkpointing": saves, **own, **settings}, callbacks=callbacks
    )
    trainer.fit(module, **data, ckpt_path=resume)
    return trainer


def report_of(trainer):
    return next(callback.report for callback in trainer.callbacks if isinstance(callback, Resumable))


def outcome(trainer):
    """All that a finished run is, taken with plain torch and Lightning."""
    module = trainer.lightning_module
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return {
        "weights": dict(module.state_dict()),
        "moments": {names[id(p)]: state for optimizer in trainer.optimizers for p, state in optimizer.state.items()},
        "rates": [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups],
        "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "precision": trainer.precision_plugin.state_dict(),
        "counts": (trainer.global_step, trainer.current_epoch, trainer.fit_loop.epoch_loop._batches_that_stepped),
        "random": (torch.get_rng_state(), random.getstate(), np.random.get_state()[1]),
    }


def silence():
    """Lightning's advice about tiny jobs. Ours stay errors."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(package).setLevel(logging.WARNING)
    for category in (UserWarning, RuntimeWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, module="lightning|pytorch_lightning|torch")
    warnings.simplefilter("error", ResumeWarning)
