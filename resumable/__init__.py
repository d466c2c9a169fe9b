"""Resume PyTorch training bit for bit, or learn by name what differs."""

from ._errors import CheckpointError, CorruptError, MismatchError, ResumeWarning, UnsupportedError
from ._version import __version__

__all__ = [
    "CheckpointError",
    "CorruptError",
    "MismatchError",
    "ResumeWarning",
    "UnsupportedError",
    "__version__",
]
