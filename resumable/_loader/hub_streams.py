"""Streams of the `datasets` library, whose `state_dict` leaves out the samples in a shuffle buffer."""

from __future__ import annotations

import sys

from .._compat.loaders import SHUFFLE_BUFFER, is_instance
from .holdings import holdings

_MODULE = "datasets.iterable_dataset"


def is_hub_stream(value: object) -> bool:
    return is_instance(value, _MODULE, "IterableDataset")


def has_shuffle_buffer(value: object) -> bool:
    """Whether this is such a stream, or holds one, on which `shuffle` has been called."""
    if _MODULE not in sys.modules:
        return False
    buffer = SHUFFLE_BUFFER(sys.modules[_MODULE])
    return any(isinstance(item, buffer) for item in holdings({"": value}).values())
