"""Streams of the `datasets` library, whose `state_dict` leaves out the samples in a shuffle buffer."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from .._compat.loaders import SHUFFLE_BUFFER, is_instance
from .._format.tree import leaves, map_children
from .holdings import holdings

POSITION = "examples_iterable"
_MODULE = "datasets.iterable_dataset"


def is_hub_stream(value: object) -> bool:
    return is_instance(value, _MODULE, "IterableDataset")


def has_shuffle_buffer(value: object) -> bool:
    """Whether this is such a stream, or holds one, on which `shuffle` has been called."""
    if _MODULE not in sys.modules:
        return False
    buffer = SHUFFLE_BUFFER(sys.modules[_MODULE])
    return any(isinstance(item, buffer) for item in holdings({"": value}).values())


def is_position(state: Mapping[str, Any]) -> bool:
    return state.keys() >= {"epoch", POSITION}


def has_begun(position: Mapping[str, Any]) -> bool:
    return any(isinstance(count, int) and count for _, count in leaves(position[POSITION]))


def with_unread_positions(state: Any, loaded: Any) -> Any:
    """A resumed loader's state, put right: until a stream is read, it gives its start and not the loaded position."""
    if not (isinstance(state, dict) and isinstance(loaded, dict)):
        return state
    if is_position(state):
        return state if has_begun(state) else loaded
    return map_children(state, lambda key, part: with_unread_positions(part, loaded.get(key)))


def epochs_in(state: Any) -> list[int]:
    """The epoch of each `datasets` stream whose position is in a loader's state."""
    if not isinstance(state, dict):
        return []
    return [state["epoch"]] if is_position(state) else [epoch for part in state.values() for epoch in epochs_in(part)]


def for_one_pass(state: Any, *, ended: bool) -> Any:
    """A loader's state, in which the position of each `datasets` stream can be read only once."""
    if not isinstance(state, dict):
        return state
    if is_position(state):
        return ReadOnce(state, taken=ended)  # A stream that has ended is not asked again in this pass.
    return map_children(state, lambda _, part: for_one_pass(part, ended=ended))


class ReadOnce(dict[str, Any]):
    """A position that is gone once it has been read. The stream would start from it in every later pass too."""

    def __init__(self, position: Mapping[str, Any], *, taken: bool) -> None:
        super().__init__(position)
        self.taken = taken

    def __bool__(self) -> bool:
        return not self.taken

    def __getitem__(self, key: str) -> Any:
        self.taken |= key == POSITION
        return super().__getitem__(key)
