"""The series of numbers in a checkpoint."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._foreign.recognize import STEP_NAMES
from ..._format.lazy import LazyTensor
from ..._format.tree import children
from ..weights.parts import Part
from .text import as_number

_MAX_COLUMNS = 12
_MAX_BYTES = 64 << 20  # A larger tensor is data rather than a history, and would make `inspect` slow.
_SETTINGS = re.compile(r"conf|cfg|arg|param|opt|rng|random", re.IGNORECASE)


@dataclass
class Series:
    name: str
    part: str
    values: np.ndarray[Any, Any]
    length: int  # As saved. An array that was sized for the whole run has more than `values`.
    steps: np.ndarray[Any, Any] | None = None


def progress_of(found: list[Part]) -> dict[str, Any]:
    """The saved `epoch` and `step`, where there are any."""
    values = {part.name: part.value for part in found}
    spellings = {"epoch": ("epoch",), "step": STEP_NAMES}
    keys = {name: next((key for key in keys if key in values), None) for name, keys in spellings.items()}
    return {name: as_number(values[key]) for name, key in keys.items() if key is not None}


def histories(
    found: list[Part], *, everything: bool, steps: Mapping[str, Sequence[int | None]] | None = None
) -> list[Series]:
    """Those registered as histories and, since other tools mark none, any list or vector of floats.

    `steps` holds the step of each record, by history.
    """
    progress = progress_of(found)
    reached = sorted(n for n in progress.values() if type(n) is int and n > 0)
    series = []
    for part in found:
        if part.kind == "history":
            candidates = [(part.name.removeprefix("metrics/"), part.value)]
        elif _may_hold_histories(part):
            candidates = list(_unmarked(part.name, part.value))
        else:
            continue
        for name, records in candidates:
            for one in _series(name, part.name, records):
                # Past the saved epoch or step, an array still holds whatever it was made with.
                ends = [n for n in reached if n <= one.length]
                if ends and not everything and isinstance(records, (LazyTensor, np.ndarray)):
                    one.values = one.values[: ends[-1]]
                logged = (steps or {}).get(name, ()) if part.kind == "history" else ()
                if len(logged) == len(one.values) and None not in logged:
                    one.steps = np.array(logged)
                series.append(one)
    return series


def _may_hold_histories(part: Part) -> bool:
    """Inside an object, a vector is far more likely a weight than a history."""
    is_plain_data = part.kind == "value" or (part.kind == "attribute" and isinstance(part.value, list))
    return is_plain_data and not _SETTINGS.search(part.name)


def _unmarked(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _looks_like_history(value):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _unmarked(f"{name}/{key}", item)


def _looks_like_history(value: Any) -> bool:
    if isinstance(value, LazyTensor):
        return len(value.shape) == 1 and value.shape[0] > 1 and value.dtype.is_floating_point
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and len(value) > 1 and value.dtype.kind == "f"
    return type(value) is list and any(isinstance(as_number(item), (float, dict)) for item in value[:4])


def _series(name: str, part: str, records: Any) -> Iterator[Series]:
    if isinstance(records, (LazyTensor, np.ndarray)):
        array = _floats(records)
        if array is not None and array.ndim and array.size and array.size // len(array) <= _MAX_COLUMNS:
            columns = array.reshape(len(array), -1).T
            for index, column in enumerate(columns):
                yield Series(name if len(columns) == 1 else f"{name}[{index}]", part, column, len(column))
        return
    rows = [item for _, item in children(records) or ()]
    columns_by_key: dict[Any, list[tuple[Any, float]]] = {}
    for row in rows:
        step = _number(row.get("step")) if isinstance(row, dict) else None
        for key, item in children(row) or [(None, row)]:
            if key != "step" and (number := _number(item)) is not None:
                columns_by_key.setdefault(key, []).append((step, number))
    if len(columns_by_key) > 1:
        columns_by_key.pop("epoch", None)
    for key, pairs in list(columns_by_key.items())[: 4 * _MAX_COLUMNS]:
        steps, values = zip(*pairs, strict=True)
        label = name if key is None else f"{name}[{key}]" if isinstance(key, int) else f"{name}/{key}"
        yield Series(label, part, np.array(values), len(values), None if None in steps else np.array(steps))


def _floats(records: Any) -> np.ndarray[Any, Any] | None:
    if records.nbytes > _MAX_BYTES:
        return None
    if isinstance(records, np.ndarray):
        return records.astype(np.float64) if records.dtype.kind in "biuf" else None
    usual = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)
    return records.read().double().numpy() if records.dtype in usual else None


def _number(value: Any) -> float | None:
    value = as_number(value)
    return float(value) if type(value) is float or (type(value) in (int, bool) and abs(value) < 2**1000) else None


def sparkline(values: np.ndarray[Any, Any], width: int = 32) -> str:
    """Each mark is the mean of its share of the values, or `!` if one of them is not finite."""
    marks = "▁▂▃▄▅▆▇█" if "utf" in (getattr(sys.stdout, "encoding", None) or "utf").lower() else "_.-~=+*#"
    with np.errstate(all="ignore"):
        means = np.array([(share / len(share)).sum() for share in np.array_split(values, min(width, len(values)))])
        finite = means[np.isfinite(means)] / 2
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
        levels = (means / 2 - low) / (high - low) if high > low else means * 0
    return "".join(marks[round(level * 7)] if np.isfinite(level) else "!" for level in levels)
