"""What the walk takes whole: tensors, arrays, generators and buffers of bytes."""

from __future__ import annotations

import mmap
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from xxhash import xxh3_64_hexdigest

from .._compat.modules import storage_id
from .._format.arrays import describe, from_numpy, parse_dtype
from .._format.lazy import LazyTensor, fill, realize
from .._format.subclasses import inner_tensors, is_wrapper, plain_tensor
from .._format.tensorfile import digests
from .._format.tensors import DTYPES, axis_order, copy_overlap, dtype_name, is_sharded, local_part
from .._generators import blank, get_state, get_whole_state, set_whole_state
from .forms import ARRAY, BYTES, DATA_FRAME, GENERATOR, TENSOR
from .holders import Form
from .long import Seen, as_bytes

_LARGE, _VAST = 256 << 10, 1 << 30  # In bytes.
_SAMPLED_ROWS = 16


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
    if form is ARRAY and _is_masked(value):
        return digest(value.data, ARRAY) + digest(np.ma.getmaskarray(value), ARRAY)
    if form is ARRAY:
        return "file" if _is_read_only_file(value) else _tensor_digest(from_numpy(value))
    if form is DATA_FRAME:
        return _data_frame_digest(value)
    if form is BYTES:
        return xxh3_64_hexdigest(memoryview(value).cast("B"))
    return xxh3_64_hexdigest(as_bytes([get_whole_state(value)], Seen()))


def _data_frame_digest(frame: Any) -> str:
    """Of its shape, its columns of numbers, and some of its rows if they are too many for a secret to be guessed."""
    rows = range(0, size, size // _SAMPLED_ROWS) if (size := len(frame)) >= 2 * _SAMPLED_ROWS else ()
    if not hasattr(frame, "iloc"):
        columns = [frame.table.column(name) for name in sorted(frame.column_names)]
        cells = [_start_of_cell(column[row]) for column in columns for row in rows]
        return xxh3_64_hexdigest(ascii([frame.table.shape, cells]).encode())
    named = sorted(frame.items(), key=lambda it: str(it[0])) if frame.ndim == 2 else [("", frame)]
    arrays, texts = list[Any](), list[str]()
    for _, column in named:
        if getattr(column.dtype, "kind", "O") in "biufc":
            arrays.append(np.asarray(column, dtype=float if column.dtype == np.longdouble else None))
        elif rows:
            texts += (_without_folder(it) for it in column.array.take(np.array(rows)) if type(it) is str)
    return xxh3_64_hexdigest(as_bytes([frame.shape, texts, *(it for it in arrays if not it.dtype.hasobject)], Seen()))


def _start_of_cell(cell: Any) -> object:
    """Of an Arrow scalar: a number, a text, or the first few of a list. It leaves out anything else."""
    from pyarrow import types

    if types.is_list(cell.type) or types.is_large_list(cell.type):
        return [_start_of_cell(item) for item in cell.values[:4]] if cell.is_valid else None
    if types.is_string(cell.type) or types.is_large_string(cell.type):
        return _without_folder(cell.as_py() or "")
    return cell.as_py() if types.is_integer(cell.type) or types.is_floating(cell.type) else None


def _without_folder(text: str) -> str:
    """A job may get the same files in another one."""
    return text.rpartition("/")[2]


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


def _is_masked(value: Any) -> bool:
    return type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray)


def _is_read_only_file(value: Any) -> bool:
    """Such as a mapped corpus, which would take minutes to read and which training cannot change."""
    return _is_mapped(value) and not value.flags.writeable


def is_a_writable_map(value: Any) -> bool:
    return _is_mapped(value) and value.flags.writeable


def is_a_vast_map(value: Any) -> bool:
    """Whether it is a mapped file that training could change, and that would take too long to read just to know."""
    return is_a_writable_map(value) and value.nbytes > _VAST


def _is_mapped(value: Any) -> bool:
    """Whether it is an array whose memory is a file's."""
    if not issubclass(type(value), np.ndarray):
        return False
    owner = value
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return isinstance(owner, mmap.mmap)


def shape_of(value: Any) -> tuple[int, ...] | None:
    """None for what is no tensor or array, and for a tensor that has no shape yet."""
    has_shape = isinstance(value, Tensor) and not is_lazy(value) and not value.is_nested
    return tuple(value.shape) if has_shape or isinstance(value, (LazyTensor, np.ndarray)) else None


def size_of(value: Any, form: Form) -> int:
    if form is TENSOR:
        return value.numel() * value.dtype.itemsize
    return 0 if form is GENERATOR else memoryview(value).nbytes if form is BYTES else value.nbytes


def is_storable(value: Any, form: Form) -> bool:
    if form is ARRAY:
        return not _is_read_only_file(value) and not _is_masked(value)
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
    """Whether `overwrite` can give the live object this saved content, if the shapes agree."""
    if form is TENSOR:
        is_alike = getattr(saved, "layout", torch.strided) == value.layout
        return isinstance(saved, (Tensor, LazyTensor)) and is_alike and is_storable(value, form)
    if form is ARRAY:
        return isinstance(saved, np.ndarray) and np.can_cast(saved.dtype, value.dtype, "same_kind")
    if form is BYTES:
        if not isinstance(saved, bytes) or len(saved) % getattr(value, "itemsize", 1):
            return False
        return hasattr(value, "extend") or len(saved) == size_of(value, form)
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
    elif isinstance(saved, Tensor) and has_memory(saved) and not saved.is_quantized:
        copy_overlap(value, saved)
    elif isinstance(saved, Tensor):
        value.data = saved.to(value.device, copy=True)
    elif value.is_contiguous() or 0 not in value.stride():
        fill([(saved, value)])
    else:  # Expanded: only one of its repeats has memory.
        one = tuple(slice(None) if stride else slice(1) for stride in value.stride())
        value.detach()[one].copy_(realize(saved)[one])


def overwrite_overlap(value: Any, saved: Any) -> None:
    """Of a tensor or an array of another shape, wherever both have an index."""
    if isinstance(value, Tensor):
        copy_overlap(value, realize(saved))
    else:
        overlap = tuple(slice(min(sizes)) for sizes in zip(value.shape, saved.shape, strict=True))
        value[overlap] = saved[overlap]


def _overwrite_bytes(value: Any, saved: bytes) -> None:
    if len(saved) == size_of(value, BYTES):
        memoryview(value).cast("B")[:] = saved
    else:
        del value[:]
        getattr(value, "frombytes", value.extend)(saved)


def generator_detail(generator: Any) -> str:
    """What must be known to make such a generator, beside its class."""
    if isinstance(generator, torch.Generator):
        return str(generator.device)
    is_numpys = not isinstance(generator, (random.Random, np.random.SeedSequence))
    return str(get_state(generator)["bit_generator"]) if is_numpys else ""


def new_generator(cls: Any, detail: str) -> Any:
    if issubclass(cls, torch.Generator):
        return torch.Generator(detail)
    if issubclass(cls, random.Random):
        return random.Random.__new__(cls)
    if issubclass(cls, np.random.SeedSequence):
        return np.random.SeedSequence(0)
    bits = vars(np.random)[detail]
    if not issubclass(bits, np.random.BitGenerator):
        raise TypeError(f"{detail} is no bit generator")
    kinds = (np.random.Generator, np.random.RandomState)
    return next((kind(bits(0)) for kind in kinds if issubclass(cls, kind)), bits(0))


def has_memory(value: object) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and not is_sharded(value) and value.layout == torch.strided


def place_of(value: Any) -> object:
    """Equal for two objects whose content is the same memory."""
    return (*start, value.nbytes) if (start := start_of(value)) else id(value)


def start_of(value: Any) -> tuple[torch.device, int] | None:
    if isinstance(value, np.ndarray) and value.size:
        return torch.device("cpu"), value.ctypes.data
    return (value.device, value.data_ptr()) if has_memory(value) and value.data_ptr() else None


def storage_key(tensor: Tensor) -> object:
    """Equal for tensors that share their memory. Unlike an address, asking for it does not count as a write."""
    return storage_id(tensor.untyped_storage()) if _is_plain_memory(tensor) else id(tensor)


def _is_plain_memory(tensor: Tensor) -> bool:
    return has_memory(tensor) and not (is_wrapper(tensor) or tensor.is_quantized or tensor.is_nested)


def fills_its_storage(tensor: Tensor) -> bool:
    return _is_plain_memory(tensor) and 0 < tensor.nbytes == tensor.untyped_storage().nbytes() and all(tensor.stride())


def axes_of(tensor: Tensor) -> tuple[int, ...] | None:
    return axis_order(tensor) if _is_plain_memory(tensor) else None


def geometry(view: Any, owner: Any) -> list[Any] | None:
    """The dtype, shape, strides and offset of a view in its owner's memory. None if those would not describe it."""
    if isinstance(view, Tensor):
        is_plain = isinstance(owner, Tensor) and not view.is_conj() and not view.is_neg()
        return [dtype_name(view.dtype), tuple(view.shape), view.stride(), view.storage_offset()] if is_plain else None
    if type(owner) is not np.ndarray or not owner.flags.c_contiguous or owner.dtype.hasobject or not view.size:
        return None
    return [describe(view.dtype), view.shape, view.strides, view.ctypes.data - owner.ctypes.data]


def view_of(owner: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    """The inverse of `geometry`. Both libraries refuse a view that would reach beyond the owner's memory."""
    if isinstance(owner, np.ndarray) and not owner.dtype.hasobject:
        return np.ndarray(shape, parse_dtype(dtype), owner, offset, strides)
    size = owner.untyped_storage().nbytes() // DTYPES[dtype].itemsize
    whole = torch.empty(0, dtype=DTYPES[dtype], device=owner.device).set_(owner.untyped_storage(), 0, (size,), (1,))
    return whole.as_strided(shape, strides, offset).detach()


def is_large(value: Any) -> bool:
    """Whether it is a tensor or an array that would be slow to read at every save."""
    if issubclass(type(value), Tensor):
        return not torch.nn.parameter.is_lazy(value) and value.numel() * value.element_size() > _LARGE
    return issubclass(type(value), np.ndarray) and value.nbytes > _LARGE
