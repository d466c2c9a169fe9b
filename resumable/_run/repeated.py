"""The statements on a resumed program's way back into its loop. After a save in mid-epoch they run a second time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import FrameType, FunctionType

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._compat.modules import is_module
from .._frames.deeds import Deed
from .._frames.flow import flow_of, place_of
from .._frames.found import UNKNOWN, Found, Slot, attribute_of
from .._frames.iteration import Approach, approach_to, calls_before, iteration_around
from .._frames.reading import Reading
from .._generators import is_global_generator
from .._graph import Baseline
from .._graph.differences import MODE
from .._kinds.scheduler.entry import SchedulerEntry
from .._plan.plan import Plan
from .._state import AnyState, engine_of
from .skipped import UNKNOWN_CODE, Owners, Use, is_state, may_change

REPEATED, MODES = "repeated", "modes"  # Among a checkpoint's notes.
# The methods whose outcome does not depend on what was there.
_SETTING = re.compile(r"reset(_.*)?|clear|load_state_dict|set_epoch|setdefault|(zero|fill|copy|requires_grad)_")
_SEEDING = ("seed", "manual_seed", "manual_seed_all", "set_seed", "seed_everything")
_CURE = "put it under `if loader.position == 0:`, move it to the epoch's end, or use resumable.loop"


class Restart:
    """What a resume from a save at this place would do before its first step."""

    def __init__(self, frames: Sequence[FrameType], state: AnyState, *, ends_a_step: bool) -> None:
        registry = engine_of(state).registry
        self._frames, self._state, self._baseline = frames, state, registry.tracker.baseline
        self._owners = Owners(registry.values, self._baseline)
        self._stretches, self._reading, self._ends_a_step = iteration_around(frames), Reading(), ends_a_step
        self._approach = self._read(Reading(at_once=True))

    def _read(self, reading: Reading) -> Approach:
        if not self._stretches:
            return Approach([], [])
        if self._is_ahead_of_the_training:
            return approach_to(self._frames, place_of(self._frames[-1]), reading, _loads)
        loop = self._stretches[-1]
        return approach_to(self._frames[: self._frames.index(loop.frame) + 1], loop.before.start, reading, _loads)

    @cached_property
    def _is_ahead_of_the_training(self) -> bool:
        if self._ends_a_step or "backward" in calls_before(self._stretches, self._reading):
            return False
        return any(deed.name == "backward" for _, _, deed in self._rest)

    @cached_property
    def _rest(self) -> list[tuple[FrameType, int, Deed]]:
        read = self._reading.of_frame
        return [(it.frame, *pair) for it in self._stretches for pair in read(it.frame, sorted(it.rest.places))]

    @cached_property
    def _iteration(self) -> list[tuple[FrameType, int, Deed]]:
        """Up to the save."""
        stretches = [] if self._is_ahead_of_the_training else self._stretches[::-1]
        return [(it.frame, *pair) for it in stretches for pair in self._reading.of_frame(it.frame, it.before)]

    @cached_property
    def _moved(self) -> set[Slot]:
        """What the steps since the top of the epoch have changed. An object that is edited counts as its slot ""."""
        slots = set[Slot]()
        for _, _, deed in () if self._is_ahead_of_the_training else (*self._iteration, *self._rest):
            if deed.subject.objects and (not deed.is_call or may_change(deed) or deed.name in ("", "forward")):
                slots.add(deed.subject.slot("" if deed.is_call else deed.name))
        return slots if self._is_ahead_of_the_training else slots | {Found(self._state).slot("step")}

    def repeated_uses(self) -> list[Use]:
        found = dict.fromkeys(self._uses(self._approach))
        is_serious = any(use.moves for use in found)
        sure = set(self._uses(self._read(Reading(surely=True, at_once=True)))) if is_serious else set()
        return list(dict.fromkeys(use._replace(moves=use.moves and use in sure) for use in found))

    def _uses(self, approach: Approach) -> Iterator[Use]:
        for frame, at, deed in approach.again:
            place = _line(frame, at)
            yield from (Use(name, place, False) for name in self._owners.drawn_from_by(deed))
            yield from [Use("rng", place, False)] * _seeds(deed)
            yield from [Use(UNKNOWN_CODE, place, False)] * deed.runs_unknown_code
            if deed.is_followed and deed.name != "__next__":  # Its own deeds say more than its name.
                continue
            for name, moves in self._owners.changed_by(deed) if _mode_set_by(deed) is None else ():
                if _builds_on_itself(deed):
                    yield Use(name, place, moves and not deed.is_a_guess)
                elif self._gives_another_value(deed):
                    yield Use(name, place, False)

    def _gives_another_value(self, deed: Deed) -> bool:
        """Of one that sets a value: whether training has since changed that, or what it is made of."""
        if deed.name in ("set_epoch", "requires_grad_"):
            return False
        if not deed.is_call:
            old = deed.subject.entry(deed.name) or (Found(attribute_of(deed.subject.value, deed.name)),)
            return not self._moved.isdisjoint({deed.subject.slot(deed.name), old[0].slot(""), *deed.sources})
        touched = [it for it in (deed.subject, *deed.passed) if it.objects]
        is_trained = any(issubclass(type(it.objects[-1]), (nn.Module, nn.Parameter)) for it in touched)
        return is_trained or not self._moved.isdisjoint({*(it.slot("") for it in touched), *deed.sources})

    def lost_modes(self, before_training: Mapping[int, bool]) -> list[Use]:
        """The models that a resume would run in another mode than they are in, where a layer's code asks for that."""
        modes = dict(before_training)  # As the resume would have them, but for those that the iteration sets itself.
        for _, _, deed in (*self._approach.once, *self._approach.again):
            modes |= _modes_set_by(deed)
        models = {id(node.value): node.model for node in self._baseline.nodes if node.model is not None}
        wrong = {key for key, now in modes_of(self._baseline).items() if modes.get(key, now) is not now}
        if not wrong or not self._stretches:
            return []
        later = {key: mode for _, _, deed in self._rest for key, mode in _modes_set_by(deed).items()}
        wrong -= {key for key, mode in later.items() if mode is modes.get(key) and not self._is_ahead_of_the_training}
        found: dict[str, Use] = {}
        for frame, at, deed in (*self._iteration, *self._rest):
            wrong.difference_update(_modes_set_by(deed))
            for layer in (layer for module in _run_by(deed) for layer in _layers(module) if id(layer) in wrong):
                if id((model := models[id(layer)]).value) in wrong and _asks_for_its_mode(layer):
                    found.setdefault(model.name, Use(model.prefix + MODE, _line(frame, at), True))
        return list(found.values())


def modes_of(baseline: Baseline) -> dict[int, bool]:
    """By the id of each module."""
    return {id(node.value): bool(vars(node.value).get(MODE)) for node in baseline.nodes if node.model is not None}


def _line(frame: FrameType, at: int) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{flow_of(frame.f_code).instructions[at].line}"


def _loads(deed: Deed) -> bool:
    return deed.is_call and (deed.name == "resume" or (deed.name == "load" and is_state(deed.subject.value)))


def _seeds(deed: Deed) -> bool:
    """Of the global generators."""
    is_global = deed.subject.is_a(FunctionType) or is_global_generator(deed.subject.value)
    return deed.is_call and not deed.is_followed and deed.name in _SEEDING and is_global


def _builds_on_itself(deed: Deed) -> bool:
    subject = deed.subject
    if not deed.is_call:
        return subject.slot(deed.name) in deed.sources
    is_told_where = deed.has_arguments and ((subject.is_a(dict) and deed.name == "update") or _is_timetable(subject))
    return not is_told_where and _SETTING.fullmatch(deed.name) is None


def _is_timetable(found: Found) -> bool:
    """A scheduler whose `step(epoch)` goes to that epoch."""
    return found.value is not UNKNOWN and SchedulerEntry.accepts(found.value) and not found.is_a(ReduceLROnPlateau)


def _mode_set_by(deed: Deed) -> bool | None:
    if not deed.is_call or deed.is_followed or deed.name not in ("train", "eval"):
        return None
    return deed.name == "train" and not any(it.value is False for it in deed.passed)


def _modes_set_by(deed: Deed) -> dict[int, bool]:
    if (mode := _mode_set_by(deed)) is None:
        return {}
    return {id(layer): mode for module in deed.subject.objects[-1:] for layer in _layers(module)}


def _layers(module: object) -> Iterable[nn.Module]:
    return nn.Module.modules(module) if is_module(module) else ()


def _run_by(deed: Deed) -> list[object]:
    """Without a module whose other method is called, as that of an average is to update it."""
    is_called = deed.name in ("", "forward")
    return [it for it in deed.handed_over() if is_called or it is not deed.subject.value]


def _asks_for_its_mode(layer: nn.Module) -> bool:
    methods = (it for cls in type(layer).__mro__ if cls is not nn.Module for it in vars(cls).values())
    functions = (it for method in methods for it in (method, attribute_of(method, "__wrapped__")))
    return any(type(it) is FunctionType and MODE in it.__code__.co_names for it in functions)


def note_repeated(plan: Plan, uses: Sequence[Use], modes: Sequence[Use]) -> None:
    for name, place, moves in uses:
        what = "is moved on" if moves else "may be changed"
        detail = f"{what} at {place}, which a resume in mid-epoch runs a second time; {_CURE}"
        plan.note("repeated", str(name), "", detail, exact=not moves, warn=bool(moves))
    for name, place, _ in modes:
        detail = f"training had left the model in another mode than a resume runs it in, at {place}"
        entry, _, inner = str(name).partition("/")
        plan.note("unlisted", entry, inner, f"{detail}; call train() or eval() at the top of the loop", warn=True)
