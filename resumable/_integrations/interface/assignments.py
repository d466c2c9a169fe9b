"""Which attributes a function assigns and reads, as its bytecode shows."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable
from functools import cache
from types import CodeType, FunctionType
from typing import NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Assignment(NamedTuple):
    attribute: str
    mentions: frozenset[str]  # The names in its statement.
    is_fresh: bool  # Every call makes it, and has not looked at the old value.


def code_of(function: object) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None


def readings(owner: object, attribute: str) -> tuple[frozenset[str], ...]:
    """The names in each statement of its methods that reads this attribute, of any object."""
    cls: type = type(owner)
    return _readings(cls, attribute)


def methods(classes: Iterable[type]) -> list[FunctionType]:
    members = (member for cls in classes for member in vars(cls).values())
    functions = (member.fget if isinstance(member, property) else member for member in members)
    return [function for function in functions if inspect.isfunction(function)]


@cache
def _readings(cls: type, attribute: str) -> tuple[frozenset[str], ...]:
    codes = [code for function in methods(cls.__mro__) if (code := code_of(function))]
    found = []
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        in_statement, is_read = set[str](), False
        for step in dis.get_instructions(code) if attribute in code.co_names else ():
            if isinstance(step.argval, str) and step.opname != "LOAD_CONST":
                in_statement.add(step.argval)
                is_read |= step.opname == "LOAD_ATTR" and step.argval == attribute
            if step.opname.startswith(("STORE_", "POP_", "RETURN_")):
                if is_read:
                    found.append(frozenset(in_statement))
                in_statement, is_read = set(), False
    return tuple(found)


def assignments(function: object) -> tuple[Assignment, ...]:
    """Those in its own body, to any object."""
    code = code_of(function)
    return () if code is None else _assignments(code)


@cache
def _assignments(code: CodeType) -> tuple[Assignment, ...]:
    found, mentioned, in_statement = [], set[str](), set[str]()
    skippable_until, may_have_returned = 0, False
    for step in dis.get_instructions(code):
        if step.opname == "STORE_ATTR":
            is_certain = step.offset >= skippable_until and not may_have_returned
            found.append(Assignment(step.argval, frozenset(in_statement), is_certain and step.argval not in mentioned))
        if step.opname.startswith(("STORE_", "POP_TOP")):
            in_statement.clear()
        elif step.opcode in _JUMPS:
            skippable_until = max(skippable_until, step.argval)
        elif isinstance(step.argval, str):
            mentioned.add(step.argval)
            in_statement.add(step.argval)
        may_have_returned |= step.opname.startswith("RETURN_")
    return tuple(found)
