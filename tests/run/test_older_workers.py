"""Data workers that were started before the run, in a job whose every process gets the signal."""

import multiprocessing
import os
import signal
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import resumable
from resumable import ResumableState, Run
from resumable._run import workers

from .small import learn, small, weights
from .test_notices import job_of, steps


def with_run(folder, method, notice):
    """The notice comes in a validation, whose workers were idle when the block began."""
    validation = DataLoader(range(8), num_workers=2, persistent_workers=True, multiprocessing_context=method)
    next(iter(validation))
    with Run(folder, state := small(), ignore=["validation"]) as run:
        run.resume()
        while state.epoch < 3:
            learn(state)
            run.step()
            for batch in validation:
                if (state.epoch, batch) == (1, 0):
                    notice()
            state.epoch += 1
            run.save()
    return weights(state)


def with_loop(folder, method, notice):
    """The notice comes in a step, which then takes more batches than the workers had prefetched."""
    batches = iter(DataLoader([1.0] * 99, num_workers=1, multiprocessing_context=method))
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for step in resumable.loop(range(3), folder, ignore=["batches", "notice"]):
        optimizer.zero_grad()
        if step == 1:
            notice()
            assert multiprocessing.active_children()  # torch asks that whenever a batch is slow to come.
        for _ in range(8):
            model(next(batches).float() * torch.randn(1)).square().backward()
        optimizer.step()
    return [parameter.tolist() for parameter in model.parameters()]


def trainer(pipe, script, folder, method):
    def notice():
        pipe.send(None)
        pipe.recv()

    os.setsid()
    multiprocessing.set_forkserver_preload([])
    script(folder, method, notice)


def signal_each_process(job, number):
    """The trainer last, when those that cannot take it have died."""
    for child in psutil.Process(job.pid).children(recursive=True):
        child.send_signal(number)
    time.sleep(0.1)
    os.kill(job.pid, number)


@pytest.mark.parametrize(
    ("script", "method", "number"),
    [
        (with_run, "fork", signal.SIGTERM),
        (with_loop, "fork", signal.SIGUSR1),
        pytest.param(with_loop, "forkserver", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(with_loop, "spawn", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(with_run, "spawn", signal.SIGUSR1, marks=pytest.mark.slow),
        pytest.param(with_run, "forkserver", signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
@pytest.mark.sampled(2)
def test_the_job_saves_leaves_no_process_and_resumes_exactly(tmp_path, script, method, number):
    with job_of(trainer, script, tmp_path / "stopped", method) as (job, pipe):
        pipe.recv()
        children = psutil.Process(job.pid).children(recursive=True)
        signal_each_process(job, number)
        pipe.send(None)
        job.join(300)
        assert (job.exitcode, steps(tmp_path / "stopped")[-1:]) == (128 + number, [2])
        wait_until_ended(children)
    assert script(tmp_path / "stopped", "fork", lambda: None) == script(tmp_path / "unbroken", "fork", lambda: None)


def wait_until_ended(processes):
    deadline = time.monotonic() + 300
    while any(map(workers.is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_they_end_when_their_trainer_is_killed(tmp_path):
    with job_of(trainer, with_loop, tmp_path, "fork") as (job, pipe):
        pipe.recv()
        children = psutil.Process(job.pid).children()
        job.kill()
        wait_until_ended(children)


class Noise(Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.rand(())


@pytest.mark.parametrize("package", ["torch", "torchdata"])
@pytest.mark.sampled(2)
def test_no_batch_and_no_draw_changes(tmp_path, package):
    cls = DataLoader
    if package == "torchdata":
        cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def served(*, in_run):
        torch.manual_seed(0)
        loader = cls(Noise(), shuffle=True, num_workers=2, persistent_workers=True, multiprocessing_context="fork")
        first = next(batches := iter(loader))
        if in_run:
            with Run(tmp_path, ResumableState()):
                for worker in batches._workers:
                    os.kill(worker.pid, signal.SIGUSR1)
        return [batch.item() for batch in (first, *iter(batches.__next__, None), *loader, torch.rand(()))]

    assert served(in_run=True) == served(in_run=False)


class Stuck(Dataset):
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 9

    def __getitem__(self, index):
        time.sleep(600 * (index >= self.first))
        return index


@pytest.mark.parametrize("has_answered", [True, False])
def test_a_stuck_one_ends_when_its_trainer_terminates_it(tmp_path, monkeypatch, has_answered):
    if not has_answered:
        monkeypatch.setattr(workers, "PATIENCE", 0)
    next(batches := iter(DataLoader(Stuck(3 if has_answered else 1), num_workers=1, multiprocessing_context="fork")))
    with Run(tmp_path, ResumableState()):
        if has_answered:
            next(batches)
        (worker,) = batches._workers
        worker.terminate()
        worker.join(300)
    assert worker.exitcode == 0


def beside_a_stuck_worker(pipe, folder):
    os.setsid()
    workers.PATIENCE = 0
    next(batches := iter(DataLoader(Stuck(1), num_workers=1, multiprocessing_context="fork")))
    with Run(folder, ResumableState()) as run:
        pipe.send(None)
        batches._workers[0].join()
        time.sleep(0.2)  # torch would report its death in mid-step.
        run.step()


def test_the_death_of_one_that_never_answered_does_not_disturb_the_step(tmp_path):
    with job_of(beside_a_stuck_worker, tmp_path) as (job, pipe):
        pipe.recv()
        (worker,) = psutil.Process(job.pid).children()
        job.terminate()
        worker.terminate()
        job.join(300)
        assert (job.exitcode, steps(tmp_path)) == (128 + signal.SIGTERM, [1])
