"""The generators and models that a dataset's code reaches through the globals of the user's modules."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from .._code.functions import functions_of
from .._code.interpreter import nested_codes
from .._frames import Process
from .._frames.named import globals_named_by
from .._generators import draws_unseeded, is_generator, is_global_generator
from .._graph import is_leaf, is_users
from .._graph.long import LONG
from .._graph.walk import Graph
from .scope import DataScope

_READING = ("__getitem__", "__getitems__", "__iter__", "__next__")  # A package's own draw at once, or never.
_MAKING_A_SAMPLE = (*_READING, "__call__", "forward")


def generators_in_use(roots: Mapping[str, Any], plain: Iterable[object]) -> dict[str, Any]:
    return generators_among(objects_in_use(roots, plain))


def generators_among(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in objects.items() if is_generator(value) and not is_global_generator(value)}


def generators_of_packages(roots: Mapping[str, Any], plain: Iterable[object]) -> dict[str, Any]:
    """Those among the globals of the installed packages that the roots use."""
    objects = list(objects_in_use(roots, plain).values())
    code = ((it.__code__, it.__globals__) for it in functions_of(objects) if is_users(it.__code__))
    found = Process(code, objects, looks_inside=False).variables()
    return {name: variable.value for name, variable in found.items() if is_generator(variable.value)}


def may_draw(objects: Mapping[str, Any], roots: Collection[str]) -> bool:
    """Whether the code that makes a sample can draw without a seed. `objects` are those in use, from these roots.

    Only the user's code is followed into the functions that it names.
    """
    classes = (base for it in objects.values() for base in type(it).__mro__)
    functions = list(functions_of([*objects.values(), *dict.fromkeys(classes)]))
    held = functions_of(
        it for name, it in objects.items() if name.partition("/")[0] in roots and not isinstance(it, type)
    )
    running = [*held, *(it for it in functions if it.__name__ in _MAKING_A_SAMPLE)]
    for function in running:
        names = {name for code in nested_codes(function.__code__) for name in code.co_names}
        is_own = is_users(function.__code__)
        if draws_unseeded(names) and (is_own or function.__name__ not in _READING):
            return True
        running += (it for it in functions if is_own and it.__name__ in names and it not in running)
    return False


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
