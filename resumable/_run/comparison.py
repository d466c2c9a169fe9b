"""Telling a real difference between two runs from the rounding of kernels that are not deterministic.

Both runs began at one checkpoint, so a gap between them is measured against how far they have moved since. Rounding
opens a gap of millionths of that in float32. Another batch, rate or mask opens one of about its own size.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from .._format.tensors import DTYPES
from .fingerprint import GRADS, NUMBERS, PYTHON_FLOAT, RATES, STATE, SUMS, WEIGHTS, Fingerprint, Samples

Fingerprints = Mapping[str, Fingerprint]

# Which steps after a checkpoint are compared. The late ones catch a counter that acts only now and then.
EARLY_STEPS, LATE_STEPS = (1, 2, 3, 4), (8, 16, 32, 64)


class _Tolerance(NamedTuple):
    """The gaps that count as rounding, as parts of the distance moved."""

    typical: float  # For most values of an entry.
    overall: float  # For their norm, which one activation that rounding has turned on or off can sway.
    gradients: float  # For the norm of gradients and of an optimizer's state, which follows them.


_FINE = _Tolerance(0.001, 0.005, 0.0005)
_COARSE = _Tolerance(0.02, 0.1, 0.1)  # Where kernels may work in 16 bits, or are not the same kernels in both runs.
_APART = _Tolerance(0.05, 0.15, 0.15)  # Once two runs have rounded differently, each further step widens the gap.
_LAST_BITS = 2e-6  # As a part of a value: what it may differ by, however little it has moved.
_MAJORITY = 0.6


class _Gap(NamedTuple):
    role: str
    size: Samples  # Of each value, beyond its last bits.
    moved: Samples  # How far each has come since the checkpoint, in the run where that is further.
    values: Samples  # Each one's magnitude.


class Comparison:
    """Compares the steps after one checkpoint, in order. `start` is the state that the checkpoint holds."""

    def __init__(self, start: Fingerprints, *, same_kernels: bool) -> None:
        self._start, self._same_kernels = start, same_kernels
        self._apart = False  # Whether the runs have rounded differently.
        self._compared = 0

    @property
    def can_go_on(self) -> bool:
        """Over many steps, rounding can open a gap of any size. So late steps count only while the runs are equal."""
        return self._compared < len(EARLY_STEPS) or not self._apart

    def differing(self, first: Fingerprints, second: Fingerprints) -> list[str]:
        """The entries in which the runs differ at a step. Empty if rounding explains all."""
        self._compared += 1
        is_late = self._compared > len(EARLY_STEPS)
        is_precise = self._same_kernels and all(map(_is_precise, second.values()))
        tolerance = _APART if self._apart or is_late else _FINE if is_precise else _COARSE
        both = {name: (first[name], second[name]) for name in second if name in first}
        gaps = {name: list(_gaps(*pair, self._start.get(name))) for name, pair in both.items()}
        rounded = {role for one, other in both.values() if one.decisive for role in _unequal_roles(one, other)}
        self._apart |= bool(rounded)
        # Adam and its like scale a gradient that is all rounding, such as a bias's before a norm, up to a full update.
        # So a few weights may be as far apart as any has moved in both runs together.
        moves = (float(gap.moved.max()) for some in gaps.values() for gap in some if gap.role == WEIGHTS)
        slack = 2 * max(moves, default=math.inf) if any(role.startswith(STATE) for role in rounded) else 0.0

        def differs(name: str, slack: float) -> bool:
            if name not in both or first[name].digest != second[name].digest:
                return True
            return any(_exceeds(gap, tolerance, slack) for gap in gaps[name])

        entries = dict(sorted({**first, **second}.items(), key=lambda item: not item[1].decisive))
        if not any(entry.decisive and differs(name, slack) for name, entry in entries.items()):
            return []
        return [name for name in entries if differs(name, 0.0)]


def _epsilon(dtype: str) -> float:
    return 0.0 if dtype == PYTHON_FLOAT else torch.finfo(DTYPES[dtype]).eps


def _is_precise(fingerprint: Fingerprint) -> bool:
    return fingerprint.on_cpu and all(_epsilon(dtype) < _LAST_BITS for _, dtype in fingerprint.samples)


def _unequal_roles(first: Fingerprint, second: Fingerprint) -> Iterator[str]:
    for key in first.samples.keys() & second.samples.keys():
        if first.samples[key].tobytes() != second.samples[key].tobytes():
            yield key[0]


def _gaps(first: Fingerprint, second: Fingerprint, start: Fingerprint | None) -> Iterator[_Gap]:
    for (role, dtype), one in first.samples.items():
        other = second.samples.get((role, dtype))
        if other is None or other.shape != one.shape:  # Only gradients can be, as the digest covers the rest.
            continue
        origin = start.samples.get((role, dtype)) if start else None
        if origin is None or origin.shape != one.shape:  # An optimizer makes its state at its first step.
            origin = np.zeros_like(one)
        a, b, before = (np.nan_to_num(samples).astype(np.float64) for samples in (one, other, origin))
        values = np.maximum(abs(a), abs(b))
        last_bits = max(_LAST_BITS, _epsilon(dtype)) * values
        moved = np.maximum(abs(a - before), abs(b - before))
        yield _Gap(role, np.maximum(abs(a - b) - last_bits, 0), moved, values)


def _exceeds(gap: _Gap, tolerance: _Tolerance, slack: float) -> bool:
    """`slack` is how far an optimizer may have driven some weights apart, and the averages that follow them."""

    def far_overall(part: float, beyond: float = 0.0) -> bool:
        return bool(np.linalg.norm(np.maximum(gap.size - beyond, 0)) > part * np.linalg.norm(gap.moved))

    if gap.role == RATES:
        return bool(gap.size.any())
    if gap.role == NUMBERS:
        return bool((gap.size > tolerance.typical * np.maximum(gap.moved, gap.values)).any())
    if gap.role == SUMS:  # They add up the rounding of many values, and are there to catch other rows.
        return not slack and far_overall(_APART.overall)
    if np.count_nonzero(gap.size > tolerance.typical * gap.moved) > _MAJORITY * np.count_nonzero(gap.moved):
        return True
    if gap.role == GRADS or gap.role.startswith(STATE):
        return far_overall(tolerance.gradients)
    return far_overall(_APART.overall, beyond=slack) if slack else far_overall(tolerance.overall)
