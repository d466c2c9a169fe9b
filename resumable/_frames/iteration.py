"""The iteration of the training loop that the program is in: what it has run, and what it may still run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from types import FrameType
from typing import Any, NamedTuple

from .._code.flow import Flow, Rest, flow_of, instruction_of, place_of
from .._code.interpreter import Role
from .._graph import is_users
from .deeds import Deed, DeedTest
from .reading import Reading


class Stretch(NamedTuple):
    """One function's share of an iteration, or that of one loop in it."""

    frame: FrameType
    before: range
    rest: Rest


_depths: dict[tuple[tuple[Flow, range], ...], int] = {}  # By the loops around a call, which of them trains.
_starts: dict[tuple[Flow, int], list[int]] = {}  # By place, where the code on the way to it loads.
_MOST_REMEMBERED = 256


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
        _remember(_depths, key, _training_depth(loops))
    return [*chain(*loops[: _depths[key] + 1])]


def stretches_outside_loops(frames: Sequence[FrameType]) -> list[Stretch]:
    """From the last of the frames outwards, as far as one that is in a loop. The call under way counts as run."""
    places = ((frame, place_of(frame)) for frame in reversed(frames))
    stretches = (Stretch(frame, range(at + 1), flow_of(frame.f_code).rest_after(at)) for frame, at in places)
    return list(takewhile(lambda it: it.rest.head is None, stretches))


class Approach(NamedTuple):
    """The deeds on a resumed program's way to some place, in their order, each with its frame and its own place."""

    once: list[tuple[FrameType, int, Deed]]  # From the load to the outermost loop.
    again: list[tuple[FrameType, int, Deed]]  # From the top of that loop on. They had been done in this round already.


def approach_to(frames: Sequence[FrameType], end: int, reading: Reading, loads: DeedTest) -> Approach:
    """To this place in the last of the frames. A loop that `loads` is one over several runs, and does not count."""
    found, is_in_a_loop = Approach([], []), False
    for frame in frames:
        flow, at = flow_of(frame.f_code), end if frame is frames[-1] else place_of(frame)
        places, starts = flow.leading_to(at), _loading_places(frame, at, loads)
        if starts:
            found, is_in_a_loop, places = Approach([], []), False, [place for place in places if place > starts[-1]]
        cycle = flow.reachable(at, ends=starts)
        again = [place for place in places if is_in_a_loop or place in cycle]
        once = set(places).difference(again)
        if starts:
            once &= flow.onward_from(starts[-1])
            found.once.extend((frame, starts[-1], it) for it in _after_the_load(frame, starts[-1], reading, loads))
        still_open = set(flow.withs_around(at, places))  # Their exits are yet to come.
        for deeds, part in zip(found, (sorted(once), again), strict=True):
            deeds += ((frame, *pair) for pair in reading.of_frame(frame, part) if pair[0] not in still_open)
        is_in_a_loop |= bool(again)
    return found


def _after_the_load(frame: FrameType, call: int, reading: Reading, loads: DeedTest) -> list[Deed]:
    """What a function of the user's does once it has loaded."""
    deeds = [deed for _, deed in reading.of_frame(frame, [call])]
    last = max((at for at, deed in enumerate(deeds) if loads(deed) and not deed.is_followed), default=len(deeds))
    return deeds[last + 1 :]


def loads_before(frames: Sequence[FrameType], loads: DeedTest) -> bool:
    """Whether some code on the way to where these frames are `loads`."""
    return any(_loading_places(frame, place_of(frame), loads) for frame in frames)


def loads_in(stretches: Sequence[Stretch], loads: DeedTest) -> bool:
    """As a test does that saves, loads and goes on."""
    reading = Reading()
    places = ((frame, [*before, *sorted(rest.places | rest.ways_out)]) for frame, before, rest in stretches)
    return any(loads(deed) for frame, some in places for _, deed in reading.of_frame(frame, some))


def _loading_places(frame: FrameType, end: int, loads: DeedTest) -> list[int]:
    flow = flow_of(frame.f_code)
    if (flow, end) not in _starts:  # All of a script's setup is read for it, so only once.
        deeds = Reading().of_frame(frame, flow.leading_to(end))
        _remember(_starts, (flow, end), [place for place, deed in deeds if loads(deed)])
    return _starts[flow, end]


def _remember(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) == _MOST_REMEMBERED:
        table.clear()
    table[key] = value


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
