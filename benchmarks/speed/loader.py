"""An epoch of batches that cost next to nothing to make, so that all of the loader's own work shows."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from resumable import ResumableLoader, ResumableState

from .results import OURS, Result
from .timing import interleave, seconds
from .workload import Setup

_BATCH = 32


class _Rows(IterableDataset[Any]):
    def __init__(self, table: TensorDataset) -> None:
        self.table = table

    def __iter__(self) -> Iterator[Any]:
        return map(self.table.__getitem__, range(len(self.table)))


def _seeded(loader: Iterable[Any]) -> Iterator[Any]:
    """The least that a seed for each batch costs. No generator is put back, and no position is kept."""
    for number, batch in enumerate(loader):
        for seed in torch.default_generator.manual_seed, random.seed, np.random.seed:
            seed(number)
        yield batch


def _epoch(loader: Iterable[Any]) -> float:
    return seconds(lambda: deque(loader, maxlen=0))


def measure(setup: Setup) -> Iterator[Result]:
    count = min(setup.size.records, 2000 * _BATCH)
    table = TensorDataset(torch.randn(count, 8), torch.arange(count))
    datasets: dict[str, Any] = {
        "rows of a TensorDataset": table,
        "bare integers": range(count),
        "a stream": _Rows(table),
    }
    for name, dataset in datasets.items():
        bare = DataLoader(dataset, _BATCH, shuffle=not isinstance(dataset, IterableDataset))
        state = ResumableState(loader=ResumableLoader(bare))
        trials = {
            OURS: partial(_epoch, state.loader),
            "DataLoader": partial(_epoch, bare),
            "DataLoader, with the seeding alone": lambda bare=bare: _epoch(_seeded(bare)),
        }
        samples = interleave(trials, setup.rounds)
        result = Result(f"loader: {name}", f"An epoch of {count:,} samples in batches of {_BATCH}: {name}", samples)
        yield result.compare(f"An epoch of {name}, against a bare `DataLoader`", "DataLoader", 1.5)
