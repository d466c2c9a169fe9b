"""Which checkpoints to keep. Pure functions of what each one recorded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, order=True)
class Checkpoint:
    """Ordered by when it was written in its folder, whatever its step and the clocks say."""

    sequence: int
    name: str
    metrics: Mapping[str, float] = field(default_factory=dict, compare=False)  # Those logged for these weights.
    finite: bool = field(default=True, compare=False)
    damaged: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Retention:
    keep_last: int | None  # None keeps all.
    keep_best: str | None = None
    mode: str = "min"

    def best(self, checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
        """The earliest of those with the best score. A score that is not finite does not compete."""
        metric, sign = self.keep_best, 1 if self.mode == "min" else -1
        if metric is None:
            return None
        rivals = [c for c in checkpoints if not c.damaged and math.isfinite(c.metrics.get(metric, math.nan))]
        return min(rivals, key=lambda c: (sign * c.metrics[metric], c), default=None)

    def surplus(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        """What may be deleted, oldest first.

        A damaged checkpoint takes no sound one's place, and stays for inspection until `keep_last` newer ones exist.
        """
        ordered = sorted(checkpoints)
        sound = [c for c in ordered if not c.damaged]
        if self.keep_last is None or len(sound) < self.keep_last:
            return []
        spared = [self.best(sound), *[c for c in sound if c.finite][-1:]]
        return [c for c in ordered if c < sound[-self.keep_last] and c not in spared]
