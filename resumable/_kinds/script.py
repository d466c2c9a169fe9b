"""The script's own modules, optimizers, schedulers, generators and writable memory maps, if no entry holds them.

A checkpoint has a digest of each that training may have changed, and a load names those that are not as they were.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from numpy import ndarray
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from xxhash import xxh3_64_hexdigest

from .._compat.bookkeeping import is_trainer
from .._compat.modules import is_module
from .._distributed.group import world
from .._frames import Variable, users_frames, users_namespaces, variables
from .._frames.flow import flow_of, place_of
from .._frames.interpreter import Role, get_locals
from .._frames.origins import follows_the_state, loops_around
from .._frames.stack import stacks_of
from .._frames.variables import Namespace
from .._graph import Claims, Ignored, describe, is_clock, is_handle, is_leaf, is_users, reach
from .._graph.classes import is_standard
from .._graph.contents import is_a_vast_map, is_a_writable_map
from .._graph.forms import GENERATOR, form_of
from .._graph.holders import MappingForm, SequenceForm
from .._plan.plan import Plan
from .scheduler.entry import SchedulerEntry

IsHeld = Callable[[object], bool]  # Says whether something else looks after an object.
Traces = dict[str, list[Any]]  # By name, the fields of a `_Trace`.
_MANY = 100  # A container of so many items is searched only if the first is such an object.
_UNREAD, _MADE_BY_TRAINING = "", "new"  # In place of a digest.
_VAST = "is a writable memory map, too large to be read at each save; open it read-only if training leaves it alone"
_CURE = "add it to the state, or pass ignore if your code restores it"
# By name, the last that a save of this process has seen. One that lives on to a load has not started anew.
_saved_generators: dict[str, object] = {}
# Most of a project holds no such object. A module is searched again only once one of its globals has been assigned.
_barren_modules: dict[object, int] = {}


class _Trace(NamedTuple):
    digest: str
    rank: int  # That took the digest. Another may well have other contents.
    is_suspect: bool  # Whether it is named also if the load cannot compare it.


class _Search(Claims):
    """Closes data, bare code, trainers, and what is held."""

    def __init__(self, is_held: IsHeld) -> None:
        super().__init__()
        self._is_held = is_held

    def is_closed(self, value: Any) -> bool:
        return _is_data(value) or _is_bare_code(value) or is_trainer(type(value)) or self._is_held(value)


class Script:
    """Watches the variables of the user's functions on the stack and of their modules. It keeps no object alive."""

    def __init__(self, counts: Callable[[Any], bool] | None = None) -> None:
        self._counts = counts or _is_stateful
        self._first: dict[str, str] = {}  # By name, each digest at the first step or save that found the object.
        self._has_begun = False
        self._modules: list[Any] | None = None  # The names of the user's.
        self._imported = 0  # How many modules the process had when those were listed.
        self._barren: dict[int, type] = {}  # By id, the classes of the packages' objects and of code that hold none.

    def begin(self, is_held: IsHeld) -> None:
        """Before the first step, when the script has built what it trains with."""
        found = self._objects_in({name: it for name, it in self._own(is_held).items() if it.is_live}, is_held)
        self._first = {name: _digest(value, is_held) for name, value in found.items()} | self._first
        self._has_begun = True

    def traces(self, plain_entries: Collection[str], is_held: IsHeld, ignored: Ignored) -> Traces:
        """At a save. Inside a loop, only what the program may still read counts."""
        frames, found = users_frames(), Traces()
        if not (own := {name: it for name, it in self._own(is_held).items() if not ignored(name)}):
            return found
        looping = next((it for it in reversed(frames) if flow_of(it.f_code).is_in_a_cycle(place_of(it))), None)
        drawn = (it for it in own.values() if looping and form_of(it.value) is GENERATOR)
        seeded = {id(it.value) for it in drawn if looping and _is_seeded_anew(it, looping)}
        own = {name: it for name, it in own.items() if not looping or (it.is_live and not it.is_for_later_cells)}
        for name, value in self._objects_in(own, lambda value: id(value) in seeded or is_held(value)).items():
            if ignored(name) or follows_the_state(own[name.partition("/")[0]], plain_entries, loops_around(frames)):
                continue
            if form_of(value) is GENERATOR:
                _saved_generators[name] = value
            is_new, digest = name not in self._first, _digest(value, is_held)
            first = self._first.setdefault(name, _MADE_BY_TRAINING if looping and self._has_begun else digest)
            is_suspect = first != digest or is_a_writable_map(value)  # A file may be written after the last save.
            # The others are small, and may have drawn or stepped before the first step of an entry.
            if is_suspect or (looping and (is_new or not issubclass(type(value), Module))):
                found[name] = list(_Trace(digest, world()[0], is_suspect))
        return found

    def _own(self, is_held: IsHeld) -> dict[str, Variable]:
        """The variables, unless none holds an object that counts. Seeing that takes no reading of code."""

        def holds_one(table: Namespace) -> bool:
            values = (value for name, value in list(table.items()) if name != "__builtins__" and not is_leaf(value))
            return any(self._search("it", value, is_held) for value in values)

        frames, namespaces = users_frames(), list[Namespace]()
        if self._modules is None or len(sys.modules) != self._imported:
            self._modules, self._imported = [it.get("__name__") for it in users_namespaces(frames)], len(sys.modules)
        imported = (vars(sys.modules[name]) for name in self._modules if name in sys.modules)
        for namespace in {id(it): it for it in (*(frame.f_globals for frame in frames), *imported)}.values():
            key, bindings = (namespace.get("__name__"), self._counts), hash(tuple(map(id, namespace.values())))
            if _barren_modules.get(key) != bindings and holds_one(namespace):
                namespaces.append(namespace)
            else:
                _barren_modules[key] = bindings
        return _variables(namespaces) if namespaces or any(map(holds_one, map(get_locals, frames))) else {}

    def _objects_in(self, own: Mapping[str, Variable], is_held: IsHeld) -> dict[str, Any]:
        """Each under one name, which is a variable's own if it has one."""
        found = [pair for name, it in own.items() for pair in self._search(name, it.value, is_held)]
        by_id = dict[int, tuple[str, Any]]()
        for name, value in sorted(found, key=lambda it: "/" in it[0]):
            by_id.setdefault(id(value), (name, value))
        return dict(by_id.values())

    def _search(self, root: str, value: Any, is_held: IsHeld) -> list[tuple[str, Any]]:
        """The outermost objects that count among those that a variable reaches."""

        def is_left(it: Any) -> bool:
            return self._barren.get(id(it)) is type(it) or is_held(it)

        if _is_bare_code(value) or is_left(value) or is_handle(value):
            return []
        reached = list(reach({root: value}, claims=_Search(lambda it: is_left(it) or self._counts(it))))
        found = [(name, it) for name, it in reached if not (name.endswith(">") or is_left(it)) and self._counts(it)]
        self._barren |= {id(it): type(it) for _, it in reached if not found and not is_left(it) and _is_set_up(it)}
        return found


def note_differing(plan: Plan, saved: Traces, is_held: IsHeld, ignored: Ignored) -> None:
    """At a load. The script may yet restore them itself, so the resume stays exact."""
    now = {name: it.value for name, it in _variables().items()}
    roots = now.keys() & {name.partition("/")[0] for name in saved if "/" in name}
    now |= (part for root in roots for part in reach({root: now[root]}, claims=_Search(is_held)))
    for name, fields in saved.items():
        trace, (root, _, inner) = _Trace(*fields), name.partition("/")
        if ignored(name) or (name in now and (is_held(now[name]) or now[name] is _saved_generators.get(name))):
            continue
        if trace.digest == _UNREAD:
            plan.note("unlisted", root, inner, _VAST, exact=True)
        elif name in now and trace.rank == world()[0]:
            if _digest(now[name], is_held) != trace.digest:
                plan.note("unlisted", root, inner, f"is not as it was at the save; {_CURE}", exact=True)
        elif trace.is_suspect:
            plan.note("unlisted", root, inner, f"may not be as it was at the save; {_CURE}", exact=True)


def trained_kind(value: Any) -> str:
    """In words, or "" if it is no module with parameters, optimizer, scheduler or generator."""
    if issubclass(type(value), Module):
        return "a module" if is_module(value) and any(True for _ in value.parameters()) else ""
    if issubclass(type(value), Optimizer):
        return "an optimizer"
    if form_of(value) is GENERATOR:
        return GENERATOR.description
    return "a scheduler" if hasattr(type(value), "state_dict") and SchedulerEntry.accepts(value) else ""


def _is_stateful(value: Any) -> bool:
    return is_a_writable_map(value) or bool(trained_kind(value))


def _variables(namespaces: Sequence[Namespace] | None = None) -> dict[str, Variable]:
    """Those that hold an object, without their function's name unless an outer variable is called the same."""
    found = dict[str, Variable]()
    for name, variable in variables(users_frames(), namespaces).items():
        short = name.rpartition(":")[2].removeprefix("__main__.")
        found[name if short in found else short] = variable
    return {name: it for name, it in found.items() if it.is_bound and not is_leaf(it.value)}


def _is_data(value: Any) -> bool:
    form = form_of(value)
    if not isinstance(form, (MappingForm, SequenceForm)) or form.native.__len__(value) < _MANY:
        return False
    items = dict.values(value) if isinstance(form, MappingForm) else form.native.__iter__(value)
    return not any(map(_is_stateful, list(islice(items, 1))))


def _is_set_up(value: Any) -> bool:
    """Code, or a package's object. Unlike the user's own objects and containers, it is seldom given a new part."""
    cls = type(value)
    is_a_packages = not (is_standard(cls) or is_users(cls) or issubclass(cls, (Tensor, ndarray)))
    return is_a_packages or issubclass(cls, (type, FunctionType))


def _is_bare_code(value: Any) -> bool:
    """A package's function or class, or a function that has neither a closure nor defaults."""
    if type(value) is FunctionType:
        return not (is_users(value.__code__) and (value.__closure__ or value.__defaults__ or value.__kwdefaults__))
    return issubclass(type(value), type) and not is_users(value)


def _is_seeded_anew(variable: Variable, frame: FrameType) -> bool:
    """Whether this generator is assigned or seeded on every way from this frame's place round its loop."""
    flow, seeds = flow_of(frame.f_code), {f"{variable.bare}.{method}" for method in ("seed", "manual_seed")}
    calls = (at for at, it in enumerate(flow.instructions) if it.role is Role.CALL)
    places = {at for at in calls if seeds.intersection(map(str, stacks_of(flow).operands(at)[:1]))}
    places.update(at for at, it in enumerate(flow.instructions) if (variable.bare, True) in it.accesses)
    return not flow.is_in_a_cycle(place_of(frame), avoiding=places)


def _digest(value: Any, is_held: IsHeld) -> str:
    """A module counts by its tensors, without the mode and the gradients that calling it may change."""
    if is_a_vast_map(value):
        return _UNREAD
    parts = describe({"it": value}, ["*.grad"], _Search(is_held))
    numbers = (name for name, it in parts.items() if it.value is not None and not is_clock(name, it.value))
    counted = {name for name, it in parts.items() if it.is_content}
    counted.update(() if issubclass(type(value), Module) else numbers)
    return xxh3_64_hexdigest(ascii([it.digest for name, it in parts.items() if name in counted]).encode())
