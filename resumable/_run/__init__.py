"""A folder of checkpoints that outlives the processes which write it."""

from .inspection import CheckpointRecord, checkpoints, history
from .run import Run

__all__ = ["CheckpointRecord", "Run", "checkpoints", "history"]
