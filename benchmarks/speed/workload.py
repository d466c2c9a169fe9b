"""GPT-2 small with AdamW, and smaller versions of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..peers import Job


@dataclass(frozen=True)
class Size:
    """The model's shape, and the upper end of each scaling row."""

    vocabulary: int
    width: int
    layers: int
    tensors: int
    groups: int
    records: int


SIZES = {
    "full": Size(vocabulary=50_257, width=768, layers=12, tensors=20_000, groups=5_000, records=1_000_000),
    "small": Size(vocabulary=8_000, width=384, layers=4, tensors=2_000, groups=500, records=100_000),
    "tiny": Size(vocabulary=100, width=64, layers=1, tensors=40, groups=20, records=1_000),
}
_CONTEXT = 1024
_HEAD_WIDTH = 64


def reduced(size: Size) -> Size:
    """The full size's 1.49 GB become 0.43 GB."""
    width, layers = max(64, size.width * 2 // 3 // 64 * 64), max(1, size.layers // 2)
    return replace(size, vocabulary=size.vocabulary * 16 // 25, width=width, layers=layers)


@dataclass(frozen=True)
class Setup:
    size: Size
    device: str
    rounds: int
    folder: Path  # Empty, and on the disk to be measured.


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention(self.norm1(x)).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    """At the full size, 124,439,808 parameters. The token embedding is also the output layer."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(size.vocabulary, size.width).uniform_(-0.03, 0.03))
        self.positions = nn.Parameter(torch.empty(_CONTEXT, size.width).uniform_(-0.03, 0.03))
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        return functional.linear(self.norm(self.blocks(x)), self.tokens)


def fresh_job(model: nn.Module) -> Job:
    """With an optimizer that has no state yet, as at the start of a script."""
    return Job(model, torch.optim.AdamW(model.parameters(), lr=1e-4), progress={"step": 0})


def give_state(optimizer: torch.optim.Optimizer) -> None:
    """Take one step, with the weights themselves as gradients."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = parameter.detach()
    optimizer.step()
    optimizer.zero_grad()


def trained_job(model: nn.Module) -> Job:
    job = fresh_job(model)
    give_state(job.optimizer)
    return job


def tensors_of(job: Job) -> list[Tensor]:
    moments = [tensor for state in job.optimizer.state.values() for tensor in state.values()]
    return [tensor.detach() for tensor in (*job.model.parameters(), *moments)]


def gigabytes(job: Job) -> str:
    return f"{sum(tensor.nbytes for tensor in tensors_of(job)) / 1e9:.2f} GB"
