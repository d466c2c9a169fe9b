"""Local files, replaced atomically."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from .base import Location, Source, Temporary, Write
from .disk import (
    NO_ROOM,
    NOT_OFFERED,
    has_room,
    has_trash,
    make_folders,
    open_unshared,
    reserve,
    sync_file,
    sync_folder,
    try_lock,
)
from .faults import EITHER, INTACT, cannot_replace
from .stream import StreamSource, write_all

_WRITEBACK_BYTES = 32 << 20
_STALE_SECONDS = 3600  # A temporary file that has not grown for this long has no writer.
_CURES = {
    **dict.fromkeys((*NO_ROOM, errno.EFBIG), "Free some space, or save to another disk"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Save to a file in a writable folder"),
}


class LocalPath(Location):
    def __init__(self, path: str, shown: str | None = None) -> None:
        path = os.path.expanduser(path)
        # Fixed now, so that a later chdir cannot redirect a background write.
        self.path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        self._shown = shown or path

    def __str__(self) -> str:
        return self._shown

    @property
    def address(self) -> str:
        return self.path

    @property
    def identity(self) -> str:
        return os.path.realpath(self.path)

    @property
    def name(self) -> str:
        return os.path.basename(os.path.normpath(self.path))

    @property
    def parent(self) -> LocalPath:
        return LocalPath(os.path.dirname(os.path.normpath(self.path)))

    def child(self, name: str) -> LocalPath:
        return LocalPath(os.path.join(self.path, name), os.path.join(self._shown, name))

    def exists(self) -> bool:
        # A link to nowhere, or a folder that may not be searched, is unreadable rather than absent.
        try:
            os.lstat(self.path)
        except FileNotFoundError:
            return False
        return True

    def is_dir(self) -> bool:
        return os.path.isdir(self.path)

    def children(self) -> list[Location]:
        try:
            return [self.child(name) for name in sorted(os.listdir(self.path))]
        except FileNotFoundError:
            return []

    def size(self) -> int:
        return sum(child.size() for child in self.children()) if self.is_dir() else os.path.getsize(self.path)

    def discard_unfinished(self, abandoned: Callable[[str], bool]) -> None:
        _sweep(self.path, lambda temporary: abandoned(temporary.target))

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if has_trash(self.path) and not os.path.islink(self.path):
                _empty(self.path)  # Nowhere else, since it would break a reader and a hard link.
            if self.is_dir() and not os.path.islink(self.path):
                shutil.rmtree(self.path)
            else:
                os.unlink(self.path)

    def exchange(self, other: LocalPath, *, durable: bool) -> bool:
        """Atomically trade places with a file or folder in the same folder. False where that cannot be done."""
        swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
        at_cwd, exchange = -100, 2
        if swap is None or swap(at_cwd, os.fsencode(self.path), at_cwd, os.fsencode(other.path), exchange):
            return False
        if durable:
            sync_folder(self.parent.path)
        return True

    def open(self) -> Source:
        file = open_unshared(self.path, "rb")
        if hasattr(os, "preadv") and file.seekable():
            return _FileSource(file, str(self))
        return StreamSource(file, str(self), owned=True)

    @contextmanager
    def create(self, *, size: int, durable: bool) -> Iterator[Write]:
        if self.path.endswith(("/", os.sep)):
            raise IsADirectoryError(errno.EISDIR, "Cannot save: this names a folder. Add a file name", str(self))
        target = os.path.realpath(self.path)  # Replace what a link points to, not the link.
        if os.path.isdir(target):
            raise IsADirectoryError(errno.EISDIR, "Cannot save a file over a folder", str(self))
        if os.path.exists(target) and not os.path.isfile(target):  # A device or a pipe must not be renamed over.
            with (
                _saving(self, "It is a device or a pipe, and may have taken a part"),
                open(target, "wb", buffering=0) as file,
            ):
                yield lambda data: write_all(file, data)
            return
        with ExitStack() as cleanup:
            with _saving(self, INTACT):
                replacement = _Replacement(target, size, durable, cleanup)
                yield replacement.write
                replacement.finish()
            self._rename(replacement.path, target)
        if durable:
            with _saving(self, f"{EITHER}, as a power cut may undo the save"):
                sync_folder(os.path.dirname(target))

    def _rename(self, temporary: str, target: str) -> None:
        try:
            os.replace(temporary, target)
        except OSError as error:
            if error.errno in NOT_OFFERED:
                raise cannot_replace(self) from error
            # A network filesystem may have renamed the file and lost the answer.
            with _saving(self, INTACT if os.path.exists(temporary) else EITHER):
                raise


@contextmanager
def _saving(location: Location, outcome: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        cure = _CURES.get(error.errno, "Check the path and its disk")
        raise OSError(error.errno, f"Cannot save: {error.strerror}. {outcome}. {cure}", str(location)) from error


class _FileSource(Source):
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name, self.size = file, name, os.fstat(file.fileno()).st_size

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        return os.preadv(self._file.fileno(), [buffer], offset)

    def close(self) -> None:
        self._file.close()


class _Replacement:
    """The temporary file that will take a target's place. It is locked for as long as its writer lives."""

    def __init__(self, target: str, size: int, durable: bool, cleanup: ExitStack) -> None:
        self._size, self._durable, self._written_back = size, durable, 0
        folder, name = os.path.split(target)
        ours = Temporary.of(name)
        make_folders(folder)
        _sweep(folder, lambda temporary: temporary == ours, needs_lock=True)
        _require_room(folder, size, ours.target)
        while True:
            self.path = os.path.join(folder, ours.new_name())
            cleanup.callback(_unlink, self.path)  # First, so that no interrupt can come between.
            self._file = cleanup.enter_context(open_unshared(self.path, "xb"))
            # Another writer may have swept it away in the moment before the lock.
            if try_lock(self._file.fileno()) is not False and os.path.exists(self.path):
                break
        replaces = os.path.exists(target)
        if replaces:
            with suppress(OSError):  # Some mounts have no modes.
                os.chmod(self.path, stat.S_IMODE(os.stat(target).st_mode))
        # ext4 flushes a file that is renamed over another, but not a reserved one. Without fsync, keep that flush.
        if durable or not replaces:
            reserve(self._file.fileno(), size)

    def write(self, data: bytes | memoryview) -> None:
        write_all(self._file, data)
        if self._durable and hasattr(os, "posix_fadvise"):
            count = self._file.tell() - self._written_back
            if count >= _WRITEBACK_BYTES:
                # On dirty pages this starts the disk writing and evicts nothing, which leaves less for the last sync.
                with suppress(OSError):
                    os.posix_fadvise(self._file.fileno(), self._written_back, count, os.POSIX_FADV_DONTNEED)
                self._written_back += count

    def finish(self) -> None:
        if self._file.tell() < self._size:
            with suppress(OSError):
                self._file.truncate()  # Gives back what was reserved and not used.
        if self._durable:
            sync_file(self._file.fileno())
        if sys.platform == "win32":  # There an open file cannot be renamed; elsewhere closing drops the lock.
            self._file.close()
        else:  # Network filesystems report a failed write when a descriptor is closed.
            os.close(os.dup(self._file.fileno()))


def _unlink(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _require_room(folder: str, size: int, target: str) -> None:
    """A write that cannot fit would first take the last free bytes from every other program."""
    if not has_room(folder, size):  # Perhaps another host was killed while it wrote the same file.
        _sweep(folder, lambda temporary: temporary.target == target)
    if not has_room(folder, size):
        free = shutil.disk_usage(folder).free
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}. It needs {size:,} bytes, and {free:,} are free")


def _empty(path: str) -> None:
    for file in [Path(path), *Path(path).rglob("*")]:
        if file.is_file() and not file.is_symlink():
            os.truncate(file, 0)


def _sweep(folder: str, abandoned: Callable[[Temporary], bool], *, needs_lock: bool = False) -> None:
    """Delete the temporary files that no writer has locked, if they are `abandoned` or stale.

    A free lock alone proves nothing: on BeeGFS, and on Lustre with `localflock`, other hosts' locks are not seen.
    """
    with suppress(OSError):
        for name in os.listdir(folder):
            if temporary := Temporary.parse(name):
                with suppress(OSError):
                    _sweep_file(os.path.join(folder, name), abandoned(temporary), needs_lock)


def _sweep_file(path: str, abandoned: bool, needs_lock: bool) -> None:
    stale = time.time() - os.path.getmtime(path) > _STALE_SECONDS
    if not (abandoned or stale):
        return
    if sys.platform == "win32":
        os.unlink(path)  # Fails while the writer has it open.
        return
    with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:
        locked = try_lock(file.fileno())
        may_go_unlocked = stale or not needs_lock
        if locked or (locked is None and may_go_unlocked):
            os.unlink(path)
