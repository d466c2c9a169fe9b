"""The memory of NumPy's global Mersenne Twister, which `get_state` and `set_state` copy word by word."""

from __future__ import annotations

import ctypes
from array import array
from functools import lru_cache

import numpy as np

WORDS = 624


@lru_cache(maxsize=1)
def numpy_memory(bits: np.random.BitGenerator) -> ctypes.Array[ctypes.c_char] | None:
    """The words and the position. None for another kind of bit generator, or if they do not lie as expected."""
    if type(bits) is not np.random.MT19937:
        return None
    state = bits.state["state"]
    expected = array("I", [*state["key"], state["pos"]]).tobytes()
    memory = (ctypes.c_char * len(expected)).from_address(bits.ctypes.state_address)
    return memory if memory.raw == expected else None
