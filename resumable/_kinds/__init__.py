"""One class for each kind of live object, which captures it and plans its load, and the registry of a state's."""

from .base import AfterWeights, Entry, Live, Load
from .registry import Registry
from .tracker import Variables

__all__ = ["AfterWeights", "Entry", "Live", "Load", "Registry", "Variables"]
