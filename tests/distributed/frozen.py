"""The two-rank states behind `ddp`, `zero` and `stages` in tests/data/v1. Neither they nor the files may change.

Each was saved after three steps of `advance`. Beside it, the safetensors library wrote `<name>.expected`, with each
rank's `tensors(state)` under `<rank>/`.
"""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from resumable import ResumableState


def layers(index):
    return {f"fc{index}": nn.Linear(4, 4), f"norm{index}": nn.BatchNorm1d(4), f"drop{index}": nn.Dropout(0.2)}


def build(kind):
    model = nn.Sequential(OrderedDict(layers(dist.get_rank() if kind == "stages" else 0)))
    if kind != "stages":
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return ResumableState(model, optimizer, total=torch.zeros(()), seen=0, process_group=dist.group.WORLD)


def advance(state, steps):
    for _ in range(steps):
        state.optimizer.zero_grad()
        loss = (state.model(torch.randn(8, 4)) - 1).square().mean()
        loss.backward()
        state.optimizer.step()
        state.total += loss.detach()
        state.seen += 1 + dist.get_rank()


def tensors(state):
    optimizer = getattr(state.optimizer, "optim", state.optimizer)
    found = {"rng": torch.get_rng_state(), "total": state.total, "seen": torch.tensor(state.seen)}
    for name, parameter in state.model.named_parameters():
        found |= {f"{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return found | dict(state.model.state_dict())
