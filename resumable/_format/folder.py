"""Sharded checkpoints: a folder of generations, of which a pointer file names the committed one."""

from .._storage import Location

POINTER = "current.json"


def is_committed(location: Location) -> bool:
    """Whether a save to this path has ever been completed."""
    return location.child(POINTER).exists() if location.is_dir() else location.exists()
