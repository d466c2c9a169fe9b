"""Telling one `for` statement from another, in a way that survives edits to the script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from types import FrameType
from typing import Any

from .._code.flow import Flow, ForLoop, flow_of

_SAY_NOTHING = frozenset({"resumable", "loop", "enumerate", "zip", "tqdm", "trange", "auto", "notebook"})


@dataclass(frozen=True)
class Site:
    calls: tuple[str, ...]  # The functions from the loop further out to this one.
    targets: tuple[str, ...]
    over: tuple[str, ...]
    loaders: tuple[str, ...]  # The entries that it reads.
    twins: tuple[int, int]  # Its number among the function's loops with these targets and operands, and their count.

    @classmethod
    def of(cls, frames: Sequence[FrameType], frame: FrameType, loop: ForLoop | None, loaders: Sequence[str]) -> Site:
        calls = tuple(found.f_code.co_name for found in frames)
        if loop is None:
            return cls(calls, (), (), tuple(loaders), (0, 1))
        twins = [other for other in flow_of(frame.f_code).loops.values() if _header(other) == _header(loop)]
        return cls(calls, *_header(loop), tuple(loaders), (twins.index(loop), len(twins)))

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> Site:
        return cls(**{name: tuple(value) for name, value in stored.items()})

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        inside = f" in {self.calls[-1]}" if self.calls and not self.calls[-1].startswith("<") else ""
        return f"for {', '.join(self.targets) or '...'}{inside}"

    def is_in(self, flow: Flow) -> bool:
        return any(_header(loop) == (self.targets, self.over) for loop in flow.loops.values())

    def is_edit_of(self, saved: Site, frames: Sequence[FrameType], entries: Mapping[str, Any]) -> bool:
        """Whether this is the saved loop with one thing changed, and that loop is no longer to be found."""
        flows = [flow_of(frame.f_code) for frame in frames]
        other_function = self.calls != saved.calls
        other_targets = self.targets != saved.targets
        other_operands = (self.over, self.loaders) != (saved.over, saved.loaders)
        if other_function + other_targets + other_operands != 1:
            return False
        if other_function:
            return not any(name in flow.mentions for name in set(saved.calls) - set(self.calls) for flow in flows)
        if (self.targets, self.over) == (saved.targets, saved.over):
            return not all(name in entries for name in saved.loaders)
        return not saved.is_in(flows[-1])

    def is_twin_of(self, saved: Site) -> bool:
        """Whether only the number of loops that read just like it has changed."""
        return self.twins[1] != saved.twins[1] and asdict(self) | {"twins": 0} == asdict(saved) | {"twins": 0}


def _header(loop: ForLoop) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return loop.targets, tuple(name for name in loop.over if name not in _SAY_NOTHING)
