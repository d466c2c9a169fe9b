"""Resume PyTorch training bit for bit, or learn by name what differs."""

import importlib as _importlib
import typing as _typing

from . import _garbage

with _garbage.collection_postponed():  # One full collection of torch's objects takes as long as all these imports.
    from ._check import Finding
    from ._errors import CheckpointError, CorruptError, MismatchError, ResumeWarning, UnsupportedError
    from ._kinds.module.frozen import trainable
    from ._kinds.values.registered import register
    from ._loader import ResumableLoader
    from ._optimizer_dicts import load_optimizer_state_dict, optimizer_state_dict
    from ._read import read
    from ._report import Change, LoadReport
    from ._run import CheckpointRecord, Run, checkpoints, history
    from ._state import ResumableState
    from ._tools.weights import average, export
    from ._version import __version__

__all__ = [
    "Change",
    "CheckpointError",
    "CheckpointRecord",
    "CorruptError",
    "Finding",
    "LoadReport",
    "MismatchError",
    "ResumableLoader",
    "ResumableState",
    "ResumeWarning",
    "Run",
    "UnsupportedError",
    "__version__",
    "average",
    "checkpoints",
    "export",
    "history",
    "load_optimizer_state_dict",
    "optimizer_state_dict",
    "read",
    "register",
    "trainable",
]


if not _typing.TYPE_CHECKING:  # A type checker would take any name for one of these.

    def __getattr__(name: str) -> object:
        """`resumable.lightning` and its like are imported on first use, since they import what they plug into."""
        if name in ("lightning", "testing", "transformers"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
