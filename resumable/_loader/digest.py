"""A hash of a batch, which shows whether a stream has served the same data again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from .._format.tree import is_flat

_DEPTH = 8  # Of containers and objects, which may hold each other.


def digest(value: object, earlier: int = 0) -> int:
    """Covers what `earlier` does too. Of a tensor that is not in the CPU's memory, only the shape and type count."""
    hasher = xxh3_64(seed=earlier)
    _feed(hasher, value, _DEPTH)
    return hasher.intdigest() >> 1


def _feed(hasher: xxh3_64, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        if type(value) is not torch.Tensor:  # Such as an image of torchvision's.
            value = value.as_subclass(torch.Tensor)
        hasher.update(f"{value.dtype}{None if value.is_nested else value.shape}".encode())
        if value.is_cpu and value.layout == torch.strided and not (value.is_nested or value.is_quantized):
            flat = value.detach().resolve_conj().resolve_neg().reshape(-1)
            dense = flat if flat.stride(0) == 1 else torch.empty(len(flat), dtype=flat.dtype, device="cpu").copy_(flat)
            hasher.update(dense.view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        _feed(hasher, value.tolist(), depth)
    elif is_flat([value]) or isinstance(value, range) or (isinstance(value, (list, tuple)) and is_flat(value)):
        hasher.update(repr(value).encode())
    elif hasattr(value, "tobytes"):  # NumPy's arrays and numbers, and PIL's images.
        hasher.update(value.tobytes())
    elif depth:
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        # By name, since the order of a dict that was made from a set differs between processes.
        items = value if isinstance(value, (list, tuple)) else (fields[key] for key in sorted(fields, key=str))
        for item in items:
            _feed(hasher, item, depth - 1)
