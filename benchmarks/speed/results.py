"""Samples and targets, and their Markdown."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median

from ..markdown import table

OURS = "resumable"


@dataclass
class Target:
    work: str
    value: float
    limit: float
    unit: str  # "x", "%" or " MB"


@dataclass
class Result:
    key: str
    title: str
    samples: dict[str, list[float]]
    unit: str = "s"
    targets: list[Target] = field(default_factory=list)

    def median(self, name: str) -> float:
        return median(self.samples[name])

    def compare(self, work: str, against: str, limit: float, ours: str = OURS) -> Result:
        self.targets.append(Target(work, self.median(ours) / self.median(against), limit, "x"))
        return self

    def markdown(self) -> str:
        def show(value: float) -> str:
            return (
                f"{value:,.0f}" if self.unit in ("MB", "kB", "requests") else f"{value:.{3 if value >= 0.02 else 4}f}"
            )

        if all(len(values) == 1 for values in self.samples.values()):
            body = table(["", self.unit], [[name, show(value)] for name, (value,) in self.samples.items()])
        else:
            rows = [[name, show(median(v)), f"{show(min(v))} to {show(max(v))}"] for name, v in self.samples.items()]
            body = table(["", f"Median, {self.unit}", "Range"], rows)
        return f"### {self.title}\n\n{body}"


def targets_markdown(targets: Iterable[Target]) -> str:
    def row(target: Target) -> list[str]:
        value = f"{target.value:.{2 if target.unit == 'x' else 1}f}{target.unit}"
        return [
            target.work,
            value,
            f"{target.limit:g}{target.unit}",
            "yes" if target.value <= target.limit else "**no**",
        ]

    return f"### Against the targets\n\n{table(['Work', 'Measured', 'At most', 'Met'], map(row, targets))}"
