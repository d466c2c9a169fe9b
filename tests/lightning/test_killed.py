"""Runs that are killed, and resumed in new processes."""

import os
import signal
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from resumable import ResumeWarning

from ..support import assert_same, kinds
from .jobs import EPOCH, Hooked, Learner, SaveIn, fit, loader, outcome, plain_job, report_of, validation
from .processes import train


def with_workers():
    return Hooked(), {"train_dataloaders": loader(num_workers=1), "val_dataloaders": validation()}, {}


class Feedback(Callback):
    """Its state differs by rank, and steers the training."""

    total = 0.0

    def on_train_batch_start(self, trainer, module, batch, index):
        self.total += batch.mean().item()
        batch += self.total

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def for_two_ranks():
    data = {"train_dataloaders": loader(8 * EPOCH), "val_dataloaders": validation()}
    return Hooked(), data, {"accumulate_grad_batches": 2, "callbacks": [Feedback()]}


def assert_resumed(resumed, unbroken, batches_done):
    for (result, report, rest), (expected, _, whole) in zip(resumed, unbroken, strict=True):
        assert report.exact, report
        assert rest == whole[batches_done:]
        assert_same(result, expected)


@pytest.mark.slow
def test_killed_after_each_step_of_two_epochs(processes, tmp_path):
    unbroken = processes(1, train, with_workers, tmp_path / "unbroken")
    for step in range(1, 2 * EPOCH):
        assert processes(1, train, with_workers, tmp_path / str(step), step) == [None]
        assert_resumed(processes(1, train, with_workers, tmp_path / str(step), None, 1), unbroken, step)


@pytest.mark.slow
def test_two_ranks_are_killed_twice(processes, tmp_path):
    unbroken = processes(2, train, for_two_ranks, tmp_path / "unbroken")
    assert unbroken[0][2] != unbroken[1][2]
    for step in (1, 2):  # In mid-epoch, and after the epoch's last batch.
        assert processes(2, train, for_two_ranks, tmp_path / "killed", step, step - 1) == [None, None]
    assert_resumed(processes(2, train, for_two_ranks, tmp_path / "killed", None, 2), unbroken, EPOCH)
    with_one = processes(1, tolerating_warnings, train, for_two_ranks, tmp_path / "killed")[0][1]
    assert not with_one.exact and "world-size" in kinds(with_one)


def tolerating_warnings(function, *arguments):
    warnings.simplefilter("ignore", ResumeWarning)
    return function(*arguments)


def without_callback(folder):
    ranks = {"strategy": "ddp", "devices": 2}
    fit(for_two_ranks, LastRank(), saver := SaveIn(folder, ["on_train_batch_end"]), max_steps=1, **ranks)
    return report_of(fit(for_two_ranks, resume=saver.paths[0], max_steps=1, **ranks))


class LastRank(Callback):
    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_rank:
            self.count = 1


@pytest.mark.slow
def test_the_first_ranks_report_names_what_differs_on_another(processes, tmp_path):
    report = processes(2, tolerating_warnings, without_callback, tmp_path)[0]
    assert not report.exact and "callbacks/LastRank: on rank 1" in str(report)


def from_every_hook(job, folder):
    saver, ranks = SaveIn(folder), {"strategy": "ddp", "devices": 2}
    expected = outcome(fit(job, saver, start=dist.get_rank(), **ranks))
    reports = []
    for path in saver.paths:
        resumed = fit(job, resume=path, start=5, **ranks)
        assert_same(outcome(resumed), expected, path)
        reports.append(report_of(resumed))
    return reports


@pytest.mark.slow
def test_two_ranks_from_every_hook(processes, tmp_path):
    for reports in processes(2, from_every_hook, for_two_ranks, tmp_path):
        assert reports and all(report.exact for report in reports)


class Zero(Learner):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)


def with_zero():
    return Zero(), {"train_dataloaders": loader(8 * EPOCH)}, {}


@pytest.mark.slow
def test_a_zero_redundancy_optimizer_is_loaded_from_lightnings_copy(processes, tmp_path):
    unbroken = processes(2, train, with_zero, tmp_path / "unbroken")
    processes(2, train, with_zero, tmp_path / "killed", 3)
    resumed = processes(2, tolerating_warnings, train, with_zero, tmp_path / "killed", None, 1)
    assert_same(resumed[0][0], unbroken[0][0])


class Terminate(Callback):
    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def terminated(folder):
    with pytest.raises(SIGTERMException):
        fit(plain_job, Terminate(), OnExceptionCheckpoint(folder))
    return True


def test_sigterm(processes, tmp_path):
    assert processes(1, terminated, tmp_path) == [True]
    expected = outcome(fit())
    resumed = fit(resume=tmp_path / "on_exception.ckpt", start=1)
    assert report_of(resumed).exact and len(resumed.lightning_module.batches) == 2 * EPOCH - 2
    assert_same(outcome(resumed), expected)


class Notice(Callback):
    """SLURM's signal reaches the last rank, the first time that this hook runs after a step."""

    def __init__(self, hook):
        setattr(self, hook, self.send)
        self.sent = False

    def send(self, trainer, *arguments):
        if trainer.global_step and not self.sent and trainer.global_rank == trainer.world_size - 1:
            self.sent = True
            os.kill(os.getpid(), signal.SIGUSR1)


def requeued(hook):
    """The outcomes of the run that got the notice and of the requeued one, its report, and the calls of `scontrol`."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS=str(size), SLURM_NTASKS_PER_NODE=str(size), SLURM_JOB_NAME="a")
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_NODEID="0", SLURM_NODELIST="127.0.0.1")
    calls, ranks = [], {"strategy": "ddp", "devices": size} if size > 1 else {}
    signal_connector.call = lambda command: calls.append(command) or 0
    unbroken = outcome(fit(for_two_ranks, Notice(hook), start=rank, **ranks))
    resumed = fit(for_two_ranks, Notice(hook), start=5, **ranks)
    return unbroken, outcome(resumed), report_of(resumed), calls


def test_slurms_notice_waits_for_the_end_of_the_batch_on_all_ranks(processes):
    results = processes(2, tolerating_warnings, requeued, "on_after_backward")
    assert results[0][3] == [["scontrol", "requeue", "7"]]
    for unbroken, resumed, report, _ in results:
        assert report.exact, str(report)
        assert_same(resumed, unbroken)


@pytest.mark.slow
def test_slurms_notice_does_not_wait_for_a_validation(processes):
    [(_, _, report, calls)] = processes(1, tolerating_warnings, requeued, "on_validation_batch_end")
    assert calls and not report.exact and "saved on SLURM's signal" in str(report)


def forking(folder):
    """Lightning starts the ranks itself."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = {"strategy": "ddp_fork", "devices": 2}
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = fit(for_two_ranks, saver, **ranks)
    resumed = fit(for_two_ranks, resume=folder / "step=1.ckpt", start=1, **ranks)
    return dict(resumed.lightning_module.state_dict()), dict(unbroken.lightning_module.state_dict())


@pytest.mark.slow
def test_ranks_that_lightning_forks(processes, tmp_path):
    assert_same(*processes(1, forking, tmp_path)[0])


class Classifier(pl.LightningModule):
    NAME = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self):
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.model, self.batches = AutoModelForSequenceClassification.from_pretrained(self.NAME).train(), []

    def training_step(self, batch, index):
        loss = self.model(**batch).loss
        self.batches.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-4)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def fine_tuning():
    from transformers import AutoTokenizer

    moods = ["dull", "lovely", "dreadful", "moving"]
    texts = [f"The {thing} was {mood}." for thing in ("film", "book", "play") for mood in moods]
    tokens = AutoTokenizer.from_pretrained(Classifier.NAME)(texts, padding=True, return_tensors="pt")
    rows = [{key: value[index] for key, value in tokens.items()} | {"labels": index % 2} for index in range(len(texts))]
    return Classifier(), {"train_dataloaders": DataLoader(rows, batch_size=4, shuffle=True)}, {}


@pytest.mark.network
def test_a_pretrained_model_is_fine_tuned_killed_and_resumed(processes, tmp_path):
    unbroken = processes(1, train, fine_tuning, tmp_path / "unbroken")
    assert processes(1, train, fine_tuning, tmp_path / "killed", 2) == [None]
    assert_resumed(processes(1, train, fine_tuning, tmp_path / "killed", None, 1), unbroken, 2)
