"""Object stores and other filesystems, through fsspec."""

from __future__ import annotations

import errno
import os
import posixpath
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from .._errors import CheckpointError, CorruptError, UnsupportedError
from .base import Location, Source, Write
from .local import LocalPath

_BLOCK = 8 << 20
_MAX_PARTS = 9_000  # S3 allows 10,000.
# On these an upload stays invisible until it is committed. Others get a temporary name and a move.
_DEFERRED_COMMIT = {"s3", "s3a", "gs", "gcs"}


def locate_url(url: str, options: dict[str, Any]) -> Location:
    try:
        fs, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise UnsupportedError(f"Cannot reach {url}: {error}. Install the fsspec package for this protocol.") from error
    return LocalPath(path) if isinstance(fs, LocalFileSystem) else RemotePath(fs, path, url)


@contextmanager
def _as_os_error(name: object) -> Iterator[None]:
    """Each client library has its own exceptions for a lost connection; users catch one."""
    try:
        yield
    except (OSError, CheckpointError):
        raise
    except Exception as error:
        raise OSError(errno.EIO, f"{type(error).__name__}: {error}", str(name)) from error


class RemotePath(Location):
    def __init__(self, fs: Any, path: str, url: str) -> None:
        self._fs, self._path, self._url = fs, path.rstrip("/"), url.rstrip("/")

    def __str__(self) -> str:
        return self._url

    @property
    def identity(self) -> str:
        return self._fs.unstrip_protocol(self._path)

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self._fs, posixpath.dirname(self._path), posixpath.dirname(self._url))

    def child(self, name: str) -> RemotePath:
        return RemotePath(self._fs, f"{self._path}/{name}", f"{self._url}/{name}")

    def _type(self) -> str | None:
        # Not fs.exists(), which on some filesystems answers False for any failure.
        self._fs.invalidate_cache()
        try:
            with _as_os_error(self):
                return self._fs.info(self._path)["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def names(self) -> list[str]:
        self._fs.invalidate_cache()
        try:
            with _as_os_error(self):
                paths = {path.rstrip("/") for path in self._fs.ls(self._path, detail=False)}
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(path) for path in paths - {self._path})

    def remove(self) -> None:
        with _as_os_error(self), suppress(FileNotFoundError):
            # rm() would expand globs in the name.
            for path in self._fs.find(self._path) if self.is_dir() else [self._path]:
                self._fs.rm_file(path)

    def open(self) -> Source:
        self._fs.invalidate_cache()
        with _as_os_error(self):
            return _RemoteSource(self._fs.open(self._path, "rb", cache_type="none"), self._url)

    @contextmanager
    def create(self, *, size: int, durable: bool) -> Iterator[Write]:
        protocols = {self._fs.protocol} if isinstance(self._fs.protocol, str) else set(self._fs.protocol)
        with self._committed(size) if protocols & _DEFERRED_COMMIT else self._moved() as file:

            def write(data: bytes | memoryview) -> None:
                with _as_os_error(self):
                    for start in range(0, len(data), _BLOCK):
                        file.write(data[start : start + _BLOCK])

            yield write

    @contextmanager
    def _committed(self, size: int) -> Iterator[Any]:
        # Never `with fs.open(...)`: leaving that block commits even after an exception.
        with _as_os_error(self):
            file = self._fs.open(self._path, "wb", autocommit=False, block_size=max(_BLOCK, size // _MAX_PARTS))
        try:
            yield file
            with _as_os_error(self):
                file.close()
                file.commit()
        except BaseException:
            with suppress(Exception):
                file.discard()
            file.closed = True  # Or the garbage collector would try to finish the upload.
            raise

    @contextmanager
    def _moved(self) -> Iterator[Any]:
        temporary = self.parent.child(f".resumable-{os.urandom(8).hex()}.tmp")
        if self.is_dir():
            raise IsADirectoryError(errno.EISDIR, "Cannot save a file over a folder", str(self))
        try:
            with _as_os_error(self):
                self._fs.makedirs(self.parent._path, exist_ok=True)
                with self._fs.open(temporary._path, "wb") as file:
                    yield file
                self._fs.mv(temporary._path, self._path)
        except BaseException:
            with suppress(OSError):
                temporary.remove()
            raise


class _RemoteSource(Source):
    """Fetches each block once, when first needed, and keeps it in a temporary file."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self.name = file, name
        file.seek(0, os.SEEK_END)
        self.size = file.tell()
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the source
        self._fetched: set[int] = set()
        self._lock = threading.Lock()

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        start = offset - offset % _BLOCK
        with self._lock:
            if start not in self._fetched:
                self._fetch(start, min(_BLOCK, self.size - start))
            self._copy.seek(offset)
            return self._copy.readinto(buffer[: start + _BLOCK - offset])

    def _fetch(self, start: int, count: int) -> None:
        with _as_os_error(self.name):
            self._file.seek(start)
            data = self._file.read(count)
        if len(data) != count:
            raise CorruptError(f"{self.name} was cut short while it was being read.")
        self._copy.seek(start)
        self._copy.write(data)
        self._fetched.add(start)

    def close(self) -> None:
        self._copy.close()
        self._file.close()
