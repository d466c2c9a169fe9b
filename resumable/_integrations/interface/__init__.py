"""All that a plug-in may use of this package, apart from its public names. The import linter holds them to it.

A `PluginState` captures and restores entries. The trainer writes the files, so a capture is stored `beside` what they
hold already. A `PluginLoader` resumes the trainer's data.
"""

from .data import PluginLoader
from .state import LoadOptions, PluginState, drawing_from, random_state
from .stored import Captured, Opened

__all__ = ["Captured", "LoadOptions", "Opened", "PluginLoader", "PluginState", "drawing_from", "random_state"]
