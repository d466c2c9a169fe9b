"""Whether the script expects a call to fail, as one does that looks for a flag by removing it."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

from ..._graph import is_users
from ..breaks import source_of


def is_handled(error: type[OSError]) -> bool:
    """Whether the user's innermost statement stands in a `try` that names this error, or `OSError`."""
    frame = inspect.currentframe()
    while frame is not None and not is_users(frame.f_code):
        frame = frame.f_back
    return frame is not None and not {error.__name__, "OSError"}.isdisjoint(_names_caught(frame))


def _names_caught(frame: FrameType) -> Iterator[str]:
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(source_of(frame)))):
            if isinstance(node, ast.Try) and node.lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0):
                caught = (part for handler in node.handlers if handler.type for part in ast.walk(handler.type))
                yield from (part.id for part in caught if isinstance(part, ast.Name))
