"""Where a loop clears its gradients, as its code shows.

The gradients of a loop that never clears them are stored. Two steps show such a loop; after the very first, they are
stored unless the code clears them or a library does the training. A resume skips a `zero_grad()` that follows the save
in its iteration, so the gradients that it clears are left out. If that call has a condition of its own, or is not
torch's, the report's first line names the doubt.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .._code.interpreter import caller, stack
from .._compat.modules import is_module
from .._frames.deeds import Deed
from .._frames.found import attribute_of, item_of
from .._frames.iteration import Stretch, calls_before, iteration_around, stretches_outside_loops
from .._frames.reading import Reading
from .._frames.variables import users_frames
from .._graph import is_users

_PASSING_ON = ("torch.", "resumable.", "functools")  # Their frames, and loops, stand between the script and here.
_LOADING = ("load", "load_state_dict", "resume", "rollback")


class Clearing(NamedTuple):
    parameters: frozenset[int]  # Their ids. If there are none, the code does not show whose gradients it clears.
    zeroes: bool  # Whether it leaves zeros, and not None.

    def may_cover(self, parameter: Tensor) -> bool:
        return not self.parameters or id(parameter) in self.parameters


def clearings_before_next_step(optimizer: Optimizer) -> list[Clearing] | None:
    """Asked in a step: those that lie on every way to the next one. None if a library does the training."""

    def is_the_next_step(deed: Deed) -> bool:
        return _uses(deed) and deed.subject.value is optimizer

    surely = Reading(surely=True)
    if stretches := [*filter(_is_users, _iteration())]:
        return _clearings((*_made(stretches, surely), *_rest(stretches, surely)))
    stretches = [*filter(_is_users, stretches_outside_loops(_frames()))]
    if not any(name.endswith("backward") for name in calls_before(stretches, Reading())):
        return None
    way = takewhile(lambda deed: not is_the_next_step(deed), _rest(stretches, surely))
    ahead = [it for it in _clearings(way) if it.parameters]  # Any other may be of a model that is yet to be built.
    is_next_step_in_sight = any(map(is_the_next_step, _rest(stretches, Reading())))
    return ahead if is_next_step_in_sight else ahead + _clearings(_made(stretches, surely))  # They are called again.


class Ahead:
    """In a save: the clearings in the rest of the iteration, which a resume skips. It reads the code only if asked."""

    @cached_property
    def _deeds(self) -> list[Deed]:
        return list(_rest(iteration_around(users_frames()), Reading()))

    @cached_property
    def _possible(self) -> list[Clearing]:
        return _clearings(self._deeds)

    @cached_property
    def _certain(self) -> list[Clearing]:
        early = takewhile(lambda deed: not _uses(deed), self._deeds)
        if self._goes_back or not (found := _clearings(filter(_is_torchs_clearing, early))):
            return []
        stretches = _iteration()
        surely = _rest(stretches, Reading(surely=True)) if all(map(_is_users, stretches)) else ()
        return [clearing for clearing in _clearings(filter(_is_torchs_clearing, surely)) if clearing in found]

    @property
    def _goes_back(self) -> bool:
        return any(deed.is_call and deed.name in _LOADING for deed in self._deeds)

    @cached_property
    def is_after_training(self) -> bool:
        """Unlike a save ahead of the backward pass or the step, whose resume runs those statements."""
        return not self._goes_back and not any(map(_uses, self._deeds))

    def may_clear(self, parameter: Tensor) -> bool:
        return any(it.may_cover(parameter) for it in self._possible)

    def certain_clearing(self, parameter: Tensor) -> Clearing | None:
        """One that comes before anything has used the gradient."""
        return next((it for it in self._certain if id(parameter) in it.parameters), None)


def _iteration() -> list[Stretch]:
    """Empty unless the loop is the user's."""
    stretches = iteration_around(_frames()) if users_frames() else []
    return stretches if stretches and _is_users(stretches[-1]) else []


def _frames() -> list[FrameType]:
    """The outermost first."""
    return [it for it in stack(caller()) if not str(it.f_globals.get("__name__")).startswith(_PASSING_ON)][::-1]


def _is_users(stretch: Stretch) -> bool:
    return is_users(stretch.frame.f_code)


def _made(stretches: Iterable[Stretch], reading: Reading) -> Iterator[Deed]:
    """The calls that the iteration has made so far."""
    return (deed for it in stretches for _, deed in reading.of_frame(it.frame, it.before) if deed.is_call)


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
    if is_module(owner):
        return [*nn.Module.parameters(owner)]
    for optimizer in (owner, attribute_of(owner, "optimizer")):
        if issubclass(type(optimizer), Optimizer) and type(groups := attribute_of(optimizer, "param_groups")) is list:
            return [it for group in groups for it in _parameters_of(item_of(group, "params"))]
    return [it for it in (owner if type(owner) is list else [owner]) if issubclass(type(it), Tensor)]
