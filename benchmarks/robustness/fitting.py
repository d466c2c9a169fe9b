"""A small script for the trainers that own the loop, and what each trainer's adapter offers."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

BATCH, EPOCHS, RATE = 4, 2, 0.01
EPOCH = 6  # Steps.
_WIDTH = 64


@dataclass(frozen=True)
class Script:
    """One version of the script."""

    defined: tuple[str, ...] = ("first", "second")  # The layers, in the order in which the model defines them.
    frozen: bool = False  # Whether the first layer is left out of training.
    idle_steps: int = 0  # For so many steps the first layer gets no gradient, as if it were frozen until then.
    augmented: bool = False
    workers: int = 0


class Stop(Exception):
    """Ends a run without the trainer's own ending, as a kill would."""


class Fitter(Protocol):
    name: ClassVar[str]

    def fit(
        self, model: nn.Module, dataset: Dataset, folder: Path, *, workers: int, resume: bool, stop: int | None
    ) -> str:
        """Train in place, with a checkpoint at every step, and return what the tool says about the resume.

        With `stop`, raise `Stop` once that step's checkpoint is written.
        """

    def newest(self, folder: Path) -> Path:
        """The file or folder that a resume would try first."""


class _Network(nn.Module):
    def __init__(self, script: Script) -> None:
        super().__init__()
        self.order, self.idle_steps = sorted(script.defined), script.idle_steps
        layers = {name: nn.Linear(_WIDTH, _WIDTH) for name in self.order}
        layers["first"].requires_grad_(not script.frozen)
        for name in script.defined:
            self.add_module(name, layers[name])

    def forward(self, x: Tensor) -> Tensor:
        first, second = map(self.get_submodule, self.order)
        self.idle_steps -= 1
        hidden = first(x).detach() if self.idle_steps >= 0 else first(x)
        return (second(nn.functional.dropout(hidden.tanh(), 0.2)) - x).square().mean()


def network(script: Script, seed: int = 0) -> nn.Module:
    """A model whose forward pass returns the loss."""
    torch.manual_seed(seed)
    return _Network(script)


class _Samples(Dataset):
    def __init__(self, augmented: bool) -> None:
        self.rows = torch.randn(EPOCH * BATCH, _WIDTH, generator=torch.Generator().manual_seed(0))
        self.augmented = augmented

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"x": self.rows[index] + torch.randn(_WIDTH) / 10 if self.augmented else self.rows[index]}


def samples(script: Script) -> Dataset:
    return _Samples(script.augmented)
