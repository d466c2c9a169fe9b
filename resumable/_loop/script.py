"""A script's variables, as the roots of the walk."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from .._code.flow import ForLoop, flow_of, place_of
from .._code.functions import codes_of
from .._code.interpreter import get_locals, nested_codes
from .._compat.modules import is_module
from .._format.snapshot import CHANGES
from .._frames import Process, Variable, users_code, users_namespaces, variables
from .._graph import Ignored, is_handle, is_leaf, reach
from .._graph.differences import is_number
from .._graph.forms import same_leaf
from .._graph.wrappers import unwrapped
from .._loader import ResumableLoader
from .._secrets import SHORTEST_SECRET, has_credential_form, hide
from .._state import AnyState, engine_of
from .entries import find_entries
from .files.names import spellings
from .marks import SHORT, Mark, Path, Rewind, apply_edits, is_data, reinstate, without

POSITION = "loop"  # The entry that says where the loops stand.
PRIME = "'"  # Follows the name of a variable where an entry has that name.
_ENVIRONMENT = frozenset({"os", "environ", "getenv"})
_OF_THE_STATE = frozenset({"step", "epoch", "rng", "metrics", POSITION, CHANGES})


class Wrapper:
    """What `loop` returns. A variable that holds one stands for the iterable inside."""

    iterable: Any


class Script:
    """`frames` are those from the outermost loop to the innermost, and whoever runs the loops keeps them current."""

    def __init__(self, state: AnyState, frames: list[FrameType], iterable: object) -> None:
        """Registers the modules, optimizers, schedulers and loaders that the script holds."""
        self.frames, self._engine = frames, engine_of(state)
        self.renames: dict[str, str] = {}  # Of saved variables, and of functions with a colon after their names.
        self.is_left: Callable[[str], bool] = lambda name: False  # Whether a resume skips or ignores it.
        self._namespaces = users_namespaces(frames)
        entries, objects = self._find_entries(iterable)
        known = len(self._namespaces)
        self._namespaces = users_namespaces(frames, objects)
        if len(self._namespaces) > known:
            entries, _ = self._find_entries(iterable)
        self.process = Process(users_code(frames, self._namespaces), objects)
        self._modules, self._late = len(sys.modules), set[int]()
        self.entries = {name + "_" * (name in (*_OF_THE_STATE, "config")): value for name, value in entries.items()}
        self._engine.registry.update(self.entries)
        self._taken = _OF_THE_STATE | self.entries.keys()
        self._built = {name: v.value for name, v in self.variables().items() if v.is_live and v.is_bound}
        self._numbers = set(Mark(self._built).numbers())

    def _find_entries(self, iterable: object) -> tuple[dict[str, Any], list[Any]]:
        found = [v for v in variables(self.frames, self._namespaces).values() if v.is_bound]
        bound = {v.name: _inside(v.value) for v in found}
        live = {v.name: bound[v.name] for v in found if v.is_live}
        named = {name for frame in self.frames for name in _iterated_in(frame)}
        live |= {name: value for name, value in bound.items() if name in named}
        return find_entries(live | {"data" + "_" * ("data" in bound): _inside(iterable)}, bound)

    def variables(self, *, near: bool = False) -> dict[str, Variable]:
        """By the name of their root. `near` leaves out packages, and the modules in which none of the frames runs."""
        namespaces = list({id(f.f_globals): f.f_globals for f in self.frames}.values()) if near else self._namespaces
        found = ({} if near else self.process.variables(is_held=self.is_known)) | variables(self.frames, namespaces)
        return {name + PRIME * (name in self._taken): variable for name, variable in found.items()}

    def values(self, *, also: Collection[str] = (), near: bool = False) -> dict[str, Any]:
        """Of the variables that the program may still read, and of those that are named."""
        iterated = {(id(owner), name) for f in self.frames for name in _iterated_in(f) for owner in (f, f.f_globals)}
        values = {}
        for name, variable in self.variables(near=near).items():
            value = variable.value
            is_iterated = (id(variable.owner), variable.bare) in iterated and _is_collection(value)
            if not variable.is_bound or not (variable.is_live or is_iterated or variable.bare in also):
                continue
            if isinstance(value, Wrapper):
                values[f"{name}.iterable"] = _inside(value)
            elif self._built.get(name) is value or self._may_store(variable):
                values[name] = value
        return values

    def _may_store(self, variable: Variable) -> bool:
        value = variable.value
        if id(variable.owner) in self._late and not (
            variable.lines if is_leaf(value) else is_data(value, self.is_known)
        ):
            return False
        if type(value) is str and len(value) >= SHORTEST_SECRET and len(variable.lines) <= 1:
            return not _is_handed_to_the_run(variable)
        return not variable.is_for_later_cells or is_data(value, self.is_known)

    def today(self, saved: str) -> str:
        """The name that a checkpoint's variable has in this code."""
        if saved in self.renames:
            return self.renames[saved]
        function, colon, name = saved.rpartition(":")
        function = self.renames.get(function + colon, self.renames.get(function, function) + colon)
        return function + self.renames.get(name, name) if colon else saved

    def assign(self, saved: Mapping[str, Any], kept: Collection[str] = ()) -> list[str]:
        """Gives the names that no variable has, and those of the variables that it has to leave at another value."""
        found = self.variables()
        renamed_last = sorted(saved.items(), key=lambda pair: self.today(pair[0]) != pair[0])
        values = {self.today(name): value for name, value in renamed_last}
        values = {name: value for name, value in values.items() if name not in kept and not self.is_left(name)}
        for name in values.keys() & found.keys():
            if not isinstance(found[name].value, Wrapper):
                found[name].set(values[name])
        settings = (name for name in values if name in found and not found[name].takes(values[name]))
        left = (name for name in settings if not same_leaf(found[name].value, values[name]))
        return [*left, *(name for name in values if name not in found and not name.endswith(".iterable"))]

    def forget(self, names: Collection[str]) -> None:
        """What these variables held when the outermost loop began."""
        self._built = {name: value for name, value in self._built.items() if name not in names}

    def is_known(self, value: object) -> bool:
        """Whether the code had built this very object when the outermost loop began."""
        return self._engine.registry.tracker.baseline.knows(value)

    def is_setting(self, number: Any) -> bool:
        """Whether the number is written in the running code, or was set before the loop began, as an argument is."""
        literals = (constant for frame in self.frames for constant in flow_of(frame.f_code).numbers)
        return number in self._numbers or number in literals

    def settings(self) -> dict[str, Any]:
        """The inner functions' variables that only carry a setting, such as an argument that is handed down."""
        inner = (pair for pair in self.variables(near=True).items() if pair[1].owner in self.frames[1:])
        return {
            name: variable.value
            for name, variable in inner
            if variable.is_live and is_number(variable.value) and self.is_setting(variable.value)
            if len(variable.lines) + _is_parameter(variable) == 1 and not _is_set_in_a_loop(variable)
        }

    def made_again(self, values: Mapping[str, Any], outermost: ForLoop | None) -> list[Any]:
        """The new objects that the statements before an inner loop have made, and will make again at a resume."""
        outer = self.frames[0]
        flow, place = flow_of(outer.f_code), place_of(outer)
        carried = {
            name
            for loop in flow.loops.values()
            if loop.spans(place)
            for name in flow.live_at(loop.head)
            if outermost is None or loop.head <= outermost.head or flow.is_assigned_in(name, loop)
        }
        found = self.variables(near=True)
        lasting = {id(values[n]) for n, v in found.items() if n in values and v.name == v.bare and v.bare in carried}
        return [values[name] for name in found if name in values and id(values[name]) not in lasting]

    def loader_for(self, iterable: object) -> tuple[str, Any] | None:
        """The entry that keeps this iterable's position, with its name."""
        for name, entry in self.entries.items():
            if entry is iterable or (isinstance(entry, ResumableLoader) and entry.dataloader is iterable):
                return name, entry
        return None

    def held(self) -> list[Any]:
        """The values of the near variables, also of those that the program will not read again."""
        return [variable.value for variable in self.variables(near=True).values() if variable.is_bound]

    def texts(self) -> set[str]:
        """Those of which it may make a file's name: from the code, the variables and what those reach."""
        codes = [inner for code, _ in users_code(self.frames, self._namespaces) for inner in nested_codes(code)]
        own = ((it.bare, it.value) for it in self.variables(near=True).values())
        tables = (node.slots.fields for node in self._engine.registry.tracker.baseline.nodes if node.slots is not None)
        inner = ((key, it) for table in tables for key, it in table.items() if type(key) is str)
        return spellings(codes, chain(own, inner))

    def nearby(self) -> Iterator[Any]:
        """The entries, and the values of the innermost frame's variables."""
        yield from self.entries.values()
        yield from list(get_locals(self.frames[-1]).values())

    def replaced_entries(self, values: Mapping[str, Any]) -> list[str]:
        """The models whose variable holds another by now, with their optimizers, if nothing of them is still in use.

        They would be taken for the trained model by whoever reads the checkpoint.
        """
        entries = self._engine.registry.values
        replaced = {n: entries[n] for n in self.entries if _is_replaced(entries[n], values.get(n + PRIME))}
        if not any(is_module(entry) for entry in replaced.values()):
            return []
        in_use = {id(value) for _, value in reach(values, closed_classes=(DataLoader,))}
        parts = (part for _, part in reach(replaced) if isinstance(part, Tensor))
        return list(replaced) if in_use.isdisjoint(map(id, parts)) else []

    def follow_imports(self) -> None:
        """A module that the loop's body has imported has no baseline, so only what may be state is taken from it."""
        if len(sys.modules) != self._modules:
            self._modules, known = len(sys.modules), set(map(id, self._namespaces))
            late = [namespace for namespace in users_namespaces(self.frames) if id(namespace) not in known]
            self._namespaces += late
            self._late.update(map(id, late))

    def has_variable(self, name: str) -> bool:
        """Whether the running code or any function of the user's modules assigns one of this name."""
        codes = (inner for space in self._namespaces for code in codes_of(space) for inner in nested_codes(code))
        running = (inner for frame in self.frames for inner in nested_codes(frame.f_code))
        is_local = any(name in (*code.co_varnames, *code.co_cellvars) for code in (*running, *codes))
        return is_local or any(v.bare == name and v.lines for v in self.variables().values())

    def mark(self, longest: int = SHORT) -> Mark:
        return Mark(self.values(near=True), longest)

    def rewind_to(self, mark: Mark, now: Mapping[str, Any]) -> Rewind:
        def is_settled(name: str, value: object) -> bool:
            return self._built.get(name, self) is value is now.get(name, value) or is_handle(value)

        rewind, ignored = mark.rewind(self.is_known, is_settled), Ignored(self._engine.ignore)
        rewind["roots"] = {name: value for name, value in rewind["roots"].items() if not ignored(name)}
        rewind["edits"] = without(rewind["edits"], ignored) if ignored else rewind["edits"]
        return rewind

    def put_back(self, stop: Mark) -> None:
        """Go back to the stop, as a rewind assumes. It leaves out the variables that are as built, then and there."""
        stop.put_back(self.is_known)
        for name, variable in self.variables(near=True).items():
            is_as_built = name in self._built and stop.roots.get(name, self) is self._built[name]
            has_moved = is_as_built and variable.is_bound and variable.value is not self._built[name]
            if has_moved and not self.is_left(name) and is_data(variable.value, self.is_known):
                variable.set(self._built[name])

    def rewind(self, rewind: Rewind) -> None:
        self.assign(rewind["roots"], kept=self.settings())
        edits = [((self.today(name), *keys), edit) for (name, *keys), edit in rewind["edits"] if not self.is_left(name)]
        apply_edits(
            {**rewind, "edits": edits}, {name: variable.value for name, variable in self.variables(near=True).items()}
        )

    def reinstate(self, displaced: Mapping[Path, Any]) -> None:
        roots = {name: variable.value for name, variable in self.variables(near=True).items()}
        reinstate(displaced, roots, self.is_known)
        for name, variable in self.variables(near=True).items():
            if roots[name] is not variable.value:
                variable.set(roots[name])


def _is_replaced(entry: object, now: object) -> bool:
    if is_module(entry):
        return is_module(now) and unwrapped(now) is not unwrapped(entry)
    return now is not None and now is not entry and not isinstance(entry, ResumableLoader)


def _inside(value: Any) -> Any:
    return _inside(value.iterable) if issubclass(type(value), Wrapper) else value


def _iterated_in(frame: FrameType) -> Iterator[str]:
    """The names after `in`, in the `for` statements that the frame is in. Their iterators still read from them."""
    place = place_of(frame)
    return (name for loop in flow_of(frame.f_code).loops.values() if loop.spans(place) for name in loop.over)


def _is_collection(value: object) -> bool:
    return issubclass(type(value), (list, tuple, dict, deque, Tensor, np.ndarray))


def _is_parameter(variable: Variable) -> bool:
    code = variable.flows[0].code
    return variable.bare in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _is_set_in_a_loop(variable: Variable) -> bool:
    flow = variable.flows[0]
    return any(flow.is_assigned_in(variable.bare, loop) for loop in flow.loops.values())


def _is_handed_to_the_run(variable: Variable) -> bool:
    """Whether this text may be a secret, and the code will fetch or spell it again before it is read."""
    name, text = variable.bare, variable.value
    flows = [flow for flow in variable.flows if name in flow.assignments]
    if any(name in f.live_at(loop.head) and f.is_assigned_in(name, loop) for f in flows for loop in f.loops.values()):
        return False
    lines = variable.lines
    statement = [instruction for flow in flows for instruction in flow.instructions if instruction.line in lines]
    reads = {read for instruction in statement for read, assigns in instruction.accesses if not assigns}
    is_fixed = bool(statement) and reads <= _ENVIRONMENT  # So training has no say in it.
    return has_credential_form(text) or (is_fixed and (bool(reads) or hide(text, [name]) != text))
