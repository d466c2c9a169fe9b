"""A small training script, in the versions that the scenarios need, and how two runs are compared.

Weights, moments, rates, losses and the random generator are compared. The optimizer has one group for each layer.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from ..peers import BATCH, Job

STOP, END = 4, 10  # Steps. An epoch has 6, so the stop is inside one and the resumed run starts another.
_SAMPLES, _INPUTS = 6 * BATCH, 8


@dataclass(frozen=True)
class Code:
    """One version of the script."""

    width: int = 16
    hidden: tuple[str, ...] = ("first", "second", "third")
    classes: int = 3
    dropout: float = 0.2
    swap_groups: bool = False
    wrapper: str = ""  # "parallel" or "compiled"
    planned: int = END  # The length of the schedule.
    loss_slots: int = END
    loader: bool = False


def build(code: Code, seed: int) -> Job:
    torch.manual_seed(seed)
    layers: OrderedDict[str, Any] = OrderedDict(stem=nn.Linear(_INPUTS, code.width))
    for name in code.hidden:
        layers[name] = nn.Sequential(nn.Linear(code.width, code.width), nn.Tanh(), nn.Dropout(code.dropout))
    layers["head"] = nn.Linear(code.width, code.classes)
    order = ["stem", *code.hidden[:3], "head", *code.hidden[3:]]  # An added layer's group comes last.
    groups = [{"params": list(layers[name].parameters()), "lr": 0.01 * (1 + i)} for i, name in enumerate(order)]
    if code.swap_groups:  # Their shapes are equal.
        groups[1], groups[2] = groups[2], groups[1]
    if code.wrapper == "compiled":
        layers["stem"] = torch.compile(layers["stem"], backend="eager")
    model = nn.DataParallel(nn.Sequential(layers)) if code.wrapper == "parallel" else nn.Sequential(layers)
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, code.planned)
    dataset = TensorDataset(_inputs(_SAMPLES, seed=0)) if code.loader else None
    return Job(
        model, optimizer, scheduler, dataset, progress={"step": 0}, histories={"losses": torch.zeros(code.loss_slots)}
    )


def _inputs(count: int, seed: int) -> Tensor:
    return torch.randn(count, _INPUTS, generator=torch.Generator().manual_seed(seed))


def train(job: Job, until: int) -> None:
    progress = job.progress
    while progress["step"] < until:
        for (batch,) in [(_inputs(BATCH, progress["step"]),)] if job.loader is None else job.loader:
            loss = (job.model(batch) - batch[:, :1]).square().mean()
            job.optimizer.zero_grad()
            loss.backward()
            job.optimizer.step()
            job.scheduler.step()
            job.histories["losses"][progress["step"]] = loss.detach()
            progress["step"] += 1
            if progress["step"] == until:
                return


def parameters(job: Job) -> dict[str, nn.Parameter]:
    named = job.model.named_parameters()
    return {name.removeprefix("module.").replace("._orig_mod", ""): parameter for name, parameter in named}


def outcome(job: Job) -> dict[str, Any]:
    """All that the rest of the run depends on, in a form that `==` compares bit for bit."""
    found = {
        "rng": torch.get_rng_state(),
        "position": job.scheduler.state_dict()["last_epoch"],
        **job.progress,
        **job.histories,
    }
    rates = {parameter: group["lr"] for group in job.optimizer.param_groups for parameter in group["params"]}
    for name, parameter in parameters(job).items():
        found |= {name: parameter, f"{name}/lr": rates[parameter]}
        found |= {f"{name}/{key}": value for key, value in job.optimizer.state.get(parameter, {}).items()}
    return {key: v.detach().numpy().tobytes() if isinstance(v, Tensor) else v for key, v in found.items()}


def weights(job: Job) -> dict[str, Any]:
    return {name: parameter.detach().numpy().tobytes() for name, parameter in parameters(job).items()}


def hand_over(old: Job, code: Code, renamed: dict[str, str], seed: int) -> Job:
    """What a resume under new code should give, made in memory with no checkpoint and no tool."""
    generator = torch.get_rng_state()
    new = build(code, seed)
    for _ in range(old.progress["step"]):
        new.optimizer.step()  # Does nothing without gradients, but the scheduler expects it.
        new.scheduler.step()
    targets = parameters(new)
    for name, source in parameters(old).items():
        layer, _, rest = name.partition(".")
        target = targets[f"{renamed.get(layer, layer)}.{rest}"]
        if target.shape == source.shape:
            target.detach().copy_(source.detach())
            new.optimizer.state[target] = {key: value.clone() for key, value in old.optimizer.state[source].items()}
    step = new.progress["step"] = old.progress["step"]
    new.histories["losses"][:step] = old.histories["losses"][:step]
    torch.set_rng_state(generator)
    return new
