"""The iteration of the training loop that the program is in: what it has run, and what it may still run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from types import FrameType
from typing import NamedTuple

from .._graph import is_users
from .flow import Flow, Rest, flow_of, instruction_of, place_of
from .interpreter import Role
from .reading import Reading


class Stretch(NamedTuple):
    """One function's share of an iteration, or that of one loop in it."""

    frame: FrameType
    before: range
    rest: Rest


_depths: dict[tuple[tuple[Flow, range], ...], int] = {}  # By the loops around a call, which of them trains.
_MOST_DEPTHS = 256


def iteration_around(frames: Sequence[FrameType]) -> list[Stretch]:
    """From the last of the frames outwards. Empty if there is no loop, or if that is between iterations.

    It is the innermost loop's, unless that is a `for` over callbacks or optimizers: one that has no backward pass,
    inside a loop that has made one.
    """
    loops = list(_loops(frames))
    if len(loops) < 2:
        return [*chain(*loops)]
    key = tuple((flow_of(it.frame.f_code), it.before) for it in chain(*loops))
    if key not in _depths:
        if len(_depths) == _MOST_DEPTHS:
            _depths.clear()
        _depths[key] = _training_depth(loops)
    return [*chain(*loops[: _depths[key] + 1])]


def stretches_outside_loops(frames: Sequence[FrameType]) -> list[Stretch]:
    """From the last of the frames outwards, as far as one that is in a loop. The call under way counts as run."""
    places = ((frame, place_of(frame)) for frame in reversed(frames))
    stretches = (Stretch(frame, range(at + 1), flow_of(frame.f_code).rest_after(at)) for frame, at in places)
    return list(takewhile(lambda it: it.rest.head is None, stretches))


def calls_before(stretches: Sequence[Stretch], reading: Reading) -> set[str]:
    return {deed.name for it in stretches for _, deed in reading.of_frame(it.frame, it.before) if deed.is_call}


def _training_depth(loops: list[list[Stretch]]) -> int:
    for depth, stretches in enumerate(loops):
        calls = calls_before(stretches, Reading())
        if not calls.isdisjoint(("resume", "load")) and depth:  # A loop over several runs.
            break
        if "backward" in calls:
            return depth
    return 0


def _loops(frames: Sequence[FrameType]) -> Iterator[list[Stretch]]:
    """For each loop, innermost first, the stretches that it adds. They end with a `while`, or at a library's loop."""
    stretches, is_innermost = list[Stretch](), True
    for frame in reversed(frames):
        if instruction_of(frame).role is Role.ADVANCE:
            return
        flow, place = flow_of(frame.f_code), place_of(frame)
        while (rest := flow.rest_after(place)).head is not None:
            if not is_innermost and not is_users(frame.f_code):
                return
            yield [*stretches, Stretch(frame, range(rest.head, place), rest)]
            if rest.head not in flow.loops or flow.loops[rest.head].exit <= place:
                return
            stretches, is_innermost, place = [], False, flow.loops[rest.head].exit
        stretches.append(Stretch(frame, range(place), rest))
