"""A preemptible training job, and a scheduler that kills it. As a program: FOLDER EPOCHS WORKERS [STORAGE_OPTIONS]."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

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
    loader = ResumableLoader(DataLoader(Augmented(), batch_size=8, shuffle=True, num_workers=workers))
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


def train(folder, epochs, workers, storage_options=None, report=lambda step: None):
    torch.set_num_threads(1)
    state = build(workers)
    with Run(folder, state, every_steps=3, keep_last=2, keep_best="mean", storage_options=storage_options) as run:
        run.resume()
        while state.epoch < epochs:
            for batch in state.loader:
                train_step(state, batch)
                run.step()
                report(state.step)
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


class Job:
    """The program, started in a process group of its own. It takes a step for each byte on its standard input."""

    def __init__(self, folder, epochs, workers=2, storage_options=None):
        arguments = [str(folder), str(epochs), str(workers), json.dumps(storage_options)]
        self.process = subprocess.Popen(
            [sys.executable, "-W", "ignore:This DataLoader will create", "-m", "tests.run.job", *arguments],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):  # Orphaned workers too.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.__exit__(*exception)

    def allow(self, steps):
        self.process.stdin.write(b"." * steps)

    def next_step(self):
        return int(self.process.stdout.readline())

    def finish(self):
        self.process.stdin.close()  # At the end of its input it runs freely.
        return self.process.wait(timeout=300)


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
            job.process.send_signal(number)
            assert job.finish() == (143 if number == signal.SIGTERM else -9)
    with Job(folder, epochs, storage_options=storage_options) as job:
        assert job.finish() == 0


def _report(step):
    print(step, flush=True)
    os.read(0, 1)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), json.loads(sys.argv[4]), _report)
