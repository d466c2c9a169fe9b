"""The Hugging Face Trainer, stock and with the plug-in."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.utils.data import Dataset
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from resumable.transformers import ResumableTrainer

from .fitting import BATCH, EPOCHS, RATE, Stop


class _Stopper(TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_save(self, args: TrainingArguments, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        if state.global_step == self.step:
            raise Stop


def _loss(output: Tensor, labels: None, num_items_in_batch: object) -> Tensor:
    return output


class Stock:
    name: ClassVar[str] = "Trainer"
    trainer: ClassVar[type[Trainer]] = Trainer

    def fit(
        self, model: nn.Module, dataset: Dataset, folder: Path, *, workers: int, resume: bool, stop: int | None
    ) -> str:
        arguments = TrainingArguments(
            str(folder),
            use_cpu=True,
            seed=0,
            per_device_train_batch_size=BATCH,
            num_train_epochs=EPOCHS,
            learning_rate=RATE,
            max_grad_norm=0,
            save_steps=1,
            dataloader_num_workers=workers,
            disable_tqdm=True,
        )
        trainer = self.trainer(
            model, arguments, train_dataset=dataset, callbacks=[_Stopper(stop)], compute_loss_func=_loss
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train(resume_from_checkpoint=resume)
        return str(getattr(trainer, "resume_report", None) or "")

    def newest(self, folder: Path) -> Path:
        return Path(get_last_checkpoint(folder))


class Ours(Stock):
    name = "`ResumableTrainer`"
    trainer = ResumableTrainer
