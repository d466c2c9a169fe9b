"""Large plain data, beside `torch.save` and `torch.load`.

The time is that of a save that is not synced, plus a load.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from resumable import ResumableState

from .results import OURS, Result
from .timing import interleave, scratch, seconds
from .workload import Setup

TORCH = "torch.save and torch.load"


def measure(setup: Setup) -> Iterator[Result]:
    count = setup.size.records * 3 // 100
    records = [{"step": step, "loss": 1 / (step + 1), "split": "train"} for step in range(count)]
    scores = {f"sample {index}": index / 7 for index in range(setup.size.records // 5)}
    yield _compare(setup, "records", f"{count:,} small dicts in a list", records)
    yield _compare(setup, "scores", f"a dict of {len(scores):,} numbers", scores)


def _compare(setup: Setup, key: str, title: str, data: Any) -> Result:
    state = ResumableState(data=data)
    works = {
        "save": (partial(state.save, durable=False), partial(torch.save, data)),
        "load": (lambda path: ResumableState(data=type(data)()).load(path), torch.load),
    }

    def trial(work: str, tool: int) -> float:
        path: Path
        with scratch(setup.folder) as path:
            if work == "load":
                works["save"][tool](path)
            return seconds(lambda: works[work][tool](path))

    trials = {f"{name}, {work}": partial(trial, work, i) for work in works for i, name in enumerate((OURS, "torch"))}
    samples = interleave(trials, setup.rounds)
    for name, total in (OURS, OURS), ("torch", TORCH):
        samples[total] = [a + b for a, b in zip(samples[f"{name}, save"], samples[f"{name}, load"], strict=True)]
    result = Result(key, f"Save and load of {title}", samples)
    return result.compare(f"Save and load of {title}, against `torch.save` and `torch.load`", TORCH, 1.5)
