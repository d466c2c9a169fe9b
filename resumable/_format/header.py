"""The header of a safetensors file. The library gives no offsets, streams nothing and opens local paths only."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._errors import UnsupportedError
from .._garbage import collection_postponed
from .._storage import Source
from .damage import damaged
from .lazy import LazyTensor
from .tensors import DTYPES, dtype_name, is_shape

MAX_HEADER = 100_000_000  # The library opens no larger one.
METADATA = "__metadata__"
CODES = {
    **{DTYPES[f"float{bits}"]: f"F{bits}" for bits in (16, 32, 64)},
    **{DTYPES[f"int{bits}"]: f"I{bits}" for bits in (8, 16, 32, 64)},
    **{DTYPES[f"uint{bits}"]: f"U{bits}" for bits in (8, 16, 32, 64)},
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
# The newer codes are read but not written, as older versions of the library refuse a file that has one.
_DTYPE_NAMES = {code: dtype_name(dtype) for dtype, code in CODES.items()} | {
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


def is_safetensors(start: bytes) -> bool:
    return start[8:].lstrip().startswith(b"{") and start[4:8] == bytes(4)


@collection_postponed()
def build_header(tensors: Mapping[str, torch.Tensor | LazyTensor], metadata: Mapping[str, str]) -> bytes:
    """For a file that has these tensors in this order."""
    fields: dict[str, Any] = {METADATA: metadata}
    end = 0
    for key, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        fields[key] = {"dtype": CODES.get(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, end]}
        if tensor.dtype not in CODES:  # safetensors has no name for it, and is shown its bytes.
            fields[key].update(dtype="U8", shape=[*tensor.shape, tensor.dtype.itemsize], torch=dtype_name(tensor.dtype))
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    if len(text) > MAX_HEADER:
        raise UnsupportedError(
            f"The names and plain data of this state take {len(text):,} bytes, and a header may have {MAX_HEADER:,}. "
            "Keep bulky data in tensors, arrays, or lists of one type of number. Nothing was written."
        )
    return len(text).to_bytes(8, "little") + text


class Place(NamedTuple):
    key: str
    shape: list[int]
    dtype: torch.dtype
    offset: int  # From the start of the file.


class Header:
    """Use it within `parsing`. `fields` holds each tensor's description as the file has it, unchecked."""

    def __init__(self, source: Source) -> None:
        size = int.from_bytes(source.read(0, 8), "little")
        if size > MAX_HEADER:
            raise damaged(source.name, f"its header claims {size:,} bytes, and the limit is {MAX_HEADER:,}")
        self._source, self.content = source, source.read(0, 8 + size)
        self.fields: dict[str, Any] = json.loads(self.content[8:])
        self.metadata = {key: str(value) for key, value in (self.fields.pop(METADATA, None) or {}).items()}

    def require_file_size(self, expected: int) -> None:
        size = self._source.size
        if size != expected:
            cause = "cut short" if expected > size else "too long"
            raise damaged(self._source.name, f"it is {cause}, with {size:,} bytes where its header says {expected:,}")

    def places(self) -> Iterator[Place]:
        """The tensors in file order. They must fill the file, with no gaps or overlaps."""
        end = 0
        for key, field in sorted(self.fields.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = self._form(key, field)
            start, end = end, end + math.prod(shape) * dtype.itemsize
            if field["data_offsets"] != [start, end]:
                raise ValueError(f"{key!r} is out of place")
            yield Place(key, shape, dtype, len(self.content) + start)
        self.require_file_size(len(self.content) + end)

    def _form(self, key: str, field: dict[str, Any]) -> tuple[list[int], torch.dtype]:
        code, shape = field["dtype"], field["shape"]
        name = field.get("torch") or _DTYPE_NAMES.get(code)
        if name not in DTYPES:
            raise UnsupportedError(
                f"{key} in {self._source.name} is {name or code}, a dtype that this torch lacks. Upgrade torch."
            )
        if not is_shape(shape):
            raise ValueError(f"{key!r} has an impossible shape")
        if code == "F4":  # The header counts values, and torch pairs of them.
            shape = [*shape[:-1], shape[-1] // 2]
        return shape[:-1] if "torch" in field else shape, DTYPES[name]
