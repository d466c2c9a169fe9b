"""The memory of NumPy's and Python's global Mersenne Twisters, whose own getters and setters go word by word."""

from __future__ import annotations

import ctypes
import random
import sys
from array import array
from functools import lru_cache

import numpy as np

from . import Private

WORDS = 624
PYTHON_TWISTER = Private("random", "_inst")


@lru_cache(maxsize=1)
def numpy_memory(bits: np.random.BitGenerator) -> ctypes.Array[ctypes.c_char] | None:
    """The words and the position. None for another kind of bit generator, or if they do not lie as expected."""
    if type(bits) is not np.random.MT19937:
        return None
    state = bits.state["state"]
    expected = array("I", [*state["key"], state["pos"]]).tobytes()
    memory = (ctypes.c_char * len(expected)).from_address(bits.ctypes.state_address)
    return memory if memory.raw == expected else None


@lru_cache(maxsize=1)
def python_memory(generator: random.Random) -> ctypes.Array[ctypes.c_char] | None:
    """The position and the words, without the spare normal number. None if they do not lie as expected."""
    if type(generator) is not random.Random or sys.implementation.name != "cpython":
        return None
    *words, position = generator.getstate()[1]
    expected = array("I", [position, *words]).tobytes()
    start = ctypes.string_at(id(generator), random.Random.__basicsize__).find(expected)
    return None if start < 0 else (ctypes.c_char * len(expected)).from_address(id(generator) + start)
