"""Private random numbers for code that draws from the global generators or from its own."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from .._format.tree import leaves
from .._generators import global_states, preserved, seed, set_global_states


def mix(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process."""
    return xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


def seed_all(value: int, own: Sequence[Any] = ()) -> None:
    """Seed the global generators and these, each differently: Mersenne Twisters with one seed would draw alike."""
    torch.default_generator.manual_seed(mix(value, 0))
    random.seed(mix(value, 1))
    np.random.seed(mix(value, 2) % 2**32)
    for index, generator in enumerate(own, 3):
        if generator is not None:
            seed(generator, mix(value, index))


def origin_of(initial_seed: int, states: Iterable[Any]) -> int:
    """A hash of torch's seed and of the states with which some generators were built."""
    numbers = (leaf for _, leaf in leaves(list(states)))
    plain = (leaf.tolist() if isinstance(leaf, (torch.Tensor, np.ndarray)) else leaf for leaf in numbers)
    return mix(initial_seed, *map(repr, plain))


def draw_seed(generator: torch.Generator | None = None) -> int:
    """As a DataLoader draws one for its workers."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class Draws:
    """One continuous sequence of the global generators, which code can enter and leave many times."""

    def __init__(self, value: int) -> None:
        with preserved():
            seed_all(value)
            self._states = global_states()

    @contextmanager
    def active(self) -> Iterator[None]:
        with preserved():
            set_global_states(self._states)
            try:
                yield
            finally:
                self._states = global_states()
