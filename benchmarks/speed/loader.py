"""The loader's own work on batches that cost next to nothing, and the rows that a resumed stream reads again.

The first is one epoch without workers, shuffled unless it is a stream. The second is a shuffled `datasets` stream,
resumed early and late in an epoch.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from resumable import ResumableLoader, ResumableState

from .results import OURS, Result, Target
from .timing import interleave, seconds
from .workload import Setup

_BATCH = 32
_READS: list[int] = []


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


def _shard_rows(shards: list[range]) -> Iterator[dict[str, int]]:
    for shard in shards:
        for row in shard:
            _READS.append(row)
            yield {"row": row}


def measure_rereading(setup: Setup) -> Iterator[Result]:
    import datasets

    rows = min(setup.size.records, 100_000)
    buffer, shards = rows // 100, 100
    parts = [range(shard, rows, shards) for shard in range(shards)]

    def build() -> ResumableLoader[Any]:
        source = datasets.IterableDataset.from_generator(_shard_rows, gen_kwargs={"shards": parts})
        return ResumableLoader(DataLoader(source.shuffle(seed=0, buffer_size=buffer), _BATCH))

    loader, samples = build(), dict[str, list[float]]()
    batches = iter(loader)
    for percent in (10, 50, 90):
        deque(islice(batches, rows * percent // 100 // _BATCH - loader.position), maxlen=0)
        resumed = build()
        resumed.load_state_dict(loader.state_dict())
        _READS.clear()
        next(iter(resumed))
        samples[f"After {loader.position * _BATCH:,} rows"] = [len(_READS)]
    title = (
        f"Rows read again when a `datasets` stream resumes: {rows:,} rows in {shards} shards, a buffer of {buffer:,}"
    )
    most = max(count for (count,) in samples.values()) / (buffer + 10 * rows / shards)
    work = "Rows that a shuffled stream reads again, against its buffer and the ten shards in use"
    yield Result("reread", title, samples, "rows", [Target(work, most, 2, "x")])
