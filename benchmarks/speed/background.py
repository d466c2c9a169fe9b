"""Background saves: the pause, and what the write costs the training that goes on beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from ..peers import Dcp, Resumable
from .results import Result
from .timing import interleave, scratch, seconds
from .workload import Gpt, Setup, trained_job

_STEPS = 4
_TOKENS = 32
_MOST_TRAINING_ROUNDS = 3


def measure(setup: Setup) -> Iterator[Result]:
    job = trained_job(Gpt(setup.size).to(setup.device))
    ours, theirs = Resumable(job), Dcp(job)
    tokens = torch.randint(setup.size.vocabulary, (1, _TOKENS + 1), device=setup.device)

    def pause(start: Callable[[Path], Any]) -> float:
        with scratch(setup.folder) as path:
            writes = []
            taken = seconds(lambda: writes.append(start(path)))
            writes[0].result()
            return taken

    def step() -> None:
        functional.cross_entropy(job.model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
        job.optimizer.step()
        job.optimizer.zero_grad()

    def train(start: Callable[[Path], Any]) -> float:
        def work() -> None:
            write = start(path)
            for _ in range(_STEPS):
                step()
            if write is not None:
                write.result()

        with scratch(setup.folder) as path:
            return seconds(work)

    starts = {ours.name: ours.save_in_background, theirs.name: theirs.save_in_background}
    samples = interleave({name: partial(pause, start) for name, start in starts.items()}, setup.rounds)
    result = Result("pause", "Pause for a background save, after the first", samples)
    yield result.compare("Pause for a background save, against `dcp.async_save`", theirs.name, 0.35)

    step()
    ways: dict[str, Callable[[Path], Any]] = {
        "no save": lambda path: None,
        **{f"{name}, in the background": start for name, start in starts.items()},
        f"{ours.name}, blocking": ours.save,
    }
    trials = {name: partial(train, start) for name, start in ways.items()}
    samples = interleave(trials, min(setup.rounds, _MOST_TRAINING_ROUNDS), warm_up=False)
    yield Result("training", f"One synced save and {_STEPS} training steps, until all have ended", samples)
