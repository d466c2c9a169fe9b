"""The trainers' script under Lightning, without and with the callback."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import ClassVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from resumable.lightning import Resumable

from .fitting import BATCH, EPOCHS, RATE, Stop


class _Module(LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict[str, Tensor], index: int) -> Tensor:
        return self.model(**batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([parameter for parameter in self.parameters() if parameter.requires_grad], RATE)


class _StopAfter(Callback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_train_batch_start(self, trainer: Trainer, *arguments: object) -> None:
        if trainer.global_step == self.step:
            raise Stop


class Stock:
    name: ClassVar[str] = "Lightning"

    def callbacks(self) -> list[Resumable]:
        return []

    def fit(
        self, model: nn.Module, dataset: Dataset, folder: Path, *, workers: int, resume: bool, stop: int | None
    ) -> str:
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        torch.manual_seed(0)
        ours, saver = self.callbacks(), ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1, save_last=True)
        trainer = Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            callbacks=[*ours, saver, _StopAfter(stop)],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loader = DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
        trainer.fit(_Module(model), loader, ckpt_path="last" if resume else None)
        return "".join(str(callback.report) for callback in ours)

    def newest(self, folder: Path) -> Path:
        return folder / "last.ckpt"


class Ours(Stock):
    name = "with `Resumable`"

    def callbacks(self) -> list[Resumable]:
        return [Resumable()]
