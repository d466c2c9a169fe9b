"""Which live memory a value may be written into. Values often alias one another, as `best = losses[epoch]` does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from .._format.tree import identical
from .._graph.contents import has_memory, place_of, start_of


def _whole(value: Any) -> Any:
    while isinstance(value, np.ndarray) and isinstance(value.base, (np.ndarray, Tensor)):
        value = value.base
    return value


def storage_of(value: Any) -> Any:
    whole = _whole(value)
    if has_memory(whole) and whole.data_ptr():
        return whole.device, whole.untyped_storage().data_ptr()
    return start_of(whole) or id(whole)


def offset_of_part(value: Any) -> int | None:
    """For a view of only part of a tensor or an array, the byte at which it starts."""
    whole, start = _whole(value), start_of(value)
    if start is None or (whole.untyped_storage().nbytes() if has_memory(whole) else whole.nbytes) <= value.nbytes:
        return None
    return start[1] - storage_of(value)[1]


class Aliases:
    def __init__(self, owned: Callable[[], Iterable[object]], weights: Iterable[tuple[Tensor, object]]) -> None:
        """`owned` gives the objects that belong to weights, histories and config, whether or not they are loaded."""
        self._owned, self._weights = owned, weights

    @cached_property
    def _off_limits(self) -> set[object]:
        return set(map(storage_of, self._owned()))

    @cached_property
    def _reserved(self) -> dict[object, Callable[[Any], bool]]:
        return {place_of(live): partial(identical, saved) for live, saved in self._weights}

    def reserve(self, live: object, fits: Callable[[Any], bool]) -> None:
        """`fits` says whether another saved value is the same as what `live` is to get."""
        self._reserved[place_of(live)] = fits

    def try_reserve(self, live: object, saved: object) -> bool:
        """Whether `saved` may be written into `live`, which only an identical value may then be."""
        if fits := self._reserved.get(place_of(live)):
            return fits(saved)
        if storage_of(live) in self._off_limits:
            return False
        self.reserve(live, partial(identical, saved))
        return True
