"""Two ranks, against DCP alone: FSDP2, DDP, and the stages of a pipeline.

The ranks are CPU processes over gloo, timed between barriers. Both tools sync. DDP has the reduced state.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

from ..peers import Dcp, Peer, Resumable, silence_notices
from .background import Training, compare_pauses
from .memory import peak_growth
from .results import OURS, Result, Target
from .timing import interleave, remove, scratch, seconds
from .workload import Gpt, Setup, fresh_job, reduced, trained_job

_RANKS = 2

Samples = dict[str, dict[str, list[float]]]


def _fsdp(setup: Setup, folder: Path) -> Samples:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = Gpt(setup.size), init_device_mesh("cpu", (_RANKS,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    job, peers = trained_job(model), (Resumable, Dcp)

    def save(adapter: Peer) -> float:
        if dist.get_rank() == 0:
            remove(folder / adapter.name)
        return seconds(lambda: adapter.save(folder / adapter.name), dist.barrier)

    def load(peer: type[Peer]) -> float:
        adapter = peer(fresh_job(model))
        return seconds(lambda: adapter.load(folder / peer.name), dist.barrier)

    return {
        "save": interleave({peer.name: partial(save, peer(job)) for peer in peers}, setup.rounds),
        "load": interleave({peer.name: partial(load, peer) for peer in peers}, setup.rounds),
        "FSDP2": Training(job, setup.size, "cpu", dist.barrier).pauses(folder, setup.rounds),
    }


def _ddp(setup: Setup, folder: Path) -> Samples:
    """With the reduced model, as each rank holds all of it and two copies."""
    size = reduced(setup.size)
    job = trained_job(nn.parallel.DistributedDataParallel(Gpt(size)))
    return {"DDP": Training(job, size, "cpu", dist.barrier).pauses(folder, setup.rounds)}


def _stages(setup: Setup, folder: Path) -> Samples:
    """The first rank has the embeddings, and the second all else."""
    model = Gpt(setup.size)
    for name in ("blocks", "norm") if dist.get_rank() == 0 else ("tokens", "positions"):
        setattr(model, name, None)
    ours = Resumable(trained_job(model))
    grown = torch.tensor(peak_growth(lambda: ours.save(folder / "stages")) / 1e6)
    dist.all_reduce(grown, dist.ReduceOp.MAX)
    return {"stages": {OURS: [grown.item()]}}


def _rank(rank: int, setup: Setup, folder: Path) -> None:
    silence_notices()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // _RANKS))
    dist.init_process_group("gloo", init_method=f"file://{folder / 'store'}", rank=rank, world_size=_RANKS)
    samples: Samples = {}
    for part in _stages, _fsdp, _ddp:
        samples |= part(setup, folder / "part")
        dist.barrier()
        if rank == 0:
            remove(folder / "part")
        dist.barrier()
    if rank == 0:
        (folder / "samples.json").write_text(json.dumps(samples))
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
    for kind in "FSDP2", "DDP":
        yield compare_pauses(f"pause-{kind.lower()}", f"two {kind} ranks", samples[kind], 0.15)
    title = "Extra anonymous memory in a save of two pipeline stages, on either rank"
    yield Result(
        "memory-stages", title, samples["stages"], "MB", [Target(title, samples["stages"][OURS][0], 64, " MB")]
    )
