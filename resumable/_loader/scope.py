"""Where the walk stops when it starts from a loader's dataset, samplers or collator, and what it finds there."""

from __future__ import annotations

import ctypes
import functools
import inspect
import mmap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .._compat.loaders import is_hub_stream
from .._compat.modules import is_module
from .._format.tree import is_flat, leaves
from .._generators import is_generator, is_global_generator
from .._graph import Claims, describe, is_clock, reach
from .._graph.classes import Accessors, accessors_of

_TRAINER_PACKAGES = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers")
_TRAINERS = ("Accelerator", "Fabric", "Trainer")


class DataScope(Claims):
    """Closed are the things that train, which data may refer to, and what is not the loader's to look into.

    Args:
        closed: More objects to close.
        also: Says which others to close.
    """

    def __init__(self, closed: Iterable[object] = (), also: Callable[[Any], bool] = lambda value: False) -> None:
        super().__init__(closed)
        self._also = also

    def close_registered(self) -> None:
        """Also close the objects that `accessors_for` gives the functions of `resumable.register`."""
        also = self._also
        self._also = lambda value: also(value) or (accessors_of(type(value)) is not None and not _is_iterable(value))

    def is_left(self, value: object) -> bool:
        return _trains(value) or super().is_left(value)

    def is_closed(self, value: object) -> bool:
        if is_module(value) and next(value.parameters(), None) is not None:
            return True
        is_file = isinstance(value, np.ndarray) and isinstance(_memory_of(value), mmap.mmap)
        return is_file or _trains(value) or is_hub_stream(value) or super().is_closed(value) or self._also(value)


def _trains(value: Any) -> bool:
    return _is_training_class(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_training_class(cls: type) -> bool:
    frameworks = (base for base in cls.__mro__ if str(base.__module__).partition(".")[0] in _TRAINER_PACKAGES)
    return issubclass(cls, torch.optim.Optimizer) or any(base.__name__ in _TRAINERS for base in frameworks)


def _memory_of(array: Any) -> object:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array


def is_shared(value: object) -> bool:
    """Whether a worker's copy of this has the same memory as the original."""
    memory = _memory_of(value)
    if isinstance(memory, torch.Tensor):
        return memory.is_cpu and memory.layout == torch.strided and memory.is_shared()
    return isinstance(memory, (memoryview, ctypes.Array)) or type(memory).__module__ == "multiprocessing.sharedctypes"


def held(roots: Mapping[str, Any], wanted: Callable[[Any], bool], scope: Claims | None = None) -> dict[str, Any]:
    """By name and nearest first, the wanted objects among all that the roots reach."""
    return {name: value for name, value in reach(roots, claims=scope or DataScope()) if wanted(value)}


def held_generators(roots: Mapping[str, Any], scope: Claims | None = None) -> dict[str, Any]:
    return held(roots, lambda value: is_generator(value) and not is_global_generator(value), scope)


def digests(roots: Mapping[str, Any], scope: Claims, ignore: Iterable[str] = ()) -> dict[str, str]:
    """By name, of all that the roots reach, apart from clocks."""
    found = describe(roots, ignore, scope).items()
    return {name: description.digest for name, description in found if not is_clock(name, description.value)}


def differing(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def has_state(value: object) -> bool:
    """False too for a `state_dict` with arguments, which only the object's own loader can supply."""
    if not (hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")):
        return False
    try:
        inspect.signature(value.state_dict).bind()  # type: ignore[attr-defined]
    except TypeError:
        return False
    except ValueError:  # Written in C, without a signature.
        pass
    return True


def accessors_for(value: Any) -> Accessors | None:
    """How an object saves itself, if it does. An iterable's state is a position, which prefetching has moved on."""
    if _is_iterable(value) or isinstance(value, torch.nn.Module) or _trains(value):
        return None
    by_methods = Accessors(type(value).state_dict, type(value).load_state_dict) if has_state(value) else None
    return accessors_of(type(value)) or by_methods


def _is_iterable(value: object) -> bool:
    return hasattr(type(value), "__iter__")


def is_plain(state: Any) -> bool:
    """Whether an object's own state is data that a checkpoint can hold."""
    for _, leaf in leaves(state):
        is_array = (type(leaf) is np.ndarray or isinstance(leaf, np.generic)) and not leaf.dtype.hasobject
        is_tensor = type(leaf) is torch.Tensor and leaf.layout == torch.strided
        if not (is_array or is_tensor or is_flat(leaf if type(leaf) is set else [leaf])):
            return False
    return True
