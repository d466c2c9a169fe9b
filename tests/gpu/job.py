"""An ordinary script with `loop`, alone or under torchrun: `job.py FOLDER KIND [KILL_AT]`. It prints a digest."""

import hashlib
import os
import signal
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import resumable


def main(folder, kind):
    warnings.simplefilter("error", resumable.ResumeWarning)
    torch.use_deterministic_algorithms(True)
    on_gpu, rank = torch.cuda.is_available(), int(os.environ.get("RANK", "0"))
    device = torch.device(f"cuda:{rank}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    if kind != "alone":
        dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)
    inputs = torch.randn(64, 8)
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
    sampler = DistributedSampler(dataset, int(os.environ.get("WORLD_SIZE", "1")), rank)
    loader = DataLoader(dataset, batch_size=4, sampler=sampler, pin_memory=on_gpu)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1)).to(device)
    if kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    elif kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(1 + rank)

    total, steps = torch.zeros((), device=device), 0
    for epoch in resumable.loop(range(3), folder, every_steps=3, background="overlap"):
        sampler.set_epoch(epoch)
        for x, y in resumable.loop(loader):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            total += loss.detach()
            steps += 1
            if [str(steps)] == sys.argv[3:]:
                os.kill(os.getpid(), signal.SIGKILL)

    local = (getattr(tensor, "to_local", tensor.detach)() for tensor in (total, *model.parameters()))
    digest = hashlib.sha256(b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in local))
    os.write(1, f"rank {rank}: {digest.hexdigest()}\n".encode())
    if kind != "alone":
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3])
