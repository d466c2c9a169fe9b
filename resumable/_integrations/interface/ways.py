"""The ways on which a callback may have come to ask for a stop, going by the values that it holds now."""

from __future__ import annotations

import ast
import builtins
import math
import operator
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from threading import Event
from typing import Any, NamedTuple

from .decision import PROGRESS, Decision
from .statements import CALLED, STOP, Method, Statement
from .values import Path, amount_of, is_about_a_stop, is_number

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Eq: operator.eq, ast.NotEq: operator.ne},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_PURE = (int, float, str, abs, min, max, sum, math.isnan, math.isinf, math.isfinite, os.path.join, pathlib.Path)
_LOOKING = (os.path.exists, os.path.isfile, pathlib.Path.exists, pathlib.Path.is_file, Event.is_set)
_PLAIN = (bool, str, list, pathlib.PurePath, Event)


class Test(NamedTuple):
    """A condition that may bring a stop about. One such as `step % 10 == 0` or `rank == 0` only says when to look."""

    operands: frozenset[Path]
    follows_results: bool
    is_met: bool  # Unless it cannot be computed, or was met only before its numbers last changed.
    has_turned: bool  # When its numbers last changed.


Way = tuple[Test, ...]  # In the order of the code, so the last is the stop's own.
_UNHINDERED: set[Way] = {()}


class _Unknown(Exception):
    """Only running the user's code would give this value."""


class Ways:
    """Those whose tests are all seen to be met, or else all that cannot be ruled out.

    Args:
        hook: That in which the stop was asked for.
        earlier: The numbers that count, each as it was before its last change, if that is known.
    """

    def __init__(self, decision: Decision, hook: str, earlier: Mapping[Path, float | None]) -> None:
        self._decision, self._earlier = decision, earlier
        self._open: list[Path] = []  # Those whose statements are being followed.
        # If none is left, the callback has changed what it had tested, or asks where its source does not show it.
        possible = self._to_the_stop(hook, is_fresh=True) or self._to_the_stop(None, is_fresh=False)
        self._ways = {way for way in possible if way and all(test.is_met for test in way)} or possible

    def causes(self) -> list[Test]:
        """The stop's own test on each way, and any other that has only just been met."""
        return [test for way in self._ways for test in way if test is way[-1] or test.has_turned]

    def follow_results(self) -> bool:
        """Whether the stop may be early stopping."""
        return any(test.follows_results for way in self._ways for test in way)

    def _to_the_stop(self, hook: str | None, *, is_fresh: bool) -> set[Way]:
        return _any(
            _all([self._into(it.method, hook, is_fresh), self._through(it, True, is_fresh)])
            for it in self._decision.setters(STOP)
        )

    def _into(self, method: Method, hook: str | None, is_fresh: bool) -> set[Way]:
        """From the hook, or from anywhere, to the top of this method."""
        callers = [] if method.path in self._open else self._decision.setters((*method.path, CALLED))
        if method.path == (self._decision.name, hook) or (hook is None and not callers):
            return _UNHINDERED
        self._open.append(method.path)
        ways = _any(_all([self._into(it.method, hook, is_fresh), self._through(it, True, is_fresh)]) for it in callers)
        self._open.pop()
        return ways

    def _through(self, statement: Statement, holds: bool, is_fresh: bool) -> set[Way]:
        """From the top of its method, to where it gives a value of this truth."""
        tests = (*statement.conditions, (statement.value, holds))
        return _all(self._of(node, truth, statement.method, is_fresh) for node, truth in tests)

    def _of(self, node: ast.AST, holds: bool, method: Method, is_fresh: bool) -> set[Way]:
        """`is_fresh`: it was tested in the stop's own turn, and so with the values that are there now."""
        match node:
            case ast.Pass():
                return _UNHINDERED
            case ast.Constant(value):
                return _UNHINDERED if bool(value) == holds else set()
            case ast.UnaryOp(ast.Not(), operand):
                return self._of(operand, not holds, method, is_fresh)
            case ast.Call(ast.Name("bool"), [operand]):
                return self._of(operand, holds, method, is_fresh)
            case ast.BoolOp(kind, operands):
                parts = [self._of(it, holds, method, is_fresh) for it in operands]
                return _all(parts) if isinstance(kind, ast.And) == holds else _any(parts)
        path = method.path_of(node.func if isinstance(node, ast.Call) else node)
        setters = [] if not path or path in self._open else self._decision.setters(path)
        if not setters or amount_of(self._decision.value_of(path)) is not None:
            return self._of_test(node, holds, method, is_fresh)
        is_an_attribute = not self._is_computed(path)  # An earlier turn may have set it, or other code.
        if is_an_attribute and not self._of_test(node, holds, method, is_fresh):
            return set()
        self._open.append(path)
        ways = _any(self._through(it, holds, is_fresh and not is_an_attribute) for it in setters)
        self._open.pop()
        if is_an_attribute and (not ways or () in ways):  # A request from outside, as a signal handler makes.
            return (ways - _UNHINDERED) | self._of_test(node, holds, method, is_fresh)
        may_run_off_its_end = not holds and any(it.method.path == path and it.conditions for it in setters[-1:])
        return ways or (_UNHINDERED if may_run_off_its_end else set())

    def _of_test(self, node: ast.AST, holds: bool, method: Method, is_fresh: bool) -> set[Way]:
        operands = self._operands(method.reads([node]))
        can_be_computed = is_fresh and not any(self._may_change_after(node, method, path) for path in operands)
        now, before = (self._truth(node, method, it) if can_be_computed else None for it in ({}, self._earlier))
        if now == before == (not holds):
            return set()
        follows_results = any(map(self._decision.follows_results, operands))
        awaits_a_limit = now is None and any(self._decision.limit_at(path) is not None for path in operands)
        if not (follows_results or awaits_a_limit or any(map(self._moves, operands)) or _asks_the_world(node)):
            return _UNHINDERED
        return {(Test(frozenset(operands), follows_results, now == holds, {now, before} == {True, False}),)}

    def _operands(self, reads: set[Path]) -> set[Path]:
        """With those of the variables and methods among them."""
        pending = list(reads)
        for path in pending:
            if self._is_computed(path):
                more = {it for setter in self._decision.setters(path) for it in setter.reads if it[-1] != CALLED}
                pending += more.difference(pending)
        return set(pending)

    def _is_computed(self, path: Path) -> bool:
        """Whether it is a local variable, or the result of a method or a function."""
        is_a_variable = len(path) == 2 and path[0] != self._decision.name
        return any(is_a_variable or path == it.method.path for it in self._decision.setters(path))

    def _moves(self, path: Path) -> bool:
        return path in self._earlier or path[-1] in PROGRESS or is_about_a_stop(path)

    def _may_change_after(self, test: ast.AST, method: Method, path: Path) -> bool:
        """Whether this attribute is assigned further down, or as an effect of its own value, as by a reset."""
        for it in [] if self._is_computed(path) else self._decision.setters(path):
            is_below = it.method is method and vars(it.value)["lineno"] > vars(test)["lineno"]
            under = it.reads - it.method.reads([it.value])
            if is_below or any(path in self._decision.behind(read) for read in under):
                return True
        return False

    def _truth(self, node: ast.AST, method: Method, numbers: Mapping[Path, float | None]) -> bool | None:
        try:
            return bool(self._value(node, method, numbers))
        except (_Unknown, ArithmeticError, OSError, RecursionError, TypeError, ValueError):
            return None

    def _value(self, node: ast.AST, method: Method, numbers: Mapping[Path, float | None]) -> Any:
        def values(*nodes: ast.AST) -> Iterator[Any]:
            return (self._value(it, method, numbers) for it in nodes)

        path = method.path_of(node) or method.path_of(getattr(node, "func", node))
        if path and self._is_computed(path) and len(setters := self._decision.setters(path)) == 1:
            return self._value(setters[0].value, setters[0].method, numbers)
        held = self._decision.value_of(path) if path else None
        match node:
            case ast.Constant(value):
                return value
            case _ if method.path_of(node) and (is_number(held) or isinstance(held, _PLAIN)):
                return numbers[path] if numbers.get(path) is not None else amount_of(held) if is_number(held) else held
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if type(kind) in _OPERATORS:
                return _OPERATORS[type(kind)](*values(left, right))
            case ast.Call(ast.Name("len"), [whole]) | ast.Call(ast.Attribute(whole, "item"), []):
                return float(amount_of(*values(whole)))  # type: ignore[arg-type]
            case ast.Call(ast.Attribute(whole, "exists" | "is_file" | "is_set" as name), []):
                receiver = self._value(whole, method, numbers)
                return _call(getattr(type(receiver), name, None), [receiver])
            case ast.Call(function, arguments, []):
                return _call(held or vars(builtins).get(ast.unparse(function)), values(*arguments))
        raise _Unknown


def _call(function: Any, arguments: Iterable[Any]) -> Any:
    """A stop file that is not there now may have been, since callbacks remove the one that they obey."""
    if any(function is it for it in _PURE):
        return function(*arguments)
    if any(function is it for it in _LOOKING) and function(*arguments):
        return True
    raise _Unknown


def _asks_the_world(node: ast.AST) -> bool:
    """As for the time or for a file, and not for the rank."""
    called = (ast.unparse(it.func) for it in ast.walk(node) if isinstance(it, ast.Call))
    return any(name not in vars(builtins) and "rank" not in name for name in called)


def _all(parts: Iterable[set[Way]]) -> set[Way]:
    return reduce(lambda ways, part: {way + more for way in ways for more in part}, parts, _UNHINDERED)


def _any(parts: Iterable[set[Way]]) -> set[Way]:
    return set[Way]().union(*parts)
