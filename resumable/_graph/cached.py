"""An `lru_cache` of the user's. It fills again as it was, unless its function draws or its results move on."""

from __future__ import annotations

import gc
from typing import Any

from xxhash import xxh3_64_hexdigest

from .._generators import draws_unseeded
from . import contents
from .forms import GENERATOR, ITERATOR, form_of, progress_of
from .walk import Graph, new_objects

_MOST_RESULTS = 16  # That are looked into. They are all of one kind.


def cache_digest(cached: Any, graph: Graph) -> str:
    """Of what a new process would not get again, apart from the graph's objects. Empty if that cannot be told."""
    inside = new_objects(results_of(cached)[:_MOST_RESULTS], graph).values()
    places = [contents.digest(it, GENERATOR) for it in inside if form_of(it) is GENERATOR]
    progress = [progress_of(it) for it in inside if form_of(it) is ITERATOR]
    draws = cached.cache_info().misses if draws_unseeded(cached.__wrapped__.__code__.co_names) else 0
    return "" if None in progress else xxh3_64_hexdigest(ascii([draws, places, progress]).encode())


def results_of(cached: Any) -> list[Any]:
    """Only the garbage collector shows them: after the class come a table, or else each key, result and link."""
    parts, info = gc.get_referents(cached)[1:], cached.cache_info()
    return list(parts[0].values()) if info.maxsize is None else parts[1 : 3 * info.currsize : 3]
