"""The outcome of a rehearsal, as text and as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ..._report import printable
from ..._secrets import hide

_MOST_CAUSES = 8
_WIDEST = 48


@dataclass(frozen=True)
class Cause:
    name: str
    detail: str
    fix: str
    file: str | None = None
    line: int | None = None
    at: str = "changed"  # What happens at that line.
    names: list[str] = field(default_factory=list)  # What differs, where that is more than one thing.

    @property
    def where(self) -> str:
        return f"{self.at} at {self.file}:{self.line}" if self.file else ""


@dataclass(frozen=True)
class Verdict:
    verdict: Literal["exact", "differs", "unknown"]
    reason: str
    causes: list[Cause] = field(default_factory=list)  # The likeliest first.
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # The lines that end the text.
    output: list[str] = field(default_factory=list)  # The last lines of a script that has failed.
    stop: int | None = None  # After how many steps the checkpoint was written.
    compared: int = 0  # How many steps after it were.
    step: int | None = None  # The first that differs.

    @property
    def status(self) -> int:
        return ("exact", "differs", "unknown").index(self.verdict)

    def lines(self) -> list[str]:
        shown = self.causes[:_MOST_CAUSES]
        rows = [(cause.name, cause.detail, cause.where) for cause in shown]
        widths = [
            max((len(row[column]) for row in rows if len(row[column]) <= _WIDEST), default=0) for column in (0, 1)
        ]
        lines = [self.reason]
        lines += [f"  {name:{widths[0]}}   {detail:{widths[1]}}   {where}" for name, detail, where in rows]
        if len(self.causes) > len(shown):
            lines.append(f"  ... and {len(self.causes) - len(shown)} more, which --json lists")
        lines += [f"  | {line}" for line in self.output]
        lines += self.notes
        if fixes := list(dict.fromkeys(cause.fix for cause in shown if cause.fix)):
            lines += ["", "To fix it:", *(f"  {fix}" for fix in fixes)]
        return [printable(hide(line)).rstrip() for line in (*lines, *self.advice)]

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def as_failure(self) -> str:
        """With the likeliest cause in the first line, which is all that a summary of tests shows."""
        leads = [f"{cause.name}: {cause.detail}" + f" ({cause.where})" * bool(cause.where) for cause in self.causes[:1]]
        return "\n".join([*(printable(hide(lead)) for lead in leads), *self.lines()])

    def as_json(self) -> dict[str, Any]:
        return _without_secrets(asdict(self))


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else hide(value)
