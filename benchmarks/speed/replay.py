"""A replay buffer of tuples with small arrays, beside `torch.save` and `torch.load`.

The time is that of a save that is not synced, plus a load. A tuple has two arrays of 8 floats and three numbers. The
million has one round, and its memory is measured as in `memory`.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from resumable import ResumableState

from .memory import anonymous_bytes, peak_growth
from .results import OURS, Result, Target
from .timing import interleave, release_memory, scratch, seconds
from .workload import Setup

TORCH = "torch.save and torch.load"


class Buffer:
    def __init__(self) -> None:
        self.items: list[Any] = []
        self.position = 0

    def append(self, item: Any) -> None:
        self.items.append(item)
        self.position += 1


FORMS: dict[str, Callable[[], Any]] = {
    "in a plain object": Buffer,
    "in a list": list,
    "in a deque": partial(deque, maxlen=1_000_000),
}


def fill(buffer: Any, count: int) -> None:
    """As an environment gives them: each observation is one array, in two neighbouring tuples."""
    observations = [row.copy() for row in np.random.default_rng(0).random((count + 1, 8), dtype=np.float32)]
    for step in range(count):
        buffer.append((observations[step], step % 4, step / 7, observations[step + 1], step % 100 == 0))


def round_trips(setup: Setup, make: Callable[[], Any], count: int, rounds: int) -> dict[str, list[float]]:
    state = ResumableState(buffer=make())
    fill(state.buffer, count)
    expected = getattr(state.buffer, "items", state.buffer)

    def trial(name: str) -> float:
        loaded: list[Any] = []  # Freeing it is not part of the load.

        def ours() -> None:
            state.save(path, durable=False)
            resumed = ResumableState(buffer=make())
            resumed.load(path)
            loaded.extend([resumed.buffer, resumed])

        def theirs() -> None:
            torch.save(state.buffer, path)
            loaded.append(torch.load(path, weights_only=False))  # It refuses arrays otherwise.

        with scratch(setup.folder) as path:
            taken = seconds(ours if name == OURS else theirs)
        items = getattr(loaded[0], "items", loaded[0])
        if len(items) != count or not all(map(np.array_equal, items[-1], expected[-1])):
            raise AssertionError(f"{name} did not restore the buffer, so its time means nothing.")
        return taken

    return interleave({name: partial(trial, name) for name in (OURS, TORCH)}, rounds, warm_up=rounds > 1)


def _compare(setup: Setup, form: str, count: int, rounds: int) -> Result:
    title = f"Save and load of a replay buffer of {count:,} tuples {form}"
    result = Result(f"replay-{count}-{form.split()[-1]}", title, round_trips(setup, FORMS[form], count, rounds))
    return result.compare(f"{title}, against `torch.save` and `torch.load`", TORCH, 1.0)


def measure(setup: Setup) -> Iterator[Result]:
    for form in FORMS:
        yield _compare(setup, form, setup.size.records // 20, setup.rounds)


def measure_million(setup: Setup) -> Iterator[Result]:
    """One round, as it takes long."""
    yield _compare(setup, "in a plain object", setup.size.records, 1)
    yield _memory(setup, setup.size.records)


def _memory(setup: Setup, count: int) -> Result:
    saved, resumed = ResumableState(buffer=Buffer()), ResumableState(buffer=Buffer())
    fill(saved.buffer, count)
    with scratch(setup.folder) as path:
        to_save = peak_growth(partial(saved.save, path, durable=False))
        release_memory()
        before = anonymous_bytes(os.getpid())
        to_load = peak_growth(partial(resumed.load, path))
        release_memory()
        restored = anonymous_bytes(os.getpid()) - before
    samples = {"a save": [to_save / 1e6], "a load": [(to_load - restored) / 1e6], "the buffer": [restored / 1e6]}
    title = f"Extra anonymous memory for a replay buffer of {count:,} tuples"
    targets = [Target(f"{title}, in {work}", samples[work][0], 64, " MB") for work in ("a save", "a load")]
    return Result("replay-memory", title, samples, "MB", targets)
