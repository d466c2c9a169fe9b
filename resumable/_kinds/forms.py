"""Checking that the settings in another tool's file are of the sort that the live object computes with."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from .._format.lazy import LazyTensor
from .._report import brief


def odd_form(saved: Mapping[Any, object], live: Mapping[str, object]) -> str | None:
    """The first setting that is made of numbers here and is something else in the checkpoint, in words."""
    for key, value in saved.items():
        if key in live and not _fits(value, live[key]):
            return f"its saved {key} has an unexpected form: {brief(value)}, where {brief(live[key])} is here"
    return None


def _fits(saved: object, live: object) -> bool:
    if isinstance(live, (list, tuple)) and live and all(map(_is_number, live)):
        return isinstance(saved, (list, tuple)) and all(map(_is_number, saved))
    optional = isinstance(live, bool) or (saved is None and not live)
    return _is_number(saved) or not _is_number(live) or optional


def _is_number(value: object) -> bool:
    if isinstance(value, (Tensor, LazyTensor, np.ndarray)):
        return all(size == 1 for size in value.shape)
    return isinstance(value, Real)
