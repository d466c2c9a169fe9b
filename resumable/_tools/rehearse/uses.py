"""Whether all that a script does with a value is to show it, write it to files, and time those.

The value is followed through expressions, variables, attributes, conditions and the user's functions. Whatever is not
known to be harmless is a use. Attributes and functions go by their names alone, which may find too many uses.

A lost counter may switch on a loss term long after the compared steps. So a lost value is harmless only if the runs
agree on it again, or if all its uses feed logs, progress bars, file names or the timing of saves. Logging is known by
its names. Any other call of a library is a use, unless it only computes a result for a log. So is timing a validation,
or a log that draws or runs a model. A dict that is only filled where a key is missing is a cache.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from ..._generators import DRAWING
from .mentions import FUNCTIONS, Function, Identifier, Mention, Mentions, called, identifier_of

# Calls that show or store what they are given. One that is named so but computes, as `math.log` does, has a result.
_OUTPUT = re.compile(
    r"print|(^|_)(log|save|report|plot|dump)|^(info|debug|warn(ing)?|error|echo|write\w*|to_(csv|json)|flush|close)$"
    r"|^add_(scalar|image|text|hist|figure|video|audio|row)|^set_(postfix|desc)"
    r"|^(makedirs|mkdir|rename|replace|remove|unlink|rmtree|symlink\w*|copy(2|file|tree)|imwrite)$"
)
# Objects and modules on which any call does.
_OUTLET = re.compile(
    r"(^|_)(p?bar|progress|tqdm|logger|logging|writer|tb|wandb|mlflow|plt|fig|axe?s?)($|_)|^(trange|SummaryWriter)$"
)
_ACTING = re.compile(r"step$|exit|stop|load_state|freeze|backward|seed|^(next|train|setattr)$|[a-z]_$")
_RUNNING = ("sample", "rsample", "generate", "forward")
_BAR_SETTINGS = ("initial", "total", "desc", "postfix")
_CONTAINERS = ("list", "dict", "set", "deque", "defaultdict", "OrderedDict", "Counter")
_EDITS = ("append", "extend", "insert", "add", "update", "setdefault", "pop", "popleft", "clear", "sort")
_LITERALS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp)
_SEQUENCES = (ast.Tuple, ast.BoolOp, ast.IfExp)  # Of calls, as a statement.
_LOOPS = (ast.For, ast.While)

Part = str | None  # The key or index under which an expression holds the value. None if all of it may depend on that.


def feeds_only_logs(mentions: Mentions, identifier: Identifier, part: Part = None) -> bool:
    try:
        return _Trace(mentions).are_harmless(mentions.of(identifier), part)
    except RecursionError:
        return False


class _Trace:
    """What is met a second time counts as harmless, since the first meeting decides."""

    def __init__(self, mentions: Mentions) -> None:
        self._mentions, self._met = mentions, set[object]()

    def _is_met(self, *key: object) -> bool:
        is_met = key in self._met
        self._met.add(key)
        return is_met

    def are_harmless(self, mentions: Iterable[Mention], part: Part = None) -> bool:
        return all(self._is_harmless(mention, part) for mention in mentions if mention.is_read)

    def _is_harmless(self, value: Mention, part: Part = None) -> bool:
        """Whether it is, that this expression has another value."""
        if self._is_met("value", value.node, part):
            return True
        parent = value.parent
        match node := parent.node:
            case ast.Attribute() | ast.Subscript() if node.value is value.node and not parent.is_called:
                key = _key_of(node)
                is_another_part = part is not None and key is not None and key != part
                return is_another_part or not parent.is_read or self._is_harmless(parent)
            case ast.Subscript() if not parent.is_read:
                return self._may_be_assigned(parent)
            case ast.Tuple() | ast.List() if not any(isinstance(item, ast.Starred) for item in node.elts):
                return self._is_harmless(parent, str(node.elts.index(value.node)))  # type: ignore[arg-type]
            case ast.Dict() if value.node in node.values:
                name = node.keys[node.values.index(value.node)]
                return self._is_harmless(parent, str(name.value) if isinstance(name, ast.Constant) else None)
            case ast.keyword() if node.arg in _BAR_SETTINGS and _OUTLET.search(called(parent.above[0])):
                return True
            case ast.keyword():
                return self._may_be_given(parent.parent, node, part)
            case ast.Call():
                return self._may_be_given(parent, value.node, part)
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
                return all(self._may_be_assigned(parent.child(target), part) for target in _targets(node))
            case ast.NamedExpr():
                return self._may_be_assigned(parent.child(node.target), part) and self._is_harmless(parent, part)
            case ast.withitem():
                return node.optional_vars is not None and self._may_be_assigned(parent.child(node.optional_vars))
            case ast.For():
                return self._may_be_assigned(parent.child(node.target)) and self._may_be_skipped(parent)
            case ast.If() | ast.While():
                return self._may_be_skipped(parent)
            case ast.IfExp() | ast.BoolOp():
                return self._may_be_skipped(parent) and self._is_harmless(parent)
            case ast.Return() | ast.Yield():
                return self._may_be_returned(parent, part)
            case ast.expr() | ast.comprehension():
                return self._is_harmless(parent)
        return isinstance(node, ast.Expr)

    def _may_be_assigned(self, target: Mention, part: Part = None) -> bool:
        node = target.node
        if isinstance(node, (ast.Tuple, ast.List)):
            items = [item for index, item in enumerate(node.elts) if part == str(index)] or node.elts
            return all(self._may_be_assigned(target.child(item)) for item in items)
        same = self._mentions.of_same(target)
        if isinstance(node, (ast.Name, ast.arg)):
            return self.are_harmless((read for read in same if not _is_assigned_anew(read, target)), part)
        if not isinstance(node, (ast.Attribute, ast.Subscript)):
            return False
        holder = target.child(node.value)
        if isinstance(node, ast.Subscript) and self._is_own_container(holder):
            return self.are_harmless(self._mentions.of_same(holder), _key_of(node))
        # A library may read any other, as an optimizer does its groups.
        holders = (identifier_of(getattr(other.node, "value", None)) for other in same if not other.is_read)
        is_users = not {"self", "args"}.isdisjoint(holders) and identifier_of(node) != "lr"
        is_counted = isinstance(target.above[0], ast.AugAssign) and isinstance(target.above[0].value, ast.Constant)
        return self._is_outlet(holder) or ((is_users or is_counted) and self.are_harmless(same, part))

    def _may_be_given(self, call: Mention, argument: ast.AST | None, part: Part = None) -> bool:
        """Or, without an argument, be made at other times."""
        assert isinstance(call.node, ast.Call)
        name, callee = called(call.node), call.child(call.node.func)
        receiver = callee.child(callee.node.value) if isinstance(callee.node, ast.Attribute) else None
        is_dropped = isinstance(next(node for node in call.above if not isinstance(node, _SEQUENCES)), ast.Expr)
        if argument is None and self._may_draw(call):
            return False
        if is_dropped and (_OUTPUT.search(name) or (receiver is not None and self._is_outlet(receiver))):
            return True
        key = argument.arg if isinstance(argument, ast.keyword) and name in ("dict", "update") else None
        if receiver is not None and name in _EDITS:
            if isinstance(row := receiver.node, ast.Subscript):  # As in `history["loss"].append(loss)`.
                receiver, key = receiver.child(row.value), _key_of(row)
            if self._is_own_container(receiver):
                is_harmless = argument is callee.node or self.are_harmless(self._mentions.of_same(receiver), key)
                return is_harmless and (is_dropped or self._is_harmless(call))
        functions = [f for f in self._mentions.functions.get(name, ()) if receiver or not _is_method(f)]
        for function in functions:
            if argument is None or argument is callee.node:
                if not self._may_be_skipped(function):
                    return False
            elif not all(self._may_be_assigned(it, part) for it in _parameters(function, call.node, argument)):
                return False
        if functions and receiver is None and argument is not None:
            return True  # What depends on it has been followed out through `return`.
        if (is_dropped and not functions) or (_ACTING.search(name) and (receiver or not functions)):
            return False
        return argument is None or self._is_harmless(call, key)

    def _may_draw(self, call: Mention) -> bool:
        """Also inside the user's functions. A variable that is called may be a model, with dropout or batch norm."""
        assert isinstance(call.node, ast.Call)
        name, callee = called(call.node), call.child(call.node.func)
        if functions := self._mentions.functions.get(name, ()):
            unread = (function for function in functions if not self._is_met("draws", function.node))
            calls = (it for function in unread for it in function.inwards() if isinstance(it.node, ast.Call))
            return any(map(self._may_draw, calls))
        if DRAWING.fullmatch(name) or name in _RUNNING:
            return True
        return not self._is_outlet(callee) and not _OUTPUT.search(name) and self._mentions.is_variable(callee)

    def _may_be_returned(self, statement: Mention, part: Part = None) -> bool:
        """A function that the script never names is called by a library."""
        function = next(node for node in statement.above if isinstance(node, FUNCTIONS))
        if function.name in ("state_dict", "__getstate__", "__str__", "__repr__"):
            return True
        callers = [mention for mention in self._mentions.by_text.get(function.name, ()) if mention.is_read]
        is_called_by_torch = function.name == "forward" or function.name.startswith("__")
        results = (mention.parent if mention.is_called else mention for mention in callers)
        return bool(callers) and not is_called_by_torch and all(self._is_harmless(it, part) for it in results)

    def _may_be_skipped(self, block: Mention, after: int = 0) -> bool:
        """Whether it is harmless that what stands in it, below this line, runs at other times."""
        if self._is_met("block", block.node, after):
            return True
        head = getattr(block.node, "test", None) or getattr(block.node, "iter", None)
        for inner in block.inwards():
            if inner.place.line <= after or inner.node is head or head in inner.above:
                continue
            match node := inner.node:
                case ast.Call():
                    is_harmless = self._may_be_given(inner, None)
                case ast.Name() | ast.Attribute() | ast.Subscript() if isinstance(node.ctx, ast.Store):
                    is_harmless = self._may_be_assigned(inner)
                case ast.Return() if not isinstance(block.node, FUNCTIONS) or after:
                    function = next(outer for outer in inner.outwards() if isinstance(outer.node, FUNCTIONS))
                    has_result = any(isinstance(it, ast.Return) and it.value for it in ast.walk(function.node))
                    loops = [outer.lineno for outer in inner.above if isinstance(outer, _LOOPS)]
                    is_harmless = self._may_be_skipped(function, min([node.lineno, *loops]))
                    is_harmless &= not has_result or self._may_be_returned(inner)
                case ast.Break() | ast.Continue():
                    loop = next(outer for outer in inner.outwards() if isinstance(outer.node, _LOOPS))
                    is_harmless = self._may_be_skipped(loop, node.lineno * isinstance(node, ast.Continue))
                case _:
                    is_harmless = not isinstance(node, (ast.Raise, ast.Yield, ast.YieldFrom))
            if not is_harmless:
                return False
        return True

    def _makers(self, holder: Mention) -> Iterator[ast.AST]:
        """What its variable or attribute is assigned."""
        for mention in self._mentions.of_same(holder):
            if not mention.is_read and not isinstance(mention.above[0], ast.AugAssign):
                outer, inner = mention.above[:2]
                if isinstance(outer, ast.Tuple) and isinstance(row := getattr(inner, "value", None), ast.Tuple):
                    yield from (made for it, made in zip(outer.elts, row.elts, strict=False) if it is mention.node)
                else:
                    yield getattr(outer, "value", None) or getattr(outer, "context_expr", outer)

    def _is_own_container(self, holder: Mention) -> bool:
        """One that the script has built, and so not an optimizer's group."""
        return any(isinstance(made, _LITERALS) or called(made) in _CONTAINERS for made in self._makers(holder))

    def _is_outlet(self, holder: Mention) -> bool:
        names = [identifier_of(node) or "" for node in ast.walk(holder.node)] + list(map(called, self._makers(holder)))
        return any(map(_OUTLET.search, names))


def _key_of(node: ast.Attribute | ast.Subscript) -> Part:
    if isinstance(node, ast.Attribute):
        return node.attr
    return str(node.slice.value) if isinstance(node.slice, ast.Constant) else None


def _targets(node: ast.Assign | ast.AugAssign | ast.AnnAssign) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def _is_method(function: Mention) -> bool:
    return isinstance(function.above[0], ast.ClassDef)


def _parameters(function: Mention, call: ast.Call, argument: ast.AST) -> list[Mention]:
    """Those that may get this argument."""
    definition: Function = function.node  # type: ignore[assignment]
    signature = function.child(definition.args)
    every = [node for node in ast.iter_child_nodes(definition.args) if isinstance(node, ast.arg)]
    if isinstance(argument, ast.keyword):
        found = [node for node in every if node.arg == argument.arg]
    elif any(isinstance(node, ast.Starred) for node in call.args):
        found = []
    else:
        placed = [
            node for node in definition.args.posonlyargs + definition.args.args if node.arg not in ("self", "cls")
        ]
        found = [node for node, given in zip(placed, call.args, strict=False) if given is argument]
    return list(map(signature.child, found or every))


def _is_assigned_anew(read: Mention, target: Mention) -> bool:
    """Whether every way from the target to the read passes another assignment, as when a name serves two ends."""
    name = identifier_of(read.node)
    for inner, outer in zip((read, *read.outwards()), read.outwards(), strict=False):
        if isinstance(inner.node, (*FUNCTIONS, ast.Lambda)):
            break
        blocks = (block for _, block in ast.iter_fields(outer.node) if isinstance(block, list) and inner.node in block)
        block = next(blocks, []) if isinstance(inner.node, ast.stmt) else []
        for index in reversed(range(block.index(inner.node) if block else 0)):
            if isinstance(block[index], ast.Assign) and _binds(block[index].targets, name):
                return set(target.above).isdisjoint(block[index : block.index(inner.node) + 1])
        if isinstance(outer.node, ast.For) and inner.node in outer.node.body and _binds([outer.node.target], name):
            return outer.node not in target.above
    return False


def _binds(targets: list[ast.expr], name: str | None) -> bool:
    nodes = (node for target in targets for node in ast.walk(target))
    return any(isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name for node in nodes)
