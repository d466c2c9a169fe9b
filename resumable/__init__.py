"""Resume PyTorch training bit for bit, or learn by name what differs.

Importing this has no side effect. Each name is imported on first use, so a script pays only for what it uses.
"""

import importlib as _importlib
import typing as _typing

from . import _garbage

if _typing.TYPE_CHECKING:
    from ._check import Finding
    from ._errors import CheckpointError, CorruptError, MismatchError, ResumeWarning, UnsupportedError
    from ._kinds.module.frozen import trainable
    from ._kinds.values.objects import register
    from ._loader import ResumableLoader
    from ._loop import loop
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
    "loop",
    "optimizer_state_dict",
    "read",
    "register",
    "trainable",
]

_NAMES_BY_MODULE = {
    "._check": ("Finding",),
    "._errors": ("CheckpointError", "CorruptError", "MismatchError", "ResumeWarning", "UnsupportedError"),
    "._kinds.module.frozen": ("trainable",),
    "._kinds.values.objects": ("register",),
    "._loader": ("ResumableLoader",),
    "._loop": ("loop",),
    "._optimizer_dicts": ("load_optimizer_state_dict", "optimizer_state_dict"),
    "._read": ("read",),
    "._report": ("Change", "LoadReport"),
    "._run": ("CheckpointRecord", "Run", "checkpoints", "history"),
    "._state": ("ResumableState",),
    "._tools.weights": ("average", "export"),
    "._version": ("__version__",),
}
_MODULES = ("lightning", "testing", "transformers")


if not _typing.TYPE_CHECKING:  # A type checker would take any name for one of these.

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return _importlib.import_module(f"{__name__}.{name}")
        module = next((module for module, names in _NAMES_BY_MODULE.items() if name in names), None)
        if module is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _garbage.collection_postponed():  # One full collection of torch's objects takes as long as the import.
            globals()[name] = getattr(_importlib.import_module(module, __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
