"""Data that resumes in the middle of an epoch."""

from .bare import Bare, HubStream, Nodes
from .loader import ResumableLoader, cursor_of, is_inside_an_epoch
from .stateful import Prepared, Stateful
from .subclassed import Subclassed

# What keeps a position of its own, and is an entry without a wrapper. The first that accepts a value gets it.
BARE_KINDS: tuple[type[Bare], ...] = (Prepared, Stateful, Subclassed, Nodes, HubStream)

__all__ = ["BARE_KINDS", "HubStream", "ResumableLoader", "cursor_of", "is_inside_an_epoch"]
