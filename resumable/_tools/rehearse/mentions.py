"""The places at which a script's text spells a name."""

from __future__ import annotations

import ast
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Place(NamedTuple):
    file: str
    line: int


class Identifier(NamedTuple):
    """A variable of one file, or an attribute or key in any."""

    text: str
    file: str | None = None
    lines: Sequence[int] = ()  # Those that assign the variable, and not another function's of the same name.
    is_callable: bool = False  # Otherwise a call of that name is some method's, as `loss.sum()` is for `meter.sum`.


@dataclass(frozen=True)
class Mention:
    """A node, with its surroundings."""

    file: str
    node: ast.AST
    above: tuple[ast.AST, ...]  # Innermost first.

    @property
    def place(self) -> Place:
        return Place(self.file, getattr(self.node, "lineno", 0))

    @property
    def statement(self) -> ast.AST:
        return next(node for node in self.above if isinstance(node, ast.stmt))

    @property
    def is_read(self) -> bool:
        return isinstance(getattr(self.node, "ctx", None), ast.Load)

    @property
    def is_called(self) -> bool:
        return getattr(self.above[0], "func", None) is self.node

    @property
    def parent(self) -> Mention:
        return Mention(self.file, self.above[0], self.above[1:])

    def child(self, node: ast.AST) -> Mention:
        return Mention(self.file, node, (self.node, *self.above))

    def outwards(self) -> Iterator[Mention]:
        for depth, node in enumerate(self.above, 1):
            yield Mention(self.file, node, self.above[depth:])

    def inwards(self) -> Iterator[Mention]:
        yield self
        for node in ast.iter_child_nodes(self.node):
            yield from self.child(node).inwards()

    @cached_property
    def scope(self) -> ast.AST:
        """Of a variable: the function whose own it is, or the module."""
        name = identifier_of(self.node)
        for function in (node for node in self.above if isinstance(node, FUNCTIONS)):
            nodes = list(ast.walk(function))
            shares = [node for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) and name in node.names]
            binds = (n for n in nodes if isinstance(n, ast.arg) or isinstance(getattr(n, "ctx", None), ast.Store))
            is_bound = any(isinstance(n, (ast.arg, ast.Name)) and identifier_of(n) == name for n in binds)
            if is_bound and not any(node in function.body or isinstance(node, ast.Global) for node in shares):
                return function
        return self.above[-1]


class Mentions:
    def __init__(self, files: Iterable[str]) -> None:
        self.trees: dict[str, ast.Module] = {}
        self.by_text: dict[str, list[Mention]] = {}
        self.functions: dict[str, list[Mention]] = {}
        for file in dict.fromkeys(files):
            with suppress(OSError, SyntaxError, ValueError, RecursionError), tokenize.open(file) as text:
                self.trees[file] = ast.parse(text.read())
                for mention in Mention(file, self.trees[file], ()).inwards():
                    if isinstance(mention.node, ast.expr) and (name := identifier_of(mention.node)):
                        self.by_text.setdefault(name, []).append(mention)
                    elif isinstance(mention.node, FUNCTIONS):
                        self.functions.setdefault(mention.node.name, []).append(mention)

    def of(self, identifier: Identifier) -> list[Mention]:
        found = self.by_text.get(identifier.text, [])
        if identifier.file is None:
            parts = (mention for mention in found if not isinstance(mention.node, ast.Name))
            return [mention for mention in parts if identifier.is_callable or not mention.is_called]
        named = [mention for mention in found if mention.file == identifier.file and isinstance(mention.node, ast.Name)]
        scopes = {m.scope for m in named if not m.is_read and m.place.line in identifier.lines}
        module = Path(identifier.file).stem
        elsewhere = [mention for mention in found if identifier_of(getattr(mention.node, "value", None)) == module]
        return [m for m in named if m.scope in scopes or (m.is_read and not scopes)] + elsewhere

    def of_same(self, mention: Mention) -> list[Mention]:
        """Those of its variable, or of any attribute or key with its name."""
        text = identifier_of(mention.node) or ""
        if not isinstance(mention.node, (ast.Name, ast.arg)):
            return self.of(Identifier(text))
        named = (m for m in self.by_text.get(text, ()) if m.file == mention.file and isinstance(m.node, ast.Name))
        return [other for other in named if other.scope is mention.scope]

    def is_variable(self, mention: Mention) -> bool:
        """Whether it is a parameter or is assigned, as opposed to imported or defined."""
        scope = mention.scope if isinstance(mention.node, ast.Name) else None
        parameters = ast.walk(scope.args) if isinstance(scope, FUNCTIONS) else ()
        is_parameter = any(isinstance(it, ast.arg) and it.arg == identifier_of(mention.node) for it in parameters)
        return is_parameter or any(not other.is_read for other in self.of_same(mention))


def identifier_of(node: ast.AST | None) -> str | None:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    if isinstance(node, ast.arg):
        return node.arg
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def called(node: ast.AST) -> str:
    return (identifier_of(node.func) or "") if isinstance(node, ast.Call) else ""
