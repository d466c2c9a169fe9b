"""The script whose checkpoints release 0.2 wrote to tests/data/v0.2/trainer. Change nothing that it computes.

Its numbers are small multiples of powers of two, so every machine gets the same bits.
"""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset
from transformers import PrinterCallback, TrainerCallback, TrainingArguments
from transformers.trainer_callback import ExportableState

from resumable.transformers import ResumableTrainer


def row(index):
    return {"x": (torch.randint(4, (2,)) + index + random.randrange(4)).double()}


class Rows(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return row(index)


class Stream(IterableDataset):
    def __iter__(self):
        return map(row, random.sample(range(12), 12))


# For each folder, the step after which it was saved, and its data. An epoch has three steps.
FOLDERS = {"mid-epoch": (5, Rows), "epoch-end": (3, Rows), "stream": (5, Stream)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randint(4, (2,)).double()) for _ in range(2))
        self.register_buffer("gain", torch.ones((), dtype=torch.float64), persistent=False)

    def forward(self, x):
        self.gain += 1
        return {"loss": ((self.first * self.gain + self.second * (1 + torch.randint(4, ()))) * x).sum()}


class Declares(TrainerCallback):
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]

    def on_epoch_begin(self, *args, **kwargs):
        self.count += 1

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        model.first.grad += self.count


class Exports(TrainerCallback, ExportableState):
    count = 0

    def state(self):
        return {"args": {}, "attributes": {"count": self.count}}

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.count += 1
        model.second.grad += self.count


class Draws(TrainerCallback):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        model.second.grad += int(self.generator.integers(4))


def train(name, output, resume=None):
    """The report, and what the run has come to."""
    torch.manual_seed(bool(resume))
    (step, data), model = FOLDERS[name], Model()
    optimizer = torch.optim.SGD(model.parameters(), 2**-4, momentum=0.5)
    args = TrainingArguments(
        str(output),
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=8,
        max_grad_norm=0,
        save_steps=step,
        logging_steps=2,
    )
    trainer = ResumableTrainer(
        model,
        args,
        train_dataset=data(),
        callbacks=[Declares(), Exports(), Draws()],
        optimizers=(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    losses = [round(line["loss"], 4) for line in trainer.state.log_history if "loss" in line]
    return trainer.resume_report, {"weights": weights, "losses": losses}
