"""Computing a callback's test from the values that it holds, without running any of its code."""

from __future__ import annotations

import ast
import builtins
import math
import operator
import os
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from threading import Event
from typing import Any

from .decision import Decision
from .statements import Method
from .values import Path, amount_of, is_number

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: operator.floordiv, ast.Eq: operator.eq, ast.NotEq: operator.ne},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Is: operator.is_, ast.IsNot: operator.is_not},
}
_PURE = (bool, int, float, str, abs, min, max, sum, math.isnan, math.isinf, math.isfinite, os.path.join, pathlib.Path)
_CLOCKS = (time.time, time.monotonic, time.perf_counter, vars(datetime)["now"])
_LOOKING = (os.path.exists, os.path.isfile, pathlib.Path.exists, pathlib.Path.is_file, Event.is_set)
_PLAIN = (bool, str, list, pathlib.PurePath, Event, datetime, timedelta)


def truth_of(test: ast.AST, method: Method, decision: Decision, numbers: Mapping[Path, float | None]) -> bool | None:
    """None if only the user's code could tell. `numbers` stand in for those that are there."""

    def value_of(node: ast.AST, method: Method) -> Any:
        def values(*nodes: ast.AST) -> Iterator[Any]:
            return (value_of(it, method) for it in nodes)

        named = method.path_of(node)
        path = named or method.path_of(getattr(node, "func", node))
        if path and decision.is_computed(path) and len(setters := decision.setters(path)) == 1:
            return value_of(setters[0].value, setters[0].method)
        held: Any = decision.value_of(path) if path else None
        match node:
            case ast.Constant(value):
                return value
            case _ if named and numbers.get(named) is not None:
                return numbers[named]
            case _ if named and (is_number(held) or isinstance(held, _PLAIN) or decision.is_none(named)):
                return float(held) if is_number(held) else held
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
                return _OPERATORS[type(kind)](*values(left, right))
            case ast.BoolOp(kind, operands):
                return (all if isinstance(kind, ast.And) else any)(values(*operands))
            case ast.Call(ast.Attribute(_, "tensor"), [ast.List([part]) | part]):  # As ranks share a flag.
                return value_of(part, method)
            case ast.JoinedStr(parts):
                return "".join(map(str, values(*parts)))
            case (
                ast.FormattedValue(part, -1, None) | ast.NamedExpr(_, part) | ast.Call(ast.Attribute(part, "item"), [])
            ):
                return value_of(part, method)
            case ast.Call(ast.Name("len"), [whole]):
                return amount_of(*values(whole))
            case ast.Call(ast.Attribute(whole, "exists" | "is_file" | "is_set" | "total_seconds" as name), []):
                receiver = value_of(whole, method)
                return _call(getattr(type(receiver), name), [receiver])
            case ast.Call(function, arguments, []):
                return _call(held or vars(builtins)[ast.unparse(function)], values(*arguments))
        raise LookupError(ast.dump(node))

    try:
        return bool(value_of(test, method))
    except Exception:  # The callback may have passed over this test, with values that do not suit it.
        return None


def _call(function: Any, arguments: Iterable[Any]) -> Any:
    """A stop file that is not there now may have been, since callbacks remove the one that they obey."""
    if any(function is it for it in _CLOCKS):
        return datetime.now(*arguments) if function is _CLOCKS[-1] else function()
    if any(function is it for it in (*_PURE, timedelta.total_seconds)):
        return function(*arguments)
    if any(function is it for it in _LOOKING) and function(*arguments):
        return True
    raise LookupError(function)
