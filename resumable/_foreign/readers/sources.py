"""Ways to look at a `Source`: as a file object, in part, or decompressed."""

from __future__ import annotations

import gzip
import io
import os
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from importlib import import_module
from typing import Any

from ..._errors import UnsupportedError
from ..._format.damage import damaged, parsing
from ..._format.tensors import CHUNK
from ..._progress import progress
from ..._storage import Source

ALLOWED_GROWTH = 256 << 20
COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ\x00": "lzma"}


def stored_size(source: Source) -> int:
    """The bytes that the source takes where it is kept. Limits go by this, so packing twice gains nothing."""
    return min(source.size, stored_size(source.origin)) if isinstance(source, (Window, Spool)) else source.size


def growth_limit(source: Source) -> int:
    """The most bytes that a file may stand for, by compression or by views that repeat its values."""
    return ALLOWED_GROWTH + 100 * stored_size(source)


class Window(Source):
    """A range of another source, which stays open."""

    def __init__(self, source: Source, start: int, size: int, name: str) -> None:
        if not 0 <= start <= start + size <= source.size:
            raise damaged(source.name, f"it is cut short, with {source.size:,} bytes of {start + size:,}")
        self.origin, self._start, self.size, self.name = source, start, size, name

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        self.origin.read_into(self._start + offset, buffer)
        return len(buffer)

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.origin.expect((self._start + offset, size) for offset, size in ranges)

    def close(self) -> None:
        pass


class _Raw(io.RawIOBase):
    def __init__(self, source: Source, advance: Callable[[int], object]) -> None:
        self._source, self._advance, self._position = source, advance, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._source.size - self._position))
        if count:
            self._source.read_into(self._position, memoryview(buffer)[:count])
        self._position += count
        self._advance(count)
        return count


class Cursor(io.BufferedReader):
    """A source as a file object, on which no read allocates more than the source holds."""

    def __init__(self, source: Source, advance: Callable[[int], object] = lambda count: None) -> None:
        super().__init__(_Raw(source, advance), 64 << 10)
        self._size = source.size

    def read(self, count: int | None = -1) -> bytes:
        return super().read(self._size if count is None or count < 0 else min(count, self._size))


class Spool(Source):
    """A temporary file for what is unpacked from `packed`."""

    def __init__(self, packed: Source) -> None:
        self.origin, self.name, self.size = packed, packed.name, 0
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115 - closed with the source

    def append(self, stream: Any) -> None:
        while data := stream.read(CHUNK):
            if self.size + len(data) > growth_limit(self.origin):
                raise too_compressed(self.origin)
            with self._lock:
                self._file.seek(self.size)
                self.size += self._file.write(data)

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def close(self) -> None:
        self._file.close()


def decompress(source: Source, method: str, resources: ExitStack) -> Source:
    """The content of a file in one of the `COMPRESSIONS`."""
    module = import_module(method)  # Only now, as Python can be built without bz2 and lzma.
    bad_data = module.LZMAError if method == "lzma" else zlib.error
    source.expect([(0, source.size)])
    spool = resources.enter_context(closing(Spool(source)))
    try:
        with parsing(source.name, bad_data), progress("unpacking", source.size) as advance:
            spool.append(resources.enter_context(module.open(Cursor(source, advance))))
    except OSError as error:
        if type(error) not in (OSError, gzip.BadGzipFile) or error.errno is not None:  # These two mean bad data.
            raise
        raise damaged(source.name, f"it cannot be decompressed ({error})") from None
    return spool


def too_compressed(source: Source) -> UnsupportedError:
    return UnsupportedError(
        f"{source.name} has {stored_size(source):,} bytes and unpacks to far more than a checkpoint does. "
        "If you trust it, unpack it yourself and load the result."
    )
