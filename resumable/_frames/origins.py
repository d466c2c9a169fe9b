"""Where a variable gets its value from, as far as the lines that assign it tell."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from types import FrameType

from .._graph import is_clock
from .flow import Flow, ForLoop, flow_of, place_of
from .interpreter import Instruction
from .variables import Variable

RunningLoops = list[tuple[FrameType, ForLoop]]


def loops_around(frames: Sequence[FrameType]) -> RunningLoops:
    return [(f, loop) for f in frames for loop in flow_of(f.f_code).loops.values() if loop.spans(place_of(f))]


def follows_the_state(variable: Variable, entries: Collection[str], loops: RunningLoops) -> bool:
    """A loop's own item, or a copy of an entry, as in `best = state.best`."""
    if any(variable.bare in loop.targets for _, loop in loops) or is_clock(variable.bare, variable.value):
        return True
    instructions = (i for flow in variable.flows for i in _assigning(variable, flow) if not i.accesses)
    return any(name in entries for i in instructions for name in (*i.mentions, i.constant) if type(name) is str)


def _assigning(variable: Variable, flow: Flow) -> Iterator[Instruction]:
    """The lines that assign it, without the condition in `if state.epoch == 1: scale = 2`."""
    lines = set(variable.lines)
    for _, group in groupby((i for i in flow.instructions if i.line in lines), lambda i: i.line):
        line = list(group)
        store = next((i.offset for i in line if (variable.bare, True) in i.accesses), -1)
        guards = (
            i.offset for i in line if i.target is not None and i.offset < store and not i.offset < i.target <= store
        )
        last_guard = max(guards, default=-1)
        yield from (i for i in line if i.offset > last_guard)
