"""Putting the script's files back as they were at the stop, or naming those that are not."""

from .keeper import Keeper
from .repeat import NotPutBack, RepeatedWrites

__all__ = ["Keeper", "NotPutBack", "RepeatedWrites"]
