"""The exceptions and the warning that users catch."""

import sys
import warnings


class CheckpointError(Exception):
    """Base of every error about a checkpoint's content. I/O faults stay `OSError`."""


class MismatchError(CheckpointError):
    """The checkpoint is sound but does not fit the live objects. Nothing was changed."""


class CorruptError(CheckpointError):
    """The checkpoint is damaged, cut short, or no checkpoint at all."""


class UnsupportedError(CheckpointError):
    """A value cannot be stored, or a file is of a kind or version that cannot be read."""


class ResumeWarning(UserWarning):
    """Something was lost or overridden without being asked for."""


def warn(message: str) -> None:
    """Issue a `ResumeWarning` that points at the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "resumable":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ResumeWarning, stacklevel=level)
