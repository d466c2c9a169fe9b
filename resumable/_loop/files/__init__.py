"""Putting the script's files back as they were at the stop, or naming those that are not."""

from .handles import lengths_of
from .later import LaterFiles
from .logs import Logs
from .nearby import folders_around, times_around
from .repeat import NotPutBack, RepeatedWrites

__all__ = ["LaterFiles", "Logs", "NotPutBack", "RepeatedWrites", "folders_around", "lengths_of", "times_around"]
