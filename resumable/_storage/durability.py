"""Making local writes outlast a power cut."""

import errno
import os
import sys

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
