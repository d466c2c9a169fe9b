"""What `Run(verify=True)` adds to the training between two checkpoints.

It is the time in `run.step()`, against 100 training steps.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch
from torch.nn import functional

from resumable import ResumableState, Run

from .results import Result
from .timing import interleave, scratch, seconds
from .workload import Gpt, Setup, trained_job

_INTERVAL = 100
_TOKENS = 128  # A step is as short as it can well be, which makes the share as large.


def measure(setup: Setup) -> Iterator[Result]:
    job = trained_job(Gpt(setup.size).to(setup.device))
    state = ResumableState(job.model, job.optimizer)
    tokens = torch.randint(setup.size.vocabulary, (1, _TOKENS + 1), device=setup.device)

    def train() -> None:
        functional.cross_entropy(job.model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
        job.optimizer.step()
        job.optimizer.zero_grad()

    def interval(run: Run) -> float:
        """Verifying happens in `run.step()` alone, so the training in between is timed apart."""
        start = time.perf_counter()
        for _ in range(_INTERVAL):
            run.step()
        return time.perf_counter() - start

    recording, comparing = [], []
    for _ in range(setup.rounds):
        with scratch(setup.folder) as folder, Run(folder, state, background=False, verify=True) as run:
            run.save()
            recording.append(interval(run))
            run.resume()
            comparing.append(interval(run))
            assert run.verified
    steps = interleave({"step": lambda: seconds(train)}, setup.rounds)["step"]
    training = f"{_INTERVAL} training steps of {_TOKENS} tokens, from one"
    samples = {
        training: [_INTERVAL * step for step in steps],
        f"{_INTERVAL} calls of `run.step()` after a save": recording,
        f"{_INTERVAL} calls of `run.step()` after a resume": comparing,
    }
    result = Result("verify", f"`verify=True` with a checkpoint every {_INTERVAL} steps", samples)
    dearest = max((name for name in samples if name != training), key=result.fastest)
    yield result.compare("`verify=True`, as a share of training", training, 1, dearest, "%")
