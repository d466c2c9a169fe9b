"""The statements on a resumed program's way back into its loop. After a save in mid-epoch they run a second time.

- An entry that builds on its own value spoils `exact`. So does a shuffle in place, or clearing summed gradients.
- The first line names the same under a condition that is not plainly false at the save. It also names a log, a draw, a
  seeding, and setting something that the steps have changed since.
- An assignment between the load and the loop holds, and is not named.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from types import FrameType, FunctionType

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._code.flow import flow_of, place_of
from .._code.interpreter import Effect, Role, names_in
from .._code.stack import stacks_of
from .._compat.modules import is_module
from .._format.snapshot import SavedModule, SavedValue, Snapshot
from .._frames.deeds import Deed
from .._frames.found import UNKNOWN, Found, Slot, attribute_of
from .._frames.iteration import Approach, approach_to, calls_before, iteration_around
from .._frames.reading import Reading
from .._generators import is_global_generator
from .._graph import is_leaf
from .._graph.differences import MODE
from .._kinds import Registry
from .._kinds.scheduler.entry import SchedulerEntry
from .._loader import is_inside_an_epoch
from .skipped import UNKNOWN_CODE, Owners, Use, line_of, loads, may_change, skipped_uses

GRADIENTS = "the sum of gradients"  # In place of an entry. Clearing it matters only if the checkpoint holds one.
# The methods whose outcome does not depend on what was there.
_SETTING = re.compile(r"reset(_.*)?|clear|load_state_dict|set_epoch|setdefault|(zero|fill|copy|requires_grad)_")
_SEEDING = ("seed", "manual_seed", "manual_seed_all", "set_seed", "seed_everything")


class Restart:
    """What a resume from a save at this place would do before its first step."""

    def __init__(
        self, frames: Sequence[FrameType], registry: Registry, *, ends_a_step: bool, counted: Iterable[Slot] = ()
    ) -> None:
        """`counted` is what a `Run` moves on by itself."""
        self._counted = set(counted)
        self.frames, self._entries, self.baseline = frames, registry.values, registry.tracker.baseline
        self.owners = Owners(registry.values, self.baseline)
        self.stretches, self._reading, self._ends_a_step = iteration_around(frames), Reading(), ends_a_step

    def _read(self, **manner: bool) -> Approach:
        if not self.stretches:
            return Approach([], [])
        reading = Reading(**manner, since=loads)
        if self.is_ahead_of_the_training:
            return approach_to(self.frames, place_of(self.frames[-1]), reading, loads)
        loop = self.stretches[-1]
        return approach_to(self.frames[: self.frames.index(loop.frame) + 1], loop.before.start, reading, loads)

    @cached_property
    def is_ahead_of_the_training(self) -> bool:
        if self._ends_a_step or "backward" in calls_before(self.stretches, self._reading):
            return False
        return any(deed.name == "backward" for _, _, deed in self.rest)

    @cached_property
    def rest(self) -> list[tuple[FrameType, int, Deed]]:
        read = self._reading.of_frame
        return [(it.frame, *pair) for it in self.stretches for pair in read(it.frame, sorted(it.rest.places))]

    @cached_property
    def iteration(self) -> list[tuple[FrameType, int, Deed]]:
        """Up to the save."""
        stretches = [] if self.is_ahead_of_the_training else self.stretches[::-1]
        return [(it.frame, *pair) for it in stretches for pair in self._reading.of_frame(it.frame, it.before)]

    @cached_property
    def _moved(self) -> set[Slot]:
        """What the steps since the top of the epoch have changed. An object that is edited counts as its slot ""."""
        slots = set[Slot]()
        for _, _, deed in () if self.is_ahead_of_the_training else (*self.iteration, *self.rest):
            if deed.subject.objects and (not deed.is_call or may_change(deed) or deed.name in ("", "forward")):
                slots.add(deed.subject.slot("" if deed.is_call else deed.name))
        return slots if self.is_ahead_of_the_training else slots | self._counted

    @cached_property
    def approach(self) -> Approach:
        return self._read(at_once=True)

    @cached_property
    def sure_approach(self) -> Approach:
        """Without the deeds that depend on a condition."""
        return self._read(surely=True, at_once=True)

    @cached_property
    def any_approach(self) -> Approach:
        return self._read()

    def skipped_uses(self) -> list[Use]:
        return skipped_uses(self.stretches, self.owners, ends_a_step=self._ends_a_step)

    def repeated_uses(self) -> list[Use]:
        found = dict.fromkeys(self._uses(self.approach))
        sure = set(self._uses(self.sure_approach)) if any(use.moves for use in found) else set()
        return list(dict.fromkeys(use._replace(moves=use.moves and use in sure) for use in found))

    def lagging_counters(self) -> list[Use]:
        """As after `state.epoch = epoch`, in a loop over `range(state.epoch, 10)`."""
        if not self.stretches or any(map(is_inside_an_epoch, self._entries.values())):
            return []
        frame, _, rest = self.stretches[-1]
        loop = flow_of(frame.f_code).loops.get(rest.head or 0)
        if loop is None or "range" not in loop.over or len(loop.targets) != 1:
            return []
        item, starts = names_in(frame).get(loop.targets[0]), _starts_of_ranges(frame, loop.head)
        writes = ((f, at, deed) for f, at, deed in self.iteration if not deed.is_call and deed.name in starts)
        uses = (Use(it, line_of(f, at), False) for f, at, deed in writes for it, _ in self.owners.changed_by(deed))
        return [use for use in uses if type(value := self._entries.get(use.entry)) is int and value == item]

    def may_repeat(self) -> bool:
        """Whether there would be any, whatever the conditions."""
        return any(self._uses(self.any_approach))

    def _uses(self, approach: Approach) -> Iterator[Use]:
        made_anew = set[int]()  # The ids of the objects whose place has been given to a new one by now.
        for frame, at, deed in approach.again:
            place = line_of(frame, at)
            yield from (Use(name, place, False) for name in self.owners.drawn_from_by(deed))
            yield from [Use("rng", place, False)] * seeds(deed)
            yield from [Use(UNKNOWN_CODE, place, False)] * deed.runs_unknown_code
            yield from [Use(GRADIENTS, place, True)] * _clears_gradients(deed)
            if deed.is_followed and deed.name != "__next__":  # Its own deeds say more than its name.
                continue
            if id(deed.subject.value) in made_anew and self._moved.isdisjoint(deed.sources):
                continue
            for name, moves in self.owners.changed_by(deed) if mode_set_by(deed) is None else ():
                if _builds_on_itself(deed):
                    yield Use(name, place, moves and not deed.is_a_guess)
                elif self._gives_another_value(deed):
                    yield Use(name, place, False)
                elif not deed.is_call and not is_leaf(old := _overwritten(deed).value) and old is not UNKNOWN:
                    made_anew.add(id(old))

    def _gives_another_value(self, deed: Deed) -> bool:
        """Of one that sets a value: whether training has since changed that, or what it is made of."""
        if deed.name in ("set_epoch", "requires_grad_", "requires_grad"):
            return False
        if deed.is_call:
            touched = [it for it in (deed.subject, *deed.passed) if it.objects]
            slots = {it.slot("") for it in touched}
            is_a_model = any(issubclass(type(it.objects[-1]), nn.Module) for it in touched)
        else:
            touched = [_overwritten(deed)]
            slots = {deed.subject.slot(deed.name), Found(touched[0].value).slot("")}
            is_a_model = touched[0].is_a(nn.Module) and next(touched[0].value.parameters(), None) is not None
        return is_a_model or any(map(_is_trained, touched)) or not self._moved.isdisjoint(slots | deed.sources)


def _starts_of_ranges(frame: FrameType, head: int) -> set[str]:
    """The attributes with which a `range` begins, on the line of this loop."""
    flow = flow_of(frame.f_code)
    line = flow.instructions[head].line
    calls = (
        stacks_of(flow).operands(at)
        for at, it in enumerate(flow.instructions)
        if it.line == line and it.role is Role.CALL
    )
    return {it[1].detail for it in calls if len(it) > 2 and str(it[0]) == "range" and it[1].effect is Effect.ATTRIBUTE}


def seeds(deed: Deed) -> bool:
    """Of the global generators."""
    is_global = deed.subject.is_a(FunctionType) or is_global_generator(deed.subject.value)
    return deed.is_call and not deed.is_followed and deed.name in _SEEDING and is_global


def _clears_gradients(deed: Deed) -> bool:
    return deed.name == "zero_grad" or (not deed.is_call and deed.name == "grad")


def _overwritten(deed: Deed) -> Found:
    """By a write."""
    whole, name = deed.subject, deed.name
    return next(iter(whole.entry(name)), whole.part(attribute_of(whole.value, name), name))


def _is_trained(found: Found) -> bool:
    """Whether the steps change it in torch's own code: a weight, a layer's statistics, or an optimizer's state."""
    holder = found.holders[-1] if found.holders else None
    is_statistic = is_module(holder) and asks_for_its_mode(holder) and found.is_a(Tensor)
    is_any_weight = is_module(holder) and found.value is UNKNOWN and found.attributes[-1:] in (("",), ("data",))
    is_in_an_optimizer = "state" in found.attributes and any(issubclass(type(it), Optimizer) for it in found.holders)
    is_weight = any(issubclass(type(it), nn.Parameter) and it.requires_grad for it in found.objects)
    return is_weight or is_any_weight or is_statistic or is_in_an_optimizer


def _builds_on_itself(deed: Deed) -> bool:
    subject = deed.subject
    if not deed.is_call:
        return subject.slot(deed.name) in deed.sources
    is_told_where = deed.has_arguments and ((subject.is_a(dict) and deed.name == "update") or is_timetable(subject))
    return not is_told_where and _SETTING.fullmatch(deed.name) is None


def is_timetable(found: Found) -> bool:
    """A scheduler whose `step(epoch)` goes to that epoch."""
    return found.value is not UNKNOWN and SchedulerEntry.accepts(found.value) and not found.is_a(ReduceLROnPlateau)


def mode_set_by(deed: Deed) -> bool | None:
    if not deed.is_call or deed.is_followed or deed.name not in ("train", "eval"):
        return None
    return deed.name == "train" and not any(it.value is False for it in deed.passed)


def asks_for_its_mode(layer: nn.Module) -> bool:
    methods = (it for cls in type(layer).__mro__ if cls is not nn.Module for it in vars(cls).values())
    functions = (it for method in methods for it in (method, attribute_of(method, "__wrapped__")))
    return any(type(it) is FunctionType and MODE in it.__code__.co_names for it in functions)


def without_idle_clearings(uses: Iterable[Use], snapshot: Snapshot) -> list[Use]:
    modules = (saved.grads.values() for saved in snapshot.entries.values() if isinstance(saved, SavedModule))
    loose = (saved.grad for saved in snapshot.entries.values() if isinstance(saved, SavedValue))
    has_gradients = any(grad is not None for grad in chain(*modules, loose))
    return [use for use in uses if has_gradients or use.entry != GRADIENTS]
