"""A safetensors file, streamed from and into tensor memory, with every byte under a checksum.

The last tensor is a table of XXH3-64 hashes: one for the header, one for each chunk of each tensor in file order,
and one for the table itself. Writing it last means never seeking back, which object stores cannot do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from xxhash import xxh3_64_digest

from .._errors import CorruptError, UnsupportedError
from .._parallel import batched
from .._progress import progress
from .._storage import Location, Source
from .damage import damaged, parsing
from .header import MAX_HEADER, Header, Place, build_header
from .lazy import LazyTensor
from .ring import Buffers
from .tensors import (
    CHUNK,
    byte_range,
    copy_overlap,
    fault_in,
    in_batches,
    is_raw,
    is_sharded,
    mapper,
    memory,
    synchronize,
)

VERSION = 2
TABLE = "__checksums__"
_HASH = 8
_SMALL = 64 << 10  # Pieces below this are joined into one write.

T = TypeVar("T")
Tensors = Mapping[str, Tensor | LazyTensor]
_Chunk = tuple[Tensor, int, int]  # A tensor, and a range of its bytes.


def write_tensors(location: Location, tensors: Tensors, metadata: Mapping[str, str] | None, *, durable: bool) -> str:
    """Replace `location` with a file of these tensors, and return a digest that stands for all its bytes.

    With None for `metadata` the file is plain safetensors: it has no table, and nothing marks it as ours.
    """
    # Widest elements first, so that every tensor is aligned without the padding that safetensors forbids.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    if metadata is None:
        listed, metadata = ordered, {"format": "pt"}
    else:
        rows = 2 + sum(map(_chunk_count, ordered.values()))
        listed = {**ordered, TABLE: torch.empty(rows, _HASH, dtype=torch.uint8, device="cpu")}
        metadata = {"resumable": str(VERSION), "format": "pt", **metadata}
    header = build_header(listed, metadata)
    size = len(header) + sum(tensor.nbytes for tensor in listed.values())
    table = [xxh3_64_digest(header)]
    with location.create(size=size, durable=durable) as write, progress("saving", size) as advance:
        write(header)
        with closing(_map_chunks(_hashed, ordered)) as results:
            for pieces, hashes in results:
                table += hashes
                for piece in pieces:
                    write(piece)
                    advance(len(piece))
        digest = xxh3_64_digest(b"".join(table))
        if listed is not ordered:
            write(b"".join([*table, digest]))
    return digest.hex()


def _chunk_count(tensor: Tensor | LazyTensor) -> int:
    return math.ceil(tensor.nbytes / CHUNK)


def _map_chunks(function: Callable[[list[_Chunk]], T], tensors: Tensors) -> Generator[T, None, None]:
    """Call `function` on batches of the tensors' chunks, in order. A lazy tensor is read when its turn comes."""
    live = [tensor for tensor in tensors.values() if isinstance(tensor, Tensor)]
    synchronize(live)
    whole = (value.read() if isinstance(value, LazyTensor) else value for value in tensors.values())
    chunks = ((t, start, min(start + CHUNK, t.nbytes)) for t in whole for start in range(0, t.nbytes, CHUNK))
    return mapper(live)(function, batched(chunks, lambda chunk: chunk[2] - chunk[1], CHUNK))


def _hashed(batch: list[_Chunk]) -> tuple[Sequence[bytes | memoryview], list[bytes]]:
    views = (byte_range(*chunk) for chunk in batch)
    pieces = [bytes(view) if len(view) < _SMALL else view for view in views]  # Unlike views, these cost no collections.
    hashes = [xxh3_64_digest(piece) for piece in pieces]
    return [b"".join(pieces)] if sum(map(len, pieces)) < _SMALL * len(pieces) else pieces, hashes


def digests(tensors: Tensors) -> dict[str, bytes]:
    """Equal for tensors of the same dtype, shape and bits."""
    hashes = chain.from_iterable(_map_chunks(lambda batch: [xxh3_64_digest(byte_range(*c)) for c in batch], tensors))
    return {
        key: xxh3_64_digest(b"".join([f"{t.dtype}{t.shape}".encode(), *islice(hashes, _chunk_count(t))]))
        for key, t in tensors.items()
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
    """An opened file whose header and table have been verified. Every later read is verified too.

    Another tool's file is `plain`: it has no table, so only its form can be checked.
    """

    def __init__(self, source: Source, *, plain: bool = False) -> None:
        self.source = source
        self._verified: set[StoredTensor] = set()
        with parsing(source.name):
            header = Header(source)
            self._table = b"" if plain else self._read_table(header)
            found, row = {}, 1
            for place in header.places():
                found[place.key] = StoredTensor(self, place, row)
                row += _chunk_count(found[place.key])
        self.metadata, self.digest = header.metadata, self._table[-_HASH:].hex()
        self.tensors = {key: found[key] for key in header.fields}
        if not plain and (self.tensors.pop(TABLE).first_row + 1) * _HASH != len(self._table):
            raise self.damaged("its checksum table does not fit its tensors")

    def damaged(self, cause: str) -> CorruptError:
        return damaged(self.source.name, cause)

    def _read_table(self, header: Header) -> bytes:
        version, table = int(header.metadata["resumable"]), b""
        try:
            start, end = (len(header.content) + offset for offset in header.fields[TABLE]["data_offsets"])
            header.require_file_size(end)
            table = self.source.read(start, end - start)
            if xxh3_64_digest(table[:-_HASH]) != table[-_HASH:]:
                raise self.damaged("its checksum table fails its own checksum")
            if xxh3_64_digest(header.content) != table[:_HASH]:
                raise self.damaged("its header fails its checksum")
        except (CorruptError, LookupError):
            # A flipped bit can raise the number too, and then the header with a known number has the recorded hash.
            mark = b'"resumable":"%d"'
            known = (header.content.replace(mark % version, mark % number, 1) for number in range(1, VERSION + 1))
            if version <= VERSION or table[:_HASH] in map(xxh3_64_digest, known):
                raise
        if version > VERSION:
            raise UnsupportedError(
                f"{self.source.name} has format version {version}, and this release reads up to version {VERSION}. "
                "Upgrade torch-resumable."
            )
        return table

    def verify(self) -> None:
        """Check the tensors that have not been read yet."""
        self.run([(tensor, None) for tensor in self.tensors.values() if tensor not in self._verified])

    def run(self, transfers: Sequence[tuple[StoredTensor, Tensor | None]]) -> None:
        """Read and verify tensors, each into a target that `takes_chunks`, or into nothing."""
        ordered = sorted(transfers, key=lambda transfer: transfer[0].offset)
        self.source.expect((tensor.offset, tensor.size) for tensor, _ in ordered)
        reads = [_Read(t, start, target) for t, target in ordered for start in range(0, t.size, CHUNK)]
        targets = [target for _, target in ordered if target is not None]
        with Buffers() as buffers:
            in_batches("reading", partial(self._read, buffers), reads, lambda read: read.size, targets)
        self._verified.update(tensor for tensor, _ in ordered)

    def _read(self, buffers: Buffers, read: _Read) -> None:
        (tensor, start, target), size = read, read.size
        if target is None:
            self._read_chunk(read, memory(buffers.scratch(size)))
        elif target.dtype == tensor.dtype and is_raw(target):
            fault_in(target, start, size)
            self._read_chunk(read, memory(target)[start : start + size])
        else:
            part, width = target.detach(), tensor.dtype.itemsize
            if size < tensor.size:
                part = part.view(-1)[start // width : (start + size) // width]
            with buffers.sending(part, tensor.dtype) as data:
                self._read_chunk(read, memory(data))

    def _read_chunk(self, read: _Read, buffer: memoryview) -> None:
        self.source.read_into(read.tensor.offset + read.start, buffer)
        at = (read.tensor.first_row + read.start // CHUNK) * _HASH
        if self._table and xxh3_64_digest(buffer) != self._table[at : at + _HASH]:
            raise self.damaged(f"{read.tensor.key} fails its checksum")


class StoredTensor(LazyTensor):
    def __init__(self, file: TensorFile, place: Place, first_row: int) -> None:
        super().__init__(place.shape, place.dtype)
        self.file, self.key, self.offset, self.size = file, place.key, place.offset, self.nbytes
        self.first_row = first_row  # Of its hashes in the table.

    def takes_chunks(self, target: Tensor) -> bool:
        return not is_sharded(target) and (target.is_contiguous() or self.size <= CHUNK)

    @classmethod
    def fill(cls, transfers: Sequence[tuple[StoredTensor, Tensor]]) -> None:
        by_file: dict[TensorFile, list[tuple[StoredTensor, Tensor | None]]] = {}
        for lazy, target in transfers:
            if target.shape != lazy.shape:  # Raw memory is written, so this is never left to the caller.
                raise ValueError(f"{lazy.key} has shape {list(lazy.shape)}, and its target {list(target.shape)}")
            if lazy.takes_chunks(target):
                by_file.setdefault(lazy.file, []).append((lazy, target))
            else:
                whole = torch.empty(lazy.shape, dtype=lazy.dtype, device="cpu")
                lazy.file.run([(lazy, whole)])
                copy_overlap(target, whole)
        for file, some in by_file.items():
            file.run(some)
