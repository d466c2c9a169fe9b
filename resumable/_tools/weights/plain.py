"""Files that plain torch and the safetensors library open."""

from __future__ import annotations

import pathlib
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._compat.modules import versions_of, with_versions
from ..._errors import UnsupportedError
from ..._foreign.recognize import unlinked
from ..._format import arrays, torchfile
from ..._format.header import CODES, METADATA
from ..._format.lazy import ComputedTensor, LazyTensor, realize
from ..._format.tensorfile import write_tensors
from ..._format.tree import ParameterName, children, is_flat, leaves
from ..._storage import Location

TORCH_ENDINGS = (".pt", ".pth", ".th", ".bin", ".ckpt", ".tar")


def plain(value: Any) -> Any:
    """The nearest value that `torch.load` accepts with its default, `weights_only=True`."""
    if isinstance(value, np.ndarray) and value.dtype.isnative and value.dtype.str[1:] in arrays.TORCH_HAS:
        return ComputedTensor.of(arrays.from_numpy(value))
    if isinstance(value, (np.ndarray, np.generic)):
        return plain(
            value.astype(str).tolist() if value.dtype.kind in "mM" or value.dtype.char in "gG" else value.tolist()
        )
    if isinstance(value, (set, frozenset)):
        return {_key(item) for item in value}
    if isinstance(value, (pathlib.PurePath, np.dtype, range)) or (type(value) is bytes and not value):
        return str(value) if not isinstance(value, bytes) else bytearray()
    if isinstance(value, ParameterName):
        return value.name
    value = unlinked(value)
    items = children(value)
    if items is None or (type(value) is list and is_flat(value) and b"" not in value):
        return value
    if not isinstance(value, dict) and not hasattr(value, "__dict__"):
        return (tuple if isinstance(value, tuple) else list)(plain(item) for _, item in items)
    pairs = {_key(key): plain(item) for key, item in items}
    if type(value) is OrderedDict:
        return with_versions(pairs, plain(versions_of(value)))
    return Counter(pairs) if type(value) is Counter else pairs


def _key(key: Any) -> Any:
    made = plain(key)
    unhashable = isinstance(made, dict) or any(isinstance(leaf, (set, bytearray)) for _, leaf in leaves(made))
    return str(key) if unhashable else made


def write_torch(target: Location, tree: Any) -> None:
    torchfile.write(target, realize(tree))


def is_packed(dtype: torch.dtype) -> bool:
    """Whether each element holds several values, which torch can neither cast nor add."""
    return "float4" in str(dtype)


def write_weights(target: Location, weights: Mapping[str, Any]) -> None:
    """As safetensors, one tensor at a time, unless the name asks for a `torch.save` file."""
    if target.name.endswith(TORCH_ENDINGS):
        write_torch(target, plain(weights))
        return
    for key, value in weights.items():
        if not isinstance(value, LazyTensor) or value.dtype not in CODES or key == METADATA:
            raise UnsupportedError(
                f"safetensors cannot hold {key}, which is {getattr(value, 'dtype', type(value).__name__)}. "
                "Give the result a name that ends in .pt to get a torch.save file."
            )
    write_tensors(target, weights, None, durable=True)
