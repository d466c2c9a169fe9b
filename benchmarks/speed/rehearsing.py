"""`resumable rehearse` against the training that it covers, and its memory against the number of steps.

The whole command on a small model is set against its script alone, up to the last compared step. Memory is the peak of
all its processes, at 500 and at 5,000 steps.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from .results import OURS, Result, Target
from .timing import interleave, scratch, seconds
from .workload import Setup

_SCRIPT = """
import os, sys
import torch
from torch import nn

out, width, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
os.makedirs(out, exist_ok=True)
model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width), nn.Linear(width, 1))
optimizer, first = torch.optim.AdamW(model.parameters()), 0
if os.path.exists(f"{out}/last.pt"):
    first, weights, moments, generator = torch.load(f"{out}/last.pt")
    model.load_state_dict(weights), optimizer.load_state_dict(moments), torch.set_rng_state(generator)
for step in range(first, last):
    optimizer.zero_grad()
    (model(torch.randn(64, 64)) - 1).square().mean().backward()
    optimizer.step()
    if step % 100 == 99:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), f"{out}/last.pt")
"""
_ENDLESS, _WIDTH, _NARROW = 10**9, 512, 8
_FEW, _MANY = 500, 5_000  # Steps, for the memory.


def measure(setup: Setup) -> Iterator[Result]:
    script = setup.folder / "train.py"
    script.write_text(_SCRIPT)

    def rehearsal(width: int, *options: str) -> list[str]:
        training = [sys.executable, str(script), "{dir}", str(width), str(_ENDLESS)]
        return [sys.executable, "-m", "resumable", "rehearse", "--json", *options, "--", *training]

    covered = 0

    def rehearse() -> None:
        nonlocal covered
        verdict = json.loads(subprocess.check_output(rehearsal(_WIDTH), stderr=subprocess.DEVNULL))
        covered = verdict["stop"] + verdict["compared"]

    def train(folder: Path) -> None:
        subprocess.check_call([sys.executable, script, folder, str(_WIDTH), str(covered)])

    def training() -> float:
        with scratch(setup.folder) as folder:
            return seconds(lambda: train(folder))

    plain = "The script alone, as far as the rehearsal goes"
    samples = interleave({OURS: lambda: seconds(rehearse), plain: training}, setup.rounds, warm_up=False)
    result = Result("rehearse", f"A rehearsal that covers {covered} steps, start-up included", samples)
    yield result.compare("A rehearsal, against the training that it covers", plain, 4)

    peaks = {f"{steps:,} steps": [_peak(rehearsal(_NARROW, "--steps", str(steps)))] for steps in (_FEW, _MANY)}
    (few,), (many,) = peaks.values()
    growth = Target("A rehearsal's memory, for ten times the steps", many / few, 1.02, "x")
    yield Result("rehearse-memory", "Peak memory of all the processes of a rehearsal", peaks, "MB", [growth])


def _peak(command: list[str]) -> float:
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as first:
        while first.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (first, *first.children(recursive=True))))
            time.sleep(0.2)
    if first.returncode:
        raise subprocess.CalledProcessError(first.returncode, command)
    return peak / 1e6
