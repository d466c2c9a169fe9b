"""All that a plug-in may use of this package, apart from its public names. The import linter holds them to it.

A `PluginState` captures and restores entries. The trainer writes the files, so a capture is stored `beside` what they
hold already. A `PluginLoader` resumes the trainer's data.
"""

from ..._distributed.group import Group as Ranks
from ..._errors import warn
from ..._format.lazy import realize
from ..._format.tree import detached_copy, is_flat, leaves, map_leaves
from ..._generators import is_generator
from ..._report import brief
from ..._storage.faults import CannotReplaceError
from .data import PluginLoader
from .earlier import Earlier
from .epoch_start import EpochStart, is_bulky
from .files import copy_to_cpu, is_native_file, replacing_folder, require_intact, save_atomically
from .job import Job
from .models import clean_parameters, fingerprints, has_adapters, is_sharded, trusting, unwrapped
from .seal import PROGRESS, SEAL, Seal, Sealer
from .sharded import load_weights, open_shards
from .signals import own_handler
from .state import LoadOptions, PluginState, RandomState, drawing_from, random_state, set_random_state
from .stored import OTHER_SHARDS, REST, Captured, Opened, decode_value, stripped_entries

__all__ = [
    "OTHER_SHARDS",
    "PROGRESS",
    "REST",
    "SEAL",
    "CannotReplaceError",
    "Captured",
    "Earlier",
    "EpochStart",
    "Job",
    "LoadOptions",
    "Opened",
    "PluginLoader",
    "PluginState",
    "RandomState",
    "Ranks",
    "Seal",
    "Sealer",
    "brief",
    "clean_parameters",
    "copy_to_cpu",
    "decode_value",
    "detached_copy",
    "drawing_from",
    "fingerprints",
    "has_adapters",
    "is_bulky",
    "is_flat",
    "is_generator",
    "is_native_file",
    "is_sharded",
    "leaves",
    "load_weights",
    "map_leaves",
    "open_shards",
    "own_handler",
    "random_state",
    "realize",
    "replacing_folder",
    "require_intact",
    "save_atomically",
    "set_random_state",
    "stripped_entries",
    "trusting",
    "unwrapped",
    "warn",
]
