"""Private random numbers for code that draws from the global generators or from its own."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from .._compat import twisters
from .._generators import seed

_ANY_KEY = [1] * twisters.WORDS


def mix(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process."""
    return xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


def seed_all(value: int, own: Sequence[Any] = ()) -> None:
    """Seed the global generators and these, each differently: Mersenne Twisters with one seed would draw alike."""
    torch.default_generator.manual_seed(mix(value, 0))
    random.seed(mix(value, 1))
    np.random.seed(mix(value, 2) % 2**32)
    for index, generator in enumerate(own, 3):
        seed(generator, mix(value, index))


class Globals:
    """The global generators as they are now, to be put back within this process. Quick enough for every batch."""

    def __init__(self) -> None:
        self._torch, self._python, self._numpy = torch.default_generator.get_state(), _PythonState(), _NumpyState()

    def restore(self) -> None:
        torch.default_generator.set_state(self._torch)
        self._python.restore()
        self._numpy.restore()


class _PythonState:
    def __init__(self) -> None:
        self._generator = twisters.PYTHON_TWISTER(random)
        self._memory = twisters.python_memory(self._generator)
        self._state: Any = random.getstate() if self._memory is None else (self._memory.raw, self._generator.gauss_next)

    def restore(self) -> None:
        if self._memory is None:
            random.setstate(self._state)
        else:
            self._memory.raw, self._generator.gauss_next = self._state


class _NumpyState:
    def __init__(self) -> None:
        self._bits = np.random.mtrand.get_bit_generator()
        self._memory = twisters.numpy_memory(self._bits)
        if self._memory is None:
            self._state: Any = np.random.get_state(legacy=False)
            return
        # NumPy makes normal numbers in pairs, and keeps the spare one outside that memory. If it has one, it gives
        # it without touching the memory.
        self._words = self._memory.raw
        normal = np.random.standard_normal()
        has_spare = self._memory.raw == self._words
        self._state = ("MT19937", _ANY_KEY, 0, has_spare, normal if has_spare else 0.0)
        self.restore()

    def restore(self) -> None:
        np.random.mtrand.set_bit_generator(self._bits)
        np.random.set_state(self._state)
        if self._memory is not None:
            self._memory.raw = self._words


class Draws:
    """One continuous sequence of the global generators, which code can enter and leave many times."""

    def __init__(self, value: int) -> None:
        outside = Globals()
        seed_all(value)
        self._inside = Globals()
        outside.restore()

    @contextmanager
    def active(self) -> Iterator[None]:
        outside = Globals()
        self._inside.restore()
        try:
            yield
        finally:
            self._inside = Globals()
            outside.restore()
