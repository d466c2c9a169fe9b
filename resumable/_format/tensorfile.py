"""A safetensors file, streamed from and into tensor memory, with every byte under a checksum.

The last tensor is a table of XXH3-64 hashes: one for the header, one for each chunk of each tensor in file order,
and one for the table itself. Writing it last means never seeking back, which object stores cannot do.
"""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_digest

from .._errors import CorruptError, UnsupportedError
from .._garbage import collection_postponed
from .._parallel import batched, ordered_map
from .._progress import progress
from .._storage import Location, Source
from .lazy import LazyTensor
from .tensors import DTYPES, byte_range, copy_overlap, dtype_name, is_raw, is_sharded, memory, synchronize

VERSION = 1
MAX_HEADER = 100_000_000  # The safetensors library opens no larger one.
CHUNK = 4 << 20
TABLE = "__checksums__"
_HASH = 8
_SMALL = 64 << 10  # Pieces below this are joined into one write.

DTYPE_CODES = {
    **{f"F{bits}": DTYPES[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64)},
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_CODES = {dtype: code for code, dtype in DTYPE_CODES.items()}


def write_tensors(
    location: Location, tensors: Mapping[str, Tensor | LazyTensor], metadata: Mapping[str, str], *, durable: bool
) -> str:
    """Replace `location` with a file of these tensors, and return a digest that stands for all its bytes."""
    # Widest elements first, so that every tensor is aligned without the padding that safetensors forbids.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header, size = _header(ordered, metadata)
    synchronize(tensor for _, tensor in ordered if isinstance(tensor, Tensor))
    table = [xxh3_64_digest(header)]
    with location.create(size=size, durable=durable) as write, progress("saving", size) as advance:
        write(header)
        batches = batched(_chunks(ordered), lambda chunk: chunk[2] - chunk[1], CHUNK)
        with closing(ordered_map(_hashed, batches)) as results:
            for pieces, hashes in results:
                table += hashes
                for piece in pieces:
                    write(piece)
                    advance(len(piece))
        digest = xxh3_64_digest(b"".join(table))
        write(b"".join([*table, digest]))
    return digest.hex()


@collection_postponed()
def _header(ordered: Sequence[tuple[str, Tensor | LazyTensor]], metadata: Mapping[str, str]) -> tuple[bytes, int]:
    fields: dict[str, Any] = {"__metadata__": {"resumable": str(VERSION), "format": "pt", **metadata}}
    offset, hashes = 0, 2
    for key, tensor in ordered:
        size = tensor.nbytes
        fields[key] = {
            "dtype": _CODES.get(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": [offset, offset + size],
        }
        if tensor.dtype not in _CODES:  # safetensors has no name for it, and is shown its bytes.
            fields[key].update(dtype="U8", shape=[*tensor.shape, tensor.dtype.itemsize], torch=dtype_name(tensor.dtype))
        offset, hashes = offset + size, hashes + math.ceil(size / CHUNK)
    end = offset + hashes * _HASH
    fields[TABLE] = {"dtype": "U8", "shape": [hashes, _HASH], "data_offsets": [offset, end]}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    if len(text) > MAX_HEADER:
        raise UnsupportedError(
            f"The names and plain data of this state take {len(text):,} bytes, and a header may have {MAX_HEADER:,}. "
            "Keep bulky data in tensors, arrays, or lists of one type of number. Nothing was written."
        )
    return len(text).to_bytes(8, "little") + text, 8 + len(text) + end


def _chunks(ordered: Sequence[tuple[str, Tensor | LazyTensor]]) -> Iterator[tuple[Tensor, int, int]]:
    for _, value in ordered:
        tensor = value.read() if isinstance(value, LazyTensor) else value
        for start in range(0, tensor.nbytes, CHUNK):
            yield tensor, start, min(start + CHUNK, tensor.nbytes)


def _hashed(batch: list[tuple[Tensor, int, int]]) -> tuple[Sequence[bytes | memoryview], list[bytes]]:
    views = (byte_range(*chunk) for chunk in batch)
    pieces = [bytes(view) if len(view) < _SMALL else view for view in views]  # Unlike views, these cost no collections.
    hashes = [xxh3_64_digest(piece) for piece in pieces]
    return [b"".join(pieces)] if sum(map(len, pieces)) < _SMALL * len(pieces) else pieces, hashes


def digests(tensors: Mapping[str, Tensor | LazyTensor]) -> dict[str, bytes]:
    """Equal for tensors of the same dtype, shape and bits."""
    items = list(tensors.items())
    synchronize(tensor for _, tensor in items if isinstance(tensor, Tensor))
    batches = batched(_chunks(items), lambda chunk: chunk[2] - chunk[1], CHUNK)
    hashes = chain.from_iterable(ordered_map(lambda batch: [xxh3_64_digest(byte_range(*c)) for c in batch], batches))
    return {
        key: xxh3_64_digest(b"".join([f"{t.dtype}{t.shape}".encode(), *islice(hashes, math.ceil(t.nbytes / CHUNK))]))
        for key, t in items
    }


def is_tensor_file(source: Source) -> bool:
    """Whether this library wrote the file. Either mark will do, so that no one flipped bit can disown it."""
    start = source.read(0, min(source.size, 64))
    if start[8:].startswith(b'{"__metadata__":{"resumable":'):
        return True
    size = int.from_bytes(start[:8], "little")
    if not 0 < size <= min(MAX_HEADER, source.size - 8):
        return False
    tail = min(size, 256)
    return f'"{TABLE}":{{'.encode() in source.read(8 + size - tail, tail)


class _Read(NamedTuple):
    tensor: StoredTensor
    start: int  # Within the tensor.
    target: Tensor | None  # None to verify only.

    @property
    def size(self) -> int:
        return min(CHUNK, self.tensor.size - self.start)


class TensorFile:
    """An opened file whose header and table have been verified. Every later read is verified too."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.tensors: dict[str, StoredTensor] = {}
        self._verified: set[StoredTensor] = set()
        size = int.from_bytes(source.read(0, 8), "little")
        if size > MAX_HEADER:
            raise self.damaged(f"its header claims {size:,} bytes, and the limit is {MAX_HEADER:,}")
        header = source.read(0, 8 + size)
        try:
            self._parse(header)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise self.damaged(f"its header cannot be read ({error})") from None

    def damaged(self, cause: str) -> CorruptError:
        return CorruptError(f"{self.source.name} is damaged: {cause}. Copy it again, or use an earlier checkpoint.")

    def _parse(self, header: bytes) -> None:
        fields = json.loads(header[8:])
        self.metadata: dict[str, str] = fields.pop("__metadata__")
        version = int(self.metadata["resumable"])
        try:
            start = self._read_table(header, fields.pop(TABLE))
        except (CorruptError, LookupError):
            # A flipped bit can raise the number too, and then the header with our number has the recorded hash.
            if version <= VERSION or self._is_ours_but_for(version, header):
                raise
        if version > VERSION:
            raise UnsupportedError(
                f"{self.source.name} has format version {version}, and this release reads up to version {VERSION}. "
                "Upgrade torch-resumable."
            )
        offset, index = len(header), 1
        for key, field in fields.items():
            shape, dtype = field["shape"], DTYPE_CODES[field["dtype"]]
            if "torch" in field:
                if field["torch"] not in DTYPES:
                    raise UnsupportedError(f"{key} is {field['torch']}, a dtype that this torch lacks. Upgrade torch.")
                shape, dtype = shape[:-1], DTYPES[field["torch"]]
            if any(type(n) is not int or n < 0 for n in shape) or math.prod(n or 1 for n in shape) >= 2**60:
                raise ValueError(f"{key!r} has an impossible shape")
            tensor = self.tensors[key] = StoredTensor(self, key, shape, dtype, offset, index)
            if field["data_offsets"] != [offset - len(header), offset - len(header) + tensor.size]:
                raise ValueError(f"{key!r} is out of place")
            offset, index = offset + tensor.size, index + math.ceil(tensor.size / CHUNK)
        if offset != start or (index + 1) * _HASH != len(self._table):
            raise ValueError("the tensors do not fill the file")

    def _read_table(self, header: bytes, field: dict[str, Any]) -> int:
        self._table = b""
        start, end = (len(header) + offset for offset in field["data_offsets"])
        if end != self.source.size:
            cause = "cut short" if end > self.source.size else "too long"
            raise self.damaged(f"it is {cause}, with {self.source.size:,} bytes where its header says {end:,}")
        self._table = self.source.read(start, end - start)
        self.digest = self._table[-_HASH:].hex()
        if xxh3_64_digest(self._table[:-_HASH]).hex() != self.digest:
            raise self.damaged("its checksum table fails its own checksum")
        if xxh3_64_digest(header) != self._table[:_HASH]:
            raise self.damaged("its header fails its checksum")
        return start

    def _is_ours_but_for(self, version: int, header: bytes) -> bool:
        ours = header.replace(b'"resumable":"%d"' % version, b'"resumable":"%d"' % VERSION, 1)
        return xxh3_64_digest(ours) == getattr(self, "_table", b"")[:_HASH]

    def verify(self) -> None:
        """Check the tensors that have not been read yet."""
        self.run([(tensor, None) for tensor in self.tensors.values() if tensor not in self._verified])

    def run(self, transfers: Sequence[tuple[StoredTensor, Tensor | None]]) -> None:
        """Read and verify tensors, each into a target that `_takes_chunks`, or into nothing."""
        ordered = sorted(transfers, key=lambda transfer: transfer[0].offset)
        reads = (_Read(t, start, target) for t, target in ordered for start in range(0, t.size, CHUNK))
        local = threading.local()

        def read_batch(batch: list[_Read]) -> int:
            if not hasattr(local, "scratch"):
                local.scratch = torch.empty(CHUNK, dtype=torch.uint8, device="cpu")
            return sum(self._read(read, local.scratch) for read in batch)

        batches = list(batched(reads, lambda read: read.size, 4 * CHUNK))
        with progress("reading", sum(tensor.size for tensor, _ in ordered)) as advance:
            few_bytes = len(batches) == 1 and sum(read.size for read in batches[0]) < _SMALL
            for count in (map if few_bytes else ordered_map)(read_batch, batches):
                advance(count)
        self._verified.update(tensor for tensor, _ in ordered)

    def _read(self, read: _Read, scratch: Tensor) -> int:
        (tensor, start, target), size = read, read.size
        direct = target is not None and target.dtype == tensor.dtype and is_raw(target)
        buffer = memory(target)[start : start + size] if target is not None and direct else memory(scratch)[:size]
        self.source.read_into(tensor.offset + start, buffer)
        index = (tensor.first_hash + start // CHUNK) * _HASH
        if xxh3_64_digest(buffer) != self._table[index : index + _HASH]:
            raise self.damaged(f"{tensor.key} fails its checksum")
        if target is not None and not direct:
            values, first = scratch[:size].view(tensor.dtype), start // tensor.dtype.itemsize
            if target.is_contiguous():
                copy_overlap(target.detach().view(-1)[first : first + len(values)], values)
            else:
                copy_overlap(target, values.view(tensor.shape))
        return size


class StoredTensor(LazyTensor):
    def __init__(
        self, file: TensorFile, key: str, shape: Sequence[int], dtype: torch.dtype, offset: int, first_hash: int
    ) -> None:
        super().__init__(shape, dtype)
        self.file, self.key, self.offset, self.first_hash, self.size = file, key, offset, first_hash, self.nbytes

    def _takes_chunks(self, target: Tensor) -> bool:
        return not is_sharded(target) and (target.is_contiguous() or self.size <= CHUNK)

    @classmethod
    def fill(cls, transfers: Sequence[tuple[StoredTensor, Tensor]]) -> None:
        by_file: dict[TensorFile, list[tuple[StoredTensor, Tensor | None]]] = {}
        for lazy, target in transfers:
            if target.shape != lazy.shape:  # Raw memory is written, so this is never left to the caller.
                raise ValueError(f"{lazy.key} has shape {list(lazy.shape)}, and its target {list(target.shape)}")
            if lazy._takes_chunks(target):
                by_file.setdefault(lazy.file, []).append((lazy, target))
            else:
                whole = torch.empty(lazy.shape, dtype=lazy.dtype, device="cpu")
                lazy.file.run([(lazy, whole)])
                copy_overlap(target, whole)
        for file, some in by_file.items():
            file.run(some)
        # Autograd and caches of casts must learn of writes that went around torch.
        torch.autograd.graph.increment_version([target for _, target in transfers if not target.is_inference()])
