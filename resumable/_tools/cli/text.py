"""Words and numbers for a terminal. All output goes through `say`, since names and values come from files."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, TextIO

import numpy as np
from torch import Tensor

from ..._format.lazy import LazyTensor
from ..._format.tensors import dtype_name
from ..._format.tree import Record, children
from ..._report import brief, printable


def say(*lines: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding).rstrip(), file=file)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:,.1f} TB"


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Indented lines with aligned columns. A very long cell pushes only its own row out."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(44, max(map(len, column))) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells]


def as_number(value: Any) -> Any:
    """A tensor or NumPy value of one element as a Python scalar; anything else as it is."""
    if isinstance(value, LazyTensor) and value.shape.numel() == 1:
        plain = value.dtype.is_floating_point and "float4" not in str(value.dtype)
        return value.read().item() if plain or dtype_name(value.dtype) in ("int64", "int32", "bool") else value
    return value.item() if isinstance(value, (np.number, np.bool_)) and value.dtype.kind in "biuf" else value


def describe(value: Any) -> str:
    """A value in a few words."""
    value = as_number(value)
    if isinstance(value, (LazyTensor, Tensor)):
        return f"{dtype_name(value.dtype)} {list(value.shape)}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array {list(value.shape)}"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, (bytes, bytearray)) and len(value) > 16:
        return f"{size(len(value))} of bytes"
    if isinstance(value, PurePath):
        return clipped(str(value), 80)
    items = children(value)
    if items is None:
        return brief(value)
    pairs = list(items)
    if isinstance(value, (list, tuple, deque)):
        shown = ", ".join(describe(item) if children(item) is None else "..." for _, item in pairs[:6])
        return f"[{shown}]" if len(pairs) <= 6 and "..." not in shown else count(len(pairs), "item")
    shown = ", ".join(f"{k}={describe(item) if children(item) is None else '...'}" for k, item in pairs[:12])
    return clipped(f"{value.type_name if type(value) is Record else ''}({shown})", 80)


def jsonable(value: Any) -> Any:
    """A small value in strict JSON's terms, which have no NaN."""

    def convert(leaf: Any) -> Any:
        leaf = as_number(leaf)
        exact = leaf is None or type(leaf) in (bool, int, str) or (type(leaf) is float and np.isfinite(leaf))
        return leaf if exact else describe(leaf)

    if isinstance(value, (list, tuple)) and len(value) <= 16 and all(children(item) is None for item in value):
        return [convert(item) for item in value]
    return convert(value)
