"""The exceptions and the warning that users catch."""

import inspect
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ._report import printable
from ._secrets import hide_in_urls


def safe_to_show(message: str) -> str:
    """Messages repeat names from files, and URLs. Neither may steer a terminal or give away a password."""
    return "\n".join(map(printable, hide_in_urls(message).split("\n")))


def harmless(error: Exception) -> Exception | None:
    """The error, to be given as a cause. None if a traceback would show something of it that is not safe."""
    shown = "".join(traceback.format_exception(type(error), error, None, limit=0))
    return error if safe_to_show(shown) == shown else None


class CheckpointError(Exception):
    """Base of every error about a checkpoint's content. I/O faults stay `OSError`."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(safe_to_show(arg) if isinstance(arg, str) else arg for arg in args))


class MismatchError(CheckpointError):
    """The checkpoint is valid but does not fit the live objects. Nothing was changed."""


class CorruptError(CheckpointError):
    """The checkpoint is damaged, cut short, or no checkpoint at all."""


class UnsupportedError(CheckpointError):
    """A value cannot be stored, or a file is of a kind or version that cannot be read."""


class ResumeWarning(UserWarning):
    """Something was lost or overridden without being asked for."""


def warn(message: str) -> None:
    """Issue a `ResumeWarning` that points at the first caller outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "resumable":
        frame, level = frame.f_back, level + 1
    warnings.warn(safe_to_show(message), ResumeWarning, stacklevel=level)


class UserCodeError(Exception):
    """The user's code, or another package's, has raised `__cause__`. Users never see this class."""


@contextmanager
def user_code() -> Iterator[None]:
    """Marks a call out of this package. Callers catch `UserCodeError` alone, so that a bug of ours still surfaces."""
    try:
        yield
    except (CheckpointError, OSError):
        raise
    except Exception as error:
        raise UserCodeError(f"{type(error).__name__}: {error}") from error
