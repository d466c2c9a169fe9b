"""File objects that the user opened."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._errors import CorruptError
from .base import Location, Source, Write
from .disk import sync_file


def write_all(file: Any, data: bytes | memoryview) -> None:
    """Write every byte: an unbuffered file may take only part."""
    view = memoryview(data)
    while len(view):
        count = file.write(view)
        if count is None:  # Many hand-written file objects return nothing.
            return
        if count == 0:
            raise OSError(errno.EIO, "The file accepts no more bytes")
        view = view[count:]


class StreamSource(Source):
    """A file object from its current position on. One that cannot seek is first copied to a temporary file."""

    def __init__(self, file: Any, name: str, *, owned: bool) -> None:
        if not getattr(file, "seekable", lambda: False)():
            copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the source
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            if owned:
                file.close()
            file, owned = copy, True
        self._file, self._owned, self._lock = file, owned, threading.Lock()
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self.name, self.size = name, file.tell() - self._start
        if self._start and not self.size:
            raise CorruptError(f"{name} is positioned at its end. Call seek(0) before loading from it.")

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        with self._lock:
            self._file.seek(self._start + offset)
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self._owned:
            self._file.close()


class OpenFile(Location):
    """The user's own file object. It stays open, and replacing old content safely is up to its owner."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def __str__(self) -> str:
        name = getattr(self._file, "name", None)
        return name if isinstance(name, str) else f"<{type(self._file).__name__}>"

    @property
    def identity(self) -> object:
        return self._file

    def exists(self) -> bool:
        return True

    def is_dir(self) -> bool:
        return False

    def open(self) -> Source:
        return StreamSource(self._file, str(self), owned=False)

    @contextmanager
    def create(self, *, size: int, durable: bool) -> Iterator[Write]:
        # Bytes rather than views of tensor memory, since a file object may keep what it is given.
        yield lambda data: write_all(self._file, bytes(data))
        if hasattr(self._file, "flush"):
            self._file.flush()
        try:
            descriptor = self._file.fileno()
        except (AttributeError, OSError):
            return
        if durable and stat.S_ISREG(os.fstat(descriptor).st_mode):
            sync_file(descriptor)
