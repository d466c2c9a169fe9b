"""Other people's safetensors files. The library opens local paths only, and its header is simple to check."""

from __future__ import annotations

import json
import math
from functools import partial
from typing import Any

from ..._errors import UnsupportedError
from ..._format.tensorfile import DTYPE_CODES, MAX_HEADER
from ..._format.tensors import DTYPES
from ..._storage import Source
from ..found import Found
from .sources import Window, damaged, parsing
from .views import Blob, View, is_shape, row_major

_NEWER = {
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}
_CODES = DTYPE_CODES | {code: DTYPES[name] for code, name in _NEWER.items() if name in DTYPES}


def is_safetensors(start: bytes) -> bool:
    return start[8:].lstrip().startswith(b"{") and start[4:8] == bytes(4)


def read_safetensors(source: Source) -> Found:
    size = int.from_bytes(source.read(0, 8), "little")
    if size > MAX_HEADER:
        raise damaged(source.name, f"its header claims {size:,} bytes, and the limit is {MAX_HEADER:,}")
    with parsing(source.name):
        fields = json.loads(source.read(8, size))
        metadata = {key: str(value) for key, value in (fields.pop("__metadata__", None) or {}).items()}
        tensors, position = {}, 8 + size
        for key, field in sorted(fields.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = (8 + size + offset for offset in field["data_offsets"])
            tensors[key] = _tensor(source, key, field, position)
            if start != position or end != start + tensors[key].nbytes:
                raise ValueError(f"{key!r} is out of place")
            position += tensors[key].nbytes
    if position != source.size:
        cause = "cut short" if position > source.size else "too long"
        raise damaged(source.name, f"it is {cause}, with {source.size:,} bytes where its header says {position:,}")
    data = {key: tensors[key] for key in fields}
    # The library's save_model stores a tied weight once, and notes its other names here.
    data |= {key: tensors[kept] for key, kept in metadata.items() if kept in tensors and key not in data and "." in key}
    return Found(data, "safetensors", info={"checksums": False, "metadata": metadata})


def _tensor(source: Source, key: str, field: dict[str, Any], start: int) -> View:
    code, shape = field["dtype"], field["shape"]
    if code not in _CODES:
        raise UnsupportedError(f"{key} in {source.name} is {code}, a dtype that this torch lacks. Upgrade torch.")
    if not is_shape(shape):
        raise ValueError(f"{key!r} has an impossible shape")
    if code == "F4":  # The header counts values, and torch pairs of them.
        shape = [*shape[:-1], shape[-1] // 2]
    size = _CODES[code].itemsize * math.prod(shape)
    blob = Blob(key, size, partial(Window, source, start, size, source.name))
    return View(blob, _CODES[code], 0, shape, row_major(shape))
