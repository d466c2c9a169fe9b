"""With another number of devices and the same global batch, a run goes on with the very next samples."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from .jobs import fit, report_of

SAMPLES, STEPS = 48, 6  # Of an epoch.


class Recording(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(1, 1)

    def training_step(self, batch, index):
        LOG.append((self.global_step, batch.tolist(), self.optimizers().param_groups[0]["lr"]))
        return (self.net(batch[:, None] / SAMPLES) - 1).square().mean()

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            LOG.append((self.global_step, [], "validation"))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


LOG = []


def train(folder, batch_size, accumulation, resume=None):
    def job():
        training = DataLoader(range(SAMPLES), batch_size, shuffle=True)
        return Recording(), {"train_dataloaders": training, "val_dataloaders": DataLoader(range(2), 2)}, {}

    ranks = {"strategy": "ddp", "devices": dist.get_world_size()} if dist.is_initialized() else {}
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = fit(job, saver, resume=resume, accumulate_grad_batches=accumulation, **ranks)
    return LOG, report_of(trainer), trainer.global_step


def by_step(ranks):
    """For each optimizer step, the samples of all ranks, and the rates and validations."""
    steps = {}
    for step, samples, event in (record for log, *_ in ranks for record in log):
        steps.setdefault(step, ([], set()))[0].extend(samples)
        steps[step][1].add(event)
    return {step: (sorted(samples), events) for step, (samples, events) in steps.items()}


# Devices, batch size and accumulation.
@pytest.mark.parametrize(
    "before, after",
    [((2, 4, 1), (1, 4, 2)), ((1, 2, 4), (2, 4, 1)), pytest.param((2, 4, 1), (1, 8, 1), marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_the_epoch_goes_on_with_the_next_samples_at_the_right_rate(before, after, processes, tmp_path):
    expected = by_step(processes(before[0], train, tmp_path / "first", *before[1:]))
    resumed = processes(after[0], train, tmp_path / "second", *after[1:], tmp_path / "first/step=2.ckpt")
    steps = by_step(resumed)
    assert [steps[step] for step in range(2, STEPS)] == [expected[step] for step in range(2, STEPS)]
    assert {step: events for step, (_, events) in steps.items()} == {s: e for s, (_, e) in expected.items() if s >= 2}
    assert sorted(sample for step in range(STEPS, 2 * STEPS) for sample in steps[step][0]) == list(range(SAMPLES))
    assert not resumed[0][1].exact and resumed[0][2] == 2 * STEPS
