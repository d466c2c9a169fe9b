"""FSDP2 training that loses a worker and goes on.

    torchrun --nproc-per-node 2 --max-restarts 1 examples/elastic.py runs/elastic --lose-worker-at 13

It prints a digest of the final weights, which is the same with and without `--lose-worker-at`.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from resumable import ResumableLoader, ResumableState, Run

EPOCHS = 3


def join_ranks(attempt: int) -> None:
    # torchrun's store outlives a restart, and gloo would find the dead workers' addresses in it.
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group("gloo", store=dist.PrefixStore(f"attempt-{attempt}", store), rank=rank, world_size=size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--lose-worker-at", type=int, metavar="STEP", help="rank 1 kills itself there, once")
    arguments = parser.parse_args()
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    join_ranks(attempt)
    rank = dist.get_rank()

    torch.manual_seed(0)
    inputs = torch.randn(128, 8)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = ResumableLoader(DataLoader(dataset, batch_size=8, sampler=DistributedSampler(dataset)))
    torch.manual_seed(1 + rank)  # Each rank has dropout of its own.

    state = ResumableState(model, optimizer, loader=loader, process_group=dist.group.WORLD)
    with Run(arguments.folder, state, every_steps=5) as run:
        report = run.resume()
        if rank == 0:
            print(f"Attempt {attempt} starts at step {state.step}. {report}", flush=True)
        while state.epoch < EPOCHS:
            for x, y in state.loader:
                if (rank, attempt, state.step) == (1, 0, arguments.lose_worker_at):
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
                run.step()
            state.epoch += 1
            run.save()

    weights = b"".join(weight.full_tensor().numpy().tobytes() for weight in model.state_dict().values())
    if rank == 0:
        print(f"Final weights: {hashlib.sha256(weights).hexdigest()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
