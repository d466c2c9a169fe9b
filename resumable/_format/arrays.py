"""Values that are stored as dense tensors without being one: NumPy data, long lists, sparse and quantized tensors."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compat.modules import make_per_channel_quantized, make_per_tensor_quantized, raw_indices, raw_values

_LAYOUTS = {
    str(x): x for x in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}
TORCH_HAS = {"b1", "i1", "i2", "i4", "i8", "u1", "f2", "f4", "f8", "c8", "c16"}
_PYTHON_NUMBERS = {float: np.float64, int: np.int64, bool: np.bool_, complex: np.complex128}


def describe(dtype: np.dtype[Any]) -> Any:
    """A NumPy dtype in JSON's terms."""
    if dtype.names is not None:
        fields: Any = dtype.fields
        formats, offsets = zip(*((describe(fields[name][0]), fields[name][1]) for name in dtype.names), strict=True)
        return {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
    if dtype.subdtype is not None:
        return [describe(dtype.subdtype[0]), dtype.subdtype[1]]
    return dtype.str


def parse_dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    if isinstance(description, dict):
        spec: Any = {**description, "formats": [parse_dtype(item) for item in description["formats"]]}
        dtype = np.dtype(spec)
    elif isinstance(description, list):
        dtype = np.dtype((parse_dtype(description[0]), tuple(description[1])))
    else:
        dtype = np.dtype(str(description))
    if dtype.hasobject:
        raise ValueError("an array claims to hold objects")
    return dtype


def checked(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """An array made from a file's bytes. NumPy raises SystemError on reading text that is not Unicode."""
    for name in array.dtype.names or ():
        checked(array[name])
    if array.dtype.kind == "U" and np.frombuffer(array.tobytes(), f"{array.dtype.str[0]}u4").max(initial=0) > 0x10FFFF:
        raise ValueError("an array's text is not Unicode")
    return array


def scalar(description: Any, data: bytes) -> Any:
    dtype = parse_dtype(description)
    return checked(np.frombuffer(data, dtype, count=1))[0] if dtype.itemsize else dtype.type()


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """The array as a tensor, of bytes if torch lacks its dtype. Shares memory where it can."""
    array = np.require(array, requirements=["C", "W", "A", "E"])
    if array.dtype.isnative and array.dtype.str[1:] in TORCH_HAS:
        return torch.from_numpy(array)
    return torch.from_numpy(array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8))


def to_numpy(tensor: Tensor, description: Any, shape: list[int]) -> np.ndarray[Any, Any]:
    dtype = parse_dtype(description)
    if not tensor.numel() and 0 in shape:
        return np.empty(shape, dtype)
    return checked(tensor.numpy().reshape(-1).view(np.uint8).view(dtype).reshape(shape))


def pack(values: Collection[Any]) -> tuple[str, Tensor] | None:
    """Numbers that are all of one type as one tensor, with the name of that type."""
    types = set(map(type, values))
    if len(types) != 1:
        return None
    (cls,) = types
    if cls in _PYTHON_NUMBERS:
        try:
            array: Any = np.fromiter(values, _PYTHON_NUMBERS[cls], len(values))
        except OverflowError:
            return None
        return "python", torch.from_numpy(array)
    if issubclass(cls, (np.number, np.bool_)) and np.dtype(cls).str[1:] in TORCH_HAS:
        return "numpy", torch.from_numpy(np.fromiter(values, cls, len(values)))
    if cls is Tensor and len({(v.shape, v.dtype, v.device, v.layout) for v in values}) == 1:
        first = next(iter(values))
        if not first.dim() and not first.is_meta and not first.is_quantized and first.layout == torch.strided:
            return "torch", torch.stack(list(values)).detach()
    return None


def unpack(form: str, tensor: Tensor) -> list[Any]:
    if tensor.dim() != 1:
        raise ValueError("a packed list is not flat")
    if form == "torch":
        return [item.clone() for item in tensor]
    return list(tensor.numpy()) if form == "numpy" else tensor.tolist()


def split_by_type(values: Collection[Any]) -> tuple[Tensor, list[list[Any]]] | None:
    """Scalars of several types as one list for each, so that one odd value does not keep the others from being packed.

    The tensor tells which list each value went to. None if they are not such scalars, or hold no number.
    """
    types = set(map(type, values))
    numbers = {cls for cls in types if cls in _PYTHON_NUMBERS or cls is Tensor or issubclass(cls, np.generic)}
    if not numbers or not types <= {*numbers, str, type(None)}:
        return None
    indices: dict[object, int] = {}
    which = [indices.setdefault(_packing_type(value), len(indices)) for value in values]
    if None in indices or not 1 < len(indices) <= 256:
        return None
    lists: list[list[Any]] = [[] for _ in indices]
    for index, value in zip(which, values, strict=True):
        lists[index].append(value)
    return torch.from_numpy(np.array(which, np.uint8)), lists


def _packing_type(value: Any) -> object:
    """Equal for values that fit into one tensor. None for a tensor that is no scalar."""
    cls = type(value)
    if cls is Tensor:
        return None if value.dim() else (value.dtype, value.device)
    return "big int" if cls is int and not -(2**63) <= value < 2**63 else cls


def interleave(which: Tensor, lists: list[list[Any]]) -> list[Any]:
    """The inverse of `split_by_type`."""
    if which.dtype != torch.uint8 or which.dim() != 1 or torch.bincount(which).tolist() != list(map(len, lists)):
        raise ValueError("the parts of a mixed list do not add up")
    remaining = list(map(iter, lists))
    return [next(remaining[index]) for index in which.tolist()]


def take_apart(tensor: Tensor) -> tuple[str, list[Any]]:
    """The dense parts of a sparse or quantized tensor."""
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            return "quantized", [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return "quantized", [tensor.int_repr(), scales, zeros, tensor.q_per_channel_axis()]
    if tensor.layout == torch.sparse_coo:  # Left uncoalesced: summing duplicates early would change the rounding.
        parts = [raw_indices(tensor)(), raw_values(tensor)(), tensor.shape, tensor.is_coalesced()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values(), tensor.shape]
    else:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values(), tensor.shape]
    return str(tensor.layout), parts


def put_together(form: str, parts: list[Any]) -> Tensor:
    """The inverse of `take_apart`. Indices are checked against the shape."""
    if form == "quantized":
        make = make_per_tensor_quantized if len(parts) == 3 else make_per_channel_quantized
        return make(torch)(*parts)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # "Sparse CSR support is in beta"
        if _LAYOUTS[form] == torch.sparse_coo:
            return torch.sparse_coo_tensor(*parts[:3], is_coalesced=parts[3], device="cpu", check_invariants=True)
        return torch.sparse_compressed_tensor(*parts, layout=_LAYOUTS[form], device="cpu", check_invariants=True)
