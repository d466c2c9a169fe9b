"""An `lru_cache` of the user's. It fills again as it was, unless its function draws or its results change."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Collection
from types import CodeType, ModuleType
from typing import Any

from torch import Tensor, nn
from xxhash import xxh3_64_hexdigest

from .._code.aliases import edits_of
from .._code.functions import changing_methods, codes_of
from .._code.interpreter import caller, nested_codes, stack
from .._compat.modules import write_count
from .._generators import draws_unseeded
from . import contents
from .classes import is_standard, is_users, users_classes
from .differences import is_number
from .forms import CONTENTS, GENERATOR, ITERATOR, form_of, is_leaf, progress_of
from .holders import Holder
from .walk import Graph, Node, new_objects

_MOST_RESULTS = 16  # That are looked into. They are all of one kind.
# By cache, its results' objects as the last look found them, each with its digest. None once one has changed.
_last_seen: weakref.WeakKeyDictionary[Any, dict[int, tuple[object, str | None]] | None] = weakref.WeakKeyDictionary()


def cache_digest(node: Node, graph: Graph) -> str:
    """Of what a new process would not get again, apart from the graph's objects. Empty if that cannot be told."""
    cached = node.value
    inside = [it for it in new_objects(results_of(cached)[:_MOST_RESULTS], graph).values() if not is_leaf(it)]
    is_edited = bool(inside) and (_has_changed(cached, inside) or _may_be_edited(node, inside))
    moving = [_digest(it) for it in inside if is_edited or form_of(it) in (GENERATOR, ITERATOR)]
    names = cached.__wrapped__.__code__.co_names
    draws_weights = "from_pretrained" not in names and any(issubclass(type(it), nn.Parameter) for it in inside)
    draws = cached.cache_info().misses if draws_weights or draws_unseeded(names) else 0
    return "" if None in moving else xxh3_64_hexdigest(ascii([draws, moving]).encode())


def _has_changed(cached: Any, inside: Collection[object]) -> bool:
    """Since an earlier look. An object of a library's is not judged so, since it may keep a cache of its own."""
    if (before := _last_seen.get(cached, {})) is None or not all(map(_is_plain_data, inside)):
        return before is None
    now = {id(it): (it, _digest(it)) for it in inside}
    has_changed = any(before[key][1] != now[key][1] for key in before.keys() & now.keys())
    _last_seen[cached] = None if has_changed else now
    return has_changed


def _is_plain_data(value: object) -> bool:
    form, cls = form_of(value), type(value)
    return form in CONTENTS or (isinstance(form, Holder) and form.is_data and (is_standard(cls) or is_users(cls)))


def _may_be_edited(node: Node, inside: Collection[object]) -> bool:
    """A result may be changed before the first look, which only the code shows."""
    if all(type(it) is tuple or _is_an_unwritten_tensor(it) for it in inside):
        return False
    names = node.value.__wrapped__.__name__, node.name.replace("/", ".").rpartition(".")[2]
    methods = tuple(changing_methods({cls for it in inside for cls in users_classes(it)}))
    return "__call__" in methods or _edits_a_result(frozenset(_users_code()), names, methods)


def _is_an_unwritten_tensor(value: object) -> bool:
    return type(value) is Tensor and not value.is_inference() and not write_count(value)


@functools.lru_cache(maxsize=64)
def _edits_a_result(codes: frozenset[CodeType], functions: tuple[str, ...], methods: tuple[str, ...]) -> bool:
    return any(edits_of(codes, functions, methods=methods))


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
