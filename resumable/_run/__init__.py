"""A folder of checkpoints that outlives the processes which write it."""

from .run import Run

__all__ = ["Run"]
