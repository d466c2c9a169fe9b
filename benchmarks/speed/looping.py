"""What `resumable.loop` adds to an iteration that does not save, and to a checkpoint.

An iteration with an empty body is set against a step of the demo's model, in the training thread's CPU time: over a
range, and over three loaders less the bare loader's time. The demo's loader augments, in two workers. The checkpoint is
that of a script like nanoGPT.
"""

from __future__ import annotations

import itertools
import logging
import random
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

from resumable import ResumableLoader, ResumableState, Run, loop

from .results import Result, Target
from .timing import interleave, scratch
from .workload import SIZES, Gpt, Setup

_WARM_UP = 20
_BATCH, _TOKENS = 4, 64


class _Augmented(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """As in the demo. Any code of the user's may draw, so each batch needs its seed."""

    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index] * random.uniform(0.8, 1.2) + 0.1 * torch.randn(64), self.labels[index]


def measure(setup: Setup) -> Iterator[Result]:
    logging.getLogger("resumable").setLevel(logging.WARNING)
    yield _iteration(setup)
    yield _checkpoint(setup)


def _iteration(setup: Setup) -> Result:
    """The loop is timed with an empty body, since a difference between two timings of whole steps would be noise."""
    count = 30 if setup.size == SIZES["tiny"] else 500
    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    optimizer = torch.optim.AdamW([{"params": [parameter]} for parameter in model.parameters()])
    images, labels = torch.randn(32, 64), torch.randint(10, (32,))
    batches = TensorDataset(images.repeat(count + _WARM_UP, 1), labels.repeat(count + _WARM_UP))

    def timed(iterable: Iterable[object], *, trains: bool = False) -> float:
        for index, _ in enumerate(iterable):
            if index == _WARM_UP:
                start = time.thread_time()
            if trains:
                optimizer.zero_grad()
                functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            end = time.thread_time()
        return (end - start) / count * 1e6

    def inside(iterable: Iterable[object]) -> float:
        with scratch(setup.folder) as folder:
            for _ in loop(range(1), folder, save_on_exit=False):
                microseconds = timed(loop(iterable))
        return microseconds

    step, ours = "A step of the demo's model", "`loop` over a range"
    trials = {
        step: lambda: timed(range(count + _WARM_UP), trains=True),
        ours: lambda: inside(range(count + _WARM_UP)),
    }
    loaders = {
        "a `DataLoader` of tensors": partial(DataLoader, batches, 32, shuffle=True),
        "the demo's loader": partial(DataLoader, _Augmented(*batches.tensors), 32, shuffle=True, num_workers=2),
        "the demo's loader without workers": partial(DataLoader, _Augmented(*batches.tensors), 32, shuffle=True),
    }
    for name, build in loaders.items():
        trials[f"A batch of {name}"] = lambda build=build: timed(build())
        trials[f"`ResumableLoader` over {name}"] = lambda build=build: timed(ResumableLoader(build()))
        trials[f"`loop` over {name}"] = lambda build=build: inside(build())
    result = Result("loop", "An iteration that does not save", interleave(trials, setup.rounds), unit="µs")
    result.compare("An iteration of `loop`, as a share of a small step", step, 2, ours, "%")
    for name in loaders:
        added = result.fastest(f"`loop` over {name}") - result.fastest(f"A batch of {name}")
        work = f"What `loop` adds to a batch of {name}, as a share of that step"
        result.targets.append(Target(work, 100 * added / result.fastest(step), 2, "%"))
    return result


def _checkpoint(setup: Setup) -> Result:
    size = SIZES["tiny"] if setup.size == SIZES["tiny"] else SIZES["small"]
    with scratch(setup.folder, "listed") as listed, scratch(setup.folder, "found") as found:
        batch_bytes = _train_like_nanogpt(Gpt(size), size.vocabulary, found, listed)
        sizes = [sum(file.stat().st_size for file in folder.glob("*.safetensors")) for folder in (listed, found)]
    against, ours = "Listed by hand, plus the batch fetched ahead", "Found by `loop`"
    samples = {against: [(sizes[0] + batch_bytes) / 1e3], ours: [sizes[1] / 1e3]}
    result = Result("loop-size", "The checkpoint of a script like nanoGPT", samples, unit="kB")
    return result.compare("A checkpoint of `loop`, against one listed by hand", against, 1.02, ours)


def _train_like_nanogpt(model: nn.Module, vocabulary: int, found: Path, listed: Path) -> int:
    optimizer = torch.optim.AdamW(model.parameters())
    iteration, best, tokens = 0, float("inf"), torch.randint(vocabulary, (_BATCH, _TOKENS + 1))
    for _ in loop(itertools.count(), found):
        logits = model(tokens[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        tokens = torch.randint(vocabulary, (_BATCH, _TOKENS + 1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        iteration, best = iteration + 1, min(best, loss.item())
        if iteration == 2:
            break
    Run(listed, ResumableState(model, optimizer, iteration=iteration, best=best), background=False).save()
    return tokens.nbytes
