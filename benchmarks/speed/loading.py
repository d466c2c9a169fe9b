"""Loads into a fresh optimizer, from the page cache and from the disk."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from ..peers import PEERS, Peer, Resumable, Safetensors, TorchSave, files_of
from .results import Result
from .timing import interleave, remove, seconds
from .workload import Gpt, Setup, fresh_job, trained_job

PLAIN = "plain read"
LIMIT = "a load's reads alone"
_PIECE = 4 << 20


def read_plainly(path: Path) -> None:
    """Into one small buffer, so that no fresh memory is paid for."""
    buffer = bytearray(8 << 20)
    for name in files_of(path):
        with open(name, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def read_whole(path: Path) -> torch.Tensor:
    """Into new memory, whose page faults a load also pays for the optimizer's state."""
    content = torch.empty(path.stat().st_size, dtype=torch.uint8)
    with open(path, "rb") as file:
        file.readinto(content.numpy().data)
    return content


def read_as_a_load(weights: torch.Tensor, path: Path) -> torch.Tensor:
    """The least that a load reads if damage must change nothing: the moments into new memory, and the weights twice.

    `weights` are bytes in memory that has been used. Nothing is hashed or planned.
    """
    moments = torch.empty(path.stat().st_size - len(weights), dtype=torch.uint8)
    places = [*moments.split(_PIECE), *weights.split(_PIECE)]
    reads = list(zip(places, accumulate(map(len, places), initial=0), strict=False))
    trial_reads = [(weights[: len(place)], start) for place, start in reads if start >= len(moments)]
    with open(path, "rb") as file, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda read: os.preadv(file.fileno(), [read[0].numpy()], read[1]), trial_reads + reads))
    return moments


def evict(path: Path) -> None:
    """Drop synced files from the page cache."""
    for name in files_of(path):
        with open(name, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(setup: Setup) -> Iterator[Result]:
    saved, model = trained_job(Gpt(setup.size).to(setup.device)), Gpt(setup.size).to(setup.device)
    for peer in PEERS:
        peer(replace(saved)).save(setup.folder / peer.name)
    unchecked = set(PEERS)

    def load(peer: type[Peer], cold: bool) -> float:
        path, job = setup.folder / peer.name, fresh_job(model)
        adapter = peer(job)
        if cold:
            evict(path)
        if peer in unchecked:
            for parameter in model.parameters():
                parameter.detach().zero_()
        taken = seconds(lambda: adapter.load(path))
        if peer in unchecked:
            unchecked.remove(peer)
            for name, parameter in model.named_parameters():
                original = saved.model.get_parameter(name)
                pairs = [(job.optimizer.state[parameter][k], v) for k, v in saved.optimizer.state[original].items()]
                if not all(torch.equal(a.cpu(), b.cpu()) for a, b in [(parameter, original), *pairs]):
                    raise AssertionError(f"{peer.name} did not restore {name}, so its time means nothing.")
        return taken

    def read(how: Callable[[Path], object], cold: bool) -> float:
        path = setup.folder / Resumable.name
        if cold:
            evict(path)
        kept = []  # Freeing it is not part of the read.
        return seconds(lambda: kept.append(how(path)))

    def samples(cold: bool) -> dict[str, list[float]]:
        trials = {peer.name: partial(load, peer, cold) for peer in PEERS}
        trials[PLAIN] = partial(read, read_plainly, cold)
        if cold:
            trials[f"{PLAIN} into new memory"] = partial(read, read_whole, cold)
        else:
            weights = torch.zeros(sum(parameter.nbytes for parameter in model.parameters()), dtype=torch.uint8)
            trials[LIMIT] = partial(read, partial(read_as_a_load, weights), cold)
        return interleave(trials, setup.rounds, warm_up=not cold)

    warm = Result("load", "Load into a fresh optimizer, warm cache", samples(cold=False))
    warm.compare("Verified load, warm cache, against `torch.load` with `load_state_dict`", TorchSave.name, 0.85)
    yield warm.compare("The same, against safetensors with `load_state_dict` and owned moments", Safetensors.name, 0.8)
    cold = Result("load-cold", "Load into a fresh optimizer, cold cache", samples(cold=True))
    yield cold.compare("Verified load, cold cache, against a plain read", PLAIN, 1.15)
    for peer in PEERS:
        remove(setup.folder / peer.name)
