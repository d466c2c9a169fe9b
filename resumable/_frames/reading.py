"""What some instructions would do to the objects that the variables hold now, also inside the user's functions.

Nothing is run, so every branch counts, and what a call or a property would give is unknown.
"""

from __future__ import annotations

import builtins
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._graph import is_leaf, is_users
from .flow import Flow, flow_of
from .interpreter import Effect, Instruction, Role, get_locals
from .stack import Expression, stacks_of

UNKNOWN: Any = object()
OF_A_LAYOUT = ("shape", "ndim", "dtype", "device")
# The methods and functions that give parts of an object, and no copies.
_VIEWS = {
    *("parameters", "buffers", "modules", "children", "state_dict", "detach", "view", "values", "items", "get"),
    *("named_parameters", "named_buffers", "named_modules", "named_children"),
}
_SAME_ITEMS = (list, tuple, iter, reversed, sorted)
_MOST_ITEMS = 8  # That stand for all of a container's.


class Found(NamedTuple):
    """What an expression stands for."""

    value: Any = UNKNOWN
    holders: tuple[Any, ...] = ()  # The objects that it is a part of, or may be, the nearest last.
    attributes: tuple[str, ...] = ()  # Those that lead to it.
    row: tuple[Found, ...] = ()  # What unpacking it, or an item of it, gives.

    def part(self, value: Any = UNKNOWN, *attribute: str) -> Found:
        own = () if self.value is UNKNOWN else (self.value,)
        return Found(value, self.holders + own, self.attributes + attribute)

    def any_item(self) -> Found:
        items = self.value[:_MOST_ITEMS] if type(self.value) in (list, tuple) else ()
        item = self.part()
        return item._replace(holders=(*item.holders, *items), row=self.row)


class Deed(NamedTuple):
    """A call, or else a write: an assignment to an attribute or an item, or an operator such as `*=`."""

    place: int  # In the code that was given. For a deed inside a function, that of its call.
    is_call: bool
    subject: Found  # What is written to or called. For a method, its object.
    name: str = ""  # Of the attribute, the key or the method.
    arguments: tuple[Found, ...] = ()
    is_followed: bool = False  # Whether the callee's own deeds come next.

    def modules(self) -> list[nn.Module]:
        """Those that it may run, by calling them or by passing them on."""
        is_housekeeping = self.name != "forward" and hasattr(nn.Module, self.name)
        called = [] if is_housekeeping or self.is_followed else [self.subject]
        found = (it.value for it in (*called, *self.arguments) if self.is_call)
        return [value for value in found if issubclass(type(value), nn.Module)]


class Reading:
    """`table_of` gives the parts of an object that serves them by `__getattr__` and `__getitem__`, or None."""

    def __init__(self, table_of: Callable[[Any], Mapping[str, Any] | None] = lambda holder: None) -> None:
        self._table_of = table_of
        self._followed: set[tuple[object, ...]] = set()
        self._item = Found()  # Of the `for` loop that has begun last.

    def of_frame(self, frame: FrameType, places: Iterable[int]) -> Iterator[Deed]:
        values = ChainMap(get_locals(frame), frame.f_globals, vars(builtins))
        return self._deeds(flow_of(frame.f_code), places, _Names(values))

    def of_call(self, callee: Any, arguments: Sequence[Found] = (), keywords: Sequence[str] = ()) -> Iterator[Deed]:
        """The last of the arguments go by the `keywords`."""
        function, given = _unbound(callee, arguments)
        identity = function, *(id(it.value) for it in given)
        if type(function) is not FunctionType or identity in self._followed:
            return
        self._followed.add(identity)
        if is_users(code := function.__code__):
            flow, count = flow_of(code), len(given) - len(keywords)
            own = dict.fromkeys(flow.local_names, UNKNOWN) | dict(_closure_of(function))
            names = _Names(ChainMap(own, function.__globals__, vars(builtins)))
            names.assigned.update(zip(code.co_varnames[: code.co_argcount], given[:count], strict=False))
            names.assigned.update(zip(keywords, given[count:], strict=False))
            yield from self._deeds(flow, range(len(flow.instructions)), names)
        yield from self.of_call(vars(function).get("__wrapped__"), given, keywords)

    def _deeds(self, flow: Flow, places: Iterable[int], names: _Names) -> Iterator[Deed]:
        stacks = stacks_of(flow)
        for place in places:
            instruction, operands = flow.instructions[place], stacks.operands(place)
            if instruction.role is Role.START and operands:
                self._item = self._find(operands[0], names).any_item()
            elif instruction.role is Role.CALL and operands:
                yield from (deed._replace(place=place) for deed in self._call(instruction, operands, names))
            elif instruction.role is Role.UPDATE and operands:
                yield Deed(place, False, self._find(operands[0], names))
            elif instruction.role is Role.WRITE and len(operands) > 1:
                key = operands[2].detail if len(operands) > 2 and operands[2].effect is Effect.CONSTANT else ""
                yield Deed(place, False, self._find(operands[1], names), str([*instruction.mentions, key][0]))
            for name, expression in stacks.assigned.get(place, {}).items():
                names.assign(name, self._find(expression, names))

    def _call(self, call: Instruction, operands: list[Expression], names: _Names) -> Iterator[Deed]:
        callee, *rest = operands
        if code := next((it.detail for it in callee.operands if type(it.detail) is CodeType), None):
            flow = flow_of(code)  # Before Python 3.12, a comprehension is a function that is called at once.
            yield from self._deeds(flow, range(len(flow.instructions)), names)
            return
        found, arguments = self._find(callee, names), tuple(self._find(it, names) for it in rest[: call.detail])
        deed = Deed(0, True, found, "", arguments, _is_users_function(found.value))
        is_method = callee.effect is Effect.ATTRIBUTE and not issubclass(type(found.value), nn.Module)
        yield deed._replace(subject=self._find(callee.operands[0], names), name=callee.detail) if is_method else deed
        yield from self.of_call(found.value, arguments, call.keywords)

    def _find(self, expression: Expression, names: _Names) -> Found:
        effect, detail = expression.effect, expression.detail
        if effect is Effect.VARIABLE:
            return names.find(detail)
        if effect in (Effect.CONSTANT, Effect.NEXT):
            return Found(detail) if effect is Effect.CONSTANT else self._item
        if effect is Effect.CALL:
            return self._result(expression, names) if expression.operands else Found()
        if effect not in (Effect.ATTRIBUTE, Effect.ITEM, Effect.PACK, Effect.UNPACK) or not expression.operands:
            return Found()
        whole, *others = found = [self._find(it, names) for it in expression.operands]
        if effect is Effect.PACK:
            return Found(holders=tuple(holder for it in found for holder in it.part().holders))
        if effect is Effect.UNPACK:
            return whole.row[detail] if detail < len(whole.row) else whole.part(item_of(whole.value, detail))
        key = others[0].value if others else detail
        if (table := self._table_of(whole.value)) is not None and type(key) is str and key in table:
            return whole.part(table[key], key)
        return whole.part(item_of(whole.value, key)) if others else whole.part(_bound(whole.value, key), key)

    def _result(self, call: Expression, names: _Names) -> Found:
        callee, *rest = call.operands
        if callee.effect is Effect.ATTRIBUTE:
            return self._find(callee.operands[0], names).part() if callee.detail in _VIEWS else Found()
        function = self._find(callee, names).value
        if function is zip or function is enumerate:
            items = tuple(self._find(it, names).any_item() for it in rest)
            return Found(row=items if function is zip else (Found(), *items[:1]))
        return self._find(rest[0], names).any_item() if rest and any(function is it for it in _SAME_ITEMS) else Found()


class _Names:
    """A variable that is assigned something unknown is taken to get what it has now, as in the last iteration."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self.assigned = values, dict[str, Found]()

    def find(self, name: str) -> Found:
        return self.assigned.get(name) or Found(self._values.get(name, UNKNOWN))

    def assign(self, name: str, found: Found) -> None:
        if found.value is not UNKNOWN or found.holders or found.row:
            self.assigned[name] = found


def attribute_of(holder: Any, name: str) -> Any:
    """`UNKNOWN` if it is missing or computed."""
    if issubclass(type(holder), Tensor) and name in OF_A_LAYOUT:
        return getattr(holder, name)
    found = UNKNOWN if holder is UNKNOWN else inspect.getattr_static(holder, name, UNKNOWN)
    if found is UNKNOWN and issubclass(type(holder), nn.Module):
        with suppress(AttributeError):
            return nn.Module.__getattr__(holder, name)
    if type(found) is MemberDescriptorType:
        return getattr(holder, name, UNKNOWN)
    is_computed = hasattr(type(found), "__get__") and not callable(found) and type(found) is not classmethod
    return UNKNOWN if is_computed else found


def item_of(holder: Any, key: Any) -> Any:
    if issubclass(type(holder), dict) and is_leaf(key) and not isinstance(key, slice):
        return dict.get(holder, key, UNKNOWN)
    is_in_range = type(holder) in (list, tuple, torch.Size) and type(key) is int and -len(holder) <= key < len(holder)
    return holder[key] if is_in_range else UNKNOWN


def _bound(holder: Any, name: str) -> Any:
    """The attribute, with a method bound to its object."""
    part = attribute_of(holder, name)
    if type(part) is staticmethod:
        return part.__func__
    is_method = type(part) is FunctionType and part is inspect.getattr_static(type(holder), name, None)
    return MethodType(part, holder) if is_method else part


def _unbound(callee: Any, arguments: Sequence[Found]) -> tuple[Any, list[Found]]:
    if type(callee) is MethodType:
        return callee.__func__, [Found(callee.__self__), *arguments]
    return callee, list(arguments)


def _is_users_function(callee: Any) -> bool:
    """Also under a library's decorator."""
    function, _ = _unbound(callee, ())
    is_function = type(function) is FunctionType
    return is_function and (is_users(function.__code__) or _is_users_function(vars(function).get("__wrapped__")))


def _closure_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is still empty.
            yield name, cell.cell_contents
