"""The random generators of torch, Python and NumPy behind one interface. A module stands for its global generator."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def global_generators() -> tuple[Any, ...]:
    """Those of the CPU. A function, since NumPy imports its random module on first use, and slowly."""
    return torch.default_generator, random, np.random


def is_generator(value: object) -> bool:
    kinds = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def family(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return "torch"
    return "python" if hasattr(generator, "getstate") else "numpy"


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else _bits(generator).state


def set_state(generator: Any, state: Any) -> None:
    """Lists may stand for tuples, as they do in some tools' files."""
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif hasattr(generator, "set_state"):
        generator.set_state(tuple(state) if isinstance(state, list) else state)
    else:
        _bits(generator).state = state


def seed(generator: Any, value: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif hasattr(generator, "setstate"):
        generator.seed(value)
    elif hasattr(generator, "set_state"):
        generator.seed(value % 2**32)
    else:
        _bits(generator).state = type(_bits(generator))(value).state


def get_spawning(generator: Any) -> dict[str, Any] | None:
    """What a NumPy generator's `spawn` goes by, which its state leaves out. None for other generators."""
    sequence = getattr(_bits(generator), "seed_seq", None)
    return dict(sequence.state) if isinstance(sequence, np.random.SeedSequence) else None


def set_spawning(generator: Any, state: dict[str, Any]) -> None:
    """The fields of a seed sequence are read-only, so it is initialised again."""
    _bits(generator).seed_seq.__init__(**state)


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


@contextmanager
def preserved(generators: Sequence[Any] | None = None) -> Iterator[None]:
    """Whatever the block draws, these generators, or the global ones, are afterwards as they were."""
    states = [
        (generator, get_state(generator)) for generator in (global_generators() if generators is None else generators)
    ]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)
