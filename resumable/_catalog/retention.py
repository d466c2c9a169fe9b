"""Which checkpoints to keep: small rules, each a pure function of what the checkpoints recorded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .names import Name


@dataclass(frozen=True, order=True)
class Checkpoint:
    """Ordered by when it was written in its folder, whatever its step and the clocks say."""

    name: Name
    notes: Mapping[str, Any] = field(default_factory=dict, compare=False)  # What its run recorded in it.
    damaged: bool = field(default=False, compare=False)
    epoch: float | None = field(default=None, compare=False)

    @property
    def metrics(self) -> Mapping[str, float]:
        """Those that were logged for these weights."""
        return self.notes.get("metrics", {})

    @property
    def finite(self) -> bool:
        return self.notes.get("finite") is not False


@dataclass(frozen=True)
class Best:
    metric: str
    mode: str = "min"
    count: int = 1

    def keeps(self, sound: Sequence[Checkpoint]) -> list[Checkpoint]:
        """The best first. The earliest wins a tie, and a score that is not finite does not compete.

        A loss is often taken before the update that ruins the weights, so those that are not finite rank last.
        """
        sign = 1 if self.mode == "min" else -1
        rivals = [c for c in sound if math.isfinite(c.metrics.get(self.metric, math.nan))]
        return sorted(rivals, key=lambda c: (not c.finite, sign * c.metrics[self.metric], c))[: self.count]


@dataclass(frozen=True)
class Milestones:
    every: int
    until: int | None = None  # The last sequence number that it holds for, once another interval has taken over.

    def keeps(self, sound: Sequence[Checkpoint]) -> list[Checkpoint]:
        until = math.inf if self.until is None else self.until
        return [c for c in sound if c.name.step % self.every == 0 and c.name.sequence <= until]


@dataclass(frozen=True)
class Spared:
    """One checkpoint that may have been the best by a rule that nobody recorded."""

    sequence: int

    def keeps(self, sound: Sequence[Checkpoint]) -> list[Checkpoint]:
        return [c for c in sound if c.name.sequence == self.sequence]


Rule = Best | Milestones | Spared


def sound_ones(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Oldest first."""
    return sorted(c for c in checkpoints if not c.damaged)


def surplus(checkpoints: Sequence[Checkpoint], keep_last: int | None, rules: Iterable[Rule] = ()) -> list[Checkpoint]:
    """What may be deleted, oldest first. The last finite checkpoint never may.

    A damaged checkpoint takes no sound one's place, and stays for inspection until `keep_last` newer ones exist.
    """
    sound = sound_ones(checkpoints)
    if keep_last is None or len(sound) < keep_last:
        return []
    last_finite = [c for c in sound if c.finite][-1:]
    kept = {*last_finite, *(c for rule in rules for c in rule.keeps(sound))}
    return sorted(c for c in checkpoints if c < sound[-keep_last] and c not in kept)
