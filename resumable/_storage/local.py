"""Local files, replaced atomically."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from .base import Location, Source, Write
from .stream import StreamSource, write_all

TEMPORARY = re.compile(r"\.resumable-[0-9a-f]{16}\.tmp")
_WRITEBACK_BYTES = 32 << 20


class LocalPath(Location):
    def __init__(self, path: str, shown: str | None = None) -> None:
        path = os.path.expanduser(path)
        # Fixed now, so that a later chdir cannot redirect a background write.
        self.path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        self._shown = shown or path

    def __str__(self) -> str:
        return self._shown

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

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except FileNotFoundError:
            return []

    def remove(self) -> None:
        with suppress(FileNotFoundError):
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
        file = open(self.path, "rb", buffering=0)  # noqa: SIM115 - the source closes it
        if hasattr(os, "preadv") and file.seekable():
            return _FileSource(file, str(self))
        return StreamSource(file, str(self), owned=True)

    @contextmanager
    def create(self, *, size: int, durable: bool) -> Iterator[Write]:
        if self.path.endswith(("/", os.sep)):
            raise IsADirectoryError(errno.EISDIR, "Cannot save: this names a folder. Add a file name", str(self))
        target = os.path.realpath(self.path)  # Replace what a link points to, not the link.
        try:
            old_mode = os.stat(target).st_mode if os.path.exists(target) else None
            if old_mode is None or stat.S_ISREG(old_mode):
                with _replacing(target, old_mode, size, durable) as write:
                    yield write
            else:  # A device or a pipe must not be renamed over; a folder raises here.
                with open(target, "wb", buffering=0) as file:
                    yield lambda data: write_all(file, data)
        except OSError as error:
            if error.errno is None:
                raise
            advice = "Any earlier checkpoint is intact. Free some space, or save to a file in a writable folder"
            raise OSError(error.errno, f"Cannot save: {error.strerror}. {advice}", str(self)) from error
        if durable:
            sync_folder(os.path.dirname(target))


class _FileSource(Source):
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name, self.size = file, name, os.fstat(file.fileno()).st_size

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        return os.preadv(self._file.fileno(), [buffer], offset)

    def close(self) -> None:
        self._file.close()


def sync_folder(folder: str) -> None:
    """Make a folder's names durable, where the platform and the filesystem can."""
    if sys.platform == "win32":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


@contextmanager
def _replacing(target: str, old_mode: int | None, size: int, durable: bool) -> Iterator[Write]:
    folder = os.path.dirname(target)
    make_folders(folder, durable)
    _remove_abandoned(folder)
    file, temporary = _open_temporary(folder)
    started = 0

    def write(data: bytes | memoryview) -> None:
        nonlocal started
        write_all(file, data)
        if durable and hasattr(os, "posix_fadvise") and (count := file.tell() - started) >= _WRITEBACK_BYTES:
            # On dirty pages this starts the disk writing and evicts nothing, which leaves less for the last fsync.
            with suppress(OSError):
                os.posix_fadvise(file.fileno(), started, count, os.POSIX_FADV_DONTNEED)
            started += count

    try:
        with file:
            if old_mode is not None:
                with suppress(OSError):  # Some mounts have no modes.
                    os.chmod(temporary, stat.S_IMODE(old_mode))
            # ext4 flushes a file that is renamed over another, but not a reserved one. Without fsync, keep that flush.
            if durable or old_mode is None:
                _reserve(file.fileno(), size)
            yield write
            if file.tell() < size:
                with suppress(OSError):
                    file.truncate()  # Gives back what was reserved and not used.
            if durable:
                os.fsync(file.fileno())
            if sys.platform == "win32":  # There an open file cannot be renamed; elsewhere closing drops the lock.
                file.close()
            else:  # Network filesystems report a failed write when a descriptor is closed.
                os.close(os.dup(file.fileno()))
            os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def _reserve(descriptor: int, size: int) -> None:
    """Ask for the file's blocks at once, which makes the writes faster. A refusal is left for the writes to report.

    Not `os.posix_fallocate`: where a filesystem cannot reserve, that writes to every block instead.
    """
    if sys.platform == "linux":
        keep_size = 1
        ctypes.CDLL(None).fallocate(descriptor, keep_size, ctypes.c_int64(0), ctypes.c_int64(size))


def make_folders(folder: str, durable: bool) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        if parent != folder:
            make_folders(parent, durable)
        os.makedirs(folder, exist_ok=True)
        if durable:
            sync_folder(parent)


def _open_temporary(folder: str) -> tuple[IO[bytes], str]:
    """A new file, locked for as long as its writer lives."""
    while True:
        path = os.path.join(folder, f".resumable-{os.urandom(8).hex()}.tmp")
        file = open(path, "xb", buffering=0)  # noqa: SIM115 - the caller closes it
        # Another writer may have taken it for abandoned in the moment before the lock.
        if try_lock(file.fileno()) is not False and os.path.exists(path):
            return file, path
        file.close()


def _remove_abandoned(folder: str) -> None:
    with suppress(OSError):
        for name in filter(TEMPORARY.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            with suppress(OSError):
                if sys.platform == "win32":  # Fails while the writer has it open.
                    os.unlink(path)
                    continue
                with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:
                    if try_lock(file.fileno()):
                        os.unlink(path)


def try_lock(descriptor: int) -> bool | None:
    """Take a lock that ends with the process. False if another holds it; None where there are no locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True
