"""What a run's folder holds, and what its rules keep. Nothing here writes or locks, so a trainer may be at work."""

from .catalog import Catalog, is_run_folder
from .table import CheckpointRecord, checkpoints

__all__ = ["Catalog", "CheckpointRecord", "checkpoints", "is_run_folder"]
