"""Ten times the bytes, tensors, groups or history records.

`resumable` alone, not synced. Tensors have 16 elements, and a group holds one parameter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn

from resumable import ResumableState

from .results import Result
from .timing import interleave, remove, seconds
from .workload import Gpt, Setup, give_state

Build = Callable[[int, str, bool], ResumableState]  # From a count, a device, and whether it has trained.

_LARGE_TENSORS = 20


def _state(model: nn.Module, groups: list[list[nn.Parameter]], trained: bool) -> ResumableState:
    optimizer = torch.optim.AdamW([{"params": group} for group in groups])
    state = ResumableState(model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100))
    if trained:
        give_state(optimizer)
        state.scheduler.step()
    return state


def _layers(count: int, elements: int, device: str) -> nn.Module:
    model = nn.ModuleList(nn.Module() for _ in range(count))
    for layer in model:
        layer.weight = nn.Parameter(torch.ones(elements, device=device))
    return model


def with_bytes(count: int, device: str, trained: bool) -> ResumableState:
    model = _layers(_LARGE_TENSORS, count // (3 * 4 * _LARGE_TENSORS), device)
    return _state(model, [list(model.parameters())], trained)


def with_tensors(count: int, device: str, trained: bool) -> ResumableState:
    model = _layers(count // 4, 16, device)  # Each weight has a step count and two moments.
    return _state(model, [list(model.parameters())], trained)


def with_groups(count: int, device: str, trained: bool) -> ResumableState:
    model = _layers(count, 16, device)
    return _state(model, [[parameter] for parameter in model.parameters()], trained)


def with_records(count: int, device: str, trained: bool) -> ResumableState:
    history = [math.exp(-index / count) for index in range(count)] if trained else []
    return ResumableState(_layers(1, 16, device), metrics={"loss": history})


def _save(state: ResumableState, path: Path) -> float:
    remove(path)
    return seconds(lambda: state.save(path, durable=False))  # The fixed cost of a sync would flatter the ratio.


def _load(build: Callable[[bool], ResumableState], path: Path) -> float:
    state = build(False)
    return seconds(lambda: state.load(path))


def measure(setup: Setup) -> Iterator[Result]:
    with torch.device("meta"):
        state_bytes = 3 * sum(parameter.nbytes for parameter in Gpt(setup.size).parameters())
    rows: list[tuple[str, Build, int]] = [
        ("bytes", with_bytes, state_bytes // 10 * 10),
        ("tensors", with_tensors, setup.size.tensors),
        ("groups", with_groups, setup.size.groups),
        ("history records", with_records, setup.size.records),
    ]
    result = Result("scaling", "Scaling", {})
    for what, build, most in rows:
        paths = {count: setup.folder / str(count) for count in (most // 10, most)}
        saves = {f"Save {n:,} {what}": partial(_save, build(n, setup.device, True), at) for n, at in paths.items()}
        loads = {f"Load {n:,} {what}": partial(_load, partial(build, n, setup.device), at) for n, at in paths.items()}
        for action, trials in (("save", saves), ("load", loads)):
            result.samples |= interleave(trials, setup.rounds)
            few, many = trials
            result.compare(f"Ten times the {what}: {action}", few, 14, ours=many)
        for path in paths.values():
            remove(path)
    yield result
