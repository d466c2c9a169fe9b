"""Where a loop clears its gradients, as its code shows. That stands in for its habit until two steps have shown it."""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .._frames.flow import flow_of, place_of, rest_of_iteration
from .._frames.interpreter import caller
from .._frames.reading import Deed, Reading
from .._frames.variables import stack, users_frames
from .._graph import is_users


class Clearing(NamedTuple):
    parameters: frozenset[int]  # Their ids. If there are none, the code does not show whose gradients it clears.

    def covers(self, parameter: Tensor) -> bool:
        return not self.parameters or id(parameter) in self.parameters


def clearings_before_each_step() -> list[Clearing] | None:
    """Asked in a step: those that lie on every way to the next one. None unless the loop is the user's."""
    certain: list[Clearing] = []
    for frame in stack(caller()) if users_frames() else ():
        is_ours_or_torchs = str(frame.f_globals.get("__name__")).startswith(("torch.", "resumable."))
        if not is_ours_or_torchs:
            place = place_of(frame)
            is_in_a_loop = place in flow_of(frame.f_code).reachable(place)
            certain += _unavoidable(frame, place if is_in_a_loop else 0) if is_users(frame.f_code) else ()
            if is_in_a_loop:
                return certain if is_users(frame.f_code) else None
    return None


def _unavoidable(frame: FrameType, start: int) -> list[Clearing]:
    """On the ways from `start` to the frame's place."""
    flow, place, places = flow_of(frame.f_code), place_of(frame), dict[Clearing, set[int]]()
    for deed in filter(_clears, Reading().of_frame(frame, (at for at in range(len(flow.instructions)) if at != place))):
        places.setdefault(_clearing(deed.subject.value), set()).add(deed.place)
    return [clearing for clearing, ends in places.items() if place not in flow.reachable(start, ends)]


def clearings_ahead() -> list[Clearing]:
    """Asked in a save: those that the rest of the iteration may make. A resume skips them."""
    rests = rest_of_iteration(users_frames())
    deeds = (deed for frame, rest in rests for deed in Reading().of_frame(frame, sorted(rest.places)))
    return [_clearing(deed.subject.value) for deed in deeds if _clears(deed)]


def _clears(deed: Deed) -> bool:
    if not deed.is_call:
        return deed.name == "grad"
    return deed.name == "zero_grad" or (deed.name in ("zero_", "fill_") and "grad" in deed.subject.attributes)


def _clearing(subject: Any) -> Clearing:
    if issubclass(type(subject), nn.Module):
        return Clearing(frozenset(map(id, nn.Module.parameters(subject))))
    groups = vars(subject).get("param_groups", ()) if issubclass(type(subject), Optimizer) else ()
    return Clearing(frozenset(id(parameter) for group in groups for parameter in group["params"]))
