"""Lightning's own callbacks, loggers and progress bars, and torchmetrics, resume exactly and in silence."""

import time

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from ..support import assert_same
from .jobs import EPOCH, Noisy, SaveIn, fit, outcome, report_of


class Data(pl.LightningDataModule):
    def __init__(self, batch_size=4):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.training, self.validation = torch.utils.data.random_split(Noisy(24), [4 * EPOCH, 8], torch.Generator())

    def train_dataloader(self):
        return DataLoader(self.training, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, self.hparams.batch_size)


class Classifier(pl.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.backbone, self.head = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout()), nn.Linear(8, 3)
        task = {"task": "multiclass", "num_classes": 3}
        self.scores = torchmetrics.MetricCollection([torchmetrics.Accuracy(**task), torchmetrics.F1Score(**task)])
        self.ranking, self.best = torchmetrics.AveragePrecision(**task), torchmetrics.MaxMetric()
        self.example_input_array = torch.randn(2, 6)

    def forward(self, x):
        return self.head(self.backbone(x))

    def on_train_start(self):
        self.writer, self.started = self.logger and self.logger.experiment, time.time()

    def training_step(self, batch, index):
        logits, labels = self(batch), batch[:, :3].argmax(1)
        self.scores(logits, labels)
        self.log_dict(self.scores, on_epoch=True, prog_bar=True)
        return nn.functional.cross_entropy(logits, labels)

    def validation_step(self, batch, index):
        self.ranking(self(batch), batch[:, :3].argmax(1))
        self.log("ranking", self.ranking)

    def on_validation_epoch_end(self):
        self.log("best", self.best(self.ranking.compute()))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(filter(lambda p: p.requires_grad, self.parameters()), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def onlookers():
    monitors = [
        stock.LearningRateMonitor("step"),
        stock.DeviceStatsMonitor(cpu_stats=False),
        stock.Timer("00:01:00:00"),
    ]
    return {
        "callbacks": [*monitors, stock.EarlyStopping("ranking", patience=9)],
        "logger": [CSVLogger("csv"), TensorBoardLogger("board")],
        "enable_progress_bar": True,
        "enable_model_summary": True,
        "profiler": "simple",
        "log_every_n_steps": 1,
    }


def pruning(**options):
    return lambda: {"callbacks": [stock.ModelPruning("l1_unstructured", amount=0.2, **options)]}


SETUPS = {
    "onlookers": onlookers,
    "pruning": pruning(),
    "SWA": lambda: {"callbacks": [stock.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2)]},
}
SLOW_SETUPS = {
    "local pruning": pruning(use_global_unstructured=False, use_lottery_ticket_hypothesis=False),
    "pruning that stays in the checkpoint": pruning(make_pruning_permanent=False, resample_parameters=True),
    "pruning after validation": pruning(prune_on_train_epoch_end=False),
    "fine-tuning": lambda: {"callbacks": [stock.BackboneFinetuning(1)]},
}


def results(trainer):
    logged = {name: value for name, value in trainer.callback_metrics.items() if not name.startswith("lr-")}
    return outcome(trainer), logged


@pytest.mark.parametrize("name", [*SETUPS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_SETUPS)])
@pytest.mark.sampled(4)
def test_it_resumes_in_silence(name, tmp_path):
    def job():
        return Classifier(), {"datamodule": Data()}, (SETUPS | SLOW_SETUPS)[name]() | {"max_epochs": 3}

    saver = SaveIn(tmp_path, ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"])
    expected = results(fit(job, saver))
    for path in (saver.paths[index] for index in (EPOCH + 1, EPOCH + 3, 2 * EPOCH + 2, -4)):
        resumed = fit(job, resume=path)
        assert str(report_of(resumed)) == "Resumed exactly.", path
        assert_same(results(resumed), expected, path)
