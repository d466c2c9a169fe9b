"""The generators and models that a dataset's code reaches through the globals of the user's modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from .._frames import Process
from .._frames.named import globals_named_by
from .._frames.variables import functions_of
from .._generators import is_generator, is_global_generator
from .._graph import is_leaf, is_users
from .._graph.long import LONG
from .._graph.walk import Graph
from .scope import DataScope


def generators_in_use(roots: Mapping[str, Any], plain: Iterable[object]) -> dict[str, Any]:
    in_use = objects_in_use(roots, plain).items()
    return {name: value for name, value in in_use if is_generator(value) and not is_global_generator(value)}


def generators_of_packages(roots: Mapping[str, Any], plain: Iterable[object]) -> dict[str, Any]:
    """Those among the globals of the installed packages that the roots use."""
    objects = list(objects_in_use(roots, plain).values())
    code = ((it.__code__, it.__globals__) for it in functions_of(objects) if is_users(it.__code__))
    found = Process(code, objects, looks_inside=False).variables()
    return {name: variable.value for name, variable in found.items() if is_generator(variable.value)}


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
            yield from ((named.name, named.value) for named in globals_named_by(value))
