"""What a program will do between the call that is under way and its training loop.

Unlike a plain `Reading`, it keeps what the code assigns on the way, and takes a branch only where its condition may
hold. A condition that depends on a library's result counts both ways.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from .._code.flow import flow_of, place_of
from .._code.interpreter import Effect, Role, names_in
from .._code.stack import Expression, stacks_of
from .._compat.configs import settings_of
from .._graph.classes import is_users
from .answers import answer_of, builds_a_loader, wrapped_by
from .conditions import apply_sign, is_plain, ways_taken
from .deeds import Arguments, Deed, DeedTest, constant_of, name_of
from .found import UNKNOWN, Found, Maybe, attribute_of, either
from .reading import Reading, Scope

Placed = tuple[CodeType, int, Deed]
_ANYTHING = (Found(),)
_EDITING = re.compile(r"update|append|extend|insert|add|pop|clear|setdefault|merge.*|load_state_dict")
_ABSENT = (Found(object()),)


class Forecast(Reading):
    """The training loop is the first with a deed that `ends` accepts. Without one, both lists are empty.

    Attributes:
        approach: The deeds on the way to it, in their order.
        loop: Its own, in any branch.
        unread: The names of the methods that it has come to, on objects of which it knows nothing.
    """

    def __init__(self, frames: Sequence[FrameType], call: DeedTest, result: object, ends: DeedTest) -> None:
        """`call` must accept the call that is under way, which will give `result`."""
        super().__init__(at_once=True)
        self.approach, self.loop, self._ends = list[Placed](), list[Placed](), ends
        self._written: dict[tuple[Hashable, Hashable], Maybe] = {}  # By an object's id and a key, or a file and a name.
        self._edited: set[int] = set()  # The ids of the objects whose plain values are no longer known.
        self._stand_ins: list[object] = []
        self.unread: set[str] = set()
        self._scopes: set[Scope] = set()
        self._passed_over: set[tuple[Scope, int]] = set()
        self._judges, self._last = True, 0  # The latter is the place at which a function has come to the loop.
        self._is_on_every_way = self._is_sure = True  # The former only speaks of the ways through one function.
        if frames and any(call(it) for _, it in Reading().of_frame(frames[-1], [place_of(frames[-1])])):
            self._go_on(frames, (Found(result),))
        for scope in self._scopes:  # Cycles would keep the script's objects alive.
            vars(scope).clear()

    def _go_on(self, frames: Sequence[FrameType], result: Maybe) -> None:
        before: list[Placed] = []
        for frame in reversed(frames):
            scope, flow, at = Scope(frame.f_code, names_in(frame)), flow_of(frame.f_code), place_of(frame)
            scope.results = dict.fromkeys(stacks_of(flow).operands(at)[:1], result)
            before += ((scope.code, *pair) for pair in self._read_all(scope, range(at + 1, len(flow.instructions))))
            if self.loop:
                self.approach[:0] = before
                return
            is_built = frame.f_code.co_name == "__init__" and frame.f_code.co_argcount
            result = self._variable(scope, frame.f_code.co_varnames[0]) if is_built else scope.returned
            result = result if frame.f_back in frames else ()

    def _read_all(self, scope: Scope, places: Sequence[int]) -> list[tuple[int, Deed]]:
        """A function in which the loop begins gives its deeds to `approach`, and none to its caller."""
        self._scopes.add(scope)
        if self.loop:
            return []
        read = super()._read_all(scope, places)
        if not self.loop:
            return read
        flow, end = flow_of(scope.code), self._last
        header = flow.instructions[end].line if end in flow.loops else None
        leading = {at for at in flow.leading_to(end) if flow.instructions[at].line != header}
        self.approach[:0] = [(scope.code, at, deed) for at, deed in read if at in leading]
        return []

    def _places_taken(self, scope: Scope, places: Sequence[int]) -> Iterator[int]:
        if not self._judges:
            yield from places
            return
        flow, pending, has_returned = flow_of(scope.code), set(places[:1]), False
        outer = self._is_on_every_way, self._is_sure
        for place in places:
            if place not in pending:
                self._passed_over.add((scope, place))
                continue
            pending.remove(place)
            if place in flow.last_turns:
                self._look_into_loop(scope, range(place, flow.last_turns[place] + 1))
            self._is_on_every_way, self._is_sure = not pending, outer[1] and not pending and not has_returned
            self._calls.clear()  # What a function does depends on what has been written by then.
            if not self.loop:
                yield place
            if self.loop:
                self._last = place
                return
            has_returned |= flow.instructions[place].role is Role.RETURN
            ways = ways_taken(flow, place, lambda it: constant_of(self._find(it, scope)))
            pending.update(flow.loops[it].exit if it <= place and it in flow.loops else it for it in ways)
            pending = {it for it in pending if it > place}
        self._is_on_every_way, self._is_sure = outer

    def _look_into_loop(self, scope: Scope, body: range) -> None:
        """Whatever it assigns may have been assigned, in any of its rounds."""
        item, self._judges, self._is_on_every_way, self._is_sure = self._item, False, False, False
        self._calls.clear()
        read = self._read_all(scope, body)
        self._item, self._judges = item, True
        scope.found.clear()
        if any(self._ends(deed) for _, deed in read):
            self.loop = [(scope.code, *pair) for pair in read]

    def _read(self, scope: Scope, place: int) -> None:
        flow, first = flow_of(scope.code), len(self._deeds)
        instruction, stacks = flow.instructions[place], stacks_of(flow)
        before = {name: self._variable(scope, name) for name in stacks.assigned.get(place, ())}
        super()._read(scope, place)
        for name, old in before.items():
            self._assign(scope, name, old)
        if instruction.role is Role.WRITE and len(operands := stacks.operands(place)) > 1:
            value, wholes, *keys = (self._find(it, scope) for it in operands)
            self._write(wholes, constant_of(keys[0]) if keys else instruction.mentions[0], value)
        elif instruction.role is Role.RETURN and place not in stacks.returned:
            scope.returned = either(scope.returned, [Found(instruction.detail)])
        self._edited.update(id(it) for deed in self._deeds[first:] for it in _edited_by(deed))

    def _assign(self, scope: Scope, name: str, old: Maybe) -> None:
        """After `loader = wrap(loader)`, it is taken for what it was."""
        code, new = scope.code, scope.assigned[name]
        is_local = name in code.co_varnames and name not in code.co_cellvars
        if not (self._is_on_every_way if is_local else self._is_sure):
            new = either(old, new)
        elif all(it.is_blank for it in new):
            new = either([it for it in old if not it.is_blank and not is_plain(it.value)], new)
        scope.assigned[name] = new
        if not is_local:
            self._written[code.co_filename, name] = new

    def _write(self, wholes: Maybe, key: Any, value: Maybe) -> None:
        for whole in (it for it in wholes if it.objects):
            if whole.value is UNKNOWN or type(key) not in (str, int):
                self._edited.add(id(whole.objects[-1]))
            else:
                is_sure = self._is_sure and len(wholes) == 1
                self._written[id(whole.value), key] = value if is_sure else either(value, _ANYTHING)

    def _variable(self, scope: Scope, name: str) -> Maybe:
        code = scope.code
        shared = () if name in code.co_varnames else self._written.get((code.co_filename, name), ())
        return shared or scope.assigned.get(name) or (Found(scope.values.get(name, UNKNOWN)),)

    def _evaluate(self, expression: Expression, scope: Scope) -> Maybe:
        effect, operands = expression.effect, expression.operands
        if effect is Effect.VARIABLE:
            found = self._variable(scope, expression.detail)
        elif effect is Effect.EITHER:
            made_at = stacks_of(flow_of(scope.code)).made_at
            found = either(
                *[self._find(it, scope) for it in operands if (scope, made_at.get(it)) not in self._passed_over]
            )
        else:
            found = self._foreseen(expression, scope) or super()._evaluate(expression, scope)
        return tuple(Found() if self._is_outdated(it) else it for it in found) or _ANYTHING

    def _foreseen(self, expression: Expression, scope: Scope) -> Maybe:
        """An item, or the result of an operator."""
        if expression.effect not in (Effect.OPERATION, Effect.ITEM):
            return ()
        found, sign = [self._find(it, scope) for it in expression.operands], expression.detail
        if expression.effect is Effect.ITEM:
            for dataset in (it for it in found[0] if it.is_a(Dataset)):  # It may draw as it makes an item.
                self._call(self._attribute(dataset, "__getitem__")[0], Arguments(found[1:]))
            return self._look_up(found[0], constant_of(found[1]), absent=())
        if sign in ("in", "not in") and (item := self._look_up(found[1], constant_of(found[0]), _ABSENT)):
            return (Found((item is _ABSENT) == (sign == "not in")),) if len(item) == 1 else ()
        return () if (result := apply_sign(sign, [*map(constant_of, found)])) is UNKNOWN else (Found(result),)

    def _look_up(self, tables: Maybe, key: Any, absent: Maybe) -> Maybe:
        """In a dict, a config or the environment. Nothing if that cannot be told."""
        table = constant_of(tables)
        if type(key) not in (str, int) or id(table) in self._edited:
            return ()
        if (written := self._written.get((id(table), key))) or (settings := settings_of(table, UNKNOWN)) is None:
            return written or ()
        return (tables[0].part(settings[key]),) if key in settings else absent

    def _ask_for(self, wholes: Maybe, name: Any, absent: Maybe) -> Maybe:
        """An attribute that may be missing."""
        if (whole := constant_of(wholes)) is UNKNOWN or type(name) is not str or id(whole) in self._edited:
            return ()
        if inspect.getattr_static(whole, name, UNKNOWN) is not UNKNOWN or (id(whole), name) in self._written:
            return self._attribute(wholes[0], name)
        return absent if attribute_of(whole, "__getattr__") is UNKNOWN else self._look_up(wholes, name, absent)

    def _is_outdated(self, found: Found) -> bool:
        return is_plain(found.value) and not self._edited.isdisjoint(map(id, found.objects[-2:]))

    def _attribute(self, whole: Found, name: str) -> Maybe:
        if written := self._written.get((id(whole.value), name)):
            return written
        setting = self._look_up((whole,), name, absent=()) if attribute_of(whole.value, name) is UNKNOWN else ()
        return setting or super()._attribute(whole, name)

    def _call(self, callee: Found, arguments: Arguments) -> Maybe:
        if callee.is_a(type) and _may_stand_in_for(callee.value):
            with suppress(TypeError):  # It is abstract, or built on a class of C.
                made, build = self._stand_in(callee.value), attribute_of(callee.value, "__init__")
                super()._call(Found(build, (), ("__init__",), receiver=made), arguments)
                return (made,)
        result, name = super()._call(callee, arguments), name_of(callee.value) or "".join(callee.attributes[-1:])
        given = arguments.after((callee.receiver,)) if callee.receiver else arguments
        if callee.value is UNKNOWN:
            self.unread.add(name)
        if answer := self._answer(callee.value, name, given):
            return answer
        if self._deeds and self._deeds[-1].is_followed and callee.value is not iter:
            return result
        if builds_a_loader(name, arguments):
            return (self._stand_in(DataLoader),)
        return either(result or _ANYTHING, wrapped_by(callee, name, given.all()))

    def _answer(self, function: object, name: str, given: Arguments) -> Maybe:
        """To a question about a value. `given` begins with a method's object."""
        if function is os.getenv:
            name, given = "get", given.after((Found(os.environ),))
        first, key = given.at(0), constant_of(given.at(1))
        default = given.at(2) or given.named.get("default") or (Found(None),)
        if name == "get" or function is getattr:
            return (self._ask_for if function is getattr else self._look_up)(first, key, default)
        if function is hasattr and len(found := self._ask_for(first, key, _ABSENT)) == 1:
            return (Found(found is not _ABSENT),)
        if function is vars:
            return tuple(it.part() for it in first)
        values = [constant_of(it) for it in given.all()]
        value = answer_of(function, values) if self._edited.isdisjoint(map(id, values)) else UNKNOWN
        return () if value is UNKNOWN else (Found(value),)

    def _stand_in(self, cls: type) -> Found:
        """An empty object, for one that is yet to be built. Its attributes are those that the forecast writes."""
        self._stand_ins.append(object.__new__(cls))
        return Found(self._stand_ins[-1])


def _may_stand_in_for(cls: type) -> bool:
    build = attribute_of(cls, "__init__")
    is_built_by_the_user = type(build) is FunctionType and is_users(build.__code__)
    return is_built_by_the_user and not issubclass(cls, nn.Module) and attribute_of(cls, "__del__") is UNKNOWN


def _edited_by(deed: Deed) -> Sequence[object]:
    """The object whose values a library's function changes."""
    if deed.subject.value is setattr:
        return [it.value for it in deed.passed[:1]]
    return deed.subject.objects[-1:] if deed.is_call and not deed.is_followed and _EDITING.fullmatch(deed.name) else ()
