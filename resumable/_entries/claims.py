"""Which live memory a value may be written into. Values often alias one another, as `best = losses[epoch]` does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._format.tensors import is_sharded


def has_memory(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and not is_sharded(value) and value.layout == torch.strided


def place_of(value: Any) -> object:
    """Equal for two objects whose content is the same memory."""
    if isinstance(value, np.ndarray) and value.size:
        return torch.device("cpu"), value.ctypes.data
    return (value.device, value.data_ptr()) if has_memory(value) and value.data_ptr() else id(value)


def _whole(value: Any) -> Any:
    while isinstance(value, np.ndarray) and isinstance(value.base, (np.ndarray, Tensor)):
        value = value.base
    return value


def _storage_of(value: Any) -> object:
    whole = _whole(value)
    return (
        (whole.device, whole.untyped_storage().data_ptr())
        if has_memory(whole) and whole.data_ptr()
        else place_of(whole)
    )


def is_part(value: Any) -> bool:
    """Whether this is a view of only part of a tensor or an array."""
    whole = _whole(value)
    if has_memory(whole):
        return whole.untyped_storage().nbytes() > value.nbytes
    return isinstance(whole, np.ndarray) and whole.nbytes > value.nbytes


class Claims:
    def __init__(self, owned: Callable[[], Iterable[Any]]) -> None:
        """`owned` gives the objects that belong to weights, histories and config, whether or not they are loaded."""
        self._owned = owned
        self._saved: dict[object, Any] = {}

    @cached_property
    def _off_limits(self) -> set[object]:
        return set(map(_storage_of, self._owned()))

    def record(self, live: Any, saved: Any) -> None:
        self._saved[place_of(live)] = saved

    def take(self, live: Any, saved: Any) -> bool:
        """Whether `saved` may be written into `live`, which no other saved value may then be."""
        place = place_of(live)
        if place not in self._saved and _storage_of(live) in self._off_limits:
            return False
        return self._saved.setdefault(place, saved) is saved
