"""Taking back what the statements that a resume repeats do to files."""

from .handles import lengths_of
from .repeat import RepeatedWrites

__all__ = ["RepeatedWrites", "lengths_of"]
