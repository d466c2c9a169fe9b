"""`resumable.loop`: a script's own `for` loops as the place to save and resume."""

from .iterables import Loop, loop

__all__ = ["Loop", "loop"]
