"""The source of an owner's methods as a flat list of statements, each with what it sets, reads and stands under."""

from __future__ import annotations

import ast
import builtins
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

from ..._graph.classes import is_in, is_users, users_classes
from .values import Path

STOP: Path = ("<stop>",)
CALLED = "<called>"
ENVIRON = "<environ>"
_RAISED = "<raised>"  # Each `raise` sets it, and each `except` branch stands under it.
_REQUESTS = ("should_training_stop", "should_stop")  # The Trainer's and Lightning's.
_EXITS = ("SystemExit", "sys.exit", "exit", "quit")
_TRAINERS = ("transformers", "lightning", "pytorch_lightning", "resumable")
FILLING = ("append", "appendleft", "insert", "extend", "add", "fill_")
_WITHOUT_EFFECT = ("math", "os", "time", "datetime", "Path", *vars(builtins))
_TELLING = ("print", "info", "debug", "warning", "warn", "log", "log_metrics", "add_scalar", "rank_zero_info")
_WRITING = ("write", "write_text", "writerow", "dump")
_SHARING = ("broadcast", "broadcast_object_list", "all_reduce", "reduce_boolean_decision")  # How ranks agree.
_LEAVING = (ast.Return, ast.Break, ast.Continue)

_Conditions = tuple[tuple[ast.expr, bool], ...]  # The outermost first, each with whether it holds.


class Statement(NamedTuple):
    sets: set[Path]
    value: ast.AST
    conditions: _Conditions
    reads: set[Path]  # In both of those.
    method: Method
    is_aside: bool = False  # It is a test, gives a value to a local variable, or only tells of a value.

    def nodes(self) -> Iterator[ast.AST]:
        return (node for part in (self.value, *(test for test, _ in self.conditions)) for node in ast.walk(part))


class Method:
    """Its paths begin with the owner's name for `self`, and with the method's own for any other variable."""

    def __init__(self, function: Any, tree: ast.FunctionDef, path: Path) -> None:
        self._holder, self._tree, self.path = path[:-1], tree, path
        self.scope = f"{function.__qualname__}()"
        self._arguments = {(self.scope, it.arg) for it in tree.args.args}  # What is done to these decides nothing.
        is_a_hook = "." in function.__qualname__ and tree.name.startswith("on_") and tree.args.args
        self._self = tree.args.args[0].arg if is_a_hook else "self"
        self.parameters = [it.arg for it in tree.args.args if it.arg not in (self._self, "cls")]
        self._aliases = _usual_names(tree)
        self.outer: dict[str, Any] = {}  # The globals and the closure's variables that it names.
        with suppress(ValueError):  # A cell is still empty.
            variables = inspect.getclosurevars(function)
            self.outer = {**variables.globals, **variables.nonlocals}
        self.callees: Mapping[Path, list[Method]] = {}  # The methods that are read too, each with its overrides.

    @cached_property
    def statements(self) -> list[Statement]:
        return list(self._statements(self._tree.body, ()))

    def loads(self, within: ast.AST | None = None) -> Iterator[tuple[Path, ast.AST]]:
        nodes = ast.walk(within or self._tree)
        return ((self.path_of(it), it) for it in nodes if isinstance(getattr(it, "ctx", None), ast.Load))

    def mentions(self, paths: set[Path], within: ast.AST) -> bool:
        return any(path in paths for path, _ in self.loads(within))

    def path_of(self, node: ast.AST) -> Path:
        """Empty for an expression that is no chain of attributes and keys."""
        match node:
            case ast.Call(source, [ast.Constant(str(name)), *_]) | ast.Subscript(source, ast.Constant(str(name))) if (
                ast.unparse(source).removeprefix("os.") in ("environ", "environ.get", "getenv")
            ):
                return ENVIRON, name
            case (
                ast.Attribute(inner, name)
                | ast.Subscript(inner, ast.Constant(str(name)))
                | ast.Call(ast.Attribute(inner, "get"), [ast.Constant(str(name)), *_])
                | ast.Call(ast.Name("getattr"), [inner, ast.Constant(str(name)), *_])
            ):
                return (*start, name) if (start := self.path_of(inner)) else ()
            case ast.NamedExpr(target):
                return self.path_of(target)
            case ast.Name("self") | ast.Call(ast.Name("super")):
                return self._holder
            case ast.Name(name) if name == self._self:
                return self._holder
            case ast.Call(ast.Name("self")):
                return *self._holder, "__call__"
            case ast.Name(name):
                return (name,) if name == _RAISED else (self.scope, self._aliases.get(name, name))
        return ()

    def arguments_in(self, statement: Statement) -> Iterator[Statement]:
        """Each that this statement of its own passes to a callee, as an assignment to the parameter."""
        for call in (it for it in ast.walk(statement.value) if isinstance(it, ast.Call)):
            for callee in self.callees.get(self.path_of(call.func), ()):
                named = ((str(it.arg), it.value) for it in call.keywords)
                for name, value in (*zip(callee.parameters, call.args, strict=False), *named):
                    yield Statement({(callee.scope, name)}, value, (), self.reads([value]), self, is_aside=True)

    def _statements(self, body: Sequence[ast.AST], conditions: _Conditions) -> Iterator[Statement]:
        for node in body:
            yield from self._of_node(node, conditions)
            conditions = (*conditions, *((test, False) for test in _exits([node], (), _LEAVING)))

    def _of_node(self, node: ast.AST, conditions: _Conditions) -> Iterator[Statement]:
        """What has no truth of its own, as a loop's items, stands in a tuple."""
        match node:
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                yield from self._of_value(set(), test, conditions, is_aside=True)
                yield from self._statements(body, (*conditions, (test, True)))
                yield from self._statements(orelse, (*conditions, (test, False)))
                return
            case ast.For(target, items):
                yield from self._of_value(self._set_by(target), _opaque(items), conditions, is_aside=True)
            case ast.FunctionDef(name):
                yield from self._of_value({(self.scope, name)}, _opaque(node), conditions, is_aside=True)
            case ast.Match(subject, cases):
                for case in cases:
                    tests = (_opaque(subject), *filter(None, [case.guard]))
                    yield from self._statements([ast.If(ast.BoolOp(ast.And(), [*tests]), case.body, [])], conditions)
            case ast.ExceptHandler():
                conditions = (*conditions, (ast.Name(_RAISED, ast.Load()), True))
            case ast.Raise(ending) | ast.Expr(ast.Call() as ending) if _is_an_exit(ending):
                yield from self._of_value({STOP}, ast.Constant(True), conditions, is_aside=False)
            case ast.Raise():
                yield from self._of_value({(_RAISED,)}, ast.Constant(True), conditions, is_aside=True)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                yield from self._statements(list(map(ast.Assign, ([it] for it in targets), values)), conditions)
            case _ if value := getattr(node, "value", None):
                yield from self._of_value(self._set_by(node), value, conditions, is_aside=_is_aside(node))
        yield from self._statements(_blocks_of(node), conditions)

    def _set_by(self, node: ast.AST) -> set[Path]:
        match node:
            case ast.Return():
                return {self.path}
            case ast.Expr(ast.Call(ast.Attribute(container, name))) if name in FILLING:
                return {self.path_of(container)} - self._arguments
        targets = (it for it in ast.walk(node) if isinstance(getattr(it, "ctx", None), ast.Store))
        wholes = (it.value if isinstance(it, ast.Subscript) and not self.path_of(it) else it for it in targets)
        return {STOP if _is_request(it) else self.path_of(it) for it in wholes} - self._arguments

    def _of_value(
        self, sets: set[Path], value: ast.AST, conditions: _Conditions, *, is_aside: bool
    ) -> Iterator[Statement]:
        """A call counts as a statement of its own, which sets that the callee runs."""
        under = {(*self.path, CALLED), *self.reads(test for test, _ in conditions)}
        for named in (it for it in ast.walk(value) if isinstance(it, ast.NamedExpr)):
            yield from self._of_value({self.path_of(named.target)}, named.value, conditions, is_aside=True)
        yield Statement(sets, value, conditions, under | self.reads([value]), self, is_aside)
        called = (self.path_of(it.func) for it in ast.walk(value) if isinstance(it, ast.Call))
        yield Statement({(*path, CALLED) for path in called}, ast.Pass(), conditions, under, self, is_aside=True)

    def reads(self, expressions: Iterable[ast.AST]) -> set[Path]:
        """Not a remainder, which only says when to look, nor the arguments of a callee that shows what it reads."""
        found = set[Path]()
        for node in (pending := list(expressions)):
            if isinstance(node, ast.Call) and self.path_of(node.func) in self.callees:
                pending.append(node.func)
            elif not isinstance(getattr(node, "op", None), ast.Mod):
                found.add(self.path_of(node))
                pending += ast.iter_child_nodes(node)
        return found - {()}


def methods_of(holder: object, path: Path) -> list[Method]:
    """Those of the user's classes and of any that asks for a stop, and the user's functions that they name."""
    classes = (cls for cls in type(holder).__mro__ if cls in users_classes(holder) or _asks_for_a_stop(cls))
    members = (it for cls in classes for name, it in vars(cls).items() if name != "__init__")
    functions = (it.fget if isinstance(it, property) else getattr(it, "__func__", it) for it in members)
    found = [method for it in functions if inspect.isfunction(it) for method in _read(it, path)]
    known = set[Path]()
    for caller in found:
        for name, value in caller.outer.items():
            if inspect.isfunction(value) and is_users(value.__code__) and (caller.scope, name) not in known:
                known.add((caller.scope, name))
                found += _read(value, (caller.scope,), name)
    return found


def _asks_for_a_stop(cls: type) -> bool:
    """The trainers look after their own callbacks."""
    names = {name for it in vars(cls).values() if inspect.isfunction(it) for name in it.__code__.co_names}
    return not names.isdisjoint(_REQUESTS) and not is_in(cls.__module__, _TRAINERS)


def _read(function: FunctionType, holder: Path, name: str = "") -> Iterator[Method]:
    with suppress(OSError, SyntaxError, TypeError):  # Its source is not at hand.
        source = inspect.getsource(function)  # Not dedented, since a comment or a text may reach the left margin.
        block = ast.parse(f"if True:\n{source}").body[0] if source[0].isspace() else ast.parse(source)
        definition = _AsOnOneRank().visit(_blocks_of(block)[0])
        if isinstance(definition, ast.FunctionDef):
            yield Method(inspect.unwrap(function), definition, (*holder, name or definition.name))


class _AsOnOneRank(ast.NodeTransformer):
    """There the value that the ranks agree on is the one that was put in."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        is_shared = isinstance(node.func, ast.Attribute) and node.func.attr in _SHARING
        return node.args[0] if is_shared and node.args else node


def _blocks_of(node: ast.AST) -> list[ast.AST]:
    return [it for it in ast.iter_child_nodes(node) if isinstance(it, (ast.stmt, ast.excepthandler))]


def _opaque(node: Any) -> ast.expr:
    return ast.Tuple([node], ast.Load())


def _exits(body: Sequence[ast.AST], under: tuple[ast.expr, ...], kinds: tuple[type, ...]) -> Iterator[ast.expr]:
    """For each statement that leaves this block on a condition, that condition."""
    for node in body:
        if isinstance(node, kinds) and under:
            yield under[0] if len(under) == 1 else ast.BoolOp(ast.And(), list(under))
        elif isinstance(node, ast.If):
            yield from _exits(node.body, (*under, node.test), kinds)
            yield from _exits(node.orelse, (*under, ast.UnaryOp(ast.Not(), node.test)), kinds)
        elif not isinstance(node, (ast.FunctionDef, ast.ExceptHandler)):
            yield from _exits(
                _blocks_of(node), under, (ast.Return,) if isinstance(node, (ast.For, ast.While)) else kinds
            )


def _words(node: ast.AST) -> list[str]:
    return re.findall(r"\w+", ast.unparse(node))


def _usual_names(hook: ast.FunctionDef) -> dict[str, str]:
    """Lightning passes by position: the module after the trainer, and a batch's outputs ahead of the batch."""
    names = [it.arg for it in hook.args.args]
    usual = {2: "pl_module"} if hook.name.startswith("on_") and names[1:2] == ["trainer"] else {}
    if hook.name == "on_train_batch_end":  # A module's hook lacks the trainer and the module.
        usual[1 if len(names) == 4 and not hook.args.vararg else 3] = "outputs"
    return {names[position]: name for position, name in usual.items() if position < len(names)}


def _is_aside(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(function)):
            return _words(function)[-1] in (*_TELLING, *_WRITING, *_SHARING)
        case ast.Assign([ast.Name()], value):
            return not any(map(_may_edit, ast.walk(value)))
        case ast.Return(ast.Constant() | ast.Name("control")):
            return True
    return False


def _may_edit(node: ast.AST) -> bool:
    """Whether it is a call that may change one of its arguments by another, as `clip_grad_norm_` does."""
    if not isinstance(node, ast.Call) or _words(node.func)[0] in _WITHOUT_EFFECT:
        return False
    return sum(not isinstance(it, ast.Constant) for it in (*node.args, *(it.value for it in node.keywords))) > 1


def _is_an_exit(node: ast.AST | None) -> bool:
    return node is not None and ast.unparse(getattr(node, "func", node)) in _EXITS


def _is_request(target: ast.AST) -> bool:
    is_flag = isinstance(target, ast.Attribute) and target.attr in _REQUESTS
    return is_flag and ast.unparse(target) != "self.should_stop"
