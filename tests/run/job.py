"""A preemptible training job, and a scheduler that kills it."""

import multiprocessing
import os
import random
import signal
import time
from contextlib import suppress

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from resumable import ResumableLoader, ResumableState, Run

STEPS_PER_EPOCH = 12


class Augmented(Dataset):
    def __init__(self):
        self.points = torch.randn(8 * STEPS_PER_EPOCH - 3, 6, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point * random.uniform(0.9, 1.1) + 0.1 * torch.randn(6) + np.random.normal(0, 0.1), point.sum()


def build(workers=0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    loader = ResumableLoader(DataLoader(Augmented(), batch_size=8, shuffle=True, **options))
    return ResumableState(model, optimizer, scheduler, loader=loader, total=0.0)


def train_step(state, batch):
    inputs, targets = batch
    loss = (state.model(inputs).squeeze(1) - targets).square().mean()
    state.optimizer.zero_grad()
    loss.backward()
    state.optimizer.step()
    state.scheduler.step()
    state.log(loss=loss)
    state.total += loss.item()


def train(folder, epochs, workers, storage_options=None, report=lambda run: None, **options):
    torch.set_num_threads(1)
    state = build(workers)
    options |= {"every_steps": 3, "keep_last": 2, "keep_best": "mean", "storage_options": storage_options}
    with Run(folder, state, **options) as run:
        if not run.resume().found:
            state.log(mean=100.0)
            run.save()
        while state.epoch < epochs:
            for batch in state.loader:
                train_step(state, batch)
                run.step()
                report(run)
            state.epoch += 1
            state.log(mean=state.total / STEPS_PER_EPOCH)
            state.total = 0.0
            run.save()


def outcome(folder, storage_options=None):
    """All that a finished run leaves, as plain data."""
    state = build()
    run = Run(folder, state, keep_best="mean", storage_options=storage_options)
    result = []
    for path in run.best, run.latest:
        assert state.load(path, storage_options=storage_options).exact
        tensors = [*state.model.state_dict().values()]
        tensors += [value for slots in state.optimizer.state.values() for value in slots.values()]
        histories = {name: list(state.metrics[name]) for name in ("loss", "mean")}
        result.append([state.epoch, state.step, histories, [tensor.tolist() for tensor in tensors]])
    return result


def _main(pipe, environment, options, *arguments):
    def report(run):
        with suppress(OSError, EOFError):  # Once the other end is closed, it runs freely.
            pipe.send((run.state.step, run.verified))
            pipe.recv()

    os.setsid()
    os.environ.update(environment)
    train(*arguments, report, **options)


class Job:
    """`train` in a new process, in a process group of its own. After its first step it takes those that are allowed."""

    def __init__(self, folder, epochs, workers=2, storage_options=None, **options):
        # Forked from a server that has done nothing but import, which saves seconds at each of the many starts.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["resumable._run", "torch._dynamo", "s3fs"])
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, dict(os.environ), options, str(folder), epochs, workers, storage_options)
        self.process = context.Process(target=_main, args=arguments)
        self.process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):  # Orphaned workers too.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def allow(self, steps):
        for _ in range(steps):
            self._pipe.send(None)

    def next_step(self):
        step, self.verified = self._pipe.recv()
        return step

    def finish(self):
        self._pipe.close()
        self.process.join(300)
        return self.process.exitcode


def preempt(folder, epochs, *, kills, storage_options=None):
    """Kill the job at seeded random moments, by either signal, and then let it finish."""
    chance = random.Random(0)
    for kill in range(kills):
        number = signal.SIGTERM if kill % 2 else signal.SIGKILL
        with Job(folder, epochs, storage_options=storage_options) as job:
            steps = chance.randrange(1, 9)
            job.allow(steps + 3)  # It is busy when the signal lands, and yet cannot finish first.
            for _ in range(steps):
                job.next_step()
            time.sleep(chance.uniform(0, 0.01))
            os.kill(job.process.pid, number)
            assert job.finish() == (143 if number == signal.SIGTERM else -9)
    with Job(folder, epochs, storage_options=storage_options) as job:
        assert job.finish() == 0
