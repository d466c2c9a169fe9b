"""What a load did, by name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, get_args

_MAX_LINES = 20
_MAX_WIDTH = 400

_Harmless = Literal[
    "reordered", "regrouped", "renamed", "added", "padded", "rebound", "retyped", "restored", "file",
    "config", "version", "device", "threads", "switch", "gradients", "model-in-data",
]  # fmt: skip
Kind = _Harmless | Literal[
    # The code has changed.
    "code", "setting", "schedule", "cast", "tie", "requires-grad", "base", "migrated",
    # Something is not loaded, or not whole.
    "skipped", "resized", "missing", "fresh", "ambiguous", "unexpected", "unused", "dropped", "truncated", "type",
    "unsaved", "unlisted", "assumed",
    # The run goes on with other batches, draws or sums.
    "loader", "rank", "world-size", "init", "rounding", "place", "repeated", "drawn", "lagging",
    # Under a trainer.
    "trainer", "hook", "edited", "stopped", "finished",
]  # fmt: skip
# What the first line says of the differences that leave `exact` true and may still make the run differ.
_RESERVATIONS: dict[str, tuple[Kind, ...]] = {
    "no entry holds {}": ("unlisted",),
    "{} had stopped the run": ("stopped",),
    "the rest of the last step, which uses {}, is skipped": ("place",),
    "the top of the epoch, which changes {}, is run again": ("repeated",),
    "the code between the load and the loop may change {}": ("drawn",),
    "the saved {} repeats an iteration": ("lagging",),
    "the data differs if it is made with {}, which training may have changed": ("model-in-data",),
    "the code has changed {}": ("code", "config"),
    "the save could not tell whether the next step needs the gradients of {}": ("gradients",),
    "rounding may differ with another {}": ("version", "device", "threads", "switch"),
}
_ALWAYS_TOLD: tuple[Kind, ...] = ("unlisted", "stopped")  # Also where the first line says "not exactly".
# For the kinds whose detail does not say it.
_CURES: dict[Kind, str] = {
    "missing": "if it was saved under another name, pass rename; if it is new, skip says that this is meant",
    "unexpected": "if it was renamed, pass rename; if training creates it, build it before the load",
    "fresh": "give the optimizer the parameters that it had",
    "dropped": "give the optimizer the parameters that it had",
    "requires-grad": "freeze and unfreeze the layers as the run had them by then",
    "tie": "tie the weights as they were",
    "cast": "cast the model as it was, before the load",
    "world-size": "start as many processes as before",
}


@dataclass(frozen=True)
class Change:
    """One difference between a checkpoint and the live objects. `name` is empty if it concerns the whole entry."""

    kind: Kind
    entry: str
    name: str
    detail: str

    @property
    def is_harmless(self) -> bool:
        """Whether it is of a kind that never spoils `exact`."""
        return self.kind in get_args(_Harmless)


@dataclass(frozen=True, repr=False)
class LoadReport:
    """The outcome of a load.

    Attributes:
        found: Whether there was a checkpoint.
        exact: Whether the library knows of no reason for the run to go on differently.
        changes: Each difference, whether or not it spoils `exact`.
    """

    found: bool
    exact: bool
    changes: list[Change] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.found:
            start = f"The run starts like this:\n{summarize(self.changes)}" if self.changes else "Nothing was changed."
            return f"No checkpoint was found. {start}"
        serious = [change for change in self.changes if not self.exact and not change.is_harmless]
        harmless = [c for c in self.changes if (self.exact or c.is_harmless) and not _is_routine(c)]
        cures = [f"  [{kind}] {_CURES[kind]}" for kind in dict.fromkeys(c.kind for c in serious) if kind in _CURES]
        room = _MAX_LINES // 2 if serious and harmless else _MAX_LINES
        parts = {
            "What differs": summarize(serious, room),
            "To resume exactly": "\n".join(cures),
            "Also noted": summarize(harmless, room),
        }
        return "\n".join([self._verdict(), *(f"{title}:\n{text}" for title, text in parts.items() if text)])

    def _verdict(self) -> str:
        reservations = []
        for text, kinds in _RESERVATIONS.items():
            told = (
                c for c in self.changes if c.kind in kinds and _may_matter(c) and (self.exact or c.kind in _ALWAYS_TOLD)
            )
            if names := list(dict.fromkeys(join_name(change.entry, change.name) for change in told)):
                reservations.append(printable(text.format(abridge(names))[:_MAX_WIDTH]))
        if not self.exact:
            has_other_causes = any(not c.is_harmless and c.kind not in _ALWAYS_TOLD for c in self.changes)
            reasons = [*reservations, "more differs"] if reservations and has_other_causes else reservations
            return f"Resumed, but not exactly: {', and '.join(reasons)}." if reasons else "Resumed, but not exactly."
        return f"Resumed, but {', and '.join(reservations)}." if reservations else "Resumed exactly."

    def __repr__(self) -> str:
        return f"LoadReport(found={self.found}, exact={self.exact}, {len(self.changes):,} changes)"


def _may_matter(change: Change) -> bool:
    """This library computes nothing, and a config that only one side has cannot be said to differ."""
    return (change.kind, change.name) not in (("version", "resumable"), ("config", ""))


def _is_routine(change: Change) -> bool:
    """A history that `log` has made can never be there before the load."""
    return change.kind == "added" and change.entry.startswith("metrics/")


def summarize(changes: Iterable[Change], most: int = _MAX_LINES) -> str:
    """A few indented lines, however many changes there are."""
    groups: dict[tuple[str, str], dict[str, list[str]]] = {}
    for change in changes:
        groups.setdefault((change.kind, change.entry), {}).setdefault(change.detail, []).append(change.name)
    lines = []
    room = max(1, min(6, most // max(1, len(groups))))
    for (kind, entry), details in groups.items():
        listed = list(details.items())
        if len(listed) > room + 1:
            listed[room:] = [("likewise", [name for _, names in listed[room:] for name in names])]
        lines += [f"  [{kind}] {join_name(entry, abridge(names))}: {detail}" for detail, names in listed]
    if len(lines) > most + 1:
        lines[most:] = [f"  ... and {len(lines) - most:,} more lines; report.changes has them all"]
    return "\n".join(printable(line[:_MAX_WIDTH]) for line in lines)


def join_name(entry: str, name: str) -> str:
    return f"{entry}/{name}" if entry and name else entry or name


def abridge(names: Sequence[str], most: int = 6) -> str:
    """The names in full if they are few, else the first of them and a count."""
    if len(names) <= most:
        return ", ".join(names)
    prefix = ".".join(common_segments(names))
    return f"{', '.join(names[: most // 2])} and {len(names) - most // 2:,} more" + f" in {prefix}.*" * bool(prefix)


def common_segments(names: Sequence[str]) -> list[str]:
    """The leading dotted segments that all names share, short of their last."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def printable(text: str) -> str:
    """Names come from files, so control characters are shown rather than sent to a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def brief(value: object) -> str:
    """A value, short enough for a message."""
    text = repr(value.tolist() if hasattr(value, "tolist") else value)
    return text if len(text) <= 80 else f"{text[:77]}..."
