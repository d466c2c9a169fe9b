"""`lightning.pytorch` and `pytorch_lightning`, side by side or alone."""

import subprocess
import sys
from importlib import import_module

import pytest
import torch
from torch import nn

from resumable.lightning import CheckpointIO, Resumable

from ..support import ROOT, assert_same, seed
from .jobs import QUIET, loader

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]


def train(package, folder, start=0, resume=None):
    pl = import_module(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = nn.Sequential(nn.Linear(6, 6), nn.Dropout()), 0

        def training_step(self, batch, index):
            return self.net(batch).square().mean() * self.seen

        def on_train_batch_end(self, outputs, batch, index):
            self.seen += 1

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    seed(start)
    module, callback = Module(), Resumable()
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
    trainer = pl.Trainer(**QUIET, max_epochs=2, callbacks=[callback, saver], plugins=[CheckpointIO()])
    trainer.fit(module, loader(), ckpt_path=resume)
    return module.state_dict(), callback.report


@pytest.mark.parametrize("first, second", [PACKAGES, PACKAGES[::-1]])
def test_a_run_of_one_package_goes_on_under_the_other(first, second):
    expected, _ = train(first, "first")
    weights, report = train(second, "second", 1, "first/step=3.ckpt")
    assert report.exact, str(report)
    assert_same(weights, expected)


ALONE = """
import sys
sys.modules.update(dict.fromkeys({absent}))
import torch, {package} as pl
from {package}.demos.boring_classes import BoringModel
from resumable.lightning import CheckpointIO, Resumable

for steps in (1, 2):
    callbacks = [Resumable(), pl.callbacks.ModelCheckpoint(".", every_n_train_steps=1, save_last=True)]
    torch.manual_seed(0)
    trainer = pl.Trainer(max_steps=steps, callbacks=callbacks, plugins=[CheckpointIO()], logger=False)
    trainer.fit(BoringModel(), ckpt_path="last")
assert callbacks[0].report.exact
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "package, absent", [(PACKAGES[0], ["pytorch_lightning", "lightning_fabric"]), (PACKAGES[1], ["lightning"])]
)
def test_one_package_is_enough(package, absent):
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})" + ALONE.format(package=package, absent=absent)
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("package", PACKAGES)
def test_the_imported_package_keeps_its_logger(package):
    script = f"""
import logging, sys, {package} as pl
sys.path.insert(0, {str(ROOT)!r})
import resumable.lightning
logging.getLogger("{package}").setLevel(logging.ERROR)
pl.utilities.rank_zero_info("noise")
"""
    assert (
        "noise" not in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stderr
    )
