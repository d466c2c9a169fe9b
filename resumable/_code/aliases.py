"""Whether some code changes in place what it gets from a cache, by whichever name that has reached it.

It follows names and not objects: through variables, attributes, arguments and results, in any order of the lines.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator
from types import CodeType

from .flow import Flow, flow_of
from .interpreter import BOUNDS, SLICING, Effect, Role
from .stack import Expression, stacks_of
from .writes import ADDS, COLLECTS, REMOVES, reads, works_in_place, writes_in

_PARTS = (Effect.ATTRIBUTE, Effect.ITEM, Effect.UNPACK)
_PICKING = ("get", "setdefault", "values", "items")  # The methods that give a part of their object.
# With those that may give the same memory.
_SHARING = (
    *_PICKING,
    *("detach", "numpy", "to", "cpu", "cuda", "float", "half", "contiguous"),
    *("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute"),
)
# The libraries' functions that change their first argument, beside those that torch names so.
_EDITING = ("setattr", "shuffle", "heappush", "heappop", "heappushpop", "insort", "copyto", "fill_diagonal")


def edits_of(
    codes: Collection[CodeType],
    functions: Collection[str] = (),
    tables: Collection[str] = (),
    methods: Iterable[str] = (),
) -> Iterator[tuple[Flow, int]]:
    """Where the results of some `functions` are changed, or the items of some `tables`. `methods` do that too.

    A part that is picked out, as by `rate = settings()["rate"]`, is mostly a number or a copy, which `*=` leaves alone.
    """
    yield from _Aliases(codes, functions, tables, with_picks=True).edits((*ADDS, *REMOVES, "sort", "reverse", *methods))
    yield from _Aliases(codes, functions, tables, with_picks=False).updates()


class _Aliases:
    def __init__(
        self, codes: Collection[CodeType], functions: Iterable[str], tables: Iterable[str], *, with_picks: bool
    ) -> None:
        self._codes, self._functions, self._tables, self._with_picks = codes, set(functions), set(tables), with_picks
        self._attributes: set[str] = set()  # With the globals and the variables of closures.
        self._arguments: dict[str, set[int | str]] = {}  # By the name of what is called: positions and keywords.
        self._variables: dict[Flow, set[str]] = {}  # Of the code that meets any.
        known = None
        while known != (known := self._count()):
            shared = self._functions | self._tables | self._attributes
            for code in self._codes:
                if code.co_name in self._arguments or not shared.isdisjoint(_names_in(code)) or self._builds(code):
                    self._spread(flow_of(code))

    def edits(self, methods: tuple[str, ...]) -> Iterator[tuple[Flow, int]]:
        for flow in self._variables:
            for write in writes_in(flow, methods):
                edited = [write.target] if write.method else write.target.operands
                yield from ((flow, write.place) for it in edited if self._is_alias(it, flow))
            for at, callee, key, argument in _arguments_in(flow):
                is_edited = key == "out" or (key == 0 and (callee in _EDITING or works_in_place(callee)))
                yield from [(flow, at)] * (is_edited and self._is_alias(argument, flow))

    def updates(self) -> Iterator[tuple[Flow, int]]:
        """As by `+=`."""
        for flow in self._variables:
            for at in (at for at, it in enumerate(flow.instructions) if it.role is Role.UPDATE):
                yield from ((flow, at) for it in stacks_of(flow).operands(at)[:1] if self._is_alias(it, flow))

    def _count(self) -> int:
        names = len(self._functions) + len(self._tables) + len(self._attributes)
        return names + sum(map(len, self._arguments.values())) + sum(map(len, self._variables.values()))

    def _builds(self, code: CodeType) -> bool:
        return code.co_name == "__init__" and _called_as(code) in self._arguments

    def _spread(self, flow: Flow) -> None:
        stacks, variables = stacks_of(flow), self._variables.setdefault(flow, set())
        assigned = [(at, *pair) for at, some in stacks.assigned.items() for pair in some.items()]
        own = {name for _, name, value in assigned if self._is_alias(value, flow)} | self._parameters(flow.code)
        for head, loop in flow.loops.items() if self._with_picks else ():
            own.update(loop.targets * any(self._is_alias(it, flow) for it in stacks.operands(head - 1)))
        own -= {name for at, name, value in assigned if _gets_a_copy(flow, at, name, value)}
        variables |= own
        self._attributes |= own.difference(set(flow.local_names).difference(flow.code.co_cellvars))
        for write in (it for it in writes_in(flow, COLLECTS) if any(self._is_alias(v, flow) for v in it.values)):
            if write.method in COLLECTS or write.keys:
                self._tables.add((write.target if write.method else write.target.operands[0]).detail or "")
            elif not write.method:
                self._attributes.add(write.target.detail)
        if any(self._is_alias(value, flow) for value in stacks.returned.values()):
            self._functions.add(flow.code.co_name)
        for _, callee, key, argument in _arguments_in(flow):
            if self._is_alias(argument, flow):
                self._arguments.setdefault(callee, set()).add(key)

    def _parameters(self, code: CodeType) -> set[str]:
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        names = names[names[:1] in (("self",), ("cls",)) :]
        given = self._arguments.get(_called_as(code), ())
        return {name for position, name in enumerate(names) if position in given or name in given}

    def _is_alias(self, value: Expression, flow: Flow) -> bool:
        effect, operands = value.effect, value.operands
        if effect is Effect.VARIABLE:
            is_shared = value.detail not in flow.local_names or value.detail in flow.code.co_freevars
            return value.detail in self._variables[flow] or (is_shared and value.detail in self._attributes)
        if effect is Effect.EITHER:
            return any(self._is_alias(it, flow) for it in operands)
        if effect is Effect.ATTRIBUTE and value.detail in self._attributes:
            return True
        if effect in _PARTS and operands:
            is_a_tables = effect is Effect.ITEM and operands[0].detail in self._tables
            return is_a_tables or ((self._with_picks or _is_a_slice(value)) and self._is_alias(operands[0], flow))
        return effect is Effect.CALL and bool(operands) and self._gives_an_alias(operands[0], flow)

    def _gives_an_alias(self, callee: Expression, flow: Flow) -> bool:
        is_a_method = callee.effect is Effect.ATTRIBUTE
        whole = callee.operands[0] if is_a_method and callee.detail in _SHARING else None
        shares = self._with_picks or callee.detail not in _PICKING
        if whole is not None and (whole.detail in self._tables or (shares and self._is_alias(whole, flow))):
            return True
        is_named = callee.effect is Effect.VARIABLE or (is_a_method and not hasattr(dict, callee.detail))
        return is_named and callee.detail in self._functions


def _is_a_slice(value: Expression) -> bool:
    keys = value.operands[1:] if value.effect is Effect.ITEM else []
    return value.detail == SLICING or any(it.detail == BOUNDS or type(it.detail) is slice for it in keys)


def _names_in(code: CodeType) -> tuple[str, ...]:
    return *code.co_names, *code.co_freevars, *code.co_cellvars, *code.co_varnames


def _called_as(code: CodeType) -> str:
    """An `__init__` by the name of its class, which code has from Python 3.11 on."""
    path = getattr(code, "co_qualname", code.co_name).split(".")
    return str(path[-2] if code.co_name == "__init__" and len(path) > 1 else code.co_name)


def _gets_a_copy(flow: Flow, at: int, name: str, value: Expression) -> bool:
    """As in `own = own.copy()` or `own = own * 2`. What follows such a line is taken to change only the copy."""
    callee = value.operands[0].detail if value.effect is Effect.CALL and value.operands else ""
    is_the_same = flow.instructions[at - 1].role is Role.UPDATE or callee in _SHARING or works_in_place(str(callee))
    return value.effect in (Effect.CALL, Effect.OPERATION) and not is_the_same and reads(value, name)


@functools.lru_cache(maxsize=4096)
def _arguments_in(flow: Flow) -> list[tuple[int, str, int | str, Expression]]:
    """Each with its call's place, the name of what is called, and its position or keyword."""
    found = list[tuple[int, str, int | str, Expression]]()
    for at, call in enumerate(flow.instructions):
        operands = stacks_of(flow).operands(at) if call.role is Role.CALL else []
        if operands and type(operands[0].detail) is str and type(call.detail) is int:
            given = operands[1 : 1 + call.detail]
            keys: list[int | str] = [*range(len(given) - len(call.keywords)), *call.keywords]
            found += ((at, operands[0].detail, key, it) for key, it in zip(keys, given, strict=False))
    return found
