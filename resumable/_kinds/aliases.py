"""Which live memory a value may be written into. Values often alias one another, as `best = losses[epoch]` does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._format.tensors import is_sharded
from .._format.tree import identical


def has_memory(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and not is_sharded(value) and value.layout == torch.strided


def place_of(value: Any) -> object:
    """Equal for two objects whose content is the same memory."""
    return (*start, value.nbytes) if (start := _start(value)) else id(value)


def _start(value: Any) -> tuple[torch.device, int] | None:
    if isinstance(value, np.ndarray) and value.size:
        return torch.device("cpu"), value.ctypes.data
    return (value.device, value.data_ptr()) if has_memory(value) and value.data_ptr() else None


def _whole(value: Any) -> Any:
    while isinstance(value, np.ndarray) and isinstance(value.base, (np.ndarray, Tensor)):
        value = value.base
    return value


def _storage_of(value: Any) -> Any:
    whole = _whole(value)
    if has_memory(whole) and whole.data_ptr():
        return whole.device, whole.untyped_storage().data_ptr()
    return _start(whole) or id(whole)


def offset_of_part(value: Any) -> int | None:
    """For a view of only part of a tensor or an array, the byte at which it starts."""
    whole, start = _whole(value), _start(value)
    if start is None or (whole.untyped_storage().nbytes() if has_memory(whole) else whole.nbytes) <= value.nbytes:
        return None
    return start[1] - _storage_of(value)[1]


class Claims:
    def __init__(self, owned: Callable[[], Iterable[Any]]) -> None:
        """`owned` gives the objects that belong to weights, histories and config, whether or not they are loaded."""
        self._owned = owned
        self._saved: dict[object, Callable[[Any], bool]] = {}

    @cached_property
    def _off_limits(self) -> set[object]:
        return set(map(_storage_of, self._owned()))

    def record(self, live: Any, fits: Callable[[Any], bool]) -> None:
        """`fits` says whether another saved value is the same as what `live` is to get."""
        self._saved[place_of(live)] = fits

    def take(self, live: Any, saved: Any) -> bool:
        """Whether `saved` may be written into `live`, which only an identical value may then be."""
        place = place_of(live)
        if place in self._saved:
            return self._saved[place](saved)
        if _storage_of(live) in self._off_limits:
            return False
        self.record(live, partial(identical, saved))
        return True
