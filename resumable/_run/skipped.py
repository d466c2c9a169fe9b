"""The statements that follow a save in its iteration. A resumed loop goes on at its top, so it skips them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from .._frames.flow import flow_of, place_of, rest_of_iteration
from .._frames.reading import UNKNOWN, Deed, Reading, attribute_of
from .._graph import Baseline, is_clock, is_handle, is_leaf
from .._plan.plan import Plan
from .._state import ResumableState

SKIPPED = "skipped"  # Among a checkpoint's notes.
_MOVING = {"step", "update", "update_parameters", "load_state_dict", "add_param_group", "set_epoch", "pop", "clear"}
_LOGGING = {"append", "extend"}
_CURE = "make the call that saves the last of its iteration, or use resumable.loop"


class Use(NamedTuple):
    """Part of the stored format."""

    entry: str  # Or a part of one.
    place: str
    moves: bool  # Whether it is stepped or edited, and not only run, logged to, or moved on the way out of the loop.


def skipped_uses(
    frames: Sequence[FrameType], entries: Mapping[str, Any], baseline: Baseline, *, ends_a_step: bool
) -> list[Use]:
    """After a save that ends no step, a module's run does not count, and nothing does if the training follows."""
    found, owners, rests = list[Use](), _Owners(entries, baseline), rest_of_iteration(frames)
    reading = Reading(owners.table_of)
    for frame, rest in rests:
        flow, file = flow_of(frame.f_code), Path(frame.f_code.co_filename).name
        for deed in reading.of_frame(frame, sorted(rest.places | rest.ways_out)):
            place, goes_round = f"{file}:{flow.instructions[deed.place].line}", deed.place in rest.places
            found += (Use(name, place, moves and goes_round) for name, moves in owners.changed_by(deed))
            if ends_a_step and goes_round:
                found += (Use(name, place, False) for name in map(owners.name_of, deed.modules()) if name)
    if found and not ends_a_step:
        reading = Reading(owners.table_of)
        ahead = ((frame, range(rest.head or 0, place_of(frame))) for frame, rest in rests)
        calls = {deed.name for part in ahead for deed in reading.of_frame(*part) if deed.is_call}
        if calls.isdisjoint(("backward", "step")) or "resume" in calls:  # The latter is a loop over several runs.
            return []
    return list(dict.fromkeys(found))


class _Owners:
    """Which entry an object belongs to."""

    def __init__(self, entries: Mapping[str, Any], baseline: Baseline) -> None:
        self._entries, self._baseline = entries, baseline
        self._names = {id(value): name for name, value in entries.items()}

    def table_of(self, holder: object) -> Mapping[str, Any] | None:
        return self._entries if _is_state(holder) else None

    def name_of(self, value: object) -> str | None:
        return None if is_leaf(value) else self._names.get(id(value)) or self._baseline.name_of(value)

    def changed_by(self, deed: Deed) -> Iterator[tuple[str, bool]]:
        """Each name, with whether it is moved and not only logged to."""
        subject, name = deed.subject, deed.name
        if _is_state(subject.value):
            if deed.is_call and name == "log":
                yield "metrics", False
            elif not deed.is_call and name in self._entries:
                yield name, True
        elif _is_run(subject.value):
            yield from [("step", True)] * (name == "step")
        elif _may_change(deed) and not _is_routine(deed):
            edited = deed.arguments[0].any_item() if name.startswith("_foreach_") and deed.arguments else subject
            if owner := self._nearest(edited.part().holders):
                is_attribute = not deed.is_call and attribute_of(subject.value, name) is not UNKNOWN
                yield f"{owner}{'.' if '/' in owner else '/'}{name}" if is_attribute else owner, name not in _LOGGING

    def _nearest(self, holders: Iterable[object]) -> str | None:
        holders = list(holders)
        return None if any(map(is_handle, holders[-1:])) else next(filter(None, map(self.name_of, holders[::-1])), None)


def _may_change(deed: Deed) -> bool:
    """Torch's methods that work in place end with an underscore. An operator cannot change a number or a text."""
    if deed.is_call:
        return deed.name in _MOVING | _LOGGING or (deed.name.endswith("_") and not deed.name.endswith("__"))
    return deed.subject.value is UNKNOWN or not is_leaf(deed.subject.value)


def _is_routine(deed: Deed) -> bool:
    """Clearing a gradient, which a load does too, or reading a clock."""
    is_timing = not deed.is_call and is_clock(deed.name, attribute_of(deed.subject.value, deed.name))
    return is_timing or "grad" in (*deed.subject.attributes, deed.name)


def _is_state(value: object) -> bool:
    return issubclass(type(value), ResumableState)


def _is_run(value: object) -> bool:
    return type(value).__module__ == f"{__package__}.run"


def note_skipped(plan: Plan, uses: Sequence[Use]) -> None:
    for name, place, moves in uses:
        what = "is moved on" if moves else "is used"
        detail = f"{what} at {place}, after the save, and a resume skips that; {_CURE}"
        plan.note("place", str(name), "", detail, exact=not moves, warn=bool(moves))
