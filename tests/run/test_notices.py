"""A scheduler's notice to a whole job, with real processes: any kind of data worker, and the real submitit."""

import multiprocessing
import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import submitit
import torch.distributed as dist
from torch.utils.data import DataLoader

import resumable
from resumable import ResumableLoader, ResumableState, Run
from tests.support import ROOT

from .small import learn, small, weights


def steps(folder):
    return [record.step for record in resumable.checkpoints(folder)]


@contextmanager
def job_of(target, *arguments):
    """A process that runs `target`, which is to begin a session of its own, and a pipe to it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["resumable", "torch._dynamo", "s3fs"])
    pipe, theirs = context.Pipe()
    (job := context.Process(target=target, args=(theirs, *arguments))).start()
    theirs.close()
    try:
        yield job, pipe
    finally:
        with suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


def trainer(pipe, folder, method, wrapped, early):
    """The notice comes between two steps, and then the workers must serve more batches than they had prefetched."""
    os.setsid()
    multiprocessing.set_forkserver_preload([])
    loader = DataLoader(range(100), num_workers=1, multiprocessing_context=method)
    loader = ResumableLoader(loader) if wrapped else loader
    if early:
        next(batches := iter(loader))
    with Run(folder, ResumableState(loader=loader if wrapped else None)) as run:
        if not early:
            batches = iter(loader)  # A spawned worker is still importing when the notice comes.
        pipe.send([worker.pid for worker in multiprocessing.active_children()])
        pipe.recv()
        for _ in range(10):
            next(batches)
        run.step()


@pytest.mark.parametrize(
    ("method", "wrapped", "early"),
    [
        ("fork", True, True),
        ("fork", False, True),
        ("spawn", False, False),
        ("forkserver", False, False),
        pytest.param("spawn", True, True, marks=pytest.mark.slow),
        pytest.param("forkserver", True, True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.sampled(2)
def test_sigterm_to_the_whole_job_saves_however_its_workers_were_started(tmp_path, method, wrapped, early):
    with job_of(trainer, tmp_path, method, wrapped, early) as (job, pipe):
        assert len(pipe.recv()) == 1
        os.killpg(job.pid, signal.SIGTERM)
        pipe.send(None)
        job.join(300)
        assert (job.exitcode, steps(tmp_path)) == (128 + signal.SIGTERM, [1])


def test_a_shielded_worker_ends_when_its_trainer_terminates_it():
    others = set(multiprocessing.active_children())
    batches = iter(ResumableLoader(DataLoader(range(9), num_workers=1, multiprocessing_context="fork")))
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    worker.terminate()
    worker.join(300)
    assert worker.exitcode == 0


class Training(submitit.helpers.Checkpointable):
    """At its first start it is preempted as SLURM does it: SIGTERM, and then submitit's notice."""

    def __call__(self, folder):
        job, group = submitit.JobEnvironment(), None
        if job.num_tasks > 1:
            store = Path(folder).with_name(f"store{os.path.exists(folder)}")
            dist.init_process_group("gloo", init_method=f"file://{store}", rank=job.global_rank, world_size=2)
            group = dist.group.WORLD
        with Run(folder, state := small(process_group=group), keep_last=None, every_steps=100) as run:
            run.resume()
            first = state.step
            while state.step < 6:
                if state.step in (1, 3) and first == 0:
                    signal.raise_signal(signal.SIGTERM if state.step == 1 else signal.SIGUSR2)
                learn(state)
                run.step()
        return first, weights(state)


@pytest.mark.parametrize("tasks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_under_submitit_both_signals_save_and_the_job_is_requeued(tmp_path, monkeypatch, tasks):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    executor = submitit.LocalExecutor(tmp_path / "logs")
    executor.update_parameters(timeout_min=30, tasks_per_node=tasks)
    job = executor.submit(Training(), str(tmp_path / "run"))
    unbroken = small()
    for _ in range(6):
        learn(unbroken)
    assert job.results() == [(4, weights(unbroken))] * tasks
    assert steps(tmp_path / "run") == [2, 4, 6]
