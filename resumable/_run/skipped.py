"""The statements that follow a save in its iteration. A resumed loop goes on at its top, so it skips them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from .._frames.flow import flow_of, place_of
from .._frames.interpreter import Instruction, get_locals
from .._graph import is_handle, is_leaf
from .._plan.plan import Plan

SKIPPED = "skipped"  # Among a checkpoint's notes.
_MOVING = ("step", "update", "update_parameters")
_CURE = "make the call that saves the last of its iteration, or use resumable.loop"


class Use(NamedTuple):
    """Part of the stored format."""

    entry: str
    place: str
    moves: bool  # Whether the entry is stepped or updated, and not only called or passed on.


def skipped_uses(frames: Sequence[FrameType], entries: Mapping[str, Any], *, ends_a_step: bool) -> list[Use]:
    """A save that ends no step may stand ahead of an epoch's training. So there only the next line counts."""
    found: list[Use] = []
    for frame in reversed(frames):
        flow = flow_of(frame.f_code)
        places, is_in_loop = flow.rest_of_iteration(place_of(frame))
        rest = [flow.instructions[place] for place in places]
        if not ends_a_step:
            next_line = next((it.line for it in rest if it.line > frame.f_lineno), 0)
            rest = [it for it in rest if it.line <= next_line or it.line == frame.f_lineno]
        found += (use for use in _uses(frame, rest, entries) if ends_a_step or use.moves)
        if is_in_loop:
            return list(dict.fromkeys(found))
    return []


def _uses(frame: FrameType, instructions: Sequence[Instruction], entries: Mapping[str, Any]) -> Iterator[Use]:
    """An entry is known as a variable's value, or as an attribute of its own name, as in `state.scheduler`."""
    variables, names = frame.f_globals | get_locals(frame), {id(value): name for name, value in entries.items()}
    for this, following in pairwise(instructions):
        for word in this.mentions:
            name = names.get(id(variables.get(word)), "") if this.accesses else word
            has_attribute = word == this.mentions[-1] and following.mentions and not following.accesses
            moves = bool(has_attribute) and following.mentions[0] in _MOVING and _can_train(entries.get(name))
            if moves or (isinstance(entries.get(name), torch.nn.Module) and not has_attribute):
                yield Use(name, f"{Path(frame.f_code.co_filename).name}:{this.line}", moves)


def _can_train(entry: object) -> bool:
    """Unlike a dict, a progress bar or a writer, which have an `update` too."""
    return not (is_leaf(entry) or is_handle(entry) or isinstance(entry, (dict, set)))


def note_skipped(plan: Plan, uses: Sequence[Use]) -> None:
    for name, place, moves in uses:
        what = "is moved on" if moves else "is used"
        detail = f"{what} at {place}, after the save, and a resume skips that; {_CURE}"
        plan.note("place", str(name), "", detail, exact=not moves, warn=bool(moves))
