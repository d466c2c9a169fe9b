"""Checking that the settings in another tool's file are of the sort that the live object computes with."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from .._format.lazy import LazyTensor
from .._report import brief


def unexpected_form(what: str) -> str:
    return f"what was saved for it has an unexpected form ({what})"


def odd_form(saved: Mapping[Any, object], live: Mapping[str, object]) -> str | None:
    """The first setting that is made of numbers here and is something else in the checkpoint, in words."""
    for key, value in saved.items():
        if not isinstance(key, str):
            return unexpected_form(f"a setting is called {brief(key)}")
        if key in live and not _fits(value, live[key]):
            return unexpected_form(f"{key} is {brief(value)}, and {brief(live[key])} here")
    return None


def _fits(saved: object, live: object) -> bool:
    if isinstance(live, (list, tuple)) and live:
        numeric = all(map(_is_number, live))
        return isinstance(saved, (list, tuple)) and (not numeric or all(map(_is_number, saved)))
    unset_flag = saved is None and isinstance(live, bool)
    return _is_number(saved) or not _is_number(live) or unset_flag


def _is_number(value: object) -> bool:
    if isinstance(value, (Tensor, LazyTensor, np.ndarray)):
        return all(size == 1 for size in value.shape)
    return isinstance(value, (Real, np.bool_))
