"""Blocking saves, with and without syncing.

Each goes to a new path. A tool that cannot sync has its files synced afterwards. The plain write is `file.write` of
each tensor. A synced save can beat it, because it reserves its blocks and starts the write-back as it goes. An unsynced
save over an existing file reserves none, so that ext4 still flushes it at the rename. That is slower, and is not
measured.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from ..peers import TIMED_PEERS, Safetensors, sync_files
from .results import Result
from .timing import interleave, scratch, seconds
from .workload import Gpt, Setup, tensors_of, trained_job

PLAIN = "plain write"


def write_plainly(tensors: list[Tensor], path: Path, *, sync: bool) -> None:
    with open(path, "wb") as file:
        for tensor in tensors:
            file.write(tensor.cpu().numpy().data)
    if sync:
        sync_files(path)


def measure(setup: Setup) -> Iterator[Result]:
    job = trained_job(Gpt(setup.size).to(setup.device))
    savers: dict[str, Callable[..., None]] = {peer.name: peer(replace(job)).save for peer in TIMED_PEERS}
    savers[PLAIN] = partial(write_plainly, tensors_of(job))

    def trial(save: Callable[..., None], sync: bool) -> float:
        with scratch(setup.folder) as path:
            return seconds(lambda: save(path, sync=sync))

    def samples(sync: bool) -> dict[str, list[float]]:
        trials = {name: partial(trial, save, sync) for name, save in savers.items()}
        return interleave(trials, setup.rounds, warm_up=not sync)

    unsynced = Result("save-unsynced", "Save, not synced", samples(sync=False))
    synced = Result("save", "Save, synced to disk", samples(sync=True))
    yield synced.compare("Default save, against a plain write and fsync", PLAIN, 1.1)
    yield unsynced.compare("`durable=False`, against `safetensors.torch.save_file`", Safetensors.name, 1.2)
