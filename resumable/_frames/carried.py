"""The variables that the running loops carry from one iteration to the next.

A loop reads what its own lines name, and the globals and closures of the user's functions that those lead to. It
carries a variable if it may read it before it assigns it again.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._code.flow import Flow, flow_of, place_of
from .._code.functions import functions_of
from .._code.interpreter import get_locals, is_function, nested_codes
from .._code.renewals import is_a_meter, is_read_first, reads_in
from .._code.writes import count_uses, uses
from .._graph import is_handle, is_leaf, is_users
from .._graph.classes import users_classes
from .named import globals_named_in
from .variables import Namespace, Variable, locals_of

Home = CodeType | Namespace  # The function or the module in which a name means a variable.
PartsOf = Callable[[str, Any], Iterable[object]]


class Loop(NamedTuple):
    """All the loops around the place that one frame has reached."""

    frame: FrameType
    flow: Flow
    body: frozenset[int]
    next_place: int  # From which it would go on: the frame's own, or a head if the frame is on its way out.
    heads: Sequence[int]  # The outermost first.


def running_loops(frames: Iterable[FrameType]) -> list[Loop]:
    found = []
    for frame in frames:
        flow, place = flow_of(frame.f_code), place_of(frame)
        heads = flow.heads_around(place)
        next_place = heads[-1] if heads and not flow.is_in_a_cycle(place) else place
        if body := flow.cycle_through(next_place):
            found.append(Loop(frame, flow, body, next_place, heads or [place]))
    return found


@dataclass
class Carried:
    variable: Variable
    home: Home
    loop: Loop  # The outermost that carries it.
    is_assigned: bool = False  # By a loop's own lines.
    is_used: bool = False  # For more than being added to, as a log is.


class Reading:
    """What some loops of these frames read, if each goes on from its `start`."""

    def __init__(
        self,
        frames: Sequence[FrameType],
        loops: Sequence[Loop],
        start: Callable[[Loop], int],
        parts_of: PartsOf,
        homes: dict[str, int],
    ) -> None:
        """`parts_of` gives what a variable holds. `homes` keeps a name for its first bearer, in later readings too."""
        self.loops = loops
        self.code: dict[CodeType, Namespace] = {loop.flow.code: loop.frame.f_globals for loop in self.loops}
        self.carried: dict[str, Carried] = {}
        self.renewed: list[object] = []  # What the loops read, but only after they have set it anew.
        self._frames, self._start, self._parts_of, self._homes = frames, start, parts_of, homes
        self._locals = {frame: {it.bare: it for it in locals_of(frame, "")} for frame in frames if self.loops}
        self._pending: list[tuple[frozenset[int], CodeType]] = []  # With the places of the loop that may lead to it.
        self._followed: set[tuple[frozenset[int], int]] = set()
        for loop in self.loops:
            self._pending, self._followed = [], set()
            self._read_lines(loop)
            for places, code in self._pending:
                self._read_function(loop, places, code)

    @functools.cached_property
    def _outermost(self) -> dict[int, tuple[str, Home]]:
        """By an object's id, the outermost variable that holds it, which is the likeliest to be there at a load."""
        found = dict[int, tuple[str, Home]]()
        for frame in self._frames:
            table = get_locals(frame)
            for name in (name for name in list(table) if name.isidentifier() and not name.startswith("_")):
                found.setdefault(id(table[name]), (name, frame.f_code if is_function(frame.f_code) else table))
        return found

    def _read_lines(self, loop: Loop) -> None:
        frame, flow = loop.frame, loop.flow
        read = reads_in(flow, loop.body)
        named = (it.as_variable(self._frames) for it in globals_named_in(flow.code, frame.f_globals) if it.bare in read)
        for variable in (*self._locals[frame].values(), *named):
            if places := read.get(variable.bare):
                self._meet(variable, loop, places, is_used=count_uses(flow, variable.bare, loop.body) > 0)
        for place in sorted(loop.body):
            if isinstance(code := flow.instructions[place].constant, CodeType):
                self._follow(code, frame.f_globals, frozenset([place]))

    def _follow(self, code: CodeType, namespace: Namespace, places: frozenset[int]) -> None:
        if is_users(code) and (places, id(code)) not in self._followed:
            self._followed.add((places, id(code)))
            self._pending.append((places, code))
            self.code[code] = namespace

    def _read_function(self, loop: Loop, places: frozenset[int], code: CodeType) -> None:
        enclosing = self._locals[frame] if (frame := defining_frame(code, self._frames)) else {}
        named = (it.as_variable(self._frames) for it in globals_named_in(code, self.code[code]))
        for variable in (*(enclosing[name] for name in code.co_freevars if name in enclosing), *named):
            self._meet(variable, loop, places, is_used=uses(code, variable.bare))

    def _meet(self, variable: Variable, loop: Loop, places: frozenset[int], *, is_used: bool) -> None:
        if not variable.is_bound or is_handle(variable.value):
            return
        local = self._locals[loop.frame].get(variable.bare)
        is_the_loops = variable.owner is (local.owner if local else loop.frame.f_globals)
        is_assigned = is_the_loops and not loop.body.isdisjoint(loop.flow.places_assigning(variable.bare))
        start, resets = self._start(loop), is_a_meter(variable.value)
        if is_the_loops and not is_read_first(loop.flow, start, variable.bare, places, is_a_meter=resets):
            self.renewed.append(variable.value)
            parts: Iterable[object] = users_classes(variable.value)
        else:
            name, home = self._name(variable, is_assigned=is_assigned)
            carried = self.carried.setdefault(name, Carried(variable, home, loop))
            carried.is_used |= is_used
            carried.is_assigned |= is_assigned
            parts = self._parts_of(name, variable.value)
        for function in functions_of([variable.value, *parts]):
            self._follow(function.__code__, function.__globals__, places)

    def _name(self, variable: Variable, *, is_assigned: bool) -> tuple[str, Home]:
        name, owner = variable.name, variable.owner
        home: Home = owner.f_code if isinstance(owner, FrameType) else owner
        if not (is_assigned or is_leaf(variable.value)):
            name, home = self._outermost.get(id(variable.value), (name, home))
        if self._homes.setdefault(name, id(home)) != id(home):
            name = f"{home.co_name}:{name}" if isinstance(home, CodeType) else f"{home.get('__name__')}.{name}"
        return name, home


def defining_frame(code: CodeType, frames: Sequence[FrameType]) -> FrameType | None:
    """The one whose function has this code inside it, and so owns its closure."""
    around = (frame for frame in reversed(frames) if any(it is code for it in nested_codes(frame.f_code)[1:]))
    return next(around, None) if code.co_freevars else None


def look_up(name: str, frames: Sequence[FrameType], home: Home | None = None) -> list[Any]:
    """The values of the variables that may go by this name."""
    module, _, bare = name.rpartition(":")[2].rpartition(".")
    if home is not None:
        tables = [home] if isinstance(home, dict) else [get_locals(it) for it in frames if it.f_code is home]
    else:
        tables = [frame.f_globals for frame in frames if module in ("", frame.f_globals.get("__name__"))]
        tables += [getattr(sys.modules.get(module), "__dict__", {})] if module else map(get_locals, frames)
    return list({id(table[bare]): table[bare] for table in tables if bare in table}.values())
