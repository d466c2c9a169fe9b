"""Object stores and other filesystems, through fsspec."""

from __future__ import annotations

import errno
import io
import posixpath
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

from fsspec import AbstractFileSystem

from .._errors import safe_to_show
from .base import Location, Source, Temporary, Write
from .download import Download, Request
from .faults import EITHER, INTACT, cannot_replace, deleting, reading, replaced_while_read, saving
from .stream import StreamSource

Info = dict[str, Any]

_OBJECT_STORES = {"gs", "abfs"}  # Their folders are only prefixes, and go with the last file.
# The fields of `info` that change when a file is replaced, and not when it is read.
_VERSION_FIELDS = ("size", "generation", "etag", "ETag", "mtime", "modify", "created", "blob_id", "xet_hash")
_CONCURRENCY = 4
_REQUESTS_PER_CHECK = 32
_COPY_WAITS = (0, 0.1, 0.5, 2, 10, 60)  # In seconds.
_END = 64  # A checkpoint's last bytes hold its digest.


class RemotePath(Location):
    def __init__(self, fs: Any, path: str, url: str, listed: Info | None = None) -> None:
        self.fs, self.path, self._url, self._listed = fs, path.rstrip("/"), url.rstrip("/"), listed
        self._protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)

    def __str__(self) -> str:
        return safe_to_show(self._url)

    @property
    def address(self) -> str:
        return self._url

    @property
    def identity(self) -> str:
        return self.fs.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> RemotePath:
        return type(self)(self.fs, posixpath.dirname(self.path), posixpath.dirname(self._url))

    def child(self, name: str, listed: Info | None = None) -> RemotePath:
        return type(self)(self.fs, f"{self.path}/{name}", f"{self._url}/{name}", listed)

    def _forget(self) -> None:
        """Without a path, the Hub's client would also forget the repository, and spend an API call to find it."""
        self.fs.invalidate_cache(*[self.path] if "hf" in self._protocols else [])

    def _ask(self) -> Info:
        with reading(self):
            self._forget()
            return self.fs.info(self.path)

    def version(self) -> list[object] | None:
        """Tells this content from what the path held before or holds later. None if nothing is there."""
        with suppress(FileNotFoundError):
            return list(map(self._ask().get, _VERSION_FIELDS))
        return None

    def _type(self) -> str | None:
        # Not fs.exists(), which on some filesystems answers False for any failure.
        with suppress(FileNotFoundError):
            return (self._listed or self._ask())["type"]
        return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def size(self) -> int:
        info = self._listed or self._ask()
        with reading(self):
            return self.fs.du(self.path) if info["type"] == "directory" else info["size"]

    def children(self) -> list[Location]:
        try:
            with reading(self):
                self._forget()
                listing = {info["name"].rstrip("/"): info for info in self.fs.ls(self.path, detail=True)}
        except FileNotFoundError:
            return []
        return [self.child(posixpath.basename(path), listing[path]) for path in sorted(listing.keys() - {self.path})]

    def remove(self) -> None:
        folder = self.is_dir()
        with deleting(self):
            # rm() would expand globs in the name. In reverse order a folder comes after what it holds.
            found = self.fs.find(self.path, withdirs=True, detail=True) if folder else {}
            folders = {path for path, info in found.items() if info["type"] == "directory"}
            if folder:
                folders.add(self.path)
            for path in sorted({*found, self.path}, reverse=True):
                with suppress(FileNotFoundError):
                    (self._remove_empty_folder if path in folders else self.fs.rm_file)(path)

    def _remove_empty_folder(self, path: str) -> None:
        if not self._protocols & _OBJECT_STORES:
            self.fs.rmdir(path)

    def discard_unfinished(self, abandoned: Callable[[str], bool]) -> None:
        with suppress(OSError):
            for child in self.children():
                if (temporary := Temporary.parse(child.name)) and abandoned(temporary.target):
                    child.remove()

    def open(self) -> Source:
        with reading(self):
            return self._open()

    def read_range(self, start: int, end: int) -> bytes:
        options = {"cache_type": "none"} if "hf" in self._protocols else {}  # Or it reads 5 MiB ahead each time.
        return self.fs.cat_file(self.path, start=start, end=end, **options)

    def _open(self) -> Source:
        if "http" in self._protocols:  # Not every web server serves ranges.
            with self.fs.open(self.path, "rb", block_size=0) as file:
                return StreamSource(SimpleNamespace(read=file.read, close=file.close), str(self), owned=True)
        if "memory" in self._protocols:  # All who open a file there share one cursor.
            return StreamSource(io.BytesIO(self.fs.cat_file(self.path)), str(self), owned=True)
        return _RemoteDownload(self)

    def create(self, *, size: int, durable: bool) -> AbstractContextManager[Write]:
        if self.is_dir():  # An object store would take the file, which then hides the folder.
            raise IsADirectoryError(errno.EISDIR, "Cannot save a file over a folder", str(self))
        return self._create(size)

    def _create(self, size: int) -> AbstractContextManager[Write]:
        # Azure keeps a blob as it was until its writer closes, and has no move: a copy would first empty the blob.
        return self._written(self.path, closing_leaves=EITHER) if "abfs" in self._protocols else self._moved()

    @contextmanager
    def _written(self, path: str, *, closing_leaves: str) -> Iterator[Write]:
        options = {"finalize_on_close": True} if "gs" in self._protocols else {}  # Zonal buckets wait to be told.
        file = None

        def write(data: bytes | memoryview) -> None:
            assert file is not None
            with saving(self):
                file.write(data)

        try:
            # Never `with fs.open(...)`: leaving that block commits even after an exception.
            with saving(self):
                file = self.fs.open(path, "wb", **options)
                file = file.__enter__()
            yield write
            with saving(self, closing_leaves):
                file.__exit__(None, None, None)
        except BaseException:
            if file is not None and path == self.path:
                file.closed = True  # Or the garbage collector would commit what has been written.
            elif file is not None:
                with suppress(OSError), saving(self):  # The first fault is the one to report.
                    file.close()
            raise

    @contextmanager
    def _moved(self) -> Iterator[Write]:
        """Asks only that the store can put one finished file in another's place."""
        temporary = self.parent.child(Temporary.of(self.name).new_name())
        before = self.version()
        moving = False
        try:
            if not self._protocols & _OBJECT_STORES:
                with saving(self):
                    self.fs.makedirs(self.parent.path, exist_ok=True)
            with self._written(temporary.path, closing_leaves=INTACT) as write:
                yield write
            moving = True
            with saving(self, f"The path may have changed. If so, the new checkpoint is whole at {temporary}"):
                self._take_from(temporary)
            with suppress(OSError):  # The save has succeeded.
                temporary.remove()
        except BaseException:
            with suppress(OSError):
                is_the_only_copy = moving and self.version() != before and not self._is_copy_of(temporary)
                if not is_the_only_copy:
                    temporary.remove()
            raise

    def _take_from(self, temporary: RemotePath) -> None:
        try:
            if hasattr(self.fs, "mv_file"):
                self.fs.mv_file(temporary.path, self.path)
            elif type(self.fs).mv is not AbstractFileSystem.mv:
                self.fs.mv(temporary.path, self.path)
            else:  # The inherited `mv` would expand globs, and delete the source of a copy that is still under way.
                self.fs.cp_file(temporary.path, self.path)
                self._wait_for_copy_of(temporary)
        except NotImplementedError as error:
            raise cannot_replace(self) from error

    def _wait_for_copy_of(self, source: RemotePath) -> None:
        for seconds in _COPY_WAITS:
            time.sleep(seconds)
            if self._is_copy_of(source):
                return
        raise TimeoutError("the store has not finished its copy")

    def _is_copy_of(self, source: RemotePath) -> bool:
        size = source.size()
        end = {"start": max(size - _END, 0), "end": size}
        if not self.exists() or self.size() != size:
            return False
        with reading(self):
            return self.fs.cat_file(self.path, **end) == self.fs.cat_file(source.path, **end)


class _RemoteDownload(Download):
    """Few stores can be asked for one version of a file, so it checks that there is no other before bytes are used.

    One check covers many requests, since a store may limit such calls.
    """

    def __init__(self, location: RemotePath) -> None:
        self._location, self._version = location, location.version()
        self.size = location.fs.size(location.path)
        self._turn = nullcontext() if location.fs.async_impl else threading.Lock()  # Other clients serve one thread.
        self._checked: set[Request] = set()
        self._checking = threading.Lock()
        super().__init__(str(location), _CONCURRENCY)

    def _fetch(self, start: int, end: int) -> int:
        with self._turn:
            data = self._location.read_range(start, end)
        self._keep(start, data)
        return len(data)

    def _make_ready(self, request: Request) -> None:
        if request in self._checked:
            return
        with self._checking:
            if request in self._checked:
                return
            unchecked = (other for other in self._planned() if other not in self._checked)
            batch = [request, *islice(unchecked, _REQUESTS_PER_CHECK)]
            try:
                for member in batch:
                    self._complete(member)
            finally:  # A replaced file also makes requests fail.
                with self._turn:
                    if self._location.version() != self._version:
                        raise replaced_while_read(self.name)
            self._checked.update(batch)
