"""What the script's text says about a name: where it changes, what it feeds, and which loops hold the step."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .mentions import FUNCTIONS, Identifier, Mention, Mentions, Place, called, identifier_of
from .uses import feeds_only_logs

_READING = re.compile(r"state_dict|^(item|items|keys|values|get\w*|parameters|named_\w+|to|cpu|cuda|clone|detach)$")
_SAVING = re.compile(r"(load_)?state_dict|[gs]et_?state|bit_generator")
_UPDATE = 3


class Counter(NamedTuple):
    """The variable of a `for` over a range."""

    name: str
    place: Place
    bounds: frozenset[str]  # The names from which the end of the range is computed.


class Source:
    def __init__(self, files: Iterable[str]) -> None:
        self._all = Mentions(files)
        self._trees, self._mentions, self._of = self._all.trees, self._all.by_text, self._all.of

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
        reads = (m for m in self._of(identifier) if m.is_read and _is_repeated(m))
        return next((m.place for m in reads if not _SAVING.fullmatch(identifier_of(m.above[0]) or "")), None)

    def drawn_at(self, calls: str, files: Sequence[str]) -> Place | None:
        """A call that matches this pattern, and that names no generator. One during training goes first."""
        found = [
            (not _is_repeated(mention), files.index(mention.file), mention.place)
            for mentions in self._mentions.values()
            for mention in mentions
            if mention.file in files and isinstance(call := mention.above[0], ast.Call) and call.func is mention.node
            if re.search(calls, ast.unparse(call)) and all(word.arg != "generator" for word in call.keywords)
            if _is_repeated(mention) or called(call)[:1].isupper()  # A layer or a loader draws later.
        ]
        return min(found)[2] if found else None

    def mentions(self, identifier: Identifier) -> bool:
        return bool(self._of(identifier))

    def is_used(self, identifier: Identifier, key: str | None = None) -> bool:
        """Whether it, or its item under this key, may feed more than logs."""
        return not feeds_only_logs(self._all, identifier, key)

    def is_memo(self, identifier: Identifier) -> bool:
        """As in `if key not in memo: memo[key] = ...`, which makes again what is lost."""
        filled = (m for m in self._of(identifier) if isinstance(getattr(m.above[0], "ctx", None), ast.Store))
        tests = [[ast.unparse(node.test) for node in m.above if isinstance(node, ast.If)] for m in filled]
        pattern = rf" not in (\w+\.)*{re.escape(identifier.text)}$"
        return bool(tests) and all(any(re.search(pattern, test) for test in some) for some in tests)

    def repeated_at(self, identifiers: Iterable[Identifier], stack: Sequence[Place]) -> Place | None:
        """An update at the top of a loop, before the inner loop that the stack is in. A resume there runs it again."""
        updates = [m for found in identifiers for m in self._of(found) if _how_it_changes(m) == _UPDATE]
        for (place, outer), (inner, _) in pairwise(self.loops_around(stack)):
            end = inner.line if inner.file == place.file and inner.line <= (outer.end_lineno or 0) else None
            end = end or next(line for file, line in stack if file == place.file and line > place.line)
            for mention in updates:
                if outer in mention.above and mention.place.line < end:
                    return mention.place
        return None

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
                    is_update = isinstance(node, ast.Assign) and identifier_of(node.targets[0]) == identifier.text
                    if is_update and ast.unparse(node.value) in rivals:  # type: ignore[attr-defined]
                        return True
        return False

    def is_called_in_training(self, calls: str) -> bool:
        functions = (
            m for mentions in self._mentions.values() for m in mentions if called(m.above[0]) and _is_in_loop(m)
        )
        return any(re.search(calls, ast.unparse(mention.node)) for mention in functions)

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
                if call := next((call for call in calls if identifier_of(call.func) in ("range", "trange")), None):
                    end = call.args[min(1, len(call.args) - 1)]
                    has_start = len(call.args) > 1 and not isinstance(call.args[0], ast.Constant)
                    bases = [node.value for node in ast.walk(end) if isinstance(node, ast.Attribute)]
                    names = (identifier_of(node) for node in ast.walk(end) if node not in bases and not has_start)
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


def _is_repeated(mention: Mention) -> bool:
    """Whether it may run during training, and not only in the set-up."""
    for node in mention.above:
        if isinstance(node, (ast.For, ast.While)):
            return True
        if isinstance(node, FUNCTIONS):
            is_own_variable = isinstance(mention.node, ast.Name) and not mention.is_read and not _shares_names(node)
            return not is_own_variable and not re.search("^__init__$|^main$|load|resume|setup", node.name)
    return False


def _is_in_loop(mention: Mention) -> bool:
    return any(isinstance(node, (ast.For, ast.While)) for node in mention.above)


def _shares_names(function: ast.AST) -> bool:
    return any(isinstance(node, (ast.Global, ast.Nonlocal)) for node in ast.walk(function))


def _how_it_changes(mention: Mention) -> int:
    """0 if it does not, and the higher the more like an update."""
    parent, statement = mention.above[0], mention.statement
    if not mention.is_read:
        return _UPDATE if isinstance(statement, ast.AugAssign) or _updates_itself(mention) else 2
    if isinstance(parent, (ast.Attribute, ast.Subscript)) and not isinstance(parent.ctx, ast.Load):
        return 2
    method = called(mention.above[1]) if isinstance(parent, ast.Attribute) else ""
    if not method or _READING.search(method):
        return 0
    return _UPDATE if method in ("step", "update", "append", "add") or method.endswith("_") else 1


def _updates_itself(mention: Mention) -> bool:
    """Whether its statement both reads and assigns it."""
    own = [node for node in ast.walk(mention.statement) if identifier_of(node) == identifier_of(mention.node)]
    is_assignment = isinstance(mention.statement, (ast.Assign, ast.AnnAssign, ast.AugAssign))
    return is_assignment and len({type(getattr(node, "ctx", None)) for node in own}) > 1


def _is_compared(mention: Mention) -> bool:
    within = mention.above[: mention.above.index(mention.statement)]
    is_condition = getattr(mention.statement, "test", None) in (mention.node, *within)
    is_bound = called(mention.above[0]) in ("min", "max") and _updates_itself(mention)
    return mention.is_read and (is_condition or is_bound or any(isinstance(node, ast.Compare) for node in within))
