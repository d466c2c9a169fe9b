"""Weights on their own, in files that other tools open."""

from .averaging import average
from .exporting import export

__all__ = ["average", "export"]
