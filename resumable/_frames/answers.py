"""What a library's function will give, where a forecast can tell that without changing anything."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.distributed as dist

from .._compat.modules import is_module
from .conditions import is_plain
from .deeds import Arguments
from .found import UNKNOWN, Found, Maybe

_PURE = (int, float, bool, str, min, max, abs)
_ABOUT_THE_PROCESS = (torch.cuda.is_available, dist.is_available, getattr(dist, "is_initialized", None))
_FINDING_A_FILE = (os.path.exists, os.path.isfile, Path.exists, Path.is_file)
_AROUND_A_MODEL = ("DataParallel", "DistributedDataParallel", "compile")
_LOADER = re.compile(r"(data|resumable|_)loader$", re.IGNORECASE)


def answer_of(function: Any, values: Sequence[Any]) -> Any:
    """A file that is not there may yet be made."""
    with suppress(TypeError, ValueError, ArithmeticError, OSError):
        if function is len and [*map(type, values)] in ([list], [tuple], [dict], [deque], [str]):
            return len(values[0])
        if any(function is it for it in (*_PURE, *_ABOUT_THE_PROCESS)) and all(map(is_plain, values)):
            return function(*values)
        if any(function is it for it in _FINDING_A_FILE) and all(issubclass(type(it), str | Path) for it in values):
            return function(*values) or UNKNOWN
    return UNKNOWN


def builds_a_loader(name: str, arguments: Arguments) -> bool:
    """One that draws from torch's global generator, as `DataLoader` or `create_loader` does."""
    return _LOADER.search(name) is not None and "generator" not in arguments.named and name != "ResumableLoader"


def wrapped_by(callee: Found, name: str, given: Sequence[Maybe]) -> Maybe:
    """A wrapper is taken for what it wraps: a model, or the loader that a generator or `islice` reads."""
    models = tuple(it for maybe in given[:1] for it in maybe if is_module(it.value))
    if name in _AROUND_A_MODEL:
        return models
    if name == "deepcopy":  # It has such layers, and is no entry.
        return tuple(Found(torch.nn.Sequential(it.value)) for it in models)
    if callee.is_a(BuiltinFunctionType) and callee.value is not iter:
        return ()
    return tuple(it for maybe in given for it in maybe if _is_a_loader(it.value))


def _is_a_loader(value: object) -> bool:
    return any(_LOADER.search(cls.__name__) for cls in type(value).__mro__)
