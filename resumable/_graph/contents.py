"""What the walk takes whole: tensors, arrays, generators, buffers of bytes, and long containers of plain data."""

from __future__ import annotations

import marshal
import mmap
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from xxhash import xxh3_64, xxh3_64_hexdigest

from .._format.arrays import from_numpy
from .._format.lazy import LazyTensor, fill, realize
from .._format.subclasses import inner_tensors, is_wrapper, plain_tensor
from .._format.tensorfile import digests
from .._format.tensors import is_raw, is_sharded, local_part, memory
from .._generators import blank, get_whole_state, set_whole_state
from .forms import ARRAY, BYTES, GENERATOR, LEAF, TENSOR, Form, Holder, form_of

LONG = 1_000  # From this many items on, a container of plain data is compared and stored whole.
VERY_LONG = 100_000  # From this many on, so is one of simple objects.
_ITEMS_AT_ONCE = 256
_PLAIN_DEPTH = 6


def fingerprints(values: Mapping[str, object]) -> dict[str, str]:
    """Equal for tensors of the same dtype, shape and bits, on any device. What has no dense values gets none.

    A sharded tensor's is that of this rank's part.
    """
    parts = {name: list(_dense_parts(value)) for name, value in values.items() if isinstance(value, Tensor)}
    found = digests({str(id(part)): part for some in parts.values() for part in some})
    return {name: "".join(found[str(id(part))].hex() for part in some) for name, some in parts.items() if some}


def _dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    if is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return
    if is_sharded(tensor):
        yield from _dense_parts(local_part(tensor)[0])
    elif is_wrapper(tensor):
        for inner in inner_tensors(tensor).values():
            yield from _dense_parts(inner)
    else:
        yield plain_tensor(tensor)


def digest(value: Any, form: Form) -> str:
    """Equal for equal contents, in any process."""
    if form is TENSOR:
        return _tensor_digest(value)
    if form is ARRAY:
        return "file" if _is_read_only_file(value) else _tensor_digest(from_numpy(value))
    if form is BYTES:
        return xxh3_64_hexdigest(memoryview(value).cast("B"))
    return xxh3_64_hexdigest(marshal.dumps(_plain(get_whole_state(value), _PLAIN_DEPTH), 2))


def _tensor_digest(tensor: Tensor) -> str:
    if is_lazy(tensor) or tensor.is_meta:
        return "empty"
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return _tensor_digest(entries.indices()) + _tensor_digest(entries.values())
    return fingerprints({"": tensor}).get("", "opaque")


def _is_read_only_file(array: Any) -> bool:
    """Such as a mapped corpus, which would take minutes to read and which training cannot change."""
    owner = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return isinstance(owner, mmap.mmap) and not array.flags.writeable


def layout(value: Any) -> tuple[tuple[int, ...], str] | None:
    """The shape and dtype of a tensor or array. None for anything else, and for a tensor that has no shape yet."""
    if isinstance(value, (LazyTensor, np.ndarray)) or (
        isinstance(value, Tensor) and not is_lazy(value) and not value.is_nested
    ):
        return tuple(value.shape), str(value.dtype)
    return None


def size_of(value: Any, form: Form) -> int:
    if form is TENSOR:
        return value.numel() * value.dtype.itemsize
    return 0 if form is GENERATOR else memoryview(value).nbytes if form is BYTES else value.nbytes


def is_storable(value: Any, form: Form) -> bool:
    if form is ARRAY:
        return not _is_read_only_file(value)
    if form is not TENSOR:
        return True
    if is_lazy(value) or value.is_meta or value.is_nested or value.is_mkldnn:
        return False
    if is_sharded(value) or value.layout != torch.strided:
        return True
    return not is_wrapper(value) and (not value.numel() or value.untyped_storage().nbytes() > 0)


def content(value: Any, form: Form) -> Any:
    """As the codec takes it. It may share memory with the live object."""
    if form is TENSOR:
        return plain_tensor(value.detach())
    if form is ARRAY:
        return np.asarray(value)
    return memoryview(value).tobytes() if form is BYTES else get_whole_state(value)


def fits(value: Any, form: Form, saved: Any) -> bool:
    """Whether `overwrite` can give the live object this saved content."""
    if form is TENSOR:
        return isinstance(saved, (Tensor, LazyTensor)) and is_storable(value, form) and layout(saved) == layout(value)
    if form is ARRAY:
        return isinstance(saved, np.ndarray) and layout(saved) == layout(value)
    if form is BYTES:
        return isinstance(saved, bytes) and (hasattr(value, "extend") or len(saved) == size_of(value, form))
    try:
        set_whole_state(blank(value), realize(saved))
    except (TypeError, ValueError, RuntimeError, LookupError, OverflowError):
        return False
    return True


def overwrite(value: Any, form: Form, saved: Any) -> None:
    if form is GENERATOR:
        set_whole_state(value, realize(saved))
    elif form is BYTES:
        _overwrite_bytes(value, saved)
    elif form is ARRAY:
        if value.flags.writeable:  # A read-only view changes only with the array that it is a view of.
            value[...] = saved
    elif isinstance(saved, Tensor):  # Sparse or quantized.
        value.data = saved.to(value.device, copy=True)
    elif value.is_contiguous() or 0 not in value.stride():
        fill([(saved, value)])
    else:  # Expanded: only one of its repeats has memory.
        one = tuple(slice(None) if stride else slice(1) for stride in value.stride())
        value.detach()[one].copy_(saved.read()[one])


def _overwrite_bytes(value: Any, saved: bytes) -> None:
    if len(saved) == size_of(value, BYTES):
        memoryview(value).cast("B")[:] = saved
    else:
        del value[:]
        getattr(value, "frombytes", value.extend)(saved)


def long_digest(container: Any, *, objects: bool) -> str | None:
    """None if it holds more than plain data. With `objects`, simple objects and constant tensors count as plain."""
    items = iter(dict.items(container) if isinstance(container, dict) else container)
    whole, unordered = xxh3_64(), []
    try:
        while some := list(islice(items, _ITEMS_AT_ONCE)):
            if isinstance(container, (set, frozenset)):
                unordered += [_marshalled(item, objects) for item in some]
            else:
                whole.update(_marshalled(some, objects))
    except ValueError:
        return None
    whole.update(b"".join(sorted(unordered)))
    return whole.hexdigest()


def _marshalled(value: Any, objects: bool) -> bytes:
    """Only ever hashed, as the quickest way to see all of the data. Version 2 does not depend on what is shared."""
    try:
        return marshal.dumps(value, 2)
    except ValueError:
        if not objects:
            raise
        return marshal.dumps(_plain(value, _PLAIN_DEPTH), 2)


def _plain(value: Any, depth: int) -> Any:
    if type(value) in (int, float, str):
        return value
    form = form_of(value)
    if form is LEAF:
        return repr(value)
    if form is ARRAY:
        return np.ascontiguousarray(value).view(np.uint8)
    if form is TENSOR and is_raw(value) and not value.requires_grad and type(value) is Tensor:
        return memory(value)
    if not isinstance(form, Holder) or not form.is_data or not depth:
        raise ValueError("not plain data")
    fields, items = form.read(value)
    return [_plain(part, depth - 1) for part in (*fields, *fields.values(), *items)]
