"""Conditions so plain that the present values decide them, such as `epoch % 10 == 0`. No code of the user's is run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from itertools import chain
from types import FunctionType
from typing import Any

from .._code.flow import Flow
from .._code.interpreter import Effect
from .._code.stack import Expression, stacks_of
from .._graph.forms import ATOMS
from .found import UNKNOWN, Found, attribute_of, item_of

_DEEPEST = 20
_MOST_ITEMS = 1000
_SIGNS: dict[str, Callable[..., Any]] = {
    **{"+": operator.add, "-": operator.sub, "%": operator.mod, "not": operator.not_, "bool": bool},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"is": operator.is_, "is not": operator.is_not, "in": lambda a, b: a in b, "not in": lambda a, b: a not in b},
    **{"IF_TRUE": bool, "IF_FALSE": operator.not_},
    **{"IF_NONE": lambda it: it is None, "IF_NOT_NONE": lambda it: it is not None},
}


def places_taken(flow: Flow, places: Sequence[int], values: Mapping[str, Any]) -> Iterator[int]:
    """Those that the code may come to. The loops that are under way are taken to give the items that they gave last."""
    stacks, inside, sure = stacks_of(flow), set(places), flow.unconditional(places)
    running = {name for head, loop in flow.loops.items() if head - 1 not in inside for name in loop.targets}
    is_reached, assigned = dict[int, bool](), dict[str, Any]()

    def value_of(expression: Expression, depth: int = 0) -> Any:
        effect, detail = expression.effect, expression.detail
        if effect is Effect.VARIABLE:
            return assigned.get(detail, values.get(detail, UNKNOWN))
        if effect is Effect.CONSTANT or depth == _DEEPEST:
            return detail if effect is Effect.CONSTANT else UNKNOWN
        operands = [value_of(it, depth + 1) for it in expression.operands]
        if effect is Effect.PACK and type(detail) is int and detail == len(operands):
            return tuple(operands)
        if effect in (Effect.ATTRIBUTE, Effect.ITEM):
            return _part(operands[0], detail) if effect is Effect.ATTRIBUTE else item_of(*operands)
        return apply_sign(detail, operands) if effect is Effect.OPERATION else UNKNOWN

    for place in places:
        taken = []
        if is_reached.get(place, True):
            yield place
            for name, expression in stacks.assigned.get(place, {}).items():
                if name not in running:
                    assigned[name] = value_of(expression) if place in sure and name not in assigned else UNKNOWN
            taken = ways_taken(flow, place, value_of)
        is_reached |= {after: is_reached.get(after, False) or after in taken for after in flow.successors(place)}


def ways_taken(flow: Flow, place: int, value_of: Callable[[Expression], Any]) -> list[int]:
    """The places that may follow this one."""
    instruction, ways = flow.instructions[place], list(flow.successors(place))
    if len(ways) != 2 or instruction.effect is not Effect.NONE:
        return ways
    jumps = apply_sign(instruction.detail, [value_of(it) for it in stacks_of(flow).operands(place)])
    return ways if jumps is UNKNOWN else [ways[jumps]]


def _part(whole: Any, name: str) -> Any:
    return entry[0].value if (entry := Found(whole).entry(name)) else attribute_of(whole, name)


def apply_sign(sign: object, operands: list[Any]) -> Any:
    """An operator's result, or whether a test jumps."""
    if type(sign) is str and sign in _SIGNS and all(is_plain(it) or _needs_no_code(sign, it) for it in operands):
        with suppress(TypeError, ValueError, ArithmeticError):
            return _SIGNS[sign](*operands)
    return UNKNOWN


def _needs_no_code(sign: str, value: Any) -> bool:
    """Whether it only asks which object this is, or for the truth of one that is always true."""
    if value is UNKNOWN or sign in ("is", "is not", "IF_NONE", "IF_NOT_NONE"):
        return value is not UNKNOWN
    has_a_truth = any("__bool__" in vars(cls) or "__len__" in vars(cls) for cls in type(value).__mro__)
    return sign in ("not", "bool", "IF_TRUE", "IF_FALSE") and not has_a_truth


def is_plain(value: Any) -> bool:
    is_short = type(value) in (tuple, list, set, frozenset, dict) and len(value) <= _MOST_ITEMS
    is_a_choice = issubclass(type(value), Enum) and type(attribute_of(type(value), "__eq__")) is not FunctionType
    parts = chain(value, value.values()) if type(value) is dict else value
    return type(value) in ATOMS or is_a_choice or (is_short and ATOMS.issuperset(map(type, parts)))
