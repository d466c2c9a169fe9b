"""Which attributes a function assigns, as its bytecode shows."""

from __future__ import annotations

import dis
import inspect
from functools import cache
from types import CodeType
from typing import NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Assignment(NamedTuple):
    attribute: str
    mentions: frozenset[str]  # The names in its statement.
    is_fresh: bool  # Every call makes it, and has not looked at the old value.


def code_of(function: object) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None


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
