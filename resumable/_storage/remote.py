"""Object stores and other filesystems, through fsspec."""

from __future__ import annotations

import errno
import io
import os
import posixpath
import tempfile
import threading
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

from .._compat.storage import fetch_range
from .._errors import CheckpointError, UnsupportedError
from .base import Location, Source, Write
from .local import LocalPath
from .stream import StreamSource

_BLOCK = 8 << 20
_END = 256 << 10  # The blocks at both ends are small, since a Run reads those of every checkpoint that it has.
_MAX_PARTS = 9_000  # S3 allows 10,000.
# On these an upload stays invisible until it is committed. Others get a temporary name and a move.
_OBJECT_STORES = {"s3", "gs"}
_ERRNOS = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES, IsADirectoryError: errno.EISDIR}
_ADVICE = {
    "read": "Check the URL, the connection and storage_options, and that nothing is replacing the file",
    "save": "Any earlier checkpoint is intact. Check the bucket or folder, the connection and storage_options",
    "delete": "Check the connection, and that these credentials may delete",
}


def locate_url(url: str, options: dict[str, Any]) -> Location:
    try:
        fs, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        missing = isinstance(error, ImportError) or "Protocol not known" in str(error)
        cure = "Check the protocol, and install its fsspec package" if missing else "Check the URL and storage_options"
        raise UnsupportedError(f"Cannot reach {url}: {error}. {cure}.") from error
    while isinstance(fs, CachingFileSystem):  # A cache would go on serving a checkpoint that has been replaced.
        fs = fs.fs
    return LocalPath(path) if isinstance(fs, LocalFileSystem) else RemotePath(fs, path, url)


@contextmanager
def _as_os_error(name: object, action: str = "read") -> Iterator[None]:
    """Each client library has its own exceptions for a lost connection, and few name the file; users catch one."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename == str(name):
            raise
        code = next((code for cls, code in _ERRNOS.items() if isinstance(error, cls)), getattr(error, "errno", None))
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        message = f"Cannot {action} ({type(error).__name__}: {cause}). {_ADVICE[action]}"
        raise OSError(code or errno.EIO, message, str(name)) from error


class RemotePath(Location):
    def __init__(self, fs: Any, path: str, url: str) -> None:
        self._fs, self.path, self._url = fs, path.rstrip("/"), url.rstrip("/")
        self._protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)

    def __str__(self) -> str:
        return self._url

    @property
    def identity(self) -> str:
        return self._fs.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self._fs, posixpath.dirname(self.path), posixpath.dirname(self._url))

    def child(self, name: str) -> RemotePath:
        return RemotePath(self._fs, f"{self.path}/{name}", f"{self._url}/{name}")

    def _type(self) -> str | None:
        # Not fs.exists(), which on some filesystems answers False for any failure.
        self._fs.invalidate_cache()
        try:
            with _as_os_error(self):
                return self._fs.info(self.path)["type"]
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
                paths = {path.rstrip("/") for path in self._fs.ls(self.path, detail=False)}
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(path) for path in paths - {self.path})

    def remove(self) -> None:
        folder = self.is_dir()
        with _as_os_error(self, "delete"):
            # rm() would expand globs in the name. In reverse order a folder comes after what it holds.
            found = self._fs.find(self.path, withdirs=True, detail=True) if folder else {}
            folders = {path for path, info in found.items() if info["type"] == "directory"}
            if folder:
                folders.add(self.path)
            for path in sorted({*found, self.path}, reverse=True):
                with suppress(FileNotFoundError):
                    if path not in folders:
                        self._fs.rm_file(path)
                    elif not self._protocols & _OBJECT_STORES:
                        self._fs.rmdir(path)

    def abort_uploads(self, abandoned: Callable[[str], bool]) -> None:
        """Drop the parts that killed writers left in this S3 folder, which no listing shows but which are billed."""
        if "s3" in self._protocols:
            bucket, key, _ = self._fs.split_path(self.path)
            prefix = f"{key}/" if key else ""
            with suppress(Exception):  # This takes permissions that saving does not.
                listing = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
                for upload in listing.get("Uploads", ()):
                    if abandoned(upload["Key"].removeprefix(prefix).partition("/")[0]):
                        names = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                        self._fs.call_s3("abort_multipart_upload", **names)

    def open(self) -> Source:
        self._fs.invalidate_cache()
        with _as_os_error(self):
            if "http" in self._protocols:  # Not every web server serves ranges.
                with self._fs.open(self.path, "rb", block_size=0) as file:
                    return StreamSource(SimpleNamespace(read=file.read, close=file.close), self._url, owned=True)
            file = self._fs.open(self.path, "rb", cache_type="none")
            if isinstance(file, io.BytesIO):  # All readers of a memory:// file get one object, with one cursor.
                return StreamSource(io.BytesIO(file.getvalue()), self._url, owned=True)
            return _RemoteSource(file, self._url, concurrent=bool(self._protocols & _OBJECT_STORES))

    @contextmanager
    def create(self, *, size: int, durable: bool) -> Iterator[Write]:
        if self.is_dir():  # An object store would take the file, which then hides the folder.
            raise IsADirectoryError(errno.EISDIR, "Cannot save a file over a folder", str(self))
        with self._committed(size) if self._protocols & _OBJECT_STORES else self._moved() as file:

            def write(data: bytes | memoryview) -> None:
                with _as_os_error(self, "save"):
                    for start in range(0, len(data), _BLOCK):
                        file.write(data[start : start + _BLOCK])

            yield write

    @contextmanager
    def _committed(self, size: int) -> Iterator[Any]:
        # Never `with fs.open(...)`: leaving that block commits even after an exception.
        with _as_os_error(self, "save"):
            file = self._fs.open(self.path, "wb", autocommit=False, block_size=max(_BLOCK, size // _MAX_PARTS))
        try:
            yield file
            with _as_os_error(self, "save"):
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
        file = None
        try:
            with _as_os_error(self, "save"):
                self._fs.makedirs(self.parent.path, exist_ok=True)
                file = self._fs.open(temporary.path, "wb").__enter__()
            yield file
            with _as_os_error(self, "save"):
                file.__exit__(None, None, None)
                if type(self._fs).mv is fsspec.AbstractFileSystem.mv:  # Which copies too, but expands globs.
                    self._fs.cp_file(temporary.path, self.path)
                else:
                    self._fs.mv(temporary.path, self.path)
        finally:
            with suppress(Exception):
                if file is not None:
                    file.close()
            with suppress(OSError):
                temporary.remove()


class _RemoteSource(Source):
    """Fetches each block once, when first needed, and keeps it in a temporary file."""

    def __init__(self, file: Any, name: str, *, concurrent: bool) -> None:
        self._file, self.name, self._concurrent = file, name, concurrent
        file.seek(0, os.SEEK_END)
        self.size = file.tell()
        ends = (_END, self.size - _END) if self.size > 4 * _END else ()
        self._bounds = sorted({*range(0, self.size, _BLOCK), *ends, self.size})
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the source
        self._fetched: set[int] = set()
        self._fetching: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        index = bisect(self._bounds, offset)
        start, end = self._bounds[index - 1 : index + 1]
        with self._lock:
            fetching = self._fetching[start]
        with fetching:
            if start not in self._fetched:
                self._fetch(start, end - start)
        with self._lock:
            self._copy.seek(offset)
            return self._copy.readinto(buffer[: end - offset])

    def _fetch(self, start: int, count: int) -> None:
        with _as_os_error(self.name):
            if self._concurrent:
                data = fetch_range(self._file)(start, start + count)
            else:
                with self._lock:
                    self._file.seek(start)
                    data = self._file.read(count)
        if len(data) != count:  # The transfer's fault and not the file's, so no reason to pass over a checkpoint.
            raise OSError(errno.EIO, f"Cannot read: {len(data):,} of {count:,} bytes came. Try again", self.name)
        try:
            with self._lock:
                self._copy.seek(start)
                self._copy.write(data)
                self._copy.flush()
        except OSError as error:
            advice = f"Free some space in {tempfile.gettempdir()}, or set TMPDIR"
            raise OSError(error.errno, f"Cannot keep the download: {error.strerror}. {advice}", self.name) from error
        self._fetched.add(start)

    def close(self) -> None:
        with suppress(OSError):  # A full disk has been reported.
            self._copy.close()
        self._file.close()
