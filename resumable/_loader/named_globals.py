"""The generators and models that a dataset's code reaches through the globals of the user's modules."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .._frames.interpreter import nested_codes
from .._generators import is_generator, is_global_generator
from .._graph import is_leaf, is_users
from .._graph.long import LONG
from .._graph.walk import Graph
from .scope import DataScope


def generators_in_use(roots: Mapping[str, Any], plain: Iterable[object]) -> dict[str, Any]:
    in_use = objects_in_use(roots, plain).items()
    return {name: value for name, value in in_use if is_generator(value) and not is_global_generator(value)}


def objects_in_use(roots: Mapping[str, Any], plain: Iterable[object]) -> dict[str, Any]:
    """By name, those that the roots hold and then those that their code names. `plain` need no search."""
    graph, scope, found = Graph(), DataScope(plain), dict[str, Any]()
    while roots:
        reached = {node.name: node.value for node in graph.add(roots, scope)}
        found |= reached
        named = dict(pair for value in reached.values() for pair in _named_by(value))
        roots = {name: value for name, value in named.items() if name not in graph.top.value and not _is_data(value)}
    return found


def named_generators(roots: Mapping[str, Any], closed: Iterable[object] = ()) -> dict[str, Any]:
    """A further root for those that only the code names, if there are any."""
    in_use = generators_in_use(roots, closed).items()
    named = {name: generator for name, generator in in_use if name.partition("/")[0] not in roots}
    return {"globals": named} if named else {}


def _is_data(value: Any) -> bool:
    return is_leaf(value) or (type(value) in (list, tuple, dict, set) and len(value) >= LONG)


def _named_by(value: Any) -> Iterator[tuple[str, Any]]:
    """The globals that a function of the user's mentions, or any method of a class of theirs."""
    cls = type(value)
    if cls in (MethodType, staticmethod, classmethod):
        yield from _named_by(value.__func__)
    elif cls is property:
        yield from _named_by(value.fget)
    elif issubclass(cls, type) and is_users(value):
        members = (member for base in value.__mro__ if is_users(base) for member in vars(base).values())
        yield from (pair for member in members if not isinstance(member, type) for pair in _named_by(member))
    elif cls is FunctionType:
        yield from _named_by(vars(value).get("__wrapped__"))
        if is_users(value.__code__):
            yield from _globals_of(value)


def _globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Also through the user's other modules, as in `utils.rng`, and those that the function itself imports."""
    of_globals, of_attributes = _names_in(function.__code__)
    imported = filter(is_users, filter(None, map(sys.modules.get, _imports_in(function.__code__))))
    searches = [(function.__globals__, of_globals), *((vars(module), of_attributes) for module in imported)]
    for namespace, names in searches:
        module = str(namespace.get("__name__")).replace("__mp_main__", "__main__")
        for name in filter(namespace.__contains__, names):
            if type(value := namespace[name]) is not ModuleType:
                yield f"{module}.{name}", value
            elif is_users(value) and not any(vars(value) is searched for searched, _ in searches):
                searches.append((vars(value), of_attributes))


@lru_cache(maxsize=4096)
def _imports_in(code: CodeType) -> list[str]:
    steps = (step for inner in nested_codes(code) for step in dis.get_instructions(inner))
    return [step.argval for step in steps if step.opname == "IMPORT_NAME"]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """Those that it loads as globals, and all."""
    codes = nested_codes(code)
    loads = (step.argval for inner in codes for step in dis.get_instructions(inner) if step.opname == "LOAD_GLOBAL")
    return list(loads), [name for inner in codes for name in inner.co_names]
