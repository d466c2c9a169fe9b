"""Putting the script's files back as they were at the stop, or naming those that are not."""

from .handles import lengths_of
from .later import LaterFiles
from .logs import Logs
from .repeat import RepeatedWrites

__all__ = ["LaterFiles", "Logs", "RepeatedWrites", "lengths_of"]
