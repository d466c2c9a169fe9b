"""The random generators of torch, Python and NumPy behind one interface. A module stands for its global generator."""

from __future__ import annotations

import copy
import random
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# The names of the functions that draw, and of those that seed a generator or make a seeded one.
DRAWING = re.compile(r"rand(om|n|int|perm|range)?(_like)?|(normal|uniform|bernoulli)_?|multinomial|choices?|shuffle")
SEEDING = re.compile(r"seed|^(default_rng|Random|RandomState|Generator)$")


def draws_unseeded(names: Collection[str]) -> bool:
    """Of some code, by the names in it."""
    return any(map(DRAWING.fullmatch, names)) and not any(map(SEEDING.search, names))


def global_generators() -> tuple[Any, ...]:
    """Those of the CPU. A function, since NumPy imports its random module on first use, and slowly."""
    return torch.default_generator, random, np.random


def is_generator(value: object) -> bool:
    return is_generator_class(type(value)) and not isinstance(value, np.random.SeedSequence)


def is_generator_class(cls: type) -> bool:
    """A seed sequence counts too: it draws nothing, but remembers how many children it has spawned."""
    numpy = (np.random.RandomState, np.random.Generator, np.random.BitGenerator, np.random.SeedSequence)
    return issubclass(cls, (torch.Generator, random.Random, *numpy)) and not issubclass(cls, random.SystemRandom)


def is_global_generator(value: object) -> bool:
    shared = (torch.default_generator, random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
    return any(value is generator for generator in (*shared, *torch.cuda.default_generators))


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
        generator.set_state(_for_numpy(state))
    else:
        _bits(generator).state = state


def is_same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(is_same_state(a[key], b[key]) for key in a)
    if isinstance(a, (torch.Tensor, np.ndarray)):
        return bool(np.array_equal(a, b))
    return bool(a == b)


def _for_numpy(state: Any) -> Any:
    """NumPy reads a Mersenne Twister's key item by item, which is far quicker from a list than from an array."""
    if isinstance(state, list):
        return tuple(state)
    inner = state.get("state") if type(state) is dict else None
    if type(inner) is not dict or type(inner.get("key")) is not np.ndarray:
        return state
    return state | {"state": inner | {"key": inner["key"].tolist()}}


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


def get_whole_state(generator: Any) -> dict[str, Any]:
    """The position of a generator, and what its `spawn` goes by."""
    if isinstance(generator, np.random.SeedSequence):
        return {"spawning": dict(generator.state)}
    return {"state": get_state(generator), "spawning": get_spawning(generator)}


def set_whole_state(generator: Any, whole: dict[str, Any]) -> None:
    if isinstance(generator, np.random.SeedSequence):
        generator.__init__(**whole["spawning"])  # type: ignore[misc]
        return
    set_state(generator, whole["state"])
    if whole["spawning"] is not None and get_spawning(generator) is not None:
        set_spawning(generator, whole["spawning"])


def blank(generator: Any) -> Any:
    """A generator of the same kind on which to try a state."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device)
    if generator is np.random:
        return np.random.RandomState(type(np.random.get_bit_generator())(0))
    return random.Random(0) if family(generator) == "python" else copy.deepcopy(generator)


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def global_states() -> list[Any]:
    """Without the tests of `get_state` for the kind of generator, since a loader asks at every batch."""
    return [torch.default_generator.get_state(), random.getstate(), np.random.get_state(legacy=False)]


def set_global_states(states: Sequence[Any]) -> None:
    of_torch, of_python, of_numpy = states
    torch.default_generator.set_state(of_torch)
    random.setstate((of_python[0], tuple(of_python[1]), of_python[2]))
    np.random.set_state(_for_numpy(of_numpy))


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
