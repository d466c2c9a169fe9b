"""What an owner's decision to stop the training reads, as the source of its methods and its helpers' methods shows."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from ..._graph.classes import users_classes
from .values import Path, is_helper

_REQUESTS = ("should_training_stop", "should_stop")  # The Trainer's and Lightning's.
_STOP: Path = ("<stop>",)
_CALLED = "<called>"
_TELLING = ("print", "info", "debug", "warning", "warn")


class _Statement(NamedTuple):
    sets: set[Path]
    reads: dict[Path, list[ast.AST]]  # With the places in the source, also of the conditions under which it runs.


class _Method:
    """Its paths begin with the owner's name for `self`, and with the method's own for any other variable."""

    def __init__(self, function: Any, tree: ast.FunctionDef, holder: Path) -> None:
        self._holder, self._tree, self._path = holder, tree, (*holder, tree.name)
        self.scope = f"{function.__qualname__}()"
        self._arguments = {(self.scope, it.arg) for it in tree.args.args}  # What is done to these decides nothing.
        self.outer: dict[str, Any] = {}  # The globals and the closure's variables that it names.
        with suppress(ValueError):  # A cell is still empty.
            variables = inspect.getclosurevars(function)
            self.outer = {**variables.globals, **variables.nonlocals}
        self.statements = list(self._statements(tree.body, []))

    def uses(self) -> Iterator[tuple[Path, ast.AST]]:
        """All that it reads, apart from what it prints or logs."""
        calls = (it for it in ast.walk(self._tree) if isinstance(it, ast.Call))
        told = {part for it in calls if ast.unparse(it.func).rpartition(".")[2] in _TELLING for part in ast.walk(it)}
        loads = (it for it in ast.walk(self._tree) if isinstance(getattr(it, "ctx", None), ast.Load))
        return ((self._path_of(it), it) for it in loads if it not in told)

    def _path_of(self, node: ast.AST) -> Path:
        """Empty for an expression that is no chain of attributes and keys."""
        match node:
            case ast.Attribute(inner, name) | ast.Subscript(inner, ast.Constant(str(name))):
                return (*start, name) if (start := self._path_of(inner)) else ()
            case ast.Name("self") | ast.Call(ast.Name("super")):
                return self._holder
            case ast.Name(name):
                return self.scope, name
        return ()

    def _statements(self, body: Sequence[ast.AST], conditions: list[ast.expr]) -> Iterator[_Statement]:
        for node in body:
            tests = [node.test] if isinstance(node, (ast.If, ast.While)) else []
            if parts := [it for it in ast.iter_child_nodes(node) if isinstance(it, (ast.stmt, ast.excepthandler))]:
                yield from self._statements(parts, conditions + tests)
                if any(isinstance(it, (ast.Return, ast.Break, ast.Continue)) for it in ast.walk(node)):
                    conditions = conditions + tests
            elif pairs := _single_assignments(node):
                yield from self._statements(pairs, conditions)
            elif value := getattr(node, "value", None):
                targets = [it for it in ast.walk(node) if isinstance(getattr(it, "ctx", None), ast.Store)]
                sets = {_STOP if _is_request(it) else self._path_of(it) for it in targets} - self._arguments
                returns = [self._path] * isinstance(node, ast.Return)
                yield _Statement({*sets, *returns}, self._reads([value, *conditions]))
                called = (self._path_of(it.func) for it in ast.walk(value) if isinstance(it, ast.Call))
                yield _Statement({(*path, _CALLED) for path in called}, self._reads(conditions))

    def _reads(self, expressions: Iterable[ast.AST]) -> dict[Path, list[ast.AST]]:
        """A remainder, as in `steps % 10 == 0`, only says when to look, and is left out."""
        found: dict[Path, list[ast.AST]] = {(*self._path, _CALLED): []}
        for node in (pending := list(expressions)):
            if not isinstance(getattr(node, "op", None), ast.Mod):
                found.setdefault(self._path_of(node), []).append(node)
                pending += ast.iter_child_nodes(node)
        return {path: places for path, places in found.items() if path}


class Decision:
    def __init__(self, name: str, owner: Any) -> None:
        holders: dict[Path, Any] = {(name,): owner}
        holders |= {(name, key): value for key, value in vars(owner).items() if is_helper(value)}
        self._methods = [method for path, holder in holders.items() for method in _methods_of(holder, path)]
        self._roots = {name: owner} | {method.scope: method.outer for method in self._methods}
        self._statements: list[_Statement] = []  # Those that lead to the stop.
        self.reads = {_STOP}
        pending = [statement for method in self._methods for statement in method.statements]
        while found := [it for it in pending if it.sets & self.reads]:
            pending = [it for it in pending if not it.sets & self.reads]
            self._statements += found
            self.reads.update(*(it.reads for it in found))

    def value_of(self, path: Path) -> Any:
        """None if there is none, as for a local variable. No property is run."""
        return reduce(_part, path[1:], self._roots.get(path[0]))

    def is_only_reader(self, path: Path) -> bool:
        """Of this value, and of those that are computed from it."""
        derived = {path}
        while more := {new for it in self._statements if derived & it.reads.keys() for new in it.sets} - derived:
            derived |= more
        own = {place for it in self._statements for places in it.reads.values() for place in places}
        return all(place in own for method in self._methods for used, place in method.uses() if used in derived)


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
