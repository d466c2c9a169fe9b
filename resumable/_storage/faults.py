"""I/O faults as users meet them: one `OSError` that names the path, what became of the checkpoint, and the cure."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .._errors import CheckpointError, UnsupportedError, harmless, safe_to_show

INTACT = "Any earlier checkpoint is intact"
# A commit may have been carried out although its answer was lost.
EITHER = "The path holds the earlier checkpoint or the new one"

_ERRNOS = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES, IsADirectoryError: errno.EISDIR}


class CannotReplaceError(UnsupportedError, OSError):
    """The filesystem has no way to put a whole file in place in one step."""


def cannot_replace(name: object) -> CannotReplaceError:
    message = (
        "Cannot save: this filesystem cannot rename a file, so a save that is cut off would destroy the last one. "
        f"{INTACT}. For a mounted bucket use its URL, such as s3://bucket/path; otherwise save to another disk"
    )
    return CannotReplaceError(errno.ENOTSUP, message, str(name))


def replaced_while_read(name: object) -> OSError:
    """Not a `CorruptError`: both versions may be valid."""
    return OSError(errno.ESTALE, "Cannot read: something is replacing the file. Try again", str(name))


@contextmanager
def _as_os_error(name: object, action: str, advice: str) -> Iterator[None]:
    """Each client library has its own exceptions for a lost connection, and few name the file; users catch one."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename == str(name) and harmless(error):
            raise
        code = next((code for cls, code in _ERRNOS.items() if isinstance(error, cls)), getattr(error, "errno", None))
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        message = f"Cannot {action} ({type(error).__name__}: {cause}). {advice}"
        raise OSError(code or errno.EIO, safe_to_show(message), str(name)) from harmless(error)


def reading(name: object) -> AbstractContextManager[None]:
    return _as_os_error(name, "read", "Check the URL, the connection and storage_options")


def saving(name: object, outcome: str = INTACT) -> AbstractContextManager[None]:
    return _as_os_error(name, "save", f"{outcome}. Check the bucket or folder, the connection and storage_options")


def deleting(name: object) -> AbstractContextManager[None]:
    return _as_os_error(name, "delete", "Check the connection, and that these credentials may delete")
