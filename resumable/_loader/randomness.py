"""Private random streams for code that draws from the global generators or from its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import MethodType, ModuleType
from typing import Any

import torch
from torch.utils.data import Dataset
from xxhash import xxh3_64_intdigest

from .._generators import get_state, global_generators, is_generator, preserved, seed, set_state

_SEARCHED_ITEMS = 256  # Of one list or dict: enough for transforms, not for samples. Datasets are not counted.
_SEARCHED_OBJECTS = 20_000


def mix(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process."""
    return xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


def seed_all(generators: Sequence[Any], value: int) -> None:
    """Give each generator a stream of its own: three Mersenne Twisters with one seed would draw alike."""
    for index, generator in enumerate(generators):
        seed(generator, mix(value, index))


class Stream:
    """One continuous sequence of the global generators, which code can enter and leave many times."""

    def __init__(self, value: int) -> None:
        with preserved():
            seed_all(global_generators(), value)
            self._states = [get_state(generator) for generator in global_generators()]

    @contextmanager
    def active(self) -> Iterator[None]:
        with preserved():
            for generator, state in zip(global_generators(), self._states, strict=True):
                set_state(generator, state)
            yield
            self._states = [get_state(generator) for generator in global_generators()]


def find_generators(*roots: object) -> list[Any]:
    """Generators that these objects hold, such as the `rng` of a transform of a dataset, nearest first."""
    found, queue, seen = [], deque(roots), set(map(id, roots))
    while queue and len(seen) < _SEARCHED_OBJECTS:
        value = queue.popleft()
        if is_generator(value):
            found.append(value)
            continue
        for item in _held_by(value):
            if id(item) not in seen and not isinstance(item, (int, float, str, bytes, type, ModuleType, torch.Tensor)):
                seen.add(id(item))
                queue.append(item)
    return found + [value for value in queue if is_generator(value)]


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__]
    plain = isinstance(value, (list, tuple)) and not isinstance(value, Dataset)  # Which would read its samples.
    items = value.values() if isinstance(value, dict) else value if plain else ()
    limit = None if isinstance(next(iter(items), None), Dataset) else _SEARCHED_ITEMS
    return [*getattr(value, "__dict__", {}).values(), *islice(items, limit)]
