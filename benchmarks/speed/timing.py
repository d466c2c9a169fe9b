"""Interleaved timing.

Each round runs every tool once and starts with the next tool. Before every sample, freed memory goes back to the
kernel, so each tool pays for the pages that it touches.
"""

from __future__ import annotations

import ctypes
import gc
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

Trial = Callable[[], float]  # Prepares, runs once, cleans up, and returns the seconds that the run alone took.


def interleave(trials: Mapping[str, Trial], rounds: int, *, warm_up: bool = True) -> dict[str, list[float]]:
    """Run every trial once a round, each round starting one later, so that drift and order favour none."""
    names = list(trials)
    if warm_up:
        for trial in trials.values():
            trial()
    samples: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(trials[name]())
    return samples


def seconds(work: Callable[[], object], barrier: Callable[[], object] = lambda: None) -> float:
    release_memory()
    _synchronize()
    barrier()
    start = time.perf_counter()
    work()
    _synchronize()
    barrier()
    return time.perf_counter() - start


def release_memory() -> None:
    """Hand freed memory back, so that every run pays for the pages it touches, as it would in a new process."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def scratch(folder: Path, name: str = "checkpoint") -> Iterator[Path]:
    """A path at which nothing is, and nothing is left."""
    try:
        yield folder / name
    finally:
        remove(folder / name)
