"""A run that is resumed from any of its checkpoints ends as it did unbroken."""

import multiprocessing
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableLoader
from resumable.lightning import CheckpointIO

from ..support import assert_same
from .jobs import (
    EPOCH,
    Data,
    Hooked,
    Learner,
    Noisy,
    Opaque,
    Rivals,
    SaveIn,
    Stream,
    fit,
    loader,
    outcome,
    plain_job,
    report_of,
    validation,
)


def data(train=None, **options):
    return {"train_dataloaders": loader() if train is None else train, "val_dataloaders": validation(**options)}


class OwnLoader(Learner):
    def train_dataloader(self):
        return loader(generator=torch.Generator().manual_seed(1))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class OwnStream(Learner):
    def train_dataloader(self):
        return DataLoader(Stream(), batch_size=8)


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.fc1)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.fc1, optimizer)


class AccumulatesByHand(Learner):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        if index % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class FineTuned(Learner):
    def configure_optimizers(self):
        return torch.optim.Adam(parameter for parameter in self.parameters() if parameter.requires_grad)


class Compiled(Learner):
    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def validation_step(self, batch, index):
        self.log("val_loss", self.net(batch).square().mean())


def stock(name):
    return getattr(pl.callbacks, name, None) or pytest.skip(f"This version of Lightning has no {name}.")


def scaled():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64, growth_interval=3))


def combined(mode):
    return CombinedLoader({"long": loader(), "short": loader(8)}, mode)


def stateful():
    return StatefulDataLoader(Noisy(), batch_size=4, shuffle=True)


JOBS = {
    "hooks": lambda: (Hooked(), data(), {}),
    "accumulation": lambda: (Learner(), data(), {"accumulate_grad_batches": 3}),
    "validation in mid-epoch": lambda: (Learner(plateau_interval="step"), data(), {"val_check_interval": 3}),
    "plateau on the training loss": lambda: (Learner(monitor="train_loss"), {"train_dataloaders": loader()}, {}),
    "two optimizers": lambda: (Rivals(), data(), {}),
    "train_dataloader": lambda: (OwnLoader(), {}, {}),
    "reloading datamodule": lambda: (Learner(), {"datamodule": Data()}, {"reload_dataloaders_every_n_epochs": 1}),
    "max_steps": lambda: (Learner(), data(), {"max_steps": 2 * EPOCH - 1, "max_epochs": None}),
    "cycled loaders": lambda: (Learner(), data(combined("max_size_cycle")), {}),
    "stream": lambda: (Learner(), data(DataLoader(Stream(), batch_size=4)), {}),
    "StatefulDataLoader": lambda: (Learner(), data(stateful()), {}),
    "loss scaling": lambda: (Learner(), data(), {"plugins": [scaled()], "accumulate_grad_batches": 2}),
    "CheckpointIO": lambda: (Opaque(), data(), {"plugins": [CheckpointIO()], "accumulate_grad_batches": 2}),
}
SLOW_JOBS = {
    "workers": lambda: (Learner(), data(loader(num_workers=2)), {}),
    "persistent workers": lambda: (
        Learner(),
        data(loader(num_workers=1, persistent_workers=True), num_workers=1, persistent_workers=True),
        {},
    ),
    "validation across epochs": lambda: (Hooked(), data(), {"val_check_interval": 3, "check_val_every_n_epoch": None}),
    "validation in every other epoch": lambda: (Hooked(), data(), {"check_val_every_n_epoch": 2, "max_epochs": 3}),
    "limited batches": lambda: (Learner(), data(loader(40)), {"limit_train_batches": 3}),
    "datamodule": lambda: (
        Learner(),
        {"datamodule": Data()},
        {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5},
    ),
    "shortest loader": lambda: (Learner(), data(combined("min_size")), {}),
    "ResumableLoader": lambda: (Learner(), data(ResumableLoader(loader())), {}),
    "unfreezing": lambda: (FineTuned(), data(), {"callbacks": [Thaw()], "max_epochs": 3}),
    "accumulation by hand": lambda: (AccumulatesByHand(), {"train_dataloaders": loader()}, {}),
    "stream with workers": lambda: (Learner(), data(DataLoader(Stream(), batch_size=8, num_workers=2)), {}),
    "reloaded stream": lambda: (OwnStream(), {}, {"reload_dataloaders_every_n_epochs": 1}),
    "compiled": lambda: (torch.compile(Compiled(), backend="eager"), data(), {}),
    "bf16": lambda: (Learner(), data(), {"precision": "bf16-mixed", "gradient_clip_val": 0.5}),
    "weight averaging": lambda: (Learner(), data(), {"callbacks": [stock("WeightAveraging")()]}),
    "growing accumulation": lambda: (Learner(), data(), {"callbacks": [GradientAccumulationScheduler({1: 3})]}),
    "progress bar and logger": lambda: (Hooked(), data(), {"enable_progress_bar": True, "logger": True}),
}


def assert_goes_on(unbroken, expected, resumed, path):
    assert report_of(resumed).exact, f"{path}: {report_of(resumed)}"
    whole, rest = unbroken.lightning_module.batches, resumed.lightning_module.batches
    assert rest == whole[len(whole) - len(rest) :], path
    assert_same(outcome(resumed), expected, path)


@pytest.mark.parametrize("name", [*JOBS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_JOBS)])
@pytest.mark.sampled(6)
def test_from_every_hook_of_every_step(name, tmp_path):
    job, saver = (JOBS | SLOW_JOBS)[name], SaveIn(tmp_path)
    unbroken = fit(job, saver)
    expected = outcome(unbroken)
    assert len(saver.paths) > 2 * unbroken.current_epoch + 2
    for path in saver.paths:
        # A datamodule's first subset comes from the script's own seed.
        resumed = fit(job, resume=path, start=0 if "datamodule" in name else 1)
        assert_goes_on(unbroken, expected, resumed, path)


def test_saving_does_not_change_the_run(tmp_path):
    assert_same(outcome(fit(JOBS["hooks"], SaveIn(tmp_path))), outcome(fit(JOBS["hooks"])))


def test_a_second_stop(tmp_path):
    job, first = JOBS["hooks"], SaveIn(tmp_path / "first")
    unbroken = fit(job, first)
    expected, second = outcome(unbroken), SaveIn(tmp_path / "second")
    fit(job, second, resume=first.paths[2], start=1)
    for path in second.paths:
        assert_goes_on(unbroken, expected, fit(job, resume=path, start=2), path)


def test_a_finished_run_is_extended(tmp_path):
    job = JOBS["reloading datamodule"]
    fit(job, max_epochs=1).save_checkpoint("finished.ckpt")
    unbroken = fit(job, max_epochs=3)
    expected = outcome(unbroken)
    assert_goes_on(unbroken, expected, fit(job, resume="finished.ckpt", max_epochs=3), "")


class Tally(Learner):
    """The hooks that a stop sets off change what later steps go by."""

    def __init__(self, **options):
        super().__init__(**options)
        self.losses, self.validations, self.scale = [], 0, 1.0

    def training_step(self, batch, index):
        self.losses.append(super().training_step(batch, index))
        return self.losses[-1] * (self.scale + self.validations)

    def on_validation_epoch_end(self):
        self.validations += 1

    def on_train_epoch_end(self):
        self.scale = torch.stack(self.losses).mean().item() + torch.rand(()).item()
        self.losses.clear()


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *arguments):
        trainer.should_stop = trainer.global_step == self.step


@pytest.mark.parametrize("how", ["max_steps", "should_stop"])
@pytest.mark.sampled(2)
def test_an_epoch_that_a_stop_has_cut_short_goes_on(how, tmp_path):
    def job():
        return Tally(monitor="train_loss", plateau_interval="step"), data(), {}

    unbroken = fit(job)
    expected = outcome(unbroken)
    for step in (1, EPOCH, EPOCH + 2):
        saver = ModelCheckpoint(tmp_path / str(step), save_last=True)
        stopped = fit(job, saver, max_steps=step) if how == "max_steps" else fit(job, saver, StopAt(step))
        torch.rand(1)
        if step % EPOCH:
            stopped.validate(stopped.lightning_module, validation(), verbose=False)
        stopped.save_checkpoint(afterwards := tmp_path / "afterwards.ckpt")
        for path in (saver.last_model_path, afterwards):
            resumed = fit(job, ModelCheckpoint(saver.dirpath, save_top_k=0), resume=path, start=1)
            assert len(resumed.lightning_module.batches) == 2 * EPOCH - step
            assert_goes_on(unbroken, expected, resumed, f"{step} {path}")


def test_persistent_workers_end_with_the_fit():
    before = set(multiprocessing.active_children())
    trainer = fit(lambda: (Learner(), data(loader(num_workers=1, persistent_workers=True)), {}))
    assert trainer.global_step == 2 * EPOCH and set(multiprocessing.active_children()) <= before


class Peek(Callback):
    def on_train_batch_start(self, trainer, *arguments):
        assert type(trainer.train_dataloader) is DataLoader
        assert len(next(iter(trainer.train_dataloader))) == trainer.train_dataloader.batch_size


def test_a_stop_that_waits_for_min_epochs_still_comes(tmp_path):
    def job():
        stopping = EarlyStopping("val_loss", stopping_threshold=1e9)
        return Learner(), data(), {"callbacks": [stopping], "min_epochs": 2, "max_epochs": 3}

    unbroken = fit(job, saver := SaveIn(tmp_path, ["on_train_batch_end"]))
    assert_goes_on(unbroken, outcome(unbroken), fit(job, resume=saver.paths[EPOCH], start=1), "")


def test_augmentation_in_persistent_validation_workers(tmp_path):
    def job():
        noisy = DataLoader(Noisy(4), batch_size=4, num_workers=1, persistent_workers=True)
        return Learner(), {"train_dataloaders": loader(), "val_dataloaders": noisy}, {}

    before = set(multiprocessing.active_children())
    unbroken = fit(job, saver := SaveIn(tmp_path, ["on_train_epoch_end"]))
    resumed = fit(job, resume=saver.paths[0], start=1)
    assert resumed.callback_metrics["val_loss"] == unbroken.callback_metrics["val_loss"]
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("every", [1, 2])
def test_a_validation_loader_with_a_generator_of_its_own(every, tmp_path):
    def job():
        shuffled = loader(generator=torch.Generator().manual_seed(1))
        data = {"train_dataloaders": loader(4), "val_dataloaders": shuffled}
        return Learner(), data, {"check_val_every_n_epoch": every, "max_epochs": 4, "limit_val_batches": 1}

    unbroken = fit(job, saver := SaveIn(tmp_path, ["on_train_batch_end"]))
    resumed = fit(job, resume=saver.paths[2], start=1)
    assert report_of(resumed).exact and resumed.callback_metrics["val_loss"] == unbroken.callback_metrics["val_loss"]


def test_a_look_at_the_data_does_not_move_the_position(tmp_path):
    saver = SaveIn(tmp_path, ["on_train_batch_end"])
    unbroken = fit(plain_job, Peek(), saver)
    expected = outcome(unbroken)
    assert len(unbroken.lightning_module.batches) == 2 * EPOCH
    assert_goes_on(unbroken, expected, fit(plain_job, Peek(), resume=saver.paths[1], start=1), "")


class Counter(Callback):
    count = 0

    def on_train_batch_end(self, *arguments):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class SaveEarly(Callback):
    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step == 2:
            trainer.save_checkpoint("early.ckpt")


def save_by_lambda():
    return LambdaCallback(on_train_batch_end=partial(SaveEarly().on_train_batch_end))


@pytest.mark.parametrize("saver", [SaveEarly, save_by_lambda])
@pytest.mark.parametrize("order", [1, -1])
def test_each_callback_gets_each_hook_once(order, saver):
    fit(plain_job, LambdaCallback(), *[saver(), Counter()][::order])
    counter = Counter()
    fit(plain_job, LambdaCallback(), *[saver(), counter][::order], resume="early.ckpt")
    assert counter.count == 2 * EPOCH
