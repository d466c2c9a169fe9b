"""`loop` on two ranks."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import resumable

from ..support import Net, assert_same, seed
from .jobs import whole


def train(kind, folder, kill_at):
    seed(0)
    model = Net()
    if kind == "fsdp":
        for module in (model.fc1, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = torch.randn(24, 6)
    sampler = DistributedSampler(data)
    loader, totals = DataLoader(data, 4, sampler=sampler), []
    seed(1 + dist.get_rank())
    epochs = resumable.loop(range(3), folder, every_steps=2, background=False, ignore=["kill_at"])
    for epoch in epochs:
        sampler.set_epoch(epoch + 10)
        total = 0.0
        for i, x in enumerate(resumable.loop(loader)):
            if (epoch, i) == kill_at:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            total += loss.item()
        if dist.get_rank() == 0:  # It validates alone.
            for x in resumable.loop(data.split(8)):
                total += x.sum().item()
        totals.append(total)
    return str(epochs.report), totals, [whole(parameter) for parameter in model.parameters()]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_ranks_that_are_killed_end_like_unbroken_ones(kind, ranks, tmp_path):
    unbroken = ranks(2, train, kind, tmp_path / "a", None)
    assert ranks(2, train, kind, tmp_path / "b", (1, 2), errors=True) == [None, None]
    for (report, *resumed), (_, *expected) in zip(ranks(2, train, kind, tmp_path / "b", None), unbroken, strict=True):
        assert report.startswith("Resumed exactly."), report
        assert_same(resumed, expected)


def write_at_the_top(folder, kill_at):
    seed(0)
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in resumable.loop(range(2), folder / "run", every_steps=1, background=False, ignore=["kill_at"]):
        score = str(model.module.fc1.weight.sum().item())
        (folder / f"{epoch}.txt").write_text(score)
        (folder / f"{epoch}-{dist.get_rank()}.txt").write_text(score)
        with open(folder / "log.txt", "a") as log:
            log.write(score)
        for i in resumable.loop(range(3)):
            if (epoch, i) == kill_at:
                raise RuntimeError("Stands for a kill.")
            model(torch.ones(2, 6)).sum().backward()
            optimizer.step()


def test_files_that_one_rank_or_all_write_before_the_inner_loop_are_put_back(ranks, tmp_path):
    ranks(2, write_at_the_top, tmp_path / "a", None)
    ranks(2, write_at_the_top, tmp_path / "b", (1, 2), errors=True)
    ranks(2, write_at_the_top, tmp_path / "b", None)
    unbroken, resumed = ({file.name: file.read_text() for file in tmp_path.glob(f"{run}/*.txt")} for run in "ab")
    assert resumed == unbroken
