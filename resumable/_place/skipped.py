"""The statements that follow a save in its iteration. A resumed loop goes on at its top, so it skips them.

- A step or edit of an entry spoils `exact`, unless `run.save()` stands ahead of the training.
- The first line names the same in a branch that leaves the loop or handles an exception, or by a method whose name is
  computed. It also names a log, a draw, a call of a module, a library that is handed an entry, a `train()` that ends a
  validation, and a call that only running the code would show. The end of a `with` counts too.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from .._code.flow import flow_of
from .._code.writes import works_in_place
from .._frames.deeds import EXIT, Deed
from .._frames.found import COMPUTED, UNKNOWN, Found, HasEntries, attribute_of
from .._frames.iteration import Stretch, calls_before
from .._frames.reading import Reading
from .._generators import DRAWING, is_generator, is_global_generator
from .._graph import Baseline, is_clock, is_handle, is_leaf
from .._graph.classes import is_in
from .._loader import ResumableLoader

_MOVING = re.compile(r"(step|update|reset)(_.*)?|load_state_dict|add_param_group|set_epoch|pop(left)?|remove|clear")
_LOGGING = {"append", "appendleft", "extend", "insert", "add", "setdefault"}
_SAMPLING = re.compile(r"r?sample|(normal|uniform|bernoulli|random|exponential|cauchy|log_normal|geometric)_")
_SOURCES = {"generator", "random_state"}
UNKNOWN_CODE = "a computed function"


class StateBase(HasEntries):
    """By which a `ResumableState` is known among what the code calls."""


class RunBase:
    """Likewise, for a `Run`."""


class Use(NamedTuple):
    """Part of the stored format."""

    entry: str  # Or a part of one.
    place: str
    moves: bool  # Whether it is stepped or edited, and not only run, logged to, or moved in a rare branch.


Uses = dict[str, list[Use]]  # By note.


def line_of(frame: FrameType, at: int) -> str:
    return line_in(frame.f_code, at)


def line_in(code: CodeType, at: int) -> str:
    return f"{Path(code.co_filename).name}:{flow_of(code).instructions[at].line}"


def skipped_uses(stretches: Sequence[Stretch], owners: Owners, *, ends_a_step: bool) -> list[Use]:
    """After a save that ends no step, a module's run does not count, and nothing does if the training follows."""
    found, reading = list[Use](), Reading()
    for frame, before, rest in stretches:
        deeds = reading.of_frame(frame, sorted(rest.places | rest.handling | rest.ways_out))
        for at, deed in (*deeds, *reading.of_exits(frame, before)):
            place, goes_round = line_of(frame, at), at not in rest.ways_out
            is_ordinary = goes_round and at not in rest.handling and not deed.is_a_guess
            found += (Use(name, place, moves and is_ordinary) for name, moves in owners.changed_by(deed))
            if goes_round:
                found += (Use(name, place, False) for name in owners.drawn_from_by(deed))
                found += [Use(UNKNOWN_CODE, place, False)] * deed.runs_unknown_code
            if goes_round and ends_a_step:
                found += (Use(name, place, False) for name in map(owners.name_of, _left_to_a_library(deed)) if name)
    if found and not ends_a_step:
        calls = calls_before(stretches, reading)
        if calls.isdisjoint(("backward", "step")) or "resume" in calls:  # The latter is a loop over several runs.
            return []
    return list(dict.fromkeys(found))


class Owners:
    """Which entry an object belongs to."""

    def __init__(self, entries: Mapping[str, Any], baseline: Baseline) -> None:
        self._entries, self._baseline = entries, baseline
        loaders = ((name, it) for name, it in entries.items() if issubclass(type(it), ResumableLoader))
        # A loader has a baseline of its own for these.
        self._parts = {id(part): f"{name}/{key}" for name, it in loaders for key, part in it.__entries__.items()}
        self._names = self._parts | {id(value): name for name, value in entries.items()}

    def name_of(self, value: object) -> str | None:
        return None if is_leaf(value) else self._names.get(id(value)) or self._baseline.name_of(value)

    def changed_by(self, deed: Deed) -> Iterator[tuple[str, bool]]:
        """Each name, with whether it is moved and not only logged to."""
        subject, name = deed.subject, deed.name
        if subject.is_a(StateBase):
            if deed.is_call and name == "log":
                yield "metrics", False
            elif not deed.is_call and name in self._entries:
                yield name, True
        elif subject.is_a(RunBase):
            yield from [("step", True)] * (name == "step")
        elif name == "set_epoch" and id(subject.value) in self._parts:
            return  # The loader does that itself.
        elif may_change(deed) and not _is_routine(deed) and (owner := self._nearest(subject.objects)):
            is_attribute = not deed.is_call and attribute_of(subject.value, name) is not UNKNOWN
            moves = not deed.is_call or name not in (*_LOGGING, "train", COMPUTED)
            yield (is_attribute and self._baseline.name_of(subject.value, name)) or owner, moves

    def drawn_from_by(self, deed: Deed) -> Iterator[str]:
        """A `DataLoader` draws a seed whenever it begins, as in a validation."""
        called, reached = deed.subject.value, list(deed.passed)
        if deed.name in ("__iter__", "__next__") and deed.subject.is_a(DataLoader):
            called, reached = torch.randint, [Found(attribute_of(called, "generator"))]
        elif deed.is_call and not deed.name.startswith("get") and "seed" not in deed.name:
            reached.append(deed.subject)
        generators = [it for it in reached if is_generator(it.value)]
        own = [it for it in generators if not is_global_generator(it.value)]
        is_given_one = generators or ("generator" in deed.keywords and all(it.value is not None for it in reached))
        if len(own) < len(generators) or (not is_given_one and (_is_torchs_draw(called) or _samples(deed))):
            yield "rng"
        yield from filter(None, (self._nearest(it.objects) for it in own))

    def _nearest(self, holders: Iterable[object]) -> str | None:
        holders = list(holders)
        return None if any(map(is_handle, holders[-1:])) else next(filter(None, map(self.name_of, holders[::-1])), None)


def _is_torchs_draw(called: object) -> bool:
    return type(called) is BuiltinFunctionType and called.__module__ == "torch" and bool(DRAWING.match(called.__name__))


def _samples(deed: Deed) -> bool:
    """Whether a library's function draws, by its name or by a parameter for a generator that it is not given."""
    called, name = deed.subject, deed.name
    if not deed.is_call or deed.is_followed or not _SOURCES.isdisjoint(deed.keywords):
        return False
    if called.value is UNKNOWN or called.is_a(Tensor, Distribution):
        may_have_a_generator = name == "sample" and called.value is UNKNOWN and called.holders  # As a space has.
        return _SAMPLING.fullmatch(name) is not None and not may_have_a_generator
    function = called.value if called.is_a(FunctionType) else attribute_of(called.value, name)
    codes = (it.__code__ for it in (function, attribute_of(function, "__wrapped__")) if type(it) is FunctionType)
    parameters = (it for code in codes for it in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    is_told_to = "do_sample" in deed.keywords and any(it.value is True for it in deed.passed)
    return is_told_to or name == "from_config" or not _SOURCES.isdisjoint(parameters)


def _left_to_a_library(deed: Deed) -> Iterator[object]:
    """A module that is run or handed over, and an optimizer or scheduler that a package's function or a `with` gets."""
    callee = deed.subject.value
    is_a_packages = type(callee) is FunctionType and not is_in(callee.__module__, sys.stdlib_module_names)
    may_step = deed.name == EXIT or (not deed.is_followed and (is_a_packages or deed.name == "step"))
    kinds = (nn.Module, Optimizer, LRScheduler) if may_step else nn.Module
    return (value for value in deed.handed_over() if issubclass(type(value), kinds))


def may_change(deed: Deed) -> bool:
    subject, name = deed.subject, deed.name
    if not deed.is_call:  # An operator cannot change a number, or the shape of a tensor.
        return not is_leaf(subject.value) if subject.value is not UNKNOWN else "shape" not in subject.attributes
    if name == "train":  # The save then has the mode of a validation.
        return subject.is_a(nn.Module) and attribute_of(subject.value, "training") is False
    if deed.is_followed and "_" in name.strip("_"):  # Its code says more than a name such as `update_display`.
        return False
    is_arithmetic = name == "add" and (subject.value is UNKNOWN or subject.is_a(Tensor))
    is_moving = name in ("__next__", COMPUTED) or works_in_place(name) or _MOVING.fullmatch(name) is not None
    return is_moving or (name in _LOGGING and not is_arithmetic)


def _is_routine(deed: Deed) -> bool:
    """Clearing a gradient, which a load does too, or reading a clock."""
    is_timing = not deed.is_call and is_clock(deed.name, attribute_of(deed.subject.value, deed.name))
    return is_timing or "grad" in (*deed.subject.attributes, deed.name)


def loads(deed: Deed) -> bool:
    return deed.is_call and (deed.name == "resume" or (deed.name == "load" and deed.subject.is_a(StateBase)))


def saves(deed: Deed) -> bool:
    return deed.is_call and deed.name in ("save", "step") and deed.subject.is_a(StateBase, RunBase)
