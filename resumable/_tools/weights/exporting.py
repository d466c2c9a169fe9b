"""`resumable.export`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._errors import warn
from ..._format.lazy import ComputedTensor, LazyTensor
from ..._format.tensors import dtype_name
from ..._opening import open_snapshot
from ..._report import printable
from ..._storage import PathOrFile, locate
from .choosing import UsageError, require_apart, weights_of
from .plain import is_packed, write_weights


def export(
    source: PathOrFile,
    destination: PathOrFile,
    *,
    entry: str | None = None,
    dtype: torch.dtype | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Write a checkpoint's weights as a plain state dict, for `load_state_dict` and `from_pretrained`.

    The source is verified first, and the result replaces the destination atomically. Tied weights are written under
    each of their names.

    Args:
        source: Anything that `read` takes.
        destination: A safetensors file, which is written a tensor at a time. A name that ends in `.pt`, `.pth`,
            `.th`, `.bin`, `.ckpt` or `.tar` gives a `torch.save` file, for which all the weights are held in memory.
        entry: The module to write, or one of its submodules, as in `"ema/module"`. By default all modules are
            written, and if there are several, each name starts with its module's. It may also be a variable of `loop`
            that holds a state dict, or a module inside a plain object, as in `"agent/actor"`.
        dtype: A floating-point dtype for the floating-point tensors. The others keep theirs.
        storage_options: Passed to fsspec for URLs.

    Raises:
        MismatchError: There is no such entry, or the destination is the source.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and not is_packed(dtype)):
        raise UsageError(f"dtype must be a floating-point dtype, such as torch.bfloat16; got {dtype!r}.")
    location, target = locate(source, storage_options), locate(destination, storage_options)
    with open_snapshot(location) as snapshot:
        require_apart(location, snapshot, target)
        weights = weights_of(snapshot, entry)
        snapshot.verify()
        for warning in weights.warnings:
            warn(printable(f"Exporting {snapshot.name}: {warning}."))
        write_weights(target, weights.state_dict(None if dtype is None else _cast(weights.values, dtype)))


def _cast(values: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    made: dict[int, Any] = {}  # By the id of the original, so that ties stay ties.
    for key, value in values.items():
        if not isinstance(value, (Tensor, LazyTensor)) or not value.dtype.is_floating_point or is_packed(value.dtype):
            made[id(value)] = value
        elif isinstance(value, Tensor):  # Sparse.
            made[id(value)] = value.to(dtype)
        else:
            made[id(value)] = ComputedTensor(value.shape, dtype, partial(_read_for, dtype, key, value))
    return {key: made[id(value)] for key, value in values.items()}


def _read_for(dtype: torch.dtype, key: str, lazy: LazyTensor) -> Tensor:
    values, limit = lazy.read(), torch.finfo(dtype).max
    if values.numel() and values.itemsize > 1 and limit < torch.finfo(values.dtype).max:
        low, high = values.nan_to_num(0, 0, 0).aminmax()
        if (largest := max(-low.item(), high.item())) > limit:
            warn(
                printable(f"{key} reaches {largest:.3g}, and {dtype_name(dtype)} only {limit:.3g}. Use a wider dtype.")
            )
    return values
