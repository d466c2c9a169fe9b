"""`CheckpointIO`."""

import os
import pickle
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors import safe_open

from resumable import CorruptError, UnsupportedError
from resumable._format.native import Encoded
from resumable._tools import cli
from resumable.lightning import CheckpointIO

from ..support import assert_same
from .jobs import EPOCH, Learner, fit, outcome, plain_job


def train(*callbacks, **settings):
    return fit(plain_job, *callbacks, plugins=[CheckpointIO()], **settings)


def every_step(**options):
    return ModelCheckpoint("run", "{step}", every_n_train_steps=1, **options)


def test_model_checkpoint_keeps_and_finds_its_files():
    expected = outcome(fit())
    train(every_step(save_last=True), max_steps=3)
    assert sorted(os.listdir("run")) == ["last.ckpt", "step=3.ckpt"]
    with safe_open("run/last.ckpt", "pt") as file:
        assert "state_dict/net.fc1.weight" in file.keys()  # noqa: SIM118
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


def test_a_converted_file_opens_in_stock_lightning():
    trainer = train(every_step(), max_steps=2)
    assert cli.main(["convert", "run/step=2.ckpt", "stock.ckpt", "--to", "torch"]) == 0
    assert_same(Learner.load_from_checkpoint("stock.ckpt").state_dict(), trainer.lightning_module.state_dict())


def test_a_flipped_bit_is_noticed():
    train(every_step(), max_steps=1)
    data = bytearray((path := Path("run/step=1.ckpt")).read_bytes())
    data[-2000] ^= 1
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
    write, may_write, seen = Encoded.write, threading.Event(), []

    def held(self, location, **options):
        assert location.name != "step=2.ckpt" or may_write.wait(60)
        return write(self, location, **options)

    def look():
        seen.extend(os.listdir("run"))
        may_write.set()

    monkeypatch.setattr(Encoded, "write", held)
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


def test_what_cannot_be_stored_is_refused_by_its_path():
    plugin = pickle.loads(pickle.dumps(CheckpointIO()))
    with pytest.raises(UnsupportedError, match="hyper_parameters/activation"):
        plugin.save_checkpoint({"epoch": 0, "hyper_parameters": {"activation": torch.nn.ReLU()}}, "never.ckpt")
    assert not os.listdir()


def test_a_trainer_without_the_plug_in_is_told_so(tmp_path):
    fit(max_steps=1, plugins=[CheckpointIO()]).save_checkpoint(tmp_path / "ours.ckpt")
    with pytest.raises(UnsupportedError, match="give the trainer that plug-in"):
        fit(resume=tmp_path / "ours.ckpt")
