"""The state behind the frozen checkpoints in tests/data/v1. Neither may change.

Each checkpoint was saved after three steps of `advance`, the sharded one by two FSDP2 ranks. Beside it, the safetensors
library wrote `<name>.expected`: `tensors(state)` as they were then, and as "rest" the batches that were still to come.
"""

import collections
import dataclasses
import pathlib

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from resumable import ResumableLoader, ResumableState


@dataclasses.dataclass
class Best:
    score: float = 0.0


def values():
    return {
        "plain": [None, True, 2**70, float("-inf"), 1j, "é", b"\0", (1,), {2}, {3: "x"}, range(3), torch.Size([2])],
        "named": [pathlib.Path("a/b"), torch.bfloat16, torch.device("cpu"), Best(0.5)],
        "collections": [collections.Counter("aab"), collections.deque([1], 3), collections.defaultdict(list, a=[1])],
        "arrays": [np.arange(3), np.float32(2), torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.complex128)],
        "packed": [index / 7 for index in range(100)],
    }


def build(wrap=lambda model: model, **entries):
    model = wrap(nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Dropout(0.2), nn.Linear(5, 3)))
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in (model[0], model[1], model[3])], lr=0.01)
    phases = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 10)]
    loader = ResumableLoader(DataLoader(torch.arange(64.0).view(16, 4) / 64, batch_size=2, shuffle=True))
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [2])
    return ResumableState(model, optimizer, scheduler, loader=loader, config={"size": 4}, values=None, **entries)


def advance(state):
    for batch in state.loader:
        state.optimizer.zero_grad()
        loss = state.model(batch).square().mean()
        loss.backward()
        state.optimizer.step()
        state.scheduler.step()
        state.step += 1
        state.log(loss=loss)
        yield batch


def tensors(state):
    found = {"rng": torch.get_rng_state(), "loss": torch.tensor(state.metrics["loss"], dtype=torch.float64)}
    found["lr"] = torch.tensor([group["lr"] for group in state.optimizer.param_groups], dtype=torch.float64)
    for name, parameter in state.model.named_parameters():
        found[name] = parameter.detach()
        found |= {f"{name}/{key}": value for key, value in state.optimizer.state[parameter].items()}
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t.clone() for name, t in found.items()}
