"""What the script's text says about a name: where it changes, what it decides, and which loops hold the step.

This only orders and explains what the walk has found.
"""

from __future__ import annotations

import ast
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

_LOGGING = re.compile(r"print|^log|_log$|^(info|debug|warn(ing)?|write\w*|format|dumps?)$|^add_|^set_(postfix|desc)")
_ACTING = re.compile(r"step$|exit|stop|load_state|freeze|requires_grad|backward|^update_|[a-z]_$")
_READING = re.compile(r"state_dict|^(item|items|keys|values|get\w*|parameters|named_\w+|to|cpu|cuda|clone|detach)$")
_SAVING = re.compile(r"(load_)?state_dict|[gs]et_?state|bit_generator")
_STATISTIC = re.compile(r"mfu|time|speed|throughput|elapsed|running|avg|^eta$")
_UPDATE = 3
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Place(NamedTuple):
    file: str
    line: int


class Identifier(NamedTuple):
    """A variable of one file, or an attribute or key in any."""

    text: str
    file: str | None = None
    lines: Sequence[int] = ()  # Those that assign the variable, and not another function's of the same name.


class Counter(NamedTuple):
    """The variable of a `for` over a range."""

    name: str
    place: Place
    bounds: frozenset[str]  # The names from which the end of the range is computed.


@dataclass(frozen=True)
class _Mention:
    file: str
    node: ast.expr
    above: tuple[ast.AST, ...]  # Innermost first.

    @property
    def place(self) -> Place:
        return Place(self.file, self.node.lineno)

    @property
    def statement(self) -> ast.AST:
        return next(node for node in self.above if isinstance(node, ast.stmt))

    @property
    def is_read(self) -> bool:
        return isinstance(getattr(self.node, "ctx", None), ast.Load)


class Source:
    def __init__(self, files: Iterable[str]) -> None:
        self._trees: dict[str, ast.Module] = {}
        self._mentions: dict[str, list[_Mention]] = {}
        for file in dict.fromkeys(files):
            with suppress(OSError, SyntaxError, ValueError, RecursionError), tokenize.open(file) as text:
                self._trees[file] = ast.parse(text.read())
                self._index(file, self._trees[file], ())

    def _index(self, file: str, node: ast.AST, above: tuple[ast.AST, ...]) -> None:
        if isinstance(node, ast.expr) and (text := _identifier_of(node)):
            self._mentions.setdefault(text, []).append(_Mention(file, node, above))
        for child in ast.iter_child_nodes(node):
            self._index(file, child, (node, *above))

    def _of(self, identifier: Identifier) -> list[_Mention]:
        found = self._mentions.get(identifier.text, [])
        if identifier.file is None:
            return [mention for mention in found if not isinstance(mention.node, ast.Name)]
        named = (mention for mention in found if mention.file == identifier.file and isinstance(mention.node, ast.Name))
        return [mention for mention in named if mention.is_read or mention.place.line in identifier.lines]

    def changed_at(self, identifier: Identifier) -> Place | None:
        """The likeliest line: one in a loop or a method, that updates the value rather than replaces it."""
        ranked = [(rank, m.place) for m in self._of(identifier) if (rank := _how_it_changes(m)) and _is_repeated(m)]
        return max(ranked, key=lambda pair: pair[0])[1] if ranked else None

    def updated_at(self, identifier: Identifier) -> Place | None:
        """Where a method such as `step` is called on it."""
        return next((m.place for m in self._of(identifier) if _how_it_changes(m) == _UPDATE and _is_repeated(m)), None)

    def made_at(self, identifier: Identifier) -> Place | None:
        return next((mention.place for mention in self._of(identifier) if not mention.is_read), None)

    def used_at(self, identifier: Identifier) -> Place | None:
        return next((m.place for m in self._of(identifier) if m.is_read and _is_repeated(m) and _is_use(m)), None)

    def drawn_at(self, calls: str, files: Sequence[str]) -> Place | None:
        """A call that matches this pattern, and that names no generator. One during training goes first."""
        found = [
            (not _is_repeated(mention), files.index(mention.file), mention.place)
            for mentions in self._mentions.values()
            for mention in mentions
            if mention.file in files and isinstance(call := mention.above[0], ast.Call) and call.func is mention.node
            if re.search(calls, ast.unparse(call)) and all(word.arg != "generator" for word in call.keywords)
            if _is_repeated(mention) or _called(call)[:1].isupper()  # A layer or a loader draws later.
        ]
        return min(found)[2] if found else None

    def mentions(self, identifier: Identifier) -> bool:
        return bool(self._of(identifier))

    def is_only_logged(self, identifier: Identifier) -> bool:
        mentions = self._of(identifier)
        return bool(mentions) and not any(mention.is_read and _is_use(mention) for mention in mentions)

    def only_times_saves(self, identifier: Identifier) -> bool:
        """As in `if step % 100 == 0: save()`, and otherwise only in logs and file names."""
        uses = [mention for mention in self._of(identifier) if mention.is_read and _is_use(mention)]
        return bool(uses) and all(map(_times_a_save, uses))

    def compared_at(self, identifier: Identifier) -> Place | None:
        return next((mention.place for mention in self._of(identifier) if _is_compared(mention)), None)

    def keeps_a_record(self, identifier: Identifier) -> bool:
        """As in `if loss < top: top = loss`."""
        for mention in self._of(identifier):
            test, statement = mention.above[0], mention.statement
            if isinstance(test, ast.Compare) and isinstance(statement, ast.If) and mention.is_read:
                rivals = {
                    ast.unparse(side) for side in (test.left, *test.comparators) if not isinstance(side, ast.Constant)
                }
                for node in statement.body:
                    is_update = isinstance(node, ast.Assign) and _identifier_of(node.targets[0]) == identifier.text
                    if is_update and ast.unparse(node.value) in rivals:  # type: ignore[attr-defined]
                        return True
        return False

    def is_called_in_training(self, calls: str) -> bool:
        functions = (
            m for mentions in self._mentions.values() for m in mentions if _called(m.above[0]) and _is_in_loop(m)
        )
        return any(re.search(calls, ast.unparse(mention.node)) for mention in functions)

    def decides_at(self, identifier: Identifier) -> Place | None:
        """A condition on it, which guards more than a log."""
        return next((m.place for m in self._of(identifier) if _is_compared(m) and _guards_an_act(m)), None)

    def loops_around(self, stack: Sequence[Place]) -> list[tuple[Place, ast.For | ast.While]]:
        """Outermost first."""
        return [
            (Place(file, node.lineno), node)
            for file, line in stack
            for node in ast.walk(self._trees.get(file, ast.Pass()))
            if isinstance(node, (ast.For, ast.While)) and node.lineno < line <= (node.end_lineno or 0)
        ]

    def counters(self, stack: Sequence[Place]) -> Iterator[Counter]:
        for place, loop in self.loops_around(stack):
            if isinstance(loop, ast.For) and isinstance(loop.target, ast.Name):
                calls = (node for node in ast.walk(loop.iter) if isinstance(node, ast.Call) and node.args)
                if call := next((call for call in calls if _identifier_of(call.func) in ("range", "trange")), None):
                    end = call.args[min(1, len(call.args) - 1)]
                    has_start = len(call.args) > 1 and not isinstance(call.args[0], ast.Constant)
                    bases = [node.value for node in ast.walk(end) if isinstance(node, ast.Attribute)]
                    names = (_identifier_of(node) for node in ast.walk(end) if node not in bases and not has_start)
                    yield Counter(loop.target.id, place, frozenset(filter(None, names)))

    def wrapped_loops(self, stack: Sequence[Place]) -> list[tuple[Place, str]]:
        """The heads of the outermost and the innermost loop, as they read with `resumable.loop`."""
        loops = self.loops_around(stack)
        heads = []
        for index, (place, loop) in enumerate(loops[:1] + loops[1:][-1:]):
            folder = ', "runs/a"' * (index == 0)
            if isinstance(loop, ast.For):
                target = ast.unparse(loop.target)
                target = target[1:-1] if isinstance(loop.target, ast.Tuple) and target.startswith("(") else target
                heads.append((place, f"for {target} in resumable.loop({ast.unparse(loop.iter)}{folder}):"))
            else:
                condition = ast.unparse(loop.test)
                leave = "" if isinstance(loop.test, ast.Constant) else f"  # and in it: if not ({condition}): break"
                heads.append((place, f"for _ in resumable.loop(itertools.count(){folder}):{leave}"))
        return heads


def _identifier_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _called(node: ast.AST) -> str:
    return (_identifier_of(node.func) or "") if isinstance(node, ast.Call) else ""


def _is_repeated(mention: _Mention) -> bool:
    """Whether it may run during training, and not only in the set-up."""
    for node in mention.above:
        if isinstance(node, (ast.For, ast.While)):
            return True
        if isinstance(node, _FUNCTIONS):
            is_own_variable = isinstance(mention.node, ast.Name) and not mention.is_read and not _shares_names(node)
            return not is_own_variable and not re.search("^__init__$|^main$|load|resume|setup", node.name)
    return False


def _is_in_loop(mention: _Mention) -> bool:
    return any(isinstance(node, (ast.For, ast.While)) for node in mention.above)


def _shares_names(function: ast.AST) -> bool:
    return any(isinstance(node, (ast.Global, ast.Nonlocal)) for node in ast.walk(function))


def _how_it_changes(mention: _Mention) -> int:
    """0 if it does not, and the higher the more like an update."""
    parent, statement = mention.above[0], mention.statement
    if not mention.is_read:
        return _UPDATE if isinstance(statement, ast.AugAssign) or _updates_itself(mention) else 2
    if isinstance(parent, (ast.Attribute, ast.Subscript)) and not isinstance(parent.ctx, ast.Load):
        return 2
    method = _called(mention.above[1]) if isinstance(parent, ast.Attribute) else ""
    if not method or _READING.search(method):
        return 0
    return _UPDATE if method in ("step", "update", "append", "add") or method.endswith("_") else 1


def _updates_itself(mention: _Mention) -> bool:
    """Whether its statement both reads and assigns it."""
    own = [node for node in ast.walk(mention.statement) if _identifier_of(node) == _identifier_of(mention.node)]
    is_assignment = isinstance(mention.statement, (ast.Assign, ast.AnnAssign, ast.AugAssign))
    return is_assignment and len({type(getattr(node, "ctx", None)) for node in own}) > 1


def _is_use(mention: _Mention) -> bool:
    """Anything but logging it, saving it or adding to it."""
    within = mention.above[: mention.above.index(mention.statement)]
    is_logged = any(isinstance(node, ast.JoinedStr) or _LOGGING.search(_called(node)) for node in within)
    is_added_to = len(within) == 2 and _called(within[1]) in ("append", "extend")
    is_saved = any(_SAVING.fullmatch(_identifier_of(node) or "") for node in within[:2])
    is_logged |= isinstance(mention.statement, ast.If) and all(
        map(_only_reports, mention.statement.body + mention.statement.orelse)
    )
    return not is_logged and not is_saved and not is_added_to and not _updates_itself(mention)


def _times_a_save(mention: _Mention) -> bool:
    is_periodic = isinstance(getattr(mention.above[0], "op", None), ast.Mod) and isinstance(mention.statement, ast.If)
    calls = [_called(node) for node in ast.walk(mention.statement)]
    return is_periodic and any("save" in call for call in calls) and not any(map(_ACTING.search, calls))


def _only_reports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return all(_STATISTIC.search(_identifier_of(target) or "") for target in statement.targets)
    return isinstance(statement, ast.Expr) and _LOGGING.search(_called(statement.value)) is not None


def _is_compared(mention: _Mention) -> bool:
    within = mention.above[: mention.above.index(mention.statement)]
    is_condition = getattr(mention.statement, "test", None) in (mention.node, *within)
    is_bound = _called(mention.above[0]) in ("min", "max") and _updates_itself(mention)
    return mention.is_read and (is_condition or is_bound or any(isinstance(node, ast.Compare) for node in within))


def _is_threshold(mention: _Mention) -> bool:
    """As in `step > 500`, which begins a phase. Not `count > 0`, nor `step % 500 == 0`."""
    test = mention.above[0]
    if not isinstance(test, ast.Compare) or isinstance(test.ops[0], (ast.Is, ast.IsNot, ast.In, ast.NotIn)):
        return False
    return not any(isinstance(side, ast.Constant) and side.value in (0, 1) for side in (test.left, *test.comparators))


def _guards_an_act(mention: _Mention) -> bool:
    statement = mention.statement
    if not isinstance(statement, ast.If):
        is_choice = any(isinstance(node, ast.IfExp) for node in mention.above[1:2]) and _is_use(mention)
        return isinstance(statement, ast.While) or (is_choice and _is_threshold(mention))
    if _is_threshold(mention) and not all(map(_only_reports, (*statement.body, *statement.orelse))):
        return True
    for node in (node for branch in (*statement.body, *statement.orelse) for node in ast.walk(branch)):
        sets_rate = isinstance(node, ast.Subscript) and _identifier_of(node) == "lr" and isinstance(node.ctx, ast.Store)
        sets_stop = isinstance(node, ast.Assign) and "stop" in (_identifier_of(node.targets[0]) or "")
        if sets_rate or sets_stop or isinstance(node, (ast.Break, ast.Return)) or _ACTING.search(_called(node)):
            return True
    return False
