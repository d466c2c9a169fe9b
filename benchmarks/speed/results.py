"""Samples and targets, and their Markdown."""

from __future__ import annotations

import re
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
    unit: str  # "x", "%", " MB" or " requests"
    spread: tuple[float, float] | None = None  # The lowest and highest value in a single round.


@dataclass
class Result:
    key: str
    title: str
    samples: dict[str, list[float]]
    unit: str = "s"
    targets: list[Target] = field(default_factory=list)

    def fastest(self, name: str) -> float:
        """Other load on the machine only ever adds time, so this varies far less than the median."""
        return min(self.samples[name])

    def compare(self, work: str, against: str, limit: float, ours: str = OURS, unit: str = "x") -> Result:
        scale = 100 if unit == "%" else 1
        ratio = scale * self.fastest(ours) / self.fastest(against)
        rounds = [scale * a / b for a, b in zip(self.samples[ours], self.samples[against], strict=True)]
        self.targets.append(Target(work, ratio, limit, unit, (min(rounds), max(rounds))))
        return self

    def markdown(self) -> str:
        def show(value: float) -> str:
            return (
                f"{value:,.0f}"
                if self.unit in ("MB", "kB", "requests", "rows")
                else f"{value:.{3 if value >= 0.02 else 4}f}"
            )

        if all(len(values) == 1 for values in self.samples.values()):
            body = table(["", self.unit], [[name, show(value)] for name, (value,) in self.samples.items()])
        else:
            rows = [[name, show(min(v)), show(median(v)), show(max(v))] for name, v in self.samples.items()]
            body = table(["", f"Fastest, {self.unit}", "Median", "Slowest"], rows)
        return f"### {self.title}\n\n{body}"


def targets_markdown(targets: Iterable[Target]) -> str:
    def row(target: Target) -> list[str]:
        def show(value: float) -> str:
            digits = 0 if target.unit == " requests" else 1 if target.unit == " MB" else 3 if value < 0.1 else 2
            return f"{value:.{digits}f}"

        spread = " to ".join(map(show, target.spread or ()))
        verdict = "yes" if target.value <= target.limit else "**no**"
        return [target.work, show(target.value) + target.unit, spread, f"{target.limit:g}{target.unit}", verdict]

    return f"### Against the targets\n\n{table(['Work', 'Measured', 'Spread', 'At most', 'Met'], map(row, targets))}"


def with_rows(page: str, targets: Iterable[Target], machine: str) -> str:
    """The page with these targets in its table, each in the place of the row of the same work or else at the end."""
    header, rule, *rows = targets_markdown(targets).split("\n\n")[1].splitlines()
    lines = [f"Measured on {machine}." if re.match(r"Measured on \d", line) else line for line in page.splitlines()]
    start = lines.index(header)
    end = lines.index("", start)
    by_work = {row.split("|")[1]: row for row in (*lines[start + 2 : end], *rows)}
    return "\n".join([*lines[:start], header, rule, *by_work.values(), *lines[end:]]) + "\n"
