"""Where a variable gets its value from, as far as the lines that assign it tell."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from types import FrameType
from typing import Any, NamedTuple

from .._code.flow import Flow, ForLoop, flow_of, place_of
from .._code.interpreter import Effect, Role
from .._code.stack import stacks_of
from .._code.writes import writes_in
from .._graph import describe, is_clock
from .variables import Variable

RunningLoops = list[tuple[FrameType, ForLoop]]


class PlainEntries(NamedTuple):
    """Those of which a variable may be a copy."""

    values: Mapping[str, Any]
    idle: Collection[str] = ()  # Not assigned since training began.

    def is_left_behind(self, name: str, copy: Any) -> bool:
        """As `state.rate` is by a variable that was read from it, and that the loop never writes back."""
        return name in self.idle and _digests(self.values[name]) != _digests(copy)


def _digests(value: Any) -> list[str]:
    return [it.digest for it in describe({"": value}).values()]


def loops_around(frames: Sequence[FrameType]) -> RunningLoops:
    return [(f, loop) for f in frames for loop in flow_of(f.f_code).loops.values() if loop.spans(place_of(f))]


def follows_the_state(variable: Variable, entries: PlainEntries, loops: RunningLoops) -> bool:
    """A loop's own item, or a copy of an entry, as in `best = state.best`."""
    if any(variable.bare in loop.targets for _, loop in loops) or is_clock(variable.bare, variable.value):
        return True
    return any(
        _takes_an_entry(variable, flow, line, entries) for flow in variable.flows for line in _lines(variable, flow)
    )


def copies_of_entries(flows: Iterable[Flow], entries: Collection[str]) -> set[object]:
    """The attributes and keys that some of this code assigns an entry to, as in `self.best = state.best`."""
    writes = (it for flow in flows for it in writes_in(flow, ()) if not it.method and it.target.operands)
    taken = ((it, it.values[0].operands[-1] if it.values[0].effect is Effect.ITEM else it.values[0]) for it in writes)
    named = ((it, value.detail) for it, value in taken if type(value.detail) is str)
    return {it.keys[0].detail if it.keys else it.target.detail for it, name in named if name in entries}


def _takes_an_entry(variable: Variable, flow: Flow, line: list[int], entries: PlainEntries) -> bool:
    """A method may be called like one, as in `env.step(action)`. What a loop makes from itself is no copy."""
    steps = [flow.instructions[at] for at in line]
    named = {name for it in steps if not it.accesses for name in (*it.mentions, it.constant) if type(name) is str}
    if not (named := named.intersection(entries.values)):
        return False
    calls = (stacks_of(flow).operands(at) for at in line if flow.instructions[at].role is Role.CALL)
    methods = {it.detail for operands in calls for it in operands[:1] if it.effect is Effect.ATTRIBUTE}
    if flow.is_in_a_cycle(line[0]):
        return bool(named - methods) and not any((variable.bare, False) in it.accesses for it in steps)
    is_reassigned = any(map(flow.is_in_a_cycle, flow.places_assigning(variable.bare)))
    taken = (it for it in (stacks_of(flow).assigned.get(at, {}).get(variable.bare) for at in line) if it)
    if is_reassigned and any(entries.is_left_behind(it.detail, variable.value) for it in taken if it.detail in named):
        return False
    return bool(named - methods)


def _lines(variable: Variable, flow: Flow) -> Iterator[list[int]]:
    """The places of each line that assigns it, without the condition in `if state.epoch == 1: scale = 2`."""
    lines, steps = set(variable.lines), flow.instructions
    for _, group in groupby((at for at, it in enumerate(steps) if it.line in lines), lambda at: steps[at].line):
        line = list(group)
        store = next((at for at in line if (variable.bare, True) in steps[at].accesses), -1)
        jumps = ((at, flow.place(target)) for at in line if (target := steps[at].target) is not None and at < store)
        last_guard = max((at for at, target in jumps if not at < target <= store), default=-1)
        yield [at for at in line if at > last_guard]
