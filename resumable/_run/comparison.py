"""Telling a real difference between two runs from the rounding of kernels that are not deterministic.

Both runs began at one checkpoint, so a gap between them is measured against how far they have moved since. Rounding
opens a gap of millionths of that in float32. Another batch, rate or mask opens one of about its own size.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from .._format.tensors import DTYPES
from .fingerprint import GRADS, NUMBERS, PYTHON_FLOAT, RATES, STATE, SUMS, Fingerprint, Samples

Fingerprints = Mapping[str, Fingerprint]

# Gaps that count as rounding, as a part of the distance moved.
_FINE = 1e-3
_COARSE = 0.03  # Where kernels may work in 16 bits, or are not the same kernels in both runs.
_GROWTH, _MOST = 20, 0.1  # Once two runs are apart, each further step widens the gap.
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
        self._apart = False

    def differing(self, first: Fingerprints, second: Fingerprints) -> list[str]:
        """The entries in which the runs differ at a step. Empty if rounding explains all."""
        tolerance = _FINE if self._same_kernels and all(map(_is_precise, second.values())) else _COARSE
        if self._apart:
            tolerance = min(_MOST, _GROWTH * tolerance)
        both = {name: (first[name], second[name]) for name in second if name in first}
        rounded = {role for one, other in both.values() if one.decisive for role in _unequal_roles(one, other)}
        self._apart |= bool(rounded)
        # Adam and its like scale a gradient that is all rounding, such as a bias's before a norm, up to a full update.
        amplified = any(role.startswith(STATE) for role in rounded)

        def differs(name: str, *, amplified: bool) -> bool:
            if name not in both or first[name].digest != second[name].digest:
                return True
            gaps = _gaps(*both[name], self._start.get(name))
            return any(_exceeds(gap, tolerance, amplified=amplified) for gap in gaps)

        entries = dict(sorted({**first, **second}.items(), key=lambda item: not item[1].decisive))
        if not any(entry.decisive and differs(name, amplified=amplified) for name, entry in entries.items()):
            return []
        return [name for name in entries if differs(name, amplified=False)]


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


def _exceeds(gap: _Gap, tolerance: float, *, amplified: bool) -> bool:
    if gap.role == RATES:
        return bool(gap.size.any())
    if gap.role == NUMBERS:
        return bool((gap.size > tolerance * np.maximum(gap.moved, gap.values)).any())
    far_in_all = bool(np.linalg.norm(gap.size) > tolerance * np.linalg.norm(gap.moved))
    far_in_most = bool(np.count_nonzero(gap.size > tolerance * gap.moved) > _MAJORITY * np.count_nonzero(gap.moved))
    if not amplified or gap.role == GRADS or gap.role.startswith(STATE):
        return far_in_all or far_in_most
    # A few weights may be far apart, and so may what follows them: averages, running statistics and sums.
    return far_in_most and gap.role != SUMS
