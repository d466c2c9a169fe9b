"""Where some code assigns a variable or an attribute, or changes what it holds in place."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from .flow import Flow, flow_of
from .interpreter import Effect, Role, nested_codes
from .stack import Expression, stacks_of

COLLECTS = ("append", "appendleft", "add", "insert")
ADDS = (*COLLECTS, "update", "setdefault", "extend")
_EXTENDS = (*COLLECTS, "update", "extend")
_SHOWS = ("print", "info", "debug", "warning", "set_postfix", "set_description", "add_scalar", "writerow", "plot")
REMOVES = ("pop", "popleft", "popitem", "clear", "remove", "discard")


class Write(NamedTuple):
    place: int
    target: Expression  # What is assigned, or whose method is called.
    values: list[Expression]
    method: str = ""
    keys: Sequence[Expression] = ()


def works_in_place(name: str) -> bool:
    """As torch names such methods and functions."""
    return name.endswith("_") and not name.endswith("__")


def edited_by(code: CodeType) -> Iterator[str]:
    """The variables of which it assigns a part, or on which it calls a method that works in place."""
    for whole in (write.target for write in writes_in(flow_of(code), (*ADDS, *REMOVES))):
        while whole.operands:
            whole = whole.operands[0]
        yield str(whole)


@functools.lru_cache(maxsize=4096)
def writes_in(flow: Flow, methods: tuple[str, ...]) -> Sequence[Write]:
    return list(_writes_in(flow, methods))


def _writes_in(flow: Flow, methods: tuple[str, ...]) -> Iterator[Write]:
    stacks = stacks_of(flow)
    for at, instruction in enumerate(flow.instructions):
        operands = stacks.operands(at) if instruction.role in (Role.WRITE, Role.CALL) else []
        called = operands[0].detail if operands and operands[0].effect is Effect.ATTRIBUTE else ""
        if instruction.role is Role.WRITE and len(operands) > 1:
            part = Expression(Effect.ATTRIBUTE, "".join(instruction.mentions), operands[1:2])
            yield Write(at, part, operands[:1], keys=operands[2:])
        elif called in methods or works_in_place(called):
            first_value = 1 + (called == "setdefault")
            yield Write(at, operands[0].operands[0], operands[first_value:], called, operands[1:first_value])
        assigned = (pair for pair in stacks.assigned.get(at, {}).items() if pair[0] not in flow.local_names)
        yield from (Write(at, Expression(Effect.VARIABLE, name), [value]) for name, value in assigned)


def writes_to(flow: Flow, name: str) -> list[Write]:
    return [write for write in writes_in(flow, ADDS) if is_part_of(write.target, name)]


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType, name: str) -> bool:
    """Whether this code, or any inside it, has a use for the name."""
    return any(count_uses(flow_of(inner), name) for inner in nested_codes(code))


@functools.lru_cache(maxsize=4096)
def count_uses(flow: Flow, name: str, places: frozenset[int] | None = None) -> int:
    """How often it reads this variable or attribute for more than to add to it or show it, as it would a log."""
    steps = [(at, it) for at, it in enumerate(flow.instructions) if name in it.mentions]
    steps = [(at, it) for at, it in steps if places is None or at in places]
    count = sum(it.accesses.count((name, False)) if it.accesses else it.role is not Role.WRITE for _, it in steps)
    updates = sum((name, True) in it.accesses and flow.instructions[at - 1].role is Role.UPDATE for at, it in steps)
    writes = (it for it in writes_in(flow, _EXTENDS) if places is None or it.place in places) if count else ()
    additions = sum(is_part_of(it.target, name) for it in writes if it.method in _EXTENDS or it.keys)
    shown = (it for at, some in _shown(flow) if places is None or at in places for it in some) if count else ()
    return max(0, count - updates - additions - sum(it.detail == name for it in shown))


@functools.lru_cache(maxsize=256)
def _shown(flow: Flow) -> list[tuple[int, set[Expression]]]:
    """By the place of each call such as `print`, the variables and attributes in its arguments."""
    found = []
    for at in (at for at, it in enumerate(flow.instructions) if it.role is Role.CALL):
        operands = stacks_of(flow).operands(at)
        if any(it.detail in _SHOWS or str(it) == "wandb.log" for it in operands[:1]):
            parts = operands[1:]
            for part in parts:
                parts += (it for it in part.operands if it not in parts)
            found.append((at, {it for it in parts if it.effect in (Effect.VARIABLE, Effect.ATTRIBUTE)}))
    return found


def is_part_of(expression: Expression, name: str) -> bool:
    """Or the thing itself."""
    is_it = expression.effect in (Effect.VARIABLE, Effect.ATTRIBUTE) and expression.detail == name
    wholes = expression.operands[:1] if expression.effect in (Effect.ATTRIBUTE, Effect.ITEM, Effect.CALL) else []
    return is_it or any(is_part_of(whole, name) for whole in wholes)


def reads(value: Expression, name: str) -> bool:
    return is_part_of(value, name) or any(reads(it, name) for it in value.operands)
