"""Training scripts for the real Trainer, each run in a process of its own that is forked from this one."""

import gc
import logging
import multiprocessing
import os
import pickle
import random
import signal
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from resumable import LoadReport, ResumeWarning
from resumable.transformers import ResumableTrainer

from ..support import read_packages

WIDTH = 8
ARGUMENTS = {
    "use_cpu": True,
    "report_to": [],
    "per_device_train_batch_size": 4,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    "weight_decay": 0.01,
    "save_steps": 1,
    "logging_steps": 2,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "remove_unused_columns": False,
}
HAS_STRATEGIES = hasattr(TrainingArguments, "train_sampling_strategy")
GROUPED = {"train_sampling_strategy": "group_by_length"} if HAS_STRATEGIES else {"group_by_length": True}


def cases(values, quick):
    """Parameters of a test, all but the quick ones marked as slow."""
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


def needs(cls, name):
    return pytest.mark.skipif(not hasattr(cls, name), reason=f"this transformers has no {name}")


class Net(nn.Module):
    def __init__(self, defined=("first", "second"), classes=3, frozen=()):
        super().__init__()
        self.order = sorted(defined)
        layers = {name: nn.Linear(WIDTH, WIDTH) for name in self.order}
        for name in defined:
            self.add_module(name, layers[name].requires_grad_(name not in frozen))
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, classes)

    def forward(self, x, labels):
        for name in self.order:
            x = nn.functional.dropout(self.get_submodule(name)(x).tanh(), 0.2, self.training)
        logits = self.head(self.norm(x))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def noise():
    return torch.randn(WIDTH) / 10 + random.random() / 10 + np.random.rand() / 10


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=12, augmented=False):
        self.x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count))
        self.augmented = augmented

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index] + (noise() if self.augmented else 0), "labels": index % 3}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows = Rows(augmented=True)
        return (rows[index] for index in random.sample(range(len(rows)), len(rows)))


def tokens(count=8):
    rows = torch.randint(2, 32, (count, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def gpt2(vocabulary=32, heads=2):
    return GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary, n_positions=8, n_embd=64, n_layer=1, n_head=heads))


class Kill(TrainerCallback):
    """SIGKILL, once this step's checkpoint is written."""

    def __init__(self, step):
        self.step = step

    def on_save(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


class Stop(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step


@dataclass
class Outcome:
    state: dict  # Weights and moments by name, as bytes, and the step.
    history: list  # The losses that were logged.
    report: LoadReport | None
    warned: list
    logged: list


def plain(value):
    if hasattr(value, "full_tensor"):
        return value.full_tensor()
    return value.dequantize() if hasattr(value, "codes") else torch.as_tensor(value)  # torchao's state has codes.


def state_of(trainer):
    found = dict(trainer.model.state_dict())
    for name, parameter in trainer.model.named_parameters():
        found |= {f"{name}/{key}": value for key, value in trainer.optimizer.state.get(parameter, {}).items()}
    as_bytes = {name: plain(value).numpy().tobytes() for name, value in found.items()}
    return {**as_bytes, "step": trainer.state.global_step}


def build(folder, *, cls=ResumableTrainer, model=Net, data=Rows, seed=0, options=None, extra=None, **arguments):
    """`extra` is for the trainer, and other keywords are for its arguments."""
    torch.manual_seed(seed)
    module, extra = model(), dict(extra or {})
    if options is not None:
        extra["resume_options"] = options
    seq2seq = issubclass(cls, Seq2SeqTrainer)
    args = (Seq2SeqTrainingArguments if seq2seq else TrainingArguments)(folder, **ARGUMENTS | arguments)
    trainer = cls(module, args, train_dataset=data(), **{"eval_dataset": Rows(8), **extra})
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(folder, resume=None, *, callbacks=(), **setup):
    """A resumed model starts from other weights, unless `seed` is given."""
    trainer = build(folder, **{"seed": 1 if resume else 0, **setup})
    for callback in callbacks:
        trainer.add_callback(callback)
    logged, handler = [], logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    transformers.logging.add_handler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(resume_from_checkpoint=resume)
    history = [
        (line["step"], key, line[key])
        for line in trainer.state.log_history
        for key in line.keys() & {"loss", "eval_loss"}
    ]
    warned = [str(warning.message) for warning in caught if warning.category is ResumeWarning]
    return Outcome(state_of(trainer), history, getattr(trainer, "resume_report", None), warned, logged)


def fit(folder, resume=None, **setup):
    """`train` in a new process. None if it was killed."""
    return forked(lambda: train(folder, resume, **setup))[0]


def stock(folder, resume=None, **setup):
    return fit(folder, resume, **{"cls": Trainer, **setup})


def loaded(folder, resume=True, **setup):
    """The state just after a resume, and the report."""

    class Look(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            raise StopIteration

    def work():
        trainer = build(folder, seed=1, **setup)
        trainer.add_callback(Look())
        warnings.simplefilter("ignore", ResumeWarning)
        with pytest.raises(StopIteration):
            trainer.train(resume_from_checkpoint=resume)
        return [state_of(trainer), trainer.resume_report]

    return forked(work)[0]


def forked(work, ranks=1):
    """What `work` returns on each rank, or None for one that was killed. The first rank's error is raised here."""
    read_packages(Trainer, GPT2LMHeadModel)
    with tempfile.TemporaryDirectory() as scratch:
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=_main, args=(work, rank, ranks, Path(scratch))) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung
        files = [Path(scratch, str(rank)) for rank in range(ranks)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    if isinstance(results[0], tuple) and isinstance(results[0][0], BaseException):
        raise results[0][0] from RuntimeError(results[0][1])
    return results


def _main(work, rank, ranks, scratch):
    gc.freeze()  # The Trainer collects garbage, which would copy every inherited page.
    transformers.logging.disable_progress_bar()
    if ranks > 1:
        places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update({name: str(value) for name, value in places.items()})
        os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        store = dist.FileStore(str(scratch / "store"), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    try:
        result = work()
    except BaseException as error:
        result = error, traceback.format_exc()
    (scratch / str(rank)).write_bytes(pickle.dumps(result))
    for child in multiprocessing.active_children():  # Persistent workers.
        child.terminate()
    os._exit(0)
