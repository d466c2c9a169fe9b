"""What local files need of the operating system: syncs, room, locks, and descriptors that no fork inherits."""

from __future__ import annotations

import ctypes
import errno
import functools
import io
import os
import shutil
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Literal

_MOUNTS = Path("/proc/mounts")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# What a filesystem answers to an operation that it does not have.
NOT_OFFERED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


def sync_file(descriptor: int) -> None:
    if sys.platform != "win32":
        import fcntl

        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, fsync leaves the bytes in the drive's cache.
            try:
                fcntl.fcntl(descriptor, full_sync)
                return
            except OSError as error:
                if error.errno not in NOT_OFFERED:
                    raise
    os.fsync(descriptor)


def sync_folder(folder: str) -> None:
    """Make a folder's names durable, where the platform and the filesystem can."""
    if sys.platform == "win32":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (*NOT_OFFERED, errno.EACCES):
            raise


def make_folders(folder: str) -> None:
    """Always synced: a later save that is durable finds the folder there, and relies on it."""
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        if parent != folder:
            make_folders(parent)
        os.makedirs(folder, exist_ok=True)
        sync_folder(parent)


def has_room(folder: str, size: int) -> bool:
    """True also where the filesystem does not tell."""
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        return not usage.total or usage.free >= size
    return True


def reserve(descriptor: int, size: int) -> None:
    """Ask for the file's blocks at once. That makes the writes faster, and finds a quota before them.

    Not `os.posix_fallocate`: where a filesystem cannot reserve, that writes to every block instead.
    """
    if sys.platform == "linux":
        keep_size, libc = 1, ctypes.CDLL(None, use_errno=True)
        refused = libc.fallocate(descriptor, keep_size, ctypes.c_int64(0), ctypes.c_int64(size))
        if refused and (code := ctypes.get_errno()) in NO_ROOM:
            raise OSError(code, os.strerror(code))


def has_trash(path: str) -> bool:
    """Whether it is on Colab's mount of Google Drive, where a deleted file still counts against the quota."""
    with suppress(OSError):
        mounts = (line.split() for line in _MOUNTS.read_text(errors="replace").splitlines())
        drives = [point.replace("\\040", " ") for _, point, kind, *_ in mounts if kind == "fuse.drive"]
        return any(Path(path).resolve().is_relative_to(drive) for drive in drives)
    return False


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


class FolderLock:
    _descriptor: int | None = None

    def take(self, folder: str) -> bool | None:
        """As `try_lock`."""
        if sys.platform == "win32":
            return None
        if self._descriptor is None:  # Kept before it is locked, so that no interrupt can lose a lock.
            make_folders(os.path.realpath(folder))
            _close_in_children(self)
            self._descriptor = os.open(folder, os.O_RDONLY)
        return try_lock(self._descriptor)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(vars(self).pop("_descriptor"))  # One statement, which an interrupt cannot split.

    def __del__(self) -> None:
        self.close()


# A forked data worker would keep these locked, and their room taken after they are deleted, for as long as it lives.
_unshared: weakref.WeakSet[io.FileIO | FolderLock] = weakref.WeakSet()
_forks = 0


def open_unshared(path: str, mode: Literal["rb", "xb"]) -> io.FileIO:
    """An unbuffered file, which is closed in a forked child."""
    _watch_forks()
    while True:
        forks = _forks
        _close_in_children(file := open(path, mode, buffering=0))  # noqa: SIM115 - the caller closes it
        if mode == "rb" or forks == _forks:
            return file
        file.close()  # Another thread may have forked before it was listed. That child keeps an empty file.
        os.unlink(path)


def _close_in_children(held: io.FileIO | FolderLock) -> None:
    _watch_forks()
    _unshared.add(held)


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_parent=_count_fork, after_in_child=_close_unshared)


def _count_fork() -> None:
    global _forks
    _forks += 1


def _close_unshared() -> None:
    for held in list(_unshared):
        with suppress(OSError):
            held.close()
