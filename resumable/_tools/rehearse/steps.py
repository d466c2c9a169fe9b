"""A small record of each optimizer step, and the comparison of two runs by their records."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from ..._format.subclasses import inner_tensors, is_wrapper
from ..._format.tensors import is_sharded, local_part
from .journal import Tail

TORCH, NUMPY, PYTHON = GENERATORS = ("torch's generator", "numpy's generator", "Python's random generator")

_INTEGERS = {1: torch.uint8, 2: torch.int16}  # By an item's size. Wider items are read as several of 32 bits.
_OFTEN = 0.45  # Of the steps. A GAN may draw for only one of its two.
_SAMPLED_TENSORS, _SAMPLES_EACH = 16, 8
# A gap counts as rounding if most sampled weights differ by at most their last bits and this part of the step's change.
_ROUNDING, _MOST = 0.01, 0.9


class Step(NamedTuple):
    """Before the stop, only `number` and `batch` are recorded."""

    number: int
    batch: int | None  # A checksum of what the first layer was given since the step before.
    position: list[int] | None = None  # How many batches the loader's pass has served, and has left if that is known.
    weights: int | None = None  # A checksum of the optimizer's parameters after the step.
    gradients: int | None = None
    rates: list[float] | None = None
    generators: list[int] | None = None  # In the order of `GENERATORS`.
    samples: list[float] | None = None  # A few weights after the step.
    allowed: list[float] | None = None  # How far rounding may move each of them.


def _dense(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors that hold its values on this rank."""
    if is_sharded(tensor):
        yield from _dense(local_part(tensor)[0])
    elif type(tensor) not in (Tensor, torch.nn.Parameter) and is_wrapper(tensor):
        for inner in inner_tensors(tensor).values():
            yield from _dense(inner)
    elif tensor.is_sparse:
        yield tensor.coalesce().values().detach()
    elif tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized):
        yield tensor.detach()


def checksum(tensors: Iterable[Tensor]) -> int:
    """Each tensor's bits are summed on its own device, so that no step waits for a copy of the model.

    The order of the tensors does not count.
    """
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        for part in _dense(tensor):
            bits = part.resolve_conj().reshape(-1).contiguous().view(_INTEGERS.get(part.element_size(), torch.int32))
            sums.setdefault(part.device, []).append(bits.sum(dtype=torch.int32))
    return hash(tuple(sorted(total for some in sums.values() for total in torch.stack(some).tolist())))


def batch_checksum(tensors: list[Tensor]) -> int:
    """Unlike `checksum`, it depends on the order of the rows."""
    parts = (part.resolve_conj().reshape(-1).contiguous() for tensor in tensors for part in _dense(tensor))
    return hash(tuple(xxh3_64_intdigest(part.view(torch.uint8).cpu().numpy().tobytes()) for part in parts))


def generator_checksums() -> list[int]:
    on_device = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    numpy_parts = (np.asarray(part).tobytes() if np.ndim(part) else str(part).encode() for part in numpy_state.values())
    return [
        batch_checksum([torch.get_rng_state(), *on_device]),
        xxh3_64_intdigest(b"".join(numpy_parts)),
        hash(random.getstate()[1]),
    ]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]


def sample(optimizer: torch.optim.Optimizer) -> tuple[list[float], list[float]]:
    """A few weights, always from the same places, and the precision of each."""
    trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    values, precisions = list[float](), list[float]()
    for parameter in trained[:: -max(1, len(trained) // _SAMPLED_TENSORS)][:_SAMPLED_TENSORS]:
        for part in _dense(parameter):
            if part.is_floating_point():
                some = part.reshape(-1)[:: max(1, (part.numel() - 1) // _SAMPLES_EACH)][:_SAMPLES_EACH].tolist()
                values += some
                precisions += [torch.finfo(part.dtype).eps] * len(some)
    return values, precisions


def measure(step: Step, optimizer: torch.optim.Optimizer, before: list[float]) -> Step:
    """The full record of a step that has just been taken. `before` is the `sample` from before it."""
    after, precisions = sample(optimizer)
    allowed = [
        _ROUNDING * abs(new - old) + 2 * eps * abs(new)
        for new, old, eps in zip(after, before, precisions, strict=False)
    ]
    return step._replace(
        weights=checksum(parameters_of(optimizer)),
        gradients=checksum(gradients_of(optimizer)),
        rates=sorted(float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None),
        generators=generator_checksums(),
        samples=after,
        allowed=allowed,
    )


def read_steps(path: Path, after: int = 0) -> Iterator[Step]:
    return (Step(*fields) for fields in Tail(path) if fields[0] > after)


@dataclass(frozen=True)
class Parting:
    """The first step after which two runs have other weights."""

    expected: Step
    actual: Step

    @property
    def other_batch(self) -> bool:
        return self.expected.batch != self.actual.batch

    @property
    def positions(self) -> tuple[int, int] | None:
        """Each run's batch in its epoch, if that explains another batch. A loader that skips may count from 1 too."""
        ours, theirs = self.expected.position, self.actual.position
        if self.other_batch and ours and theirs and all(a != b for a, b in zip(ours, theirs, strict=False)):
            return ours[0], theirs[0]
        return None

    @property
    def is_another_order(self) -> bool:
        """Whether the runs are at the same place in mid-epoch, and yet have other batches."""
        position = self.expected.position
        return self.other_batch and self.positions is None and position is not None and position[0] > 1

    @property
    def other_rate(self) -> bool:
        return self.expected.rates != self.actual.rates

    @property
    def other_gradients(self) -> bool:
        return self.expected.gradients != self.actual.gradients

    @property
    def is_rounding(self) -> bool:
        ours, theirs, allowed = self.expected.samples or [], self.actual.samples or [], self.expected.allowed or []
        close = [abs(a - b) <= limit for a, b, limit in zip(ours, theirs, allowed, strict=False)]
        rates = zip(self.expected.rates or (), self.actual.rates or (), strict=False)
        same_rates = all(math.isclose(a, b, rel_tol=1e-6) for a, b in rates)
        is_close = len(ours) == len(theirs) and bool(close) and sum(close) >= _MOST * len(close)
        return is_close and same_rates and not self.other_batch


@dataclass
class Comparison:
    """Of one rank's steps after the stop."""

    same: int = 0  # How many steps agree.
    parting: Parting | None = None
    weights: int | None = None  # The checksum, if all those steps have the same.
    used: frozenset[str] = frozenset()  # The global generators that the first run has drawn from between these steps.
    often_used: frozenset[str] = frozenset()  # Those that it has drawn from for many of them.
    rates_vary: bool = False  # Over these steps.
    strayed: frozenset[str] = frozenset()  # Those that are in another state at the last step that was compared.
    served_at: int | None = None  # The step at which the first run had the batch that the second has at the parting.


def compare(expected: Path, actual: Path, stop: int) -> Comparison:
    """Reads both files as streams, however many steps they hold."""
    result = Comparison()
    for ours, theirs in zip(read_steps(expected, stop), read_steps(actual, stop), strict=False):
        if ours.weights is None:  # This rank heard of the checkpoint a step late.
            continue
        result.strayed = _other_generators(ours, theirs)
        if ours.weights != theirs.weights:
            result.parting = Parting(ours, theirs)
            break
        result.weights = ours.weights if not result.same or result.weights == ours.weights else None
        result.same += 1
    draws, count = Counter[str](), 0
    for count, pair in enumerate(pairwise(read_steps(expected, stop)), 1):  # noqa: B007
        draws.update(_other_generators(*pair))
        result.rates_vary |= pair[0].rates != pair[1].rates
    result.used = frozenset(draws)
    result.often_used = frozenset(name for name in GENERATORS if draws[name] >= _OFTEN * count)
    if result.parting and result.parting.other_batch and (batch := result.parting.actual.batch) is not None:
        number = result.parting.actual.number
        matches = (step.number for step in read_steps(expected) if step.batch == batch)
        result.served_at = min(matches, key=lambda found: (found > number, abs(found - number)), default=None)
    return result


def _other_generators(one: Step, other: Step) -> frozenset[str]:
    states = zip(GENERATORS, one.generators or (), other.generators or (), strict=False)
    return frozenset(name for name, mine, theirs in states if mine != theirs)
