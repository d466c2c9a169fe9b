"""Tensors as strided views of byte ranges in another tool's file, read on demand."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._errors import UnsupportedError
from ..._format.damage import damaged
from ..._format.lazy import LazyTensor
from ..._format.tensors import CHUNK, copy_overlap, fault_in, in_batches, is_raw, is_shape, memory
from ..._storage import Source
from .sources import growth_limit


class Blob:
    """The bytes of one storage. `find` gives their source, and is called only once they are needed."""

    def __init__(self, label: str, size: int, find: Callable[[], Source], crc: int | None = None) -> None:
        self.label, self.size, self.find = label, size, find
        self._crc = crc  # None once it has been checked.

    def read_into(self, start: int, buffer: memoryview) -> None:
        if len(buffer) < self.size:
            self.verify()
        source = self.find()
        source.expect([(start, len(buffer))])
        source.read_into(start, buffer)
        if self._crc is not None:
            self._check(source, zlib.crc32(buffer))

    def read(self) -> bytearray:
        data = bytearray(self.size)
        self.read_into(0, memoryview(data))
        return data

    def verify(self) -> None:
        source = self.find()
        if self._crc is not None:
            source.expect([(0, self.size)])
            crc, scratch = 0, memoryview(bytearray(min(CHUNK, self.size)))
            for start in range(0, self.size, CHUNK):
                piece = scratch[: self.size - start]
                source.read_into(start, piece)
                crc = zlib.crc32(piece, crc)
            self._check(source, crc)

    def _check(self, source: Source, crc: int) -> None:
        if self._crc not in (None, crc):
            raise damaged(source.name, f"{self.label} fails its CRC")
        self._crc = None


@dataclass(frozen=True)
class Storage:
    """Typed bytes: all of a blob, or before torch 0.4 a part of one."""

    blob: Blob
    dtype: torch.dtype
    start: int
    size: int


def verify_blobs(blobs: Iterable[Blob]) -> None:
    in_batches("verifying", Blob.verify, list(blobs), lambda blob: blob.size)


class View(LazyTensor):
    """`flags` may hold "conj" and "neg", torch's lazy bits, and "swap" for a big-endian file."""

    def __init__(
        self, blob: Blob, dtype: torch.dtype, start: int, shape: Any, stride: Any, flags: tuple[str, ...] = ()
    ) -> None:
        if not is_shape(shape) or len(stride) != len(shape):
            raise ValueError("a tensor has an impossible shape")
        if any(type(n) is not int or not 0 <= n < 2**56 for n in (start, *stride)):
            raise ValueError("a tensor has an impossible offset or stride")
        super().__init__(shape, dtype)
        self.blob, self.stride, self.flags = blob, tuple(stride), flags
        last = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        self.start, self.span = (start, (last + 1) * dtype.itemsize) if self.nbytes else (0, 0)  # In bytes.
        if self.start + self.span > blob.size:
            raise ValueError(f"a tensor reaches past the end of {blob.label}")
        row_major = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._is_dense = all(size == 1 or a == b for size, a, b in zip(shape, stride, row_major, strict=True))
        order = tuple(sorted(range(len(shape)), key=lambda axis: -stride[axis]))
        if self.nbytes and not self._is_dense and all(stride) and order != tuple(range(len(shape))):
            self.order = order

    def narrow(self, start: int, count: int) -> View:
        """Some values of a vector."""
        (size,), (step,) = self.shape, self.stride
        if not 0 <= start <= start + count <= size:
            raise ValueError(f"a tensor reaches past the end of {self.blob.label}")
        first = self.start + start * step * self.dtype.itemsize
        return View(self.blob, self.dtype, first, (count,), self.stride, self.flags)

    def values(self, data: Tensor) -> Tensor:
        """The tensor, given the bytes of its span."""
        if "swap" in self.flags:
            data = data.view(-1, self.dtype.itemsize // (2 if self.dtype.is_complex else 1)).flip(1).reshape(-1)
        values = data.view(self.dtype).as_strided(self.shape, self.stride)
        values = values.conj() if "conj" in self.flags else values
        return values.neg() if "neg" in self.flags else values

    def is_bytes_of(self, target: Tensor) -> bool:
        same = target.dtype == self.dtype and target.shape == self.shape
        return same and self._is_dense and not self.flags and is_raw(target)

    @classmethod
    def fill(cls, transfers: Sequence[tuple[View, Tensor]]) -> None:
        by_blob: dict[Blob, list[tuple[View, Tensor]]] = {}
        for view, target in transfers:
            if view.span:
                by_blob.setdefault(view.blob, []).append((view, target))
        groups, targets = list(by_blob.values()), [target for _, target in transfers]
        in_batches("reading", _fill_from_blob, groups, lambda some: sum(view.nbytes for view, _ in some), targets)


def _bytes(blob: Blob, start: int, count: int) -> Tensor:
    data = torch.empty(count, dtype=torch.uint8, device="cpu")
    blob.read_into(start, memory(data))
    return data


def _fill_from_blob(transfers: list[tuple[View, Tensor]]) -> None:
    blob = transfers[0][0].blob
    # Interleaved views, such as the columns of one matrix, would each read nearly all of it.
    whole = _bytes(blob, 0, blob.size) if sum(view.span for view, _ in transfers) > 2 * blob.size else None
    for view, target in transfers:
        if whole is not None:
            copy_overlap(target, view.values(whole[view.start : view.start + view.span]))
        elif view.is_bytes_of(target):
            fault_in(target, 0, target.nbytes)
            blob.read_into(view.start, memory(target))
        else:
            copy_overlap(target, view.values(_bytes(blob, view.start, view.span)))


class Views:
    """Makes the views of one file: equal ones are one object, and together they cannot dwarf the file."""

    def __init__(self, source: Source, flags: tuple[str, ...] = ()) -> None:
        self._name, self._left, self._flags = source.name, growth_limit(source), flags
        self._made: dict[object, View] = {}

    def make(self, blob: Blob, dtype: torch.dtype, start: int, shape: Any, stride: Any, *flags: str) -> View:
        view = View(blob, dtype, start, shape, stride, (*self._flags, *flags))
        known = self._made.setdefault((blob, dtype, start, view.shape, view.stride, flags), view)
        if known is view:
            self._left -= view.nbytes
        if self._left < 0:
            raise UnsupportedError(
                f"{self._name} repeats a few stored values into tensors hundreds of times its size. "
                "If you trust it, save it again with those tensors made contiguous."
            )
        return known
