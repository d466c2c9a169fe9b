"""`CheckpointIO`."""

import glob
import json
import os
import pickle
import threading
from pathlib import Path, PurePosixPath

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

from resumable import CorruptError
from resumable.lightning import CheckpointIO

from ..support import assert_same
from .jobs import EPOCH, QUIET, Learner, fit, loader, outcome, plain_job, report_of


def train(*callbacks, **settings):
    return fit(plain_job, *callbacks, plugins=[CheckpointIO()], **settings)


def every_step(**options):
    return ModelCheckpoint("run", "{step}", every_n_train_steps=1, **options)


def test_model_checkpoint_keeps_and_finds_its_files():
    expected = outcome(fit())
    train(every_step(save_last=True), max_steps=3)
    assert sorted(os.listdir("run")) == ["last.ckpt", "step=3.ckpt"]
    assert_same(outcome(train(every_step(save_last=True), resume="last", start=1)), expected)


def test_a_file_from_torch_save_loads():
    expected = outcome(fit(plain_job, every_step(save_top_k=-1)))
    assert_same(outcome(train(resume="run/step=2.ckpt", start=1)), expected)


def test_without_the_callback_and_on_a_url():
    trainer = train(resumable=None, max_epochs=1)
    trainer.save_checkpoint("memory://lightning/one.ckpt")
    assert train(resumable=None, resume="memory://lightning/one.ckpt").global_step == 2 * EPOCH
    trainer.strategy.remove_checkpoint("memory://lightning/one.ckpt")
    with pytest.raises(FileNotFoundError):
        train(resume="memory://lightning/one.ckpt")


def test_stock_lightning_opens_the_file():
    trainer = train(every_step(), max_steps=2)
    assert_same(Learner.load_from_checkpoint("run/step=2.ckpt").state_dict(), trainer.lightning_module.state_dict())
    assert fit(resumable=None, resume="run/step=2.ckpt").current_epoch == 2


class Configured(Learner):
    def __init__(self, width: int = 1):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader()


@pytest.mark.slow
def test_the_command_line_of_lightning_resumes(monkeypatch):
    def run(folder, *arguments):
        options = {"ignore": ["model/batches"], "prefer": "auto"}
        ours = {"class_path": "resumable.lightning.Resumable", "init_args": options}
        saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": folder, "save_last": True}}
        trainer = QUIET | {"callbacks": [ours, saver], "plugins": [{"class_path": "resumable.lightning.CheckpointIO"}]}
        Path("config.yaml").write_text(json.dumps({"seed_everything": 0, "trainer": trainer}))
        arguments = ["fit", "--config", "config.yaml", *arguments]
        return LightningCLI(Configured, args=arguments, save_config_kwargs={"overwrite": True}).trainer

    monkeypatch.setattr("sys.argv", ["train.py"])
    monkeypatch.setattr("os.environ", dict(os.environ))  # It leaves its seed there.
    expected = outcome(run("unbroken", "--trainer.max_epochs=2"))
    run("stopped", "--trainer.max_epochs=1", "--model.width=3")
    resumed = run("stopped", "--trainer.max_epochs=2", "--ckpt_path=stopped/last.ckpt")
    assert report_of(resumed).exact
    assert_same(outcome(resumed), expected)


@pytest.mark.parametrize("where", [5000, -2000])  # In the data, and in the archive's table.
def test_a_flipped_bit_is_noticed(where):
    train(every_step(), max_steps=1)
    data = bytearray((path := Path("run/step=1.ckpt")).read_bytes())
    data[where] ^= 1
    path.write_bytes(data)
    with pytest.raises(CorruptError):
        train(resume=path)


class AfterStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == self.step:
            self.action()


def test_training_goes_on_during_a_write_and_the_old_file_stays_until_it_ends(monkeypatch):
    write, may_write, seen = torch.save, threading.Event(), []

    def held(checkpoint, file):
        assert checkpoint["global_step"] != 2 or may_write.wait(60)
        return write(checkpoint, file)

    def look():
        seen.extend(glob.glob("*", root_dir="run"))
        may_write.set()

    monkeypatch.setattr(torch, "save", held)
    train(every_step(), AfterStep(2, look), max_steps=3)
    assert (seen, os.listdir("run")) == (["step=1.ckpt"], ["step=3.ckpt"])


def test_a_failed_write_is_raised_and_removes_nothing():
    with pytest.raises(OSError):
        saver = every_step(enable_version_counter=False)
        train(saver, AfterStep(1, lambda: setattr(saver, "dirpath", "run/step=1.ckpt")), max_steps=4)
    assert os.listdir("run") == ["step=1.ckpt"]


def test_a_link_never_dangles():
    found = []
    train(
        every_step(save_last="link"), AfterStep(2, lambda: found.append(os.path.exists("run/last.ckpt"))), max_steps=3
    )
    assert found == [True]


def test_saving_over_a_link_leaves_its_target():
    train(every_step(save_last="link"), max_steps=1)
    train(every_step(save_last=True, save_top_k=0, enable_version_counter=False), max_steps=2)
    assert [torch.load(f"run/{name}.ckpt")["global_step"] for name in ("step=1", "last")] == [1, 2]


class Uploader(CSVLogger):
    def after_save_checkpoint(self, saver):
        self.steps = [*getattr(self, "steps", []), torch.load(saver.best_model_path)["global_step"]]


def test_a_logger_that_uploads_finds_the_file():
    assert train(every_step(), logger=Uploader("logs"), max_steps=2).logger.steps == [1, 2]


def test_files_of_one_name_are_numbered():
    train(ModelCheckpoint("run", "same", "step", mode="max", every_n_train_steps=1, save_top_k=3), max_steps=3)
    assert sorted(os.listdir("run")) == ["same-v1.ckpt", "same-v2.ckpt", "same.ckpt"]


def test_hyperparameters_that_torch_load_refuses_come_back():
    plugin = pickle.loads(pickle.dumps(CheckpointIO()))
    checkpoint = {"epoch": 0, "hyper_parameters": {"root": PurePosixPath("a")}}
    plugin.save_checkpoint(checkpoint, "paths.ckpt")
    assert plugin.load_checkpoint("paths.ckpt") == checkpoint


def test_without_the_plug_in_a_failed_write_leaves_the_last_file(monkeypatch):
    write = torch.save

    def failing(checkpoint, file):
        write(checkpoint, file)
        assert glob.glob("run/.*.tmp")  # Beside the target, from where a rename can replace that.
        if checkpoint["global_step"] == 2:
            raise OSError("The disk is full.")

    monkeypatch.setattr(torch, "save", failing)
    with pytest.raises(OSError, match="full"):
        fit(plain_job, every_step(save_last=True, save_top_k=0))
    assert os.listdir("run") == ["last.ckpt"] and torch.load("run/last.ckpt")["global_step"] == 1
