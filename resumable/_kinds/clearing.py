"""Where a loop clears its gradients, as its code shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .._frames.deeds import Deed
from .._frames.found import attribute_of, item_of
from .._frames.interpreter import caller
from .._frames.iteration import Stretch, iteration_around
from .._frames.reading import Reading
from .._frames.variables import stack, users_frames
from .._graph import is_users

_PASSING_ON = ("torch.", "resumable.")  # The packages whose frames, and loops, stand between the script and here.
_LOADING = ("load", "load_state_dict", "resume", "rollback")


class Clearing(NamedTuple):
    parameters: frozenset[int]  # Their ids. If there are none, the code does not show whose gradients it clears.
    zeroes: bool  # Whether it leaves zeros, and not None.

    def may_cover(self, parameter: Tensor) -> bool:
        return not self.parameters or id(parameter) in self.parameters


def clearings_before_each_step() -> list[Clearing] | None:
    """Asked in a step: those that lie on every way to the next one. None unless the loop is the user's."""
    stretches, reading = [*filter(_is_users, _iteration())], Reading(surely=True)
    before = (deed for it in stretches for _, deed in reading.of_frame(it.frame, it.before) if deed.is_call)
    return _clearings((*before, *_rest(stretches, reading))) if stretches else None


def possible_clearings_ahead() -> list[Clearing]:
    """Asked in a save: those that the rest of the iteration may make. A resume skips them."""
    return _clearings(_rest(iteration_around(users_frames()), Reading()))


def certain_clearings_ahead() -> list[Clearing]:
    """Those of them that it will make before anything has used the gradients."""
    stretches = _iteration()
    deeds = list(_rest(stretches, Reading())) if all(map(_is_users, stretches)) else []
    goes_back = any(deed.is_call and deed.name in _LOADING for deed in deeds)
    early = takewhile(lambda deed: not _uses(deed), deeds)
    if goes_back or not (found := _clearings(filter(_is_torchs_clearing, early))):
        return []
    return [clearing for clearing in _clearings(_rest(stretches, Reading(surely=True))) if clearing in found]


def _iteration() -> list[Stretch]:
    """Empty unless the loop is the user's."""
    frames = [it for it in stack(caller()) if not str(it.f_globals.get("__name__")).startswith(_PASSING_ON)]
    stretches = iteration_around(frames[::-1]) if users_frames() else []
    return stretches if stretches and _is_users(stretches[-1]) else []


def _is_users(stretch: Stretch) -> bool:
    return is_users(stretch.frame.f_code)


def _rest(stretches: Iterable[Stretch], reading: Reading) -> Iterator[Deed]:
    return (deed for it in stretches for _, deed in reading.of_frame(it.frame, sorted(it.rest.places)))


def _uses(deed: Deed) -> bool:
    is_a_schedule = deed.name == "step" and callable(attribute_of(deed.subject.value, "get_last_lr"))
    return deed.is_call and deed.name in ("backward", "step") and not is_a_schedule


def _is_torchs_clearing(deed: Deed) -> bool:
    """Another `zero_grad` may do nothing, as accelerate's does inside a window. An edit by hand may be a mask."""
    method = attribute_of(deed.subject.value, deed.name)
    return method is Optimizer.zero_grad or method is nn.Module.zero_grad


def _clearings(deeds: Iterable[Deed]) -> list[Clearing]:
    found = []
    for deed in deeds:
        is_in_place = "grad" in deed.subject.attributes and (not deed.is_call or deed.name in ("zero_", "fill_"))
        if is_in_place or deed.name == ("zero_grad" if deed.is_call else "grad"):
            nearest = next(filter(None, map(_parameters_of, deed.subject.objects[::-1])), ())
            zeroes = is_in_place or any(it.value is False for it in deed.passed)
            found.append(Clearing(frozenset(map(id, nearest)), zeroes))
    return found


def _parameters_of(owner: object) -> list[object]:
    """Also of a wrapper around an optimizer, and of a list."""
    if issubclass(type(owner), nn.Module):
        return [*nn.Module.parameters(owner)]  # type: ignore[arg-type]
    for optimizer in (owner, attribute_of(owner, "optimizer")):
        if issubclass(type(optimizer), Optimizer) and type(groups := attribute_of(optimizer, "param_groups")) is list:
            return [it for group in groups for it in _parameters_of(item_of(group, "params"))]
    return [it for it in (owner if type(owner) is list else [owner]) if issubclass(type(it), Tensor)]
