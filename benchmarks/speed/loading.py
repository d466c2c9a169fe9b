"""Loads into a fresh optimizer, from the page cache and from the disk.

Each is checked against what was saved. A cold cache is one emptied with `posix_fadvise`; on a virtual disk the time
varies severalfold with what the host has cached. The plain read reuses one buffer, and so takes no page faults.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from ..peers import TIMED_PEERS, Job, Peer, Resumable, Safetensors, TorchCheckpointing, TorchSave, files_of
from .results import Result
from .timing import interleave, scratch, seconds
from .workload import Gpt, Setup, Size, fresh_job, gigabytes, reduced, trained_job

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


class Loads:
    """Each tool's checkpoint of one state, and the loads of them."""

    def __init__(self, setup: Setup, size: Size, folder: Path, peers: Sequence[type[Peer]]) -> None:
        self.saved, self._model = trained_job(Gpt(size).to(setup.device)), Gpt(size).to(setup.device)
        self._folder, self._rounds, self._peers, self._unchecked = folder, setup.rounds, peers, set(peers)
        folder.mkdir()
        for peer in peers:
            peer(replace(self.saved)).save(folder / peer.name)

    def samples(self, *, cold: bool) -> dict[str, list[float]]:
        trials = {peer.name: partial(self._load, peer, cold) for peer in self._peers}
        trials[PLAIN] = partial(self._read, read_plainly, cold)
        if cold:
            trials[f"{PLAIN} into new memory"] = partial(self._read, read_whole, cold)
        else:
            weights = torch.zeros(sum(parameter.nbytes for parameter in self._model.parameters()), dtype=torch.uint8)
            trials[LIMIT] = partial(self._read, partial(read_as_a_load, weights), cold)
        return interleave(trials, self._rounds, warm_up=not cold)

    def _load(self, peer: type[Peer], cold: bool) -> float:
        path, job = self._folder / peer.name, fresh_job(self._model)
        adapter = peer(job)
        if cold:
            evict(path)
        if peer in self._unchecked:
            for parameter in self._model.parameters():
                parameter.detach().zero_()
        taken = seconds(lambda: adapter.load(path))
        if peer in self._unchecked:
            self._unchecked.remove(peer)
            self._check(peer, job)
        return taken

    def _check(self, peer: type[Peer], job: Job) -> None:
        for name, parameter in self._model.named_parameters():
            original = self.saved.model.get_parameter(name)
            pairs = [(job.optimizer.state[parameter][k], v) for k, v in self.saved.optimizer.state[original].items()]
            if not all(torch.equal(a.cpu(), b.cpu()) for a, b in [(parameter, original), *pairs]):
                raise AssertionError(f"{peer.name} did not restore {name}, so its time means nothing.")

    def _read(self, how: Callable[[Path], object], cold: bool) -> float:
        path = self._folder / Resumable.name
        if cold:
            evict(path)
        kept = []  # Freeing it is not part of the read.
        return seconds(lambda: kept.append(how(path)))


def _warm(key: str, loads: Loads, limit: float) -> Result:
    size = gigabytes(loads.saved)
    result = Result(key, f"Load into a fresh optimizer, {size}, warm cache", loads.samples(cold=False))
    work = f"Verified load, {size}, warm, against safetensors with `load_state_dict` and owned moments"
    return result.compare(work, Safetensors.name, limit)


def measure(setup: Setup) -> Iterator[Result]:
    with scratch(setup.folder) as folder:
        loads = Loads(setup, setup.size, folder, TIMED_PEERS)
        yield _warm("load", loads, 1.2).compare("The same, against `torch.load`", TorchSave.name, 0.85)
        cold = Result("load-cold", "Load into a fresh optimizer, cold cache", loads.samples(cold=True))
        yield cold.compare("Verified load, cold cache, against a plain read", PLAIN, 1.15)


def measure_reduced(setup: Setup) -> Iterator[Result]:
    with scratch(setup.folder) as folder:
        loads = Loads(setup, reduced(setup.size), folder, (Resumable, Safetensors, TorchCheckpointing))
        yield _warm("load-reduced", loads, 1.2)
