"""FSDP2 on two ranks, against DCP alone."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from ..peers import Dcp, Peer, Resumable, silence_notices
from .results import Result
from .timing import interleave, remove, scratch, seconds
from .workload import Gpt, Setup, fresh_job, trained_job

_RANKS = 2


def _rank(rank: int, setup: Setup, folder: Path) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    silence_notices()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // _RANKS))
    dist.init_process_group("gloo", init_method=f"file://{folder / 'store'}", rank=rank, world_size=_RANKS)
    model, mesh = Gpt(setup.size), init_device_mesh("cpu", (_RANKS,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    job, peers = trained_job(model), (Resumable, Dcp)

    def save(adapter: Peer) -> float:
        if rank == 0:
            remove(folder / adapter.name)
        return seconds(lambda: adapter.save(folder / adapter.name), dist.barrier)

    def load(peer: type[Peer]) -> float:
        adapter = peer(fresh_job(model))
        return seconds(lambda: adapter.load(folder / peer.name), dist.barrier)

    saves = interleave({peer.name: partial(save, peer(job)) for peer in peers}, setup.rounds)
    loads = interleave({peer.name: partial(load, peer) for peer in peers}, setup.rounds)
    if rank == 0:
        (folder / "samples.json").write_text(json.dumps({"save": saves, "load": loads}))
    dist.destroy_process_group()


def measure(setup: Setup) -> Iterator[Result]:
    """Always on the CPU, since two ranks would need two GPUs."""
    with scratch(setup.folder) as folder:
        folder.mkdir()
        torch.multiprocessing.spawn(_rank, (setup, folder), nprocs=_RANKS)
        samples = json.loads((folder / "samples.json").read_text())
    for action, condition in (("save", "synced"), ("load", "warm cache")):
        result = Result(f"sharded-{action}", f"Sharded {action} on two CPU ranks, {condition}", samples[action])
        yield result.compare(f"Sharded {action} on two ranks, against DCP alone", Dcp.name, 1.1)
