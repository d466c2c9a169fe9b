"""An outermost loop that was left by `break` or `return`: whether a later start should go on with it.

It goes on if the condition for leaving no longer holds, as after a limit on the steps has been raised.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from .._code.interpreter import get_locals
from .._generators import is_same_state
from .marks import random_states

_NOT_FOR_EVAL = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)


@dataclass(frozen=True)
class Exit:
    """One `break` or `return` in a loop's body."""

    lines: range
    conditions: (
        tuple[tuple[ast.expr, bool], ...] | None
    )  # With what each must give. None if more than `if`s lead to it.
    is_first: bool  # Whether its statement opens the body,
    is_last: bool  # or closes it.

    @property
    def names(self) -> set[str]:
        nodes = (node for test, _ in self.conditions or () for node in ast.walk(test))
        return {node.id for node in nodes if isinstance(node, ast.Name)}

    @property
    def text(self) -> str:
        return " and ".join(
            ast.unparse(t) if truth else f"not ({ast.unparse(t)})" for t, truth in self.conditions or ()
        )

    def is_taken(self, frame: FrameType) -> bool | None:
        """Runs the user's expression, which may change state. None if that does not tell."""
        tests = self.conditions
        if tests is None or any(isinstance(node, _NOT_FOR_EVAL) for test, _ in tests for node in ast.walk(test)):
            return None
        names, before = frame.f_globals | get_locals(frame), random_states()
        try:
            codes = ((compile(ast.Expression(test), frame.f_code.co_filename, "eval"), truth) for test, truth in tests)
            is_taken = all(bool(eval(code, names)) == truth for code, truth in codes)
        except Exception:
            return None
        return is_taken if all(map(is_same_state, before, random_states())) else None


def source_of(frame: FrameType) -> list[str]:
    """Asked for when the loop begins, since the file may be edited while it runs."""
    linecache.checkcache(frame.f_code.co_filename)
    return linecache.getlines(frame.f_code.co_filename, frame.f_globals)


def exits_of(source: list[str], line: int) -> list[Exit]:
    """Of the `for` statement whose header has this line. None are found without its source."""
    try:
        nodes = list(ast.walk(ast.parse("".join(source))))
    except (SyntaxError, ValueError):
        return []
    loops = (node for node in nodes if isinstance(node, ast.For))
    body = next((node.body for node in loops if node.lineno <= line <= (node.iter.end_lineno or 0)), [])
    return [
        Exit(range(node.lineno, (node.end_lineno or node.lineno) + 1), tests, top is body[0], top is body[-1])
        for top in body
        for node, tests in _ways_out(top, (), in_inner_loop=False)
    ]


def _ways_out(
    node: ast.AST, tests: tuple[tuple[ast.expr, bool], ...] | None, *, in_inner_loop: bool
) -> Iterator[tuple[ast.stmt, tuple[tuple[ast.expr, bool], ...] | None]]:
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not in_inner_loop):
        yield node, tests
    elif isinstance(node, ast.If):
        for truth, branch in ((True, node.body), (False, node.orelse)):
            for child in branch:
                inside = None if tests is None else (*tests, (node.test, truth))
                yield from _ways_out(child, inside, in_inner_loop=in_inner_loop)
    elif isinstance(node, (ast.For, ast.While)):
        for child in (*node.body, *node.orelse):
            yield from _ways_out(child, tests, in_inner_loop=in_inner_loop or child in node.body)
    elif not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        for part in ast.iter_child_nodes(node):
            yield from _ways_out(part, tests if isinstance(node, ast.With) else None, in_inner_loop=in_inner_loop)
