"""The `with` and unwrapped `for` statements around an inner loop. What they hold is in no variable."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import _GeneratorContextManager
from itertools import compress
from types import FrameType
from typing import Any

from torch import Tensor

from .._code.flow import flow_of, instruction_of, place_of
from .._code.interpreter import get_locals
from .._graph import is_leaf, is_users, reach
from .passes import Pass
from .script import Script
from .sources import digest, is_unstarted, sample


def unwrapped_items(frames: Sequence[FrameType], passes: Sequence[Pass]) -> dict[str, str]:
    """By variable, digests of the names and indices that unwrapped loops have given since the pass further out."""
    items, wrapped = dict[str, str](), [loop for pass_ in passes for _, loop in pass_.loops]
    for frame in frames:
        place = place_of(frame)
        since = passes[-2].loop.head if frame is passes[-2].frame and passes[-2].loop else -1
        around = (loop for loop in flow_of(frame.f_code).loops.values() if loop.head > since and loop.spans(place))
        if names := [name for loop in around if loop not in wrapped for name in loop.targets]:
            values = get_locals(frame)
            items |= {name: digest(sample(values[name])) for name in names if _is_label(values.get(name))}
    return items


def _is_label(value: Any) -> bool:
    is_index = type(value) is Tensor and value.ndim == 0 and not value.is_floating_point()
    return value is not None and (is_index or is_leaf(value))


def keeps_tensors_aside(frames: Sequence[FrameType], script: Script) -> bool:
    """Whether an open `with` holds tensors that no variable reaches, as one that swaps in averaged weights does."""
    if not any(instruction_of(frame).handlers for frame in frames):
        return False
    held = _tensors({str(number): values for number, values in enumerate(_managers())}, script)
    return bool(held and held - _tensors(script.values(), script))


def _managers() -> Iterator[Mapping[str, Any]]:
    """The variables or attributes of context managers. Only the garbage collector sees what a `with` holds."""
    objects = gc.get_objects()
    types = {id(cls): cls for cls in map(type, objects)}
    own = {key for key, cls in types.items() if any("__exit__" in vars(base) for base in cls.__mro__) and is_users(cls)}
    wanted = {id(_GeneratorContextManager), *own}
    for manager in compress(objects, map(wanted.__contains__, map(id, map(type, objects)))):
        if type(manager) is not _GeneratorContextManager:
            yield getattr(manager, "__dict__", {})
        elif (frame := getattr(manager.gen, "gi_frame", None)) is not None and not is_unstarted(manager.gen):
            yield get_locals(frame)


def _tensors(roots: Mapping[str, Any], script: Script) -> set[int]:
    """The ids of those that the loop has made."""
    tensors = (value for _, value in reach(roots) if issubclass(type(value), Tensor))
    return {id(tensor) for tensor in tensors if tensor.is_floating_point() and not script.is_known(tensor)}
