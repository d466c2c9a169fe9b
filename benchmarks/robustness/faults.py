"""Kills, flipped bits, a cut file and a full disk.

The state has about 10 MB, and is saved with each tool's defaults. A killed process saves two versions over one path in
turn. A flipped bit is anywhere in the checkpoint's bytes. A full disk is `RLIMIT_FSIZE`, under which the kernel refuses
writes halfway through the largest file.
"""

from __future__ import annotations

import itertools
import multiprocessing
import os
import random
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from ..peers import Peer, files_of
from .training import Code, build, outcome, train

_CODE = Code(width=512)  # About 10 MB, so that a save is mostly writing and a file mostly tensors.
_FORK = multiprocessing.get_context("fork")
_WRONG = "**silently wrong**"


class Version:
    """A run at some step, which can be saved any number of times."""

    def __init__(self, peer: type[Peer], step: int) -> None:
        self.adapter = peer(build(_CODE, seed=1))
        train(self.adapter.job, step)
        self.generator, self.outcome = torch.get_rng_state(), outcome(self.adapter.job)

    def save(self, path: Path) -> None:
        torch.set_rng_state(self.generator)
        self.adapter.write(path)


def _load(peer: type[Peer], path: Path, good: Iterable[Version], *, right: str, refused: str) -> str:
    adapter = peer(build(_CODE, seed=2))
    try:
        adapter.load(path)
    except KeyboardInterrupt:
        raise
    except BaseException:  # DCP's errors are not Exceptions.
        return refused
    return right if outcome(adapter.job) in [version.outcome for version in good] else _WRONG


def _tally(verdicts: list[str]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).most_common())


def _start(work: Callable[[Connection], None]) -> tuple[Any, Connection]:
    here, there = _FORK.Pipe()
    process = _FORK.Process(target=work, args=(there,), daemon=True)
    process.start()
    there.close()
    return process, here


def kills(peer: type[Peer], path: Path, trials: int) -> str:
    """SIGKILL at a random moment, for a process that does nothing but save two versions over each other."""
    versions, chance, verdicts = [Version(peer, 1), Version(peer, 2)], random.Random(0), []

    def overwrite(parent: Connection) -> None:
        for count, version in enumerate(itertools.cycle(versions)):
            start = time.perf_counter()
            version.save(path)
            if count == 1:
                parent.send(time.perf_counter() - start)

    for _ in range(trials):
        process, child = _start(overwrite)
        try:
            time.sleep(child.recv() * chance.uniform(0, 2))
        finally:
            process.kill()
            process.join()
        verdicts.append(_load(peer, path, versions, right="intact", refused="lost"))
    return _tally(verdicts)


def flipped_bits(peer: type[Peer], path: Path, trials: int) -> str:
    """One bit at a time, anywhere in the checkpoint's files."""
    version, chance, verdicts = Version(peer, 1), random.Random(0), []
    version.save(path)
    files = files_of(path)
    for file in chance.choices(files, [file.stat().st_size for file in files], k=trials):
        offset, mask = chance.randrange(file.stat().st_size), 1 << chance.randrange(8)
        flip(file, offset, mask)
        verdicts.append(_load(peer, path, [version], right="harmless", refused="refused"))
        flip(file, offset, mask)
    return _tally(verdicts)


def flip(path: Path, offset: int, mask: int) -> None:
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ mask]), offset)


def largest(path: Path) -> Path:
    return max(files_of(path), key=lambda file: file.stat().st_size)


def cut_file(peer: type[Peer], path: Path, trials: int) -> str:
    """The largest file loses its second half, as in a copy that was interrupted."""
    version = Version(peer, 1)
    version.save(path)
    file = largest(path)
    os.truncate(file, file.stat().st_size // 2)
    return _load(peer, path, [version], right="harmless", refused="refuses")


def full_disk(peer: type[Peer], path: Path, trials: int) -> str:
    """The kernel refuses writes halfway through the largest file. A size limit does that without special rights."""
    old, new = Version(peer, 1), Version(peer, 2)
    old.save(path)
    room = largest(path).stat().st_size // 2

    def overwrite(parent: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            new.save(path)
        except BaseException:
            parent.send("raises")
        else:
            parent.send("**does not raise**")

    process, child = _start(overwrite)
    reaction = child.recv()
    process.join()
    return f"{reaction}, {_load(peer, path, [old], right='old one intact', refused='old one lost')}"


FAULTS: dict[str, Callable[..., str]] = {  # Each takes a peer, a path and a number of trials.
    "Killed while overwriting": kills,
    "One flipped bit": flipped_bits,
    "File cut short": cut_file,
    "Disk full while overwriting": full_disk,
}
