"""python -m benchmarks.soak [--kills N] [SCENARIO ...]

Kills training jobs at random moments and starts them again. Every start must resume from a step no earlier than the
last whose save had returned, with no warning, and every step must give the bits of a job that was never killed.
"""

from __future__ import annotations

import argparse
import hashlib
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset

from resumable import ResumableLoader, ResumableState, ResumeWarning, Run

from .markdown import table
from .s3_server import ENVIRONMENT, S3Server

_PATIENCE = 300  # Seconds. A job that is silent for longer has hung.
_SAVE_EVERY = 2

# Jobs are forked from a process that has done nothing but import.
_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOAD = ["torch._dynamo", "torch.distributed.optim", "torch.distributed.tensor", "resumable._storage.s3"]


@dataclass(frozen=True)
class Scenario:
    title: str
    share: float  # Of the kills.
    ranks: int = 1
    on_s3: bool = False
    width: int = 256  # Of the model. At 700 a checkpoint is a multipart upload.


SCENARIOS = {
    "local": Scenario("Local files", 0.4),
    "s3": Scenario("S3", 0.25, on_s3=True, width=700),
    "ranks": Scenario("Two ranks, sharded, local files", 0.25, ranks=2),
    "ranks-s3": Scenario("Two ranks, sharded, S3", 0.1, ranks=2, on_s3=True),
}


@dataclass(frozen=True)
class Start:
    """One start of a job. Without a folder it saves nothing."""

    scenario: Scenario
    folder: str | None
    storage_options: dict[str, object] | None = None
    background: bool = False


@dataclass(frozen=True)
class Event:
    kind: str  # "resumed", "stepped", "saved" or "failed".
    step: int = 0
    detail: str = ""  # A digest of the weights, or a traceback.


class LossError(Exception):
    """The promise was broken."""


def _build(scenario: Scenario, rank: int) -> ResumableState:
    torch.manual_seed(0)
    width = scenario.width
    model: nn.Module = nn.Sequential(nn.Linear(8, width), nn.Dropout(0.2), nn.Linear(width, width), nn.Linear(width, 1))
    if scenario.ranks > 1:
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(1 + rank)
    loader = ResumableLoader(DataLoader(TensorDataset(torch.randn(44, 8), torch.randn(44, 1)), 4, shuffle=True))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 50)
    group = dist.group.WORLD if scenario.ranks > 1 else None
    return ResumableState(model, optimizer, scheduler, loader=loader, process_group=group)


def _train(start: Start, rank: int, pipe: Connection) -> None:
    state = _build(start.scenario, rank)

    def report(kind: str) -> None:
        digest = hashlib.sha256(nn.utils.parameters_to_vector(state.model.parameters()).detach().numpy())
        if rank == 0:
            pipe.send(Event(kind, state.step, digest.hexdigest()))

    with ExitStack() as stack:
        run = None
        if start.folder is not None:
            options = {"background": start.background, "storage_options": start.storage_options}
            run = stack.enter_context(Run(start.folder, state, keep_last=1, **options))
            outcome = run.resume()
            if outcome.found and not outcome.exact:
                raise LossError(outcome)
        report("resumed")
        previous = 0
        for inputs, targets in state.loader.forever():
            state.optimizer.zero_grad()
            nn.functional.mse_loss(state.model(inputs), targets).backward()
            state.optimizer.step()
            state.scheduler.step()
            state.step += 1
            report("stepped")
            if run is not None and state.step % _SAVE_EVERY == 0:
                run.save()
                # A background save returns once the one before it is whole.
                whole, previous = previous if start.background else state.step, state.step
                if rank == 0 and whole:
                    pipe.send(Event("saved", whole))


def _main(start: Start, rank: int, meeting: str, pipe: Connection) -> None:
    os.environ.update(ENVIRONMENT, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    warnings.simplefilter("error", ResumeWarning)
    try:
        if (size := start.scenario.ranks) > 1:
            dist.init_process_group("gloo", store=dist.FileStore(meeting, size), rank=rank, world_size=size)
        _train(start, rank, pipe)
    except BaseException:
        pipe.send(Event("failed", detail=traceback.format_exc()))
    os._exit(1)


class Job:
    def __init__(self, start: Start, meeting: str) -> None:
        self.processes, self._pipes = [], []
        for rank in range(start.scenario.ranks):
            ours, theirs = _CONTEXT.Pipe(duplex=False)
            self.processes.append(_CONTEXT.Process(target=_main, args=(start, rank, meeting, theirs)))
            self.processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def next_event(self) -> Event:
        ready = wait(self._pipes, _PATIENCE)
        if not ready:
            raise LossError("The job hangs.")
        event = ready[0].recv()
        if event.kind == "failed":
            raise LossError(event.detail)
        return event

    def last_events(self) -> Iterator[Event]:
        """What the first rank said before it died. A rank that has lost its peer fails, as it should."""
        with suppress(EOFError, OSError):
            while (event := self._pipes[0].recv()).kind != "failed":
                yield event

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()


@contextmanager
def _running(start: Start) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as meeting:
        job = Job(start, f"{meeting}/store")
        try:
            yield job
        finally:
            job.kill()


class Ledger:
    """What the jobs of one scenario have said."""

    def __init__(self) -> None:
        self.saved = 0
        self.digests: dict[int, str] = {}

    def enter(self, event: Event) -> Event:
        if event.kind == "saved":
            self.saved = event.step
        elif self.digests.setdefault(event.step, event.detail) != event.detail:
            raise LossError(f"Step {event.step} has other weights than it had before.")
        if event.kind == "resumed":
            if event.step < self.saved:
                raise LossError(f"Step {self.saved} had been saved, but the job resumed at step {event.step}.")
            self.saved = event.step
        return event


def soak(scenario: Scenario, kills: int, folder: str, options: dict[str, object] | None, chance: random.Random) -> int:
    """Raises `LossError`, or gives the number of steps that were compared."""
    ledger = Ledger()

    def until_saved(job: Job) -> None:
        while ledger.enter(job.next_event()).kind != "saved":
            pass

    for _ in range(kills):
        with _running(Start(scenario, folder, options, background=chance.random() < 0.5)) as job:
            ledger.enter(job.next_event())
            began = time.monotonic()
            if chance.random() < 0.7:  # Otherwise it may die in its first save, which clears up after the last kill.
                until_saved(job)
            time.sleep(chance.uniform(0, max(time.monotonic() - began, 0.03)))  # Anywhere in the next save.
            chance.choice(job.processes).kill()
            time.sleep(chance.uniform(0, 0.02) if scenario.ranks > 1 else 0)  # The other rank goes on for a moment.
            job.kill()
            for event in job.last_events():
                ledger.enter(event)
    with _running(Start(scenario, folder, options)) as job:
        until_saved(job)
    steps, ledger.saved = max(ledger.digests), 0
    with _running(Start(scenario, None)) as unbroken:
        while ledger.enter(unbroken.next_event()).step < steps:
            pass
    return steps


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description="Kill jobs, and lose nothing.")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)}; default: all")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to test; default: here")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.scenarios if name not in SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]}; choose from {', '.join(SCENARIOS)}")
    scenarios = [SCENARIOS[name] for name in options.scenarios or SCENARIOS]
    os.environ.update(ENVIRONMENT)
    _CONTEXT.set_forkserver_preload(_PRELOAD)
    chance, rows = random.Random(options.seed), []
    for scenario in scenarios:
        kills = round(options.kills * scenario.share / sum(each.share for each in scenarios))
        began = time.monotonic()
        with ExitStack() as stack:
            if scenario.on_s3:
                server = stack.enter_context(S3Server())
                title = f"{scenario.title} ({'SeaweedFS' if server.is_real else 'moto'})"
                steps = soak(scenario, kills, f"{server.new_bucket()}/run", server.options, chance)
            else:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-", dir=options.folder))
                title, steps = scenario.title, soak(scenario, kills, folder, None, chance)
        rows.append([title, f"{kills:,}", f"{steps:,}"])
        print(f"{title}: done in {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(table(["", "Kills", "Steps equal to an unbroken job's"], rows), "Nothing was lost.", sep="\n\n")


if __name__ == "__main__":
    main()
