"""All that a plug-in may use of this package, apart from its public names. The import linter holds them to it.

A `PluginState` captures and restores entries. The trainer writes the files, so a capture is stored `beside` what they
hold already. A `PluginLoader` resumes the trainer's data.
"""

from ..._format.lazy import realize
from ..._format.tree import detached_copy, is_flat, leaves
from ..._storage.faults import CannotReplaceError
from .data import PluginLoader
from .files import copy_to_cpu, is_native_file, replacing_folder, require_intact, save_atomically
from .sharded import load_weights, open_shards
from .state import LoadOptions, PluginState, drawing_from, random_state
from .stored import OTHER_SHARDS, Captured, Opened

__all__ = [
    "OTHER_SHARDS",
    "CannotReplaceError",
    "Captured",
    "LoadOptions",
    "Opened",
    "PluginLoader",
    "PluginState",
    "copy_to_cpu",
    "detached_copy",
    "drawing_from",
    "is_flat",
    "is_native_file",
    "leaves",
    "load_weights",
    "open_shards",
    "random_state",
    "realize",
    "replacing_folder",
    "require_intact",
    "save_atomically",
]
