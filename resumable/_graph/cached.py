"""An `lru_cache` of the user's. It fills again as it was, unless its function draws or its results change."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from types import CodeType, ModuleType
from typing import Any

from xxhash import xxh3_64_hexdigest

from .._code.functions import changing_methods, codes_of
from .._code.interpreter import caller, nested_codes, stack
from .._code.writes import edits_a_result
from .._generators import draws_unseeded
from . import contents
from .classes import is_users, users_classes
from .differences import is_number
from .forms import CONTENTS, GENERATOR, ITERATOR, form_of, is_leaf, progress_of
from .holders import Holder
from .walk import Graph, Node, new_objects

_MOST_RESULTS = 16  # That are looked into. They are all of one kind.


def cache_digest(node: Node, graph: Graph) -> str:
    """Of what a new process would not get again, apart from the graph's objects. Empty if that cannot be told."""
    cached = node.value
    inside = [it for it in new_objects(results_of(cached)[:_MOST_RESULTS], graph).values() if not is_leaf(it)]
    is_edited = bool(inside) and _is_edited(node, inside)
    moving = [_digest(it) for it in inside if is_edited or form_of(it) in (GENERATOR, ITERATOR)]
    draws = cached.cache_info().misses if draws_unseeded(cached.__wrapped__.__code__.co_names) else 0
    return "" if None in moving else xxh3_64_hexdigest(ascii([draws, moving]).encode())


def _is_edited(node: Node, inside: Iterable[object]) -> bool:
    names = {node.value.__wrapped__.__name__, node.name.replace("/", ".").rpartition(".")[2]}
    methods = tuple(changing_methods({cls for it in inside for cls in users_classes(it)}))
    return "__call__" in methods or any(
        edits_a_result(code, name, methods)
        for code in _users_code()
        for name in names.intersection((*code.co_names, *code.co_freevars, *code.co_cellvars, *code.co_varnames))
    )


def _users_code() -> set[CodeType]:
    running = [frame for frame in stack(caller()) if is_users(frame.f_code)]
    modules = (it for it in list(sys.modules.values()) if type(it) is ModuleType and is_users(it))
    namespaces = {id(it): it for it in (*(frame.f_globals for frame in running), *map(vars, modules))}
    outermost = [*(frame.f_code for frame in running), *(code for it in namespaces.values() for code in codes_of(it))]
    return {inner for code in outermost for inner in nested_codes(code)}


def _digest(value: Any) -> str | None:
    """Of a holder only its size and numbers, since a text may be a secret."""
    form = form_of(value)
    if isinstance(form, Holder):
        fields, items = form.read(value)
        return ascii([it if is_number(it) else None for it in (*fields.values(), *items)])
    if form in CONTENTS:
        return contents.digest(value, form)
    return progress_of(value) if form is ITERATOR else form.description


def results_of(cached: Any) -> list[Any]:
    """Only the garbage collector shows them: after the class come a table, or else each key, result and link."""
    parts, info = gc.get_referents(cached)[1:], cached.cache_info()
    return list(parts[0].values()) if info.maxsize is None else parts[1 : 3 * info.currsize : 3]
