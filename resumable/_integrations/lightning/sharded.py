"""The folder that `ModelParallelStrategy` writes: `torch.distributed.checkpoint`'s files, and the rest in `meta.pt`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resumable import CorruptError

from ..interface import OTHER_SHARDS, PluginState, open_shards, replacing_folder
from . import private
from .packages import is_sharded

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

REST = "meta.pt"
_OTHER_SHARDS = "resumable"  # A folder in it, for the sharded tensors that Lightning does not save.


def writes_folders(trainer: Trainer) -> bool:
    return is_sharded(trainer.strategy) and private.SAVES_SHARDS(trainer.strategy)


def write(path: Any, state: PluginState, save: Callable[[Path], object], other_shards: Mapping[str, Any]) -> None:
    """Lightning writes into the folder that is there, so a kill would leave it half old and half new."""
    from torch.distributed import checkpoint

    with replacing_folder(Path(state.ranks.broadcast(path)), state.ranks) as folder:
        save(folder)
        state.ranks.agree(lambda: None)  # Rank 0 writes the rest alone.
        if other_shards:
            checkpoint.save(dict(other_shards), checkpoint_id=folder / _OTHER_SHARDS)


def read_shards(folder: Path, state: PluginState, resources: ExitStack) -> dict[str, Any]:
    """What the folder's `meta.pt` lacks of a checkpoint. No tensor is read into memory yet."""
    if not state.ranks.on_first_rank((folder / REST).is_file):
        raise CorruptError(f"{folder} has no {REST}, so its save or its copy was not finished. Use an earlier one.")
    shards = open_shards(folder, resources, state.ranks)
    optimizers = takewhile(shards.__contains__, (f"optimizer_{index}" for index in count()))
    found = {"state_dict": shards.get("state_dict", {}), "optimizer_states": [shards[key] for key in optimizers]}
    if state.ranks.on_first_rank((folder / _OTHER_SHARDS).is_dir):
        found[OTHER_SHARDS] = open_shards(folder / _OTHER_SHARDS, resources, state.ranks)
    return found
