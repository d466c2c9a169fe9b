"""What an owner's decision to stop the training reads, as the source of its methods and its helpers' methods shows."""

from __future__ import annotations

import ast
import builtins
import inspect
import operator
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from pathlib import PurePath
from threading import Event
from types import ModuleType
from typing import Any, Literal, NamedTuple

from ..._graph.classes import users_classes
from .values import Path, amount_of, is_helper, is_number

_REQUESTS = ("should_training_stop", "should_stop")  # The Trainer's and Lightning's.
_STOP: Path = ("<stop>",)
_CALLED = "<called>"
_ENVIRON = "<environ>"
_PROGRESS = ("global_step", "current_epoch", "epoch", "num_input_tokens_seen")  # The trainers' own counts.
_RESULTS = {"metrics", "logs", "outputs", "callback_metrics", "logged_metrics", "log_history", "best_metric"}
_NEUTRAL_ARGUMENTS = ("args", "control", "batch", "inputs")  # Of a hook: settings, what is due, and what is counted.
_NEUTRAL_ATTRIBUTES = {"sanity_checking", "is_global_zero", "is_world_process_zero", "is_local_process_zero"}
_NEUTRAL_ATTRIBUTES |= {"world_size", "num_devices", "accumulate_grad_batches", "log_every_n_steps"}
_ADDING = ("append", "appendleft", "insert", "extend", "add")
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_TELLING = ("print", "info", "debug", "warning", "warn", "log", "log_metrics", "add_scalar", "rank_zero_info")
_SHARING = ("broadcast", "broadcast_object_list", "all_reduce")  # How ranks agree on a stop.

# What a decision may read beside its own counts: the run's progress, the world outside the run, or anything at all.
Source = Literal["progress", "world", "unknown"]
_Conditions = tuple[tuple[ast.expr, bool], ...]  # The outermost first, each with whether it holds.


class _Statement(NamedTuple):
    sets: set[Path]
    value: ast.AST
    conditions: _Conditions
    reads: set[Path]  # In both of those.
    method: _Method
    is_aside: bool = False  # It is a test, gives a value to a local variable, or only tells of a value.

    def nodes(self) -> Iterator[ast.AST]:
        return (node for part in (self.value, *(test for test, _ in self.conditions)) for node in ast.walk(part))


class _Method:
    """Its paths begin with the owner's name for `self`, and with the method's own for any other variable."""

    def __init__(self, function: Any, tree: ast.FunctionDef, holder: Path) -> None:
        self._holder, self._tree, self.path = holder, tree, (*holder, tree.name)
        self.scope = f"{function.__qualname__}()"
        self._arguments = {(self.scope, it.arg) for it in tree.args.args}  # What is done to these decides nothing.
        self.outer: dict[str, Any] = {}  # The globals and the closure's variables that it names.
        with suppress(ValueError):  # A cell is still empty.
            variables = inspect.getclosurevars(function)
            self.outer = {**variables.globals, **variables.nonlocals}
        self.statements = list(self._statements(tree.body, ()))

    def loads(self, within: ast.AST | None = None) -> Iterator[tuple[Path, ast.AST]]:
        nodes = ast.walk(within or self._tree)
        return ((self.path_of(it), it) for it in nodes if isinstance(getattr(it, "ctx", None), ast.Load))

    def mentions(self, paths: set[Path], within: ast.AST) -> bool:
        return any(path in paths for path, _ in self.loads(within))

    def is_request(self, node: ast.AST) -> bool:
        """Whether it is a call of a function that asks for the stop."""
        return isinstance(node, ast.Call) and _makes_request(self.outer.get(ast.unparse(node.func)))

    def path_of(self, node: ast.AST) -> Path:
        """Empty for an expression that is no chain of attributes and keys."""
        match node:
            case ast.Call(source, [ast.Constant(str(name)), *_]) | ast.Subscript(source, ast.Constant(str(name))) if (
                ast.unparse(source).removeprefix("os.") in ("environ", "environ.get", "getenv")
            ):
                return _ENVIRON, name
            case (
                ast.Attribute(inner, name)
                | ast.Subscript(inner, ast.Constant(str(name)))
                | ast.Call(ast.Name("getattr"), [inner, ast.Constant(str(name)), *_])
            ):
                return (*start, name) if (start := self.path_of(inner)) else ()
            case ast.Name("self") | ast.Call(ast.Name("super")):
                return self._holder
            case ast.Call(ast.Name("self")):
                return *self._holder, "__call__"
            case ast.Name(name):
                return self.scope, name
        return ()

    def _statements(self, body: Sequence[ast.AST], conditions: _Conditions) -> Iterator[_Statement]:
        for node in body:
            if isinstance(node, (ast.If, ast.While)):
                yield from self._of_value(set(), node.test, conditions, is_aside=True)
                yield from self._statements(node.body, (*conditions, (node.test, True)))
                yield from self._statements(node.orelse, (*conditions, (node.test, False)))
                if any(isinstance(it, (ast.Return, ast.Break, ast.Continue)) for it in ast.walk(node)):
                    conditions = (*conditions, (node.test, False))
            elif parts := [it for it in ast.iter_child_nodes(node) if isinstance(it, (ast.stmt, ast.excepthandler))]:
                yield from self._statements(parts, conditions)
                leaves = (it for it in ast.walk(node) if isinstance(it, ast.If) and isinstance(it.body[-1], ast.Return))
                conditions = (*conditions, *((it.test, False) for it in leaves))
            elif pairs := _single_assignments(node):
                yield from self._statements(pairs, conditions)
            elif value := getattr(node, "value", None):
                yield from self._of_value(self._set_by(node), value, conditions, is_aside=_is_aside(node))

    def _set_by(self, node: ast.AST) -> set[Path]:
        match node:
            case ast.Return():
                return {self.path}
            case ast.Expr(ast.Call(ast.Attribute(container, name))) if name in _ADDING:
                return {self.path_of(container)} - self._arguments
            case ast.Expr(value) if self.is_request(value):
                return {_STOP}
        targets = (it for it in ast.walk(node) if isinstance(getattr(it, "ctx", None), ast.Store))
        wholes = (it.value if isinstance(it, ast.Subscript) and not self.path_of(it) else it for it in targets)
        return {_STOP if _is_request(it) else self.path_of(it) for it in wholes} - self._arguments

    def _of_value(
        self, sets: set[Path], value: ast.AST, conditions: _Conditions, *, is_aside: bool
    ) -> Iterator[_Statement]:
        """A call counts as a statement of its own, which sets that the callee runs."""
        under = {(*self.path, _CALLED), *self._reads(test for test, _ in conditions)}
        yield _Statement(sets, value, conditions, under | self._reads([value]), self, is_aside)
        called = (self.path_of(it.func) for it in ast.walk(value) if isinstance(it, ast.Call))
        yield _Statement({(*path, _CALLED) for path in called}, ast.Pass(), conditions, under, self, is_aside=True)

    def _reads(self, expressions: Iterable[ast.AST]) -> set[Path]:
        """A remainder, as in `steps % 10 == 0`, only says when to look, and is left out."""
        found = set[Path]()
        for node in (pending := list(expressions)):
            if not _is_remainder(node):
                found.add(self.path_of(node))
                pending += ast.iter_child_nodes(node)
        return found - {()}


class Decision:
    """That of the owner with this name."""

    def __init__(self, name: str, owners: Mapping[str, Any]) -> None:
        self.name, self._owners, owner = name, owners, owners[name]
        holders: dict[Path, Any] = {(name,): owner}
        holders |= {(name, key): value for key, value in vars(owner).items() if is_helper(value)}
        self._methods = [method for path, holder in holders.items() for method in _methods_of(holder, path)]
        given = {"pl_module": owners.get("model"), "module": owners.get("model")}  # To Lightning's hooks.
        given["trainer"] = {"lightning_module": owners.get("model"), "datamodule": owners.get("datamodule")}
        self._roots = {name: owner, _ENVIRON: dict(os.environ)}
        self._roots |= {method.scope: given | method.outer for method in self._methods}
        self._all = [statement for method in self._methods for statement in method.statements]
        self.reads = self._behind(_STOP)
        self._leading = [it for it in self._all if it.sets & self.reads]  # To the stop.

    def _behind(self, value: Path) -> set[Path]:
        """All that it is computed from, or set under."""
        found = {value}
        while more := {path for it in self._all if it.sets & found for path in it.reads} - found:
            found |= more
        return found

    def value_of(self, path: Path) -> Any:
        """None if there is none, as for a local variable. No property is run."""
        return reduce(_part, path[1:], self._roots.get(path[0]))

    def limit_at(self, path: Path) -> float | None:
        """It may be a text, as the environment's variables are."""
        value = self.value_of(path)
        return float(value) if is_number(value) else _as_number(value)

    def follows_results(self, value: Path = _STOP) -> bool:
        """As early stopping and its patience do."""
        return any(not _RESULTS.isdisjoint(path) for path in self._behind(value))

    def may_judge_in(self, hook: str) -> bool:
        """Of a hook that follows an evaluation: whether it may see results, or counts there, as patience is."""
        own = (path for it in self._leading if it.method.path == (self.name, hook) for path in it.sets if path)
        return "unknown" in self.sources or any(path[0] == self.name and is_number(self.value_of(path)) for path in own)

    @cached_property
    def sources(self) -> set[Source]:
        if not self._leading:  # The stop is made where the source does not show it.
            return {"unknown"}
        followed = {path for it in self._leading for path in it.sets} | {method.path for method in self._methods}
        ends = self.reads - {path[:length] for path in self.reads for length in range(len(path))}
        others = (path for path in ends if followed.isdisjoint(path[: length + 1] for length in range(len(path))))
        return {source for path in others if (source := self._source_of(path))}

    def _source_of(self, path: Path) -> Source | None:
        """None for a setting or a count."""
        if path[-1] in _PROGRESS:
            return "progress"
        is_own, value = path[0] == self.name, self.value_of(path)
        if path[-1] in _NEUTRAL_ATTRIBUTES or _makes_request(value):
            return None
        if path[0] == _ENVIRON:
            return "world"
        if not is_own and (path[1] in _NEUTRAL_ARGUMENTS or hasattr(builtins, path[1])):
            return None
        holders = [self.value_of(path[:length]) for length in range(2, len(path) + 1)]
        if any(it is owner for it in holders for owner in self._owners.values()):  # Any code may have set that.
            return "unknown"
        if type(value) in (bool, str) or any(isinstance(it, (ModuleType, PurePath, Event)) for it in holders):
            return "world"
        is_count = amount_of(value) is not None and (len(path) == 2 or type(value) is int)  # Not another's last loss.
        return None if is_count else "unknown"

    @property
    def period(self) -> float:
        """In how many turns it looks once, as `steps % 10 == 0` says."""
        periods = [1.0]
        for it in self._leading:
            for divisor in (node.right for node in it.nodes() if isinstance(node, ast.BinOp) and _is_remainder(node)):
                with suppress(TypeError, KeyError, ZeroDivisionError):
                    periods.append(self._number(divisor, it.method))
        return max(periods)

    def compared_with(self, path: Path) -> Iterator[float]:
        """The numbers that its comparisons spell out or compute, where they need not this one for that."""
        for it in self._leading:
            comparisons = (
                node for node in it.nodes() if isinstance(node, ast.Compare) and not _is_remainder(node.left)
            )
            operands = (part for node in comparisons for part in ast.walk(node))
            for operand in (part for part in operands if isinstance(part, (ast.Constant, ast.BinOp))):
                if not it.method.mentions({path}, operand):
                    with suppress(TypeError, KeyError, ZeroDivisionError):
                        yield self._number(operand, it.method)

    def _number(self, node: ast.AST, method: _Method) -> float:
        if isinstance(node, ast.BinOp):
            return float(_ARITHMETIC[type(node.op)](self._number(node.left, method), self._number(node.right, method)))
        path = method.path_of(node)
        if (number := _as_number(self.value_of(path) if path else getattr(node, "value", None))) is None:
            raise TypeError("no number")
        return number

    def has_raised(self, limits: Iterable[tuple[Path, float]]) -> bool:
        """Whether the code has raised one of a budget's limits since they were saved, or has turned it off."""
        pairs = ((self.limit_at(path), saved) for path, saved in limits)
        return any(now != saved and not (now is not None and 0 < now < saved) for now, saved in pairs)

    def marks(self) -> set[Path]:
        """What is computed from the trainer's progress, as the step at which a job began is."""
        return self._derived({path for path in self.reads if path[-1] in _PROGRESS}, self._leading)

    def is_only_reader(self, path: Path) -> bool:
        """Whether this value, and those that are computed from it, decide nothing but the stop."""
        idle = [it for it in self._all if it.is_aside or it.sets & self.reads]
        derived = self._derived({path}, idle, or_under=True)
        places = {place for it in idle for place in ast.walk(it.value)}
        if any(used in derived and at not in places for method in self._methods for used, at in method.loads()):
            return False
        own = {(*method.path, _CALLED) for method in self._methods}
        work = (it for it in self._all if it.sets & own or not (it.is_aside or it.sets & self.reads))
        return not any(self._is_steered(it, derived) for it in work)

    def _derived(self, paths: set[Path], statements: list[_Statement], *, or_under: bool = False) -> set[Path]:
        def follows(it: _Statement) -> bool:
            tests = (test for test, _ in it.conditions if or_under)
            return any(it.method.mentions(paths, part) for part in (it.value, *tests))

        while more := {new for it in statements if it.sets - paths and follows(it) for new in it.sets} - paths:
            paths = paths | more
        return paths

    def _is_steered(self, work: _Statement, paths: set[Path]) -> bool:
        """By one of these. It is not if it goes with the stop, or only has to wait for the stop's own test."""
        stops = [it.conditions for it in self._leading if it.conditions and self._asks(it)]
        if any(work.conditions[: len(conditions)] == conditions for conditions in stops):
            return False
        tests = {test for test, _ in work.conditions} - {conditions[-1][0] for conditions in stops}
        return any(work.method.mentions(paths, test) for test in tests)

    def _asks(self, statement: _Statement) -> bool:
        """For the stop: it sets or returns True, or calls a method or function that does so."""
        always = (it for it in self._leading if not it.conditions and _is_true(it.value))
        is_outright = _is_true(statement.value) or statement.method.is_request(statement.value)
        return is_outright or any((*it.method.path, _CALLED) in statement.sets for it in always)


def reads_anothers(holder: object, name: str) -> bool:
    """Whether a method of the user's reads an attribute of this name, of another object than its own."""
    for method in _methods_of(holder, ("",)):
        called = {it.func for statement in method.statements for it in statement.nodes() if isinstance(it, ast.Call)}
        loads = (node for path, node in method.loads() if path != ("", name) and node not in called)
        if any(isinstance(node, ast.Attribute) and node.attr == name for node in loads):
            return True
    return False


def _makes_request(function: object) -> bool:
    return inspect.isfunction(function) and any(name in function.__code__.co_names for name in _REQUESTS)


def _is_remainder(node: ast.AST) -> bool:
    return isinstance(getattr(node, "op", None), ast.Mod)


def _is_true(value: ast.AST) -> bool:
    return isinstance(value, ast.Constant) and value.value is True


def _as_number(value: object) -> float | None:
    with suppress(ValueError, OverflowError):
        return float(value) if type(value) is int or isinstance(value, (float, str)) else None
    return None


def _is_aside(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(function)):
            return ast.unparse(function).rpartition(".")[2] in (*_TELLING, *_SHARING)
        case ast.Assign([ast.Name()]) | ast.Return(ast.Constant() | ast.Name("control")):
            return True
    return False


def _single_assignments(node: ast.AST) -> list[ast.Assign]:
    """Of a statement such as `a, b = x, y`."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            return [ast.Assign([target], value) for target, value in zip(targets, values, strict=True)]
    return []


def _is_request(target: ast.AST) -> bool:
    is_flag = isinstance(target, ast.Attribute) and target.attr in _REQUESTS
    return is_flag and ast.unparse(target) != "self.should_stop"


def _part(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else inspect.getattr_static(holder, name, None)


def _methods_of(holder: object, path: Path) -> Iterator[_Method]:
    members = (member for cls in users_classes(holder) for name, member in vars(cls).items() if name != "__init__")
    for function in filter(inspect.isfunction, (it.fget if isinstance(it, property) else it for it in members)):
        with suppress(OSError, SyntaxError, TypeError):  # Its source is not at hand.
            definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
            if isinstance(definition, ast.FunctionDef):
                yield _Method(inspect.unwrap(function), definition, path)
