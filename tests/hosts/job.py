"""One rank of a job on two hosts: `job.py FOLDER KIND TIMEOUT [FAULT RANK]`.

With a fault, that rank stalls in the middle of its second save or of its load. It leaves the file `stalled`, and goes
on once there is a file `go`.
"""

import hashlib
import os
import sys
import time
import warnings
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from resumable import ResumableLoader, ResumableState, ResumeWarning, Run

STEPS, EVERY = 24, 3


def stall(folder):
    (folder / "stalled").touch()
    while not (folder / "go").exists():
        time.sleep(0.05)


class Probe:
    """An entry whose load code runs in the middle of a load."""

    def __init__(self):
        self.on_load = lambda: None

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.on_load()


def build(kind):
    torch.manual_seed(0)
    inputs = torch.randn(80, 8)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    loader = ResumableLoader(DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset)))
    model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Dropout(0.1), nn.Linear(512, 512), nn.Linear(512, 1))
    if kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(1 + dist.get_rank())
    return model, torch.optim.AdamW(model.parameters(), lr=0.001), loader


def main(folder, kind, timeout, fault=None, victim=None):
    warnings.simplefilter("error", ResumeWarning)
    dist.init_process_group("gloo", timeout=timedelta(seconds=int(timeout)))
    folder, rank, probe = Path(folder), dist.get_rank(), Probe()
    fault = fault if victim == str(rank) else None
    if fault == "load":
        probe.on_load = lambda: stall(folder)
    model, optimizer, loader = build(kind)
    state = ResumableState(model, optimizer, loader=loader, probe=probe, process_group=dist.group.WORLD)
    with Run(folder / "run", state, every_steps=EVERY, keep_last=1, background=kind == "fsdp") as run:
        report, start, sync = run.resume(), state.step, os.fsync
        assert report.exact or not report.found, report
        (folder / f"start-{rank}").write_text(str(start))
        for x, y in islice(loader.forever(), STEPS - state.step):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            if state.step == start + EVERY + 1:
                state.wait()
                (folder / f"saved-{rank}").write_text(str(start + EVERY))
                if fault == "save":  # The file's bytes are written by then, and it is not yet committed.
                    os.fsync = lambda descriptor: (stall(folder), sync(descriptor))
            run.step()
    tensors = [*model.parameters(), *(value for table in optimizer.state.values() for value in table.values())]
    local = (getattr(tensor, "to_local", tensor.detach)().detach() for tensor in tensors)
    (folder / f"end-{rank}").write_text(hashlib.sha256(b"".join(t.numpy().tobytes() for t in local)).hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
