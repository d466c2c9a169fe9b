"""Other libraries' loaders and streams, registered without a `ResumableLoader`. They keep their own position."""

from .base import Bare
from .hub import HubStream
from .nodes import Nodes
from .stateful import Prepared, Stateful

KINDS: tuple[type[Bare], ...] = (Prepared, Stateful, Nodes, HubStream)  # The first that accepts a value gets it.

__all__ = ["KINDS", "Bare", "HubStream"]
