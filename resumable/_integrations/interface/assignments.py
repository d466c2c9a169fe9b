"""Which attributes a function assigns anew in every call, as its bytecode shows."""

from __future__ import annotations

import dis
import inspect

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def always_assigned(function: object) -> set[str]:
    """Those of any object that its own body assigns, whichever way it goes, before it has looked at the old value."""
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    found, mentioned, skippable_until = set[str](), set[str](), 0
    for step in dis.get_instructions(code) if code else ():
        if step.opname.startswith("RETURN_"):
            break
        if step.opname == "STORE_ATTR" and step.offset >= skippable_until and step.argval not in mentioned:
            found.add(step.argval)
        elif step.opcode in _JUMPS:
            skippable_until = max(skippable_until, step.argval)
        elif isinstance(step.argval, str) and not step.opname.startswith("STORE_"):
            mentioned.add(step.argval)
    return found
