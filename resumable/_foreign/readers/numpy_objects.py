"""What NumPy's names in a pickle stand for. NumPy's own `__setstate__` trusts its input, so none is called."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._format import arrays
from ..._format.tensors import is_shape
from .pickles import Call

if TYPE_CHECKING:
    from .objects import Builder

_OBJECTS = "object"  # Stands for any dtype that holds Python objects, which cannot be stored as an array.


def _dtype(builder: Builder, call: Call) -> Any:
    code = builder.value(call.args[0])
    if not isinstance(code, str):  # An extension type, such as bfloat16 from ml_dtypes.
        return np.dtype(f"V{int(builder.value(call.state[5]))}")
    _, order, subarray, names, fields, size, *rest = builder.value(call.state)
    if not re.fullmatch(r"[biufcmMOSUV]\d{0,9}", code) or order not in ("<", ">", "|", "="):
        raise ValueError("an array has an unknown dtype")
    parts = [subarray[0]] if subarray else [fields[name][0] for name in names or ()]
    if code[0] == "O" or not all(isinstance(part, np.dtype) for part in parts):
        return _OBJECTS
    if subarray:
        return np.dtype((parts[0], subarray[1]))
    if names:
        spec: Any = {"names": names, "formats": parts, "offsets": [fields[n][1] for n in names], "itemsize": size}
        return np.dtype(spec)
    if code[0] in "mM":
        unit, count = rest[2][1][:2]
        unit = unit.decode() if isinstance(unit, bytes) else unit
        if not re.fullmatch(r"[a-zA-Z]+", unit) or count < 1:
            raise ValueError("an array has an unknown unit of time")
        code += "" if unit == "generic" else f"[{count:d}{unit}]"
    return np.dtype(order + code)


def _from_bytes(data: bytes, dtype: Any, shape: Any, order: Any) -> np.ndarray[Any, Any]:
    if not isinstance(dtype, np.dtype) or not is_shape(shape) or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError("an array's bytes do not fit its shape")
    if not dtype.itemsize or dtype.subdtype:
        raise ValueError("an array has an impossible dtype")
    array = arrays.checked(np.frombuffer(data, dtype)).reshape(shape, order=order)
    return array.astype(dtype.newbyteorder("="), order="K")  # A copy, and in native order, as NumPy gives it.


def _array(builder: Builder, call: Call) -> Any:
    state = call.state[0] if len(call.state) == 2 else call.state  # Some subclasses add their attributes.
    shape, dtype, fortran, data = state[1:5] if type(state[0]) is int else state[:4]
    shape, dtype = builder.value(shape), builder.value(dtype)
    if type(data) is not list:  # Objects and strings of any length come as a list.
        return _from_bytes(builder.raw(data), dtype, shape, "F" if fortran else "C")
    items = builder.value(data)
    if not is_shape(shape) or len(shape) > 3 or math.prod(shape) != len(items):
        return items
    for size in reversed(shape[1:]):
        items = [items[start : start + size] for start in range(0, len(items), size or 1)]
    return items if shape else items[0]


def _array_from_buffer(builder: Builder, call: Call) -> np.ndarray[Any, Any]:
    dtype, shape, order, *axes = map(builder.value, call.args[1:])
    if order == "K" and axes:
        return _from_bytes(builder.raw(call.args[0]), dtype, shape, "C").transpose(axes[0])
    return _from_bytes(builder.raw(call.args[0]), dtype, shape, order)


def _scalar(builder: Builder, call: Call) -> Any:
    dtype = builder.value(call.args[0])
    if dtype is _OBJECTS:
        return builder.value(call.args[1])
    data = builder.raw(call.args[1])
    return _from_bytes(data, dtype, (), "C")[()] if dtype.itemsize else arrays.scalar(arrays.describe(dtype), b"")


MAKERS: dict[str, Callable[[Builder, Call], Any]] = {"numpy.dtype": _dtype}
for _core in ("numpy.core", "numpy._core"):
    MAKERS[f"{_core}.multiarray._reconstruct"] = _array
    MAKERS[f"{_core}.multiarray.scalar"] = _scalar
    MAKERS[f"{_core}.numeric._frombuffer"] = _array_from_buffer
