"""The script whose checkpoints release 0.2 wrote to tests/data/v0.2/lightning. Change nothing that it computes.

Its numbers are small multiples of powers of two, so every machine gets the same bits.
"""

import random

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import SumMetric

from resumable.lightning import CheckpointIO, Resumable

# For each file, the batches after which it was saved, and whether CheckpointIO wrote it.
FILES = {"mid-epoch.ckpt": (7, False), "epoch-end.ckpt": (8, False), "checkpoint-io.ckpt": (7, True)}


class Rows(Dataset):
    shift = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (torch.randint(4, (2,)) + index + self.shift + random.randrange(4)).double()


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.offset = 0

    def train_dataloader(self):
        rows = Rows()
        rows.shift = self.offset + int(torch.randint(4, ()))
        return DataLoader(rows, batch_size=2, shuffle=True)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.ones(2, dtype=torch.float64)), 1
        self.register_buffer("bias", torch.zeros((), dtype=torch.float64), persistent=False)

    def forward(self, x):
        return ((self.weight * self.gain + self.bias) * x).sum() * (1 if self.training else 2)


class Module(pl.LightningModule):
    def __init__(self, beta=1):
        super().__init__()
        self.save_hyperparameters()
        self.first, self.second, self.total = Layer(), Layer().requires_grad_(False), SumMetric()
        self.seen, self.outputs, self.carried, self.noise = 0, [], 0.0, np.random.default_rng(0)

    def on_train_epoch_start(self):
        self.hparams.beta = self.first.gain = 2 + self.current_epoch
        self.first.bias += 1
        self.second.requires_grad_(self.current_epoch > 0).train(self.current_epoch != 1)

    def training_step(self, batch, index):
        self.seen += 1
        factor = self.seen + self.hparams.beta + self.carried + int(self.noise.integers(4)) + int(torch.randint(4, ()))
        self.outputs.append(batch.sum())
        self.total(batch.sum())
        self.log("sum", batch.sum(), on_step=False, on_epoch=True, reduce_fx="sum", batch_size=2)
        return (self.first(batch) + self.second(batch)) * factor

    def on_train_epoch_end(self):
        self.carried = float(sum(self.outputs) + self.total.compute() + self.trainer.callback_metrics["sum"])
        self.outputs.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 2**-4, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Curriculum(pl.Callback):
    def __init__(self):
        self.draws = random.Random(0)

    def on_train_epoch_start(self, trainer, module):
        self.push = 1 + trainer.current_epoch
        trainer.train_dataloader.dataset.shift += self.push

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.first.weight.grad += self.push + self.draws.randrange(4)

    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.offset += 2


class SaveOnce(ModelCheckpoint):
    def __init__(self, path, batches):
        super().__init__(save_top_k=0)
        self.path, self.batches = path, batches

    def on_train_batch_end(self, trainer, module, *arguments):
        if module.seen == self.batches and self.batches % 4:
            trainer.save_checkpoint(self.path)

    def on_train_epoch_end(self, trainer, module):
        if module.seen == self.batches:
            trainer.save_checkpoint(self.path)

    def state_dict(self):
        return {}


def train(path, *, resume):
    """The report, and what the run has come to."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(int(resume))
    (batches, has_plugin), module, callback = FILES[path.name], Module(), Resumable()
    trainer = pl.Trainer(
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        max_epochs=3,
        accumulate_grad_batches=2,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[callback, Curriculum(), SaveOnce(path, -1 if resume else batches)],
        plugins=[CheckpointIO()] if has_plugin else [],
    )
    trainer.fit(module, datamodule=Data(), ckpt_path=path if resume else None)
    weights = {name: value.tolist() for name, value in module.state_dict().items()}
    return callback.report, {"weights": weights, "carried": module.carried, "seen": module.seen}
