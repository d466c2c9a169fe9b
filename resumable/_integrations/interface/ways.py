"""The ways on which a callback may have come to ask for a stop, going by the values that it holds now.

A stop that the metrics, the weights or the rate may have caused is early stopping, unless a signal has come or another
of its tests is seen to be met. So is one in `on_evaluate` or `on_log` that counts its own calls, or reads more than
counts, settings, the step and files.
"""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from .computing import truth_of
from .decision import PROGRESS, Decision
from .statements import CALLED, FILLING, STOP, Method, Statement
from .values import Path, amount_of, is_about_a_stop

_MOST_WAYS = 512
_OF_THE_WORLD = {"time", "monotonic", "perf_counter", "now", "exists", "isfile", "is_file", "is_set"}


class Test(NamedTuple):
    """A condition that may bring a stop about. One such as `step % 10 == 0` or `rank == 0` only says when to look."""

    operands: frozenset[Path]
    follows_results: bool
    is_met: bool  # Unless it cannot be computed, or was met only before its numbers last changed.
    has_turned: bool  # When its numbers last changed.
    is_outside: bool = False  # It asks for the time, a file or the like.


Way = tuple[Test, ...]  # In the order of the code, so the last is the stop's own.
_UNHINDERED: set[Way] = {()}


class _TooManyWays(Exception):
    pass


class Ways:
    """Those whose tests are all seen to be met, or else all that cannot be ruled out.

    Args:
        hook: That in which the stop was asked for.
        earlier: The numbers that count, each as it was before its last change, if that is known.
    """

    def __init__(self, decision: Decision, hook: str, earlier: Mapping[Path, float | None]) -> None:
        self._decision, self._earlier = decision, earlier
        self._open: list[Path] = []  # Those whose statements are being followed.
        try:  # If none is left, the callback has changed what it had tested, or asks in another hook's method.
            possible = self._to_the_stop(hook, is_fresh=True) or self._to_the_stop(None, is_fresh=False)
        except _TooManyWays:
            possible = {(Test(frozenset(decision.reads), decision.follows_results(STOP), False, False),)}
        self._ways = {way for way in possible if way and all(test.is_met for test in way)} or possible

    def causes(self) -> Iterator[Test]:
        """Those that have only just been met. And each way's last, unless a file or a clock is seen to be its cause."""
        for way in filter(None, self._ways):
            yield from (test for test in way if test.has_turned)
            if not way[-1].is_met or not any(test.is_met and test.is_outside for test in way):
                yield way[-1]

    def follow_results(self) -> bool:
        """Whether the stop may be early stopping."""
        return any(test.follows_results for way in self._ways for test in way)

    def _to_the_stop(self, hook: str | None, *, is_fresh: bool) -> set[Way]:
        return _any(self._to(it, hook, True, is_fresh) for it in self._decision.setters(STOP))

    def _to(self, statement: Statement, hook: str | None, holds: bool, is_fresh: bool) -> set[Way]:
        return _all([self._into(statement.method, hook, is_fresh), self._through(statement, holds, is_fresh)])

    def _into(self, method: Method, hook: str | None, is_fresh: bool) -> set[Way]:
        """From the hook, or from anywhere, to the top of this method."""
        callers = [] if method.path in self._open else self._decision.setters((*method.path, CALLED))
        if method.path == (self._decision.name, hook) or (hook is None and not callers):
            return _UNHINDERED
        self._open.append(method.path)
        ways = _any(self._to(it, hook, True, is_fresh) for it in callers)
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
            case ast.Call(ast.Attribute(_, name)) if name in FILLING:
                return _UNHINDERED if holds else set()
            case ast.Constant(value) | ast.List(value) | ast.JoinedStr(value):
                return _UNHINDERED if bool(value) == holds else set()
            case ast.UnaryOp(ast.Not(), operand):
                return self._of(operand, not holds, method, is_fresh)
            case ast.Call(ast.Name("bool"), [operand]) | ast.NamedExpr(_, operand):
                return self._of(operand, holds, method, is_fresh)
            case ast.Compare(operand, [ast.Is() | ast.IsNot() as kind], [ast.Constant(None)]) if self._is_a_reason(
                method.path_of(operand)
            ):
                return self._of(operand, isinstance(kind, ast.IsNot) == holds, method, is_fresh)
            case ast.BoolOp(_, operands) | ast.Call(
                ast.Name("any" | "all"), [ast.List(operands) | ast.Tuple(operands)]
            ):
                parts = [self._of(it, holds, method, is_fresh) for it in operands]
                needs_all = (
                    isinstance(node.op, ast.And) if isinstance(node, ast.BoolOp) else ast.unparse(node.func) == "all"
                )
                return _all(parts) if needs_all == holds else _any(parts)
        path = method.path_of(node.func if isinstance(node, ast.Call) else node)
        setters = [] if not path or path in self._open else self._decision.setters(path)
        if (
            not setters
            or self._decision.is_routine(node, holds, method)
            or amount_of(self._decision.value_of(path)) is not None
        ):
            return self._of_test(node, holds, method, is_fresh)
        is_an_attribute = not self._decision.is_computed(path)  # An earlier turn may have set it, or other code.
        if is_an_attribute and not self._of_test(node, holds, method, is_fresh):
            return set()
        self._open.append(path)
        if is_an_attribute:
            ways = _any(self._to(it, None, holds, is_fresh=False) for it in setters)
        else:
            ways = _any(self._through(it, holds, is_fresh) for it in setters)
        self._open.pop()
        if is_an_attribute and (not ways or () in ways):  # A request from outside, as a signal handler makes.
            return (ways - _UNHINDERED) | self._of_test(node, holds, method, is_fresh)
        may_run_off_its_end = not holds and any(it.method.path == path and it.conditions for it in setters[-1:])
        return ways or (_UNHINDERED if may_run_off_its_end else set())

    def _of_test(self, node: ast.AST, holds: bool, method: Method, is_fresh: bool) -> set[Way]:
        decision = self._decision
        operands = self._operands(decision.with_parts(method.reads([node])))
        is_steady = not any(self._may_change_after(node, method, path) for path in operands)
        now, before = (truth_of(node, method, decision, it) if is_steady else None for it in ({}, self._earlier))
        if is_fresh and now == before == (not holds):
            return set()
        if decision.is_routine(node, holds, method) and operands.isdisjoint(self._earlier):
            return _UNHINDERED
        follows_results = any(map(decision.follows_results, operands))
        is_outside = _asks_the_world(node) or any(path[-1] in _OF_THE_WORLD for path in operands)
        awaits_a_limit = now is None and any(self._decision.limit_at(path) is not None for path in operands)
        if not (follows_results or awaits_a_limit or any(map(self._moves, operands)) or is_outside):
            return _UNHINDERED
        return {(Test(frozenset(operands), follows_results, now == holds, {now, before} == {True, False}, is_outside),)}

    def _operands(self, reads: set[Path]) -> set[Path]:
        """With those of the variables and methods among them."""
        pending = list(reads)
        for path in pending:
            if self._decision.is_computed(path):
                more = {it for setter in self._decision.setters(path) for it in setter.reads if it[-1] != CALLED}
                pending += more.difference(pending)
        return set(pending)

    def _is_a_reason(self, path: Path) -> bool:
        """Whether it is None unless a statement gives it a text, or what the user's own function returns."""
        setters = self._decision.setters(path) if path else []
        results = (it.method.path_of(getattr(it.value, "func", it.value)) for it in setters)
        is_given = any(isinstance(it.value, (ast.Constant, ast.JoinedStr)) for it in setters)
        return amount_of(self._decision.value_of(path) if path else None) is None and (
            is_given or any(map(self._decision.setters, filter(None, results)))
        )

    def _moves(self, path: Path) -> bool:
        return path in self._earlier or path[-1] in PROGRESS or is_about_a_stop(path)

    def _may_change_after(self, test: ast.AST, method: Method, path: Path) -> bool:
        """Whether this attribute is assigned further down, or as an effect of its own value, as by a reset."""
        for it in [] if self._decision.is_computed(path) else self._decision.setters(path):
            is_below = it.method is method and _line_of(it.value) > _line_of(test)
            under = self._decision.steering(it) - it.method.reads([it.value])
            if is_below or any(path in self._decision.steered_by(read) for read in under):
                return True
        return False


def _line_of(node: ast.AST) -> int:
    return max(getattr(it, "lineno", 0) for it in ast.walk(node))


def _asks_the_world(node: ast.AST) -> bool:
    """As for the time or for a file, and not for the rank."""
    called = (ast.unparse(it.func) for it in ast.walk(node) if isinstance(it, ast.Call))
    return any(name not in vars(builtins) and "rank" not in name for name in called)


def _all(parts: Iterable[set[Way]]) -> set[Way]:
    ways = _UNHINDERED
    for part in parts:
        if len(ways) * len(part) > _MOST_WAYS:
            raise _TooManyWays
        ways = {(*(test for test in way if test not in more), *more) for way in ways for more in part}
    return ways


def _any(parts: Iterable[set[Way]]) -> set[Way]:
    return set[Way]().union(*parts)
