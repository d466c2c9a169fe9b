"""What some instructions would do to the objects that the variables hold now, also inside the user's functions.

Nothing is run, so every branch counts. No function is read inside itself, and the depth and the work are bounded.
"""

from __future__ import annotations

import builtins
import inspect
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

from torch import nn

from .._code.flow import flow_of, place_of
from .._code.interpreter import BOUNDS, SLICING, SPREAD, Effect, Instruction, Role, is_generator, names_in
from .._code.stack import Expression, stacks_of
from .._graph.classes import is_users, users_classes
from .conditions import places_taken
from .deeds import (
    EXIT,
    Arguments,
    Deed,
    DeedTest,
    closure_of,
    computed_names,
    constant_of,
    edited_arguments,
    iterated,
    method_result,
    name_of,
    owner_of_a_state,
    pieces_of,
    unnamed,
)
from .found import (
    COMPUTED,
    UNKNOWN,
    Found,
    Maybe,
    attribute_of,
    computed_from,
    container,
    contents,
    either,
    identity,
    sources_of,
)

_DEEPEST = 12  # Of calls.
_DEEPEST_EXPRESSION = 50  # Counted through all calls.
_MOST_INSTRUCTIONS = 100_000  # After which no further function is read.


@dataclass(eq=False)
class Scope:
    """One reading of one code. A variable that is assigned something unknown is taken to get what it has now."""

    code: CodeType
    values: Mapping[str, Any]
    assigned: dict[str, Maybe] = field(default_factory=dict)
    found: dict[Expression, Maybe] = field(default_factory=dict)
    results: dict[Expression, Maybe] = field(default_factory=dict)  # By callee.
    returned: Maybe = ()

    def variable(self, name: str) -> Maybe:
        value, assigned = self.values.get(name, UNKNOWN), self.assigned.get(name, ())
        is_as_now = value is not UNKNOWN and all(it.is_blank for it in assigned)
        return (Found(value, sources=sources_of(assigned)),) if is_as_now else assigned


class _Defined(NamedTuple):
    """A function that the code makes: a lambda, a generator expression, or before Python 3.12 any comprehension."""

    code: CodeType
    scope: Scope


class _Call(NamedTuple):
    deeds: list[Deed]
    result: Maybe
    arguments: Arguments  # Held, so that no id is used again.


class Reading:
    """With `surely`, the deeds that depend on a condition are left out.

    With `at_once`, so are those that would not be done if the code ran now: under a condition that is plainly false, or
    in a generator.

    Of a function with a deed that `since` accepts, only that deed counts and those that can follow it.
    """

    def __init__(self, *, surely: bool = False, at_once: bool = False, since: DeedTest | None = None) -> None:
        self._surely, self._at_once, self._since = surely, at_once, since
        self._own: object = UNKNOWN  # Whose methods are read even if they are a library's.
        self._weights: list[object] = []
        self._calls: dict[Hashable, _Call] = {}
        self._open: list[CodeType] = []
        self._work = self._nesting = 0
        self._deeds: list[Deed] = []  # Of the instruction that is being read.
        self._item: Maybe = ()  # Of the `for` loop that has begun last.

    def of_frame(self, frame: FrameType, places: Sequence[int]) -> list[tuple[int, Deed]]:
        """A deed inside a function has the place of its call."""
        return self._read_all(Scope(frame.f_code, names_in(frame)), places)

    def of_exits(self, frame: FrameType, before: Sequence[int]) -> list[tuple[int, Deed]]:
        """Of the `with` blocks that the frame has entered at these places, and is still in."""
        entered = set(flow_of(frame.f_code).withs_around(place_of(frame), before))
        return [(at, deed) for at, deed in self.of_frame(frame, before if entered else ()) if at in entered]

    def used_by(self, method: MethodType) -> list[object]:
        """The objects that it hands over, and the parameters that it names."""
        self._own = method.__self__
        self._call(Found(method), Arguments())
        return [*(it for deed in self._deeds for it in deed.handed_over()), *self._weights]

    def _read_all(self, scope: Scope, places: Sequence[int]) -> list[tuple[int, Deed]]:
        flow, found, outer = flow_of(scope.code), dict[int, list[Deed]](), self._deeds
        for place in self._places_taken(scope, places):
            self._deeds = found[place] = []
            self._read(scope, place)
        self._deeds = outer
        kept = flow.unconditional(places) if self._surely else set(found)
        if self._open and self._since and (starts := [at for at in found if any(map(self._since, found[at]))]):
            kept &= flow.onward_from(starts[-1])
        return [(place, deed) for place, deeds in found.items() if place in kept for deed in deeds]

    def _places_taken(self, scope: Scope, places: Sequence[int]) -> Iterable[int]:
        if not self._at_once:
            return places
        given = {name: constant_of(it) for name, it in scope.assigned.items()}
        return list(places_taken(flow_of(scope.code), places, ChainMap(given, scope.values)))  # type: ignore[arg-type]

    def _read(self, scope: Scope, place: int) -> None:
        flow = flow_of(scope.code)
        instruction, stacks = flow.instructions[place], stacks_of(flow)
        role, operands = instruction.role, [] if instruction.role is Role.OTHER else stacks.operands(place)
        if role is Role.CALL and operands:
            callees, arguments = self._find(operands[0], scope), self._arguments(instruction, operands[1:], scope)
            scope.results[operands[0]] = either(*[self._call(callee, arguments) for callee in callees or [Found()]])
        elif role in (Role.WRITE, Role.DELETE, Role.UPDATE) and len(operands) > (role is Role.WRITE):
            whole, *keys = (self._find(it, scope) for it in operands[role is Role.WRITE :])
            key = constant_of(keys[0]) if keys and role is not Role.UPDATE else ""
            name = next(iter(instruction.mentions), key if type(key) is str else "")
            sources = sources_of(self._find(operands[0], scope)) if role is Role.WRITE else frozenset()
            self._deeds += (
                Deed.edit(it) if role is Role.UPDATE else Deed(False, it, name, sources=sources) for it in whole
            )
        elif role is Role.START and operands:
            self._item = self._iterate(self._find(operands[0], scope))
        elif role is Role.ENTER and operands:
            for manager in self._find(operands[0], scope):
                self._deeds += manager.at_exit
                for method in self._attribute(manager, EXIT) if users_classes(manager.value) else ():
                    self._call(method, Arguments())
        elif role in (Role.COLLECT, Role.YIELD):  # Found now, while a comprehension's variables stand.
            items = either(*[self._find(it, scope) for it in operands])
            scope.returned = either(scope.returned, container(items) if role is Role.YIELD else ())
        elif place in stacks.returned:
            scope.returned = either(scope.returned, self._find(stacks.returned[place], scope))
        scope.assigned |= {name: self._find(it, scope) for name, it in stacks.assigned.get(place, {}).items()}

    def _arguments(self, call: Instruction, operands: list[Expression], scope: Scope) -> Arguments:
        given = [self._find(it, scope) for it in operands]
        if call.keywords == SPREAD:
            row = next((it.row for it in (given[0] if given else ()) if it.row), ())
            return Arguments(row, {"**": either(*map(contents, given[bool(row) :]))})
        given = given[: call.detail]
        count = max(0, len(given) - len(call.keywords))
        return Arguments(given[:count], dict(zip(call.keywords, given[count:], strict=False)))

    def _iterate(self, maybe: Maybe) -> Maybe:
        self._deeds += (Deed(True, it, "__iter__", is_followed=True) for it in maybe if it.value is not UNKNOWN)
        return contents(tuple(it for it in maybe if not it.is_a(dict)))

    def _call(self, callee: Found, arguments: Arguments) -> Maybe:
        """Note its deeds, and give its result."""
        callee, arguments = self._resolve(callee, arguments)
        function, receiver = callee.value, callee.receiver
        if receiver and callee.attributes[-1:] == (COMPUTED,) and (names := computed_names(callee, receiver)):
            self._call_any_of(() if self._surely else names, receiver, arguments)
            return ()
        is_named = callee.attributes and not callee.is_a(nn.Module) and (receiver or function is not UNKNOWN)
        name = callee.attributes[-1] if is_named else name_of(function)
        given = arguments.after((receiver,)) if receiver else arguments
        is_own = receiver is not None and receiver.value is self._own and not hasattr(nn.Module, name)
        read = [self._follow(it, given) for it in _layers(function) if is_own or is_users(_code_of(it))]
        if followed := [it for it in read if it is not None]:
            lost = unnamed(_code_of(_layers(function)[-1]), given)
            self._deeds.append(Deed(True, receiver or callee, name, either(*lost), is_followed=True))
            return (receiver,) if receiver and name == "__init__" else either(*followed)
        passed = tuple(part for maybe in arguments.all() for it in maybe for part in (it, *it.items))
        sources, has_arguments = sources_of(passed), bool(arguments.all())
        deed = Deed(True, receiver or callee, name, passed, sources=sources, has_arguments=has_arguments)
        self._deeds.append(deed._replace(keywords=tuple(arguments.named)))
        key = constant_of(arguments.at(1)) if function is setattr else ""
        for edited in edited_arguments(callee, name, arguments):
            assignment = Deed(False, edited, key if type(key) is str else "", sources=sources)
            self._deeds.append(assignment if function is setattr else Deed.edit(edited))
        if receiver and name == "apply":
            for applied in arguments.at(0) or [Found()]:
                self._call(applied, Arguments([(receiver, receiver.part())]))
        elif not self._surely:  # As by `map`, a function that is handed over may be called.
            for handed in (it for it in passed if it.is_a(FunctionType, MethodType, _Defined)):
                self._call(handed, Arguments())
        result = method_result(receiver, name, arguments) if receiver else self._result(function, name, arguments)
        return result or computed_from(*given.all())

    def _call_any_of(self, names: Sequence[str], holder: Found, arguments: Arguments) -> None:
        first = len(self._deeds)
        for callee in (it for name in names for it in self._attribute(holder, name)):
            self._call(callee, arguments)
        self._deeds[first:] = [deed._replace(is_a_guess=True) for deed in self._deeds[first:]]

    def _resolve(self, callee: Found, arguments: Arguments) -> tuple[Found, Arguments]:
        """To a function, with its receiver."""
        if type(function := callee.value) is partial:
            named = {name: (Found(it),) for name, it in function.keywords.items()} | dict(arguments.named)
            arguments = Arguments(arguments.positional, named).after(*((Found(it),) for it in function.args))
            callee = Found(function := function.func)
        if type(function) is MethodType:
            return Found(function.__func__, receiver=Found(function.__self__)), arguments
        if type(function) is BuiltinFunctionType and not issubclass(type(function.__self__), ModuleType | NoneType):
            return Found(function, receiver=Found(function.__self__)), arguments
        if callee.is_a(type) and is_users(function) and (owner := owner_of_a_state(function)) is not UNKNOWN:
            return Found(attribute_of(function, "__init__"), (), ("__init__",), receiver=Found(owner)), arguments
        call = inspect.getattr_static(type(function), "__call__", None)
        if type(call) is FunctionType and not callee.is_a(nn.Module) and is_users(call.__code__):
            return Found(call, attributes=("__call__",), receiver=callee), arguments
        return callee, arguments

    def _result(self, function: Any, name: str, arguments: Arguments) -> Maybe:
        """Of a library's function."""
        if function is getattr and type(key := constant_of(arguments.at(1))) is str:
            return either(*[self._attribute(it, key) for it in arguments.at(0)], arguments.at(2))
        if function is getattr:
            texts = pieces_of(arguments.at(1))
            return tuple(it.part(UNKNOWN, COMPUTED)._replace(receiver=it, texts=texts) for it in arguments.at(0))
        if type(function) is type and is_users(function) and type(attribute_of(function, EXIT)) is FunctionType:
            return self._new_manager(attribute_of(function, EXIT), arguments)
        if function is next:
            self._deeds += (Deed(True, it, "__next__", is_followed=True) for it in arguments.at(0))
            return contents(arguments.at(0))
        if not (sources := iterated(function, name, arguments)):
            return ()
        items = tuple(contents(it) if function is dict else self._iterate(it) for it in sources)
        if function is zip or function is enumerate:
            return container((Found(row=items if function is zip else ((), *items)),))
        return container(either(*items))

    def _new_manager(self, exit: FunctionType, arguments: Arguments) -> Maybe:
        """Its attributes are not there to be read, so it counts as using all that it is given."""
        outer, self._deeds = self._deeds, [Deed(True, Found(), EXIT, either(*arguments.all()))]
        self._follow(exit, Arguments([(Found(),)]))
        self._deeds, at_exit = outer, tuple(self._deeds)
        return (Found(at_exit=at_exit),)

    def _follow(self, function: FunctionType | _Defined, arguments: Arguments) -> Maybe | None:
        """None if it is left unread."""
        key = id(function), *map(identity, arguments.all()), *arguments.named
        if (call := self._calls.get(key)) is None:
            code = _code_of(function)
            if any(code is it for it in self._open) or len(self._open) == _DEEPEST or self._work > _MOST_INSTRUCTIONS:
                return None
            if self._at_once and type(function) is FunctionType and is_generator(code):
                return None
            scope, places = self._scope_of(function, arguments), range(len(flow_of(code).instructions))
            self._open.append(code)
            self._work += len(places)
            read = self._read_all(scope, places)
            self._open.pop()
            deeds = {id(deed): deed for _, deed in read}
            call = _Call(list(deeds.values()), _with_exit(scope, read), arguments)
            if type(function) is FunctionType:
                self._calls[key] = call
        self._deeds += call.deeds
        return call.result

    def _scope_of(self, function: FunctionType | _Defined, arguments: Arguments) -> Scope:
        code = _code_of(function)
        names, extra = code.co_varnames[: code.co_argcount], arguments.positional[code.co_argcount :]
        own = dict.fromkeys(set(flow_of(code).local_names).difference(code.co_freevars), UNKNOWN)
        if isinstance(function, _Defined):
            outer = {name: function.scope.variable(name) for name in code.co_freevars}
            scope = Scope(code, ChainMap(own, function.scope.values), outer | {".0": container(self._item)})  # type: ignore[arg-type]
        else:
            defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
            own |= {name: it for name, it in defaults.items() if name not in arguments.named} | closure_of(function)
            own |= dict.fromkeys(names[: len(arguments.positional)], UNKNOWN)
            scope = Scope(code, ChainMap(own, function.__globals__, vars(builtins)))
        scope.assigned |= dict(zip(names, arguments.positional, strict=False)) | dict(arguments.named)
        if code.co_flags & inspect.CO_VARARGS:
            scope.assigned[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]] = (Found(row=tuple(extra)),)
        return scope

    def _find(self, expression: Expression, scope: Scope) -> Maybe:
        if expression not in scope.found:
            self._nesting += 1
            scope.found[expression] = self._evaluate(expression, scope) if self._nesting < _DEEPEST_EXPRESSION else ()
            self._nesting -= 1
        return scope.found[expression]

    def _evaluate(self, expression: Expression, scope: Scope) -> Maybe:
        effect, detail, operands = expression.effect, expression.detail, expression.operands
        if effect is Effect.VARIABLE:
            return scope.variable(detail)
        if effect is Effect.CONSTANT:
            return (Found(_Defined(detail, scope) if type(detail) is CodeType else detail),)
        if effect is Effect.NEXT:
            return self._item
        if effect is Effect.CALL:
            return scope.results.get(operands[0], ()) if operands else ()
        if effect is Effect.INHERITED or (effect is Effect.ATTRIBUTE and _is_super(operands[0])):
            return _inherited(scope, detail)
        found = [self._find(it, scope) for it in operands]
        if effect in (Effect.OPERATION, Effect.UNKNOWN) and detail != SLICING:
            return computed_from(*found, texts=tuple(text for it in found for text in pieces_of(it)))
        if effect is Effect.PACK:
            return (Found(items=either(*found), row=tuple(found) if detail == len(found) else ()),)
        if effect is Effect.FUNCTION:
            return tuple(it for it in either(*found) if it.is_a(_Defined))
        is_a_choice = effect is Effect.EITHER or (effect is Effect.ITEM and constant_of(found[-1]) is UNKNOWN)
        if self._surely and is_a_choice:
            return ()
        if effect is Effect.EITHER or not found:
            return either(*found)
        if effect is Effect.ATTRIBUTE:
            return either(
                part.read_from(it, detail) for it in found[0] or [Found()] for part in self._attribute(it, detail)
            )
        key = detail if effect is Effect.UNPACK else constant_of(found[-1])
        if detail == SLICING or type(key) is slice or operands[-1].detail == BOUNDS:
            return either(*(container(it.contents()) if it.is_a(list) else it.contents() for it in found[0]))
        return either(part.read_from(it, key) for it in found[0] for part in it.entry(key) or it.item(key))

    def _attribute(self, whole: Found, name: str) -> Maybe:
        if entry := whole.entry(name):
            return entry
        value = attribute_of(whole.value, name)
        self._weights += [value] * issubclass(type(value), nn.Parameter)
        declared = inspect.getattr_static(type(whole.value), name, UNKNOWN)
        if type(declared) is property and type(declared.fget) is FunctionType and not whole.is_a(type):
            count = len(self._deeds)
            result = self._follow(declared.fget, Arguments([(whole,)]))
            del self._deeds[count:]  # A property is taken to change nothing.
            known = tuple(it for it in result or () if it.value is not None and not it.is_blank)
            return known or (whole.part(UNKNOWN, name)._replace(sources=sources_of(result or ())),)
        if type(value) in (staticmethod, classmethod):
            cls = whole if whole.is_a(type) else Found(type(whole.value))
            return (Found(value.__func__, (), (name,), receiver=cls if type(value) is classmethod else None),)
        is_method = not whole.is_a(ModuleType, type) and (value is UNKNOWN or callable(declared))
        return (whole.part(value, name)._replace(receiver=whole if is_method else None),)


def _with_exit(scope: Scope, deeds: list[tuple[int, Deed]]) -> Maybe:
    """What the code gives. A generator may be a manager, whose exit is what follows its `yield`."""
    pause = next((at for at, it in enumerate(flow_of(scope.code).instructions) if it.role is Role.YIELD), None)
    later = () if pause is None else tuple(deed for at, deed in deeds if at > pause)
    return (*scope.returned, Found(at_exit=later)) if later else scope.returned


def _is_super(expression: Expression) -> bool:
    return expression.effect is Effect.CALL and [it.detail for it in expression.operands[:1]] == ["super"]


def _inherited(scope: Scope, name: str) -> Maybe:
    """The method that `super()` gives."""
    cls, found = constant_of(scope.variable("__class__")), []
    for own in scope.variable(scope.code.co_varnames[0]) if scope.code.co_argcount else ():
        bases = type(own.value).__mro__
        later = next((bases[at + 1 :] for at, base in enumerate(bases) if base is cls), ())
        method = next((vars(base)[name] for base in later if name in vars(base)), UNKNOWN)
        found.append(Found(method, attributes=(name,), receiver=own))
    return tuple(found)


def _layers(function: Any) -> list[FunctionType | _Defined]:
    """A function, and those under its decorators."""
    found: dict[int, Any] = {}
    while function is not UNKNOWN and id(function) not in found:
        found[id(function)] = function
        function = attribute_of(function, "__wrapped__")
    return [it for it in found.values() if type(it) in (FunctionType, _Defined)]


def _code_of(function: FunctionType | _Defined) -> CodeType:
    return function.code if isinstance(function, _Defined) else function.__code__
