"""Peak anonymous memory of a load and a save. Each tool has a new process, which this one watches.

It is the peak growth of `RssAnon` and `RssShmem`, sampled every millisecond, less the optimizer state that a load
restores.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from ..peers import TIMED_PEERS, Peer, silence_notices
from .results import OURS, Result, Target
from .timing import release_memory, scratch
from .workload import Gpt, Setup, fresh_job, tensors_of, trained_job

_INTERVAL = 0.0005


def anonymous_bytes(pid: int | None) -> int:
    """Page-locked and shared memory count too; mapped files and the page cache do not."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(fields.get(key, "0").split()[0]) for key in ("RssAnon", "RssShmem")) * 1024


def peak_growth(work: Callable[[], object]) -> int:
    """The most anonymous memory that this process gains while another of its threads does the work."""
    release_memory()
    peak = before = anonymous_bytes(os.getpid())
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        while wait([done], _INTERVAL).not_done:
            peak = max(peak, anonymous_bytes(os.getpid()))
    done.result()
    return max(peak, anonymous_bytes(os.getpid())) - before


def _work(peer: type[Peer], setup: Setup, source: Path, target: Path, watcher: Connection) -> None:
    silence_notices()
    adapter = peer(fresh_job(Gpt(setup.size).to(setup.device)))
    for action in (lambda: adapter.load(source), lambda: adapter.save(target, sync=peer.name == OURS)):
        release_memory()
        watcher.send("ready")
        watcher.recv()
        action()
        watcher.send("done")
        watcher.recv()


def _growth(pid: int | None, worker: Connection) -> int:
    worker.recv()
    peak = before = anonymous_bytes(pid)
    worker.send("go")
    while not worker.poll(_INTERVAL):
        peak = max(peak, anonymous_bytes(pid))
    worker.recv()
    peak = max(peak, anonymous_bytes(pid))
    worker.send("seen")
    return peak - before


def measure(setup: Setup, peers: tuple[type[Peer], ...] = TIMED_PEERS) -> Iterator[Result]:
    job = trained_job(Gpt(setup.size).to(setup.device))
    moments = tensors_of(job)[len(list(job.model.parameters())) :]
    restored = sum(tensor.nbytes for tensor in moments if tensor.is_cpu)
    saves, loads = {}, {}
    context = multiprocessing.get_context("spawn")
    for peer in peers:
        with scratch(setup.folder, "source") as source, scratch(setup.folder, "target") as target:
            peer(replace(job)).save(source, sync=False)
            here, there = context.Pipe()
            process = context.Process(target=_work, args=(peer, setup, source, target, there), daemon=True)
            process.start()
            there.close()
            loads[peer.name] = [(_growth(process.pid, here) - restored) / 1e6]
            saves[peer.name] = [_growth(process.pid, here) / 1e6]
            process.join()
    for key, work, samples in (
        ("save", "a blocking save", saves),
        ("load", "a load, beyond the restored state", loads),
    ):
        title = f"Extra anonymous memory in {work}"
        yield Result(f"memory-{key}", title, samples, "MB", [Target(title, samples[OURS][0], 64, " MB")])
