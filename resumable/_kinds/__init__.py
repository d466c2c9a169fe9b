"""One class for each kind of live object, and the registry that holds a state's entries."""

from .base import Entry, Live
from .registry import Registry

__all__ = ["Entry", "Live", "Registry"]
