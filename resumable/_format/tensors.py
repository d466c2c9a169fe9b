"""Tensor memory: raw bytes, layouts, and the local part of a sharded tensor."""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._parallel import batched, ordered_map
from .._progress import progress

T = TypeVar("T")

CHUNK = 4 << 20
DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_shape(sizes: Any) -> bool:
    """Whether torch can make a tensor of these sizes, be it an empty one."""
    return (
        isinstance(sizes, (tuple, list))
        and len(sizes) <= 64
        and all(type(n) is int and n >= 0 for n in sizes)
        and math.prod(n or 1 for n in sizes) < 2**56
    )


def is_sharded(value: object) -> bool:
    """Whether this is a DTensor. None can exist before its module is imported, and importing it is slow."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def local_part(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The part of a tensor that this process holds, and where in the whole it starts."""
    if not is_sharded(tensor):
        return tensor.detach(), (0,) * tensor.dim()
    sharded: Any = tensor.detach()
    return sharded.to_local(), tuple(sharded.__create_chunk_list__()[0].offsets)


def copy_overlap(target: Tensor, whole: Tensor) -> None:
    """Copy `whole` into `target` wherever both have an index. Of a sharded target, the local part is written."""
    local, start = local_part(target)
    if not local.numel():
        return
    sizes = [max(0, min(size, end - first)) for size, first, end in zip(local.shape, start, whole.shape, strict=True)]
    window = tuple(slice(first, first + size) for first, size in zip(start, sizes, strict=True))

    def copy(part: Tensor) -> None:
        with torch.inference_mode(local.is_inference()):
            local[tuple(map(slice, sizes))].copy_(part.to(local.dtype) if local.is_mps else part)  # It has no float64.

    uses_openmp = local.is_cpu and local.numel() >= 1 << 15 and threading.current_thread() is threading.main_thread()
    for _ in (mapper([local, whole]) if uses_openmp else map)(copy, [whole[window]]):
        pass


def is_raw(tensor: Tensor) -> bool:
    """Whether the tensor's values are exactly the bytes at its address, in row-major order."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def memory(tensor: Tensor) -> memoryview:
    """The bytes of a raw tensor, without a copy. The view keeps the tensor alive."""
    # Not tensor.numpy(), which lacks several dtypes and makes the storage unresizable for good.
    if not tensor.nbytes:
        return memoryview(bytearray())
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def byte_range(tensor: Tensor, start: int, stop: int) -> memoryview:
    """Part of any dense tensor's row-major bytes. Copies little more than that part, and a raw tensor not at all."""
    if is_raw(tensor):
        return memory(tensor)[start:stop]
    tensor = tensor.detach()
    if tensor.is_contiguous():
        tensor = tensor.reshape(-1)
    row = tensor.nbytes // len(tensor)
    first, last = start // row, math.ceil(stop / row)
    if last - first == 1 and tensor.dim() > 1:
        return byte_range(tensor[first], start - first * row, stop - first * row)
    rows = torch.empty(tensor[first:last].shape, dtype=tensor.dtype, device="cpu").copy_(tensor[first:last])
    return memory(rows)[start - first * row : stop - first * row]


def axis_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Axes from outermost to innermost in memory, or None for row-major. Kernels may round by layout."""
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis]))
    return None if order == tuple(range(tensor.dim())) else order


def synchronize(tensors: Iterable[Tensor]) -> None:
    """Wait for queued work on these tensors' devices: other threads do not share the caller's stream."""
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta}:
        backend = getattr(torch, device.type, None)
        if hasattr(backend, "synchronize"):
            backend.synchronize(*([] if device.type == "mps" else [device]))  # type: ignore[union-attr]


def mapper(tensors: Iterable[Tensor]) -> Callable[[Callable[[Any], T], Iterable[Any]], Generator[T, None, None]]:
    """A `map` for work that touches these tensors. Two threads in MPS operations can abort the process."""
    return _in_this_thread if any(tensor.is_mps for tensor in tensors) else ordered_map


def _in_this_thread(function: Callable[[Any], T], items: Iterable[Any]) -> Generator[T, None, None]:
    yield from map(function, items)


def in_batches(
    label: str,
    work: Callable[[T], object],
    items: Sequence[T],
    size_of: Callable[[T], int],
    touched: Iterable[Tensor] = (),
) -> None:
    """Do `work` on each item, with a progress bar, and on several threads where those help and are safe."""

    def run_batch(batch: list[T]) -> int:
        for item in batch:
            work(item)
        return sum(map(size_of, batch))

    total = sum(map(size_of, items))
    run: Any = mapper(touched) if total >= 64 << 10 else _in_this_thread
    with progress(label, total) as advance, closing(run(run_batch, batched(items, size_of, 4 * CHUNK))) as counts:
        for count in counts:
            advance(count)


_MADV_POPULATE_WRITE = 23
_WORTHWHILE = 256 << 10
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def fault_in(tensor: Tensor, start: int, size: int) -> None:
    """Get the pages of some bytes of a raw tensor in one call, rather than in one fault each.

    On Linux, the page faults of new memory cost more than reading and hashing together. A kernel that refuses only
    makes the read slower. Huge pages gain little more, and are several times slower in some virtual machines.
    """
    if _LIBC is not None and size >= _WORTHWHILE:
        address = tensor.data_ptr() + start
        before = address % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(address - before), ctypes.c_size_t(before + size), _MADV_POPULATE_WRITE)
