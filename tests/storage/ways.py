"""Two ways to keep checkpoints under a root folder, for one process or for two ranks with a sharded state.

Each can `save` a step, `load` and tell which step that gave, and list the `litter` that no checkpoint needs.
"""

import warnings
from contextlib import suppress

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from resumable import ResumableState, Run, read


def state_at(step):
    """Its data equal its step."""
    data = torch.full((8,), step)
    if not dist.is_initialized():
        return ResumableState(data=data, step=step)
    shard = DTensor.from_local(data[:4], init_device_mesh("cpu", (2,)), [Shard(0)])
    return ResumableState(data=shard, step=step, process_group=dist.group.WORLD)


def alone():
    """One process can read what the ranks have saved, which is quicker."""
    return ResumableState(data=torch.full((8,), 0))


def whole_step(state):
    assert state.data.unique().tolist() == [state.step]
    return state.step


class Saves:
    """To one path, in folders that do not exist yet."""

    @staticmethod
    def save(root, step, **options):
        state_at(step).save(root / "new/deep/c", **options)

    @staticmethod
    def load(root):
        state, path = alone(), root / "new/deep/c"
        state.load(path, missing_ok=True)
        with suppress(OSError):  # Ranks may have left an empty folder, over which one process saves no file.
            path.rmdir()
        return whole_step(state)

    @staticmethod
    def litter(root):
        folder = root / "new/deep"
        older_generations = sorted(folder.glob("c/generation-*"))[:-1]
        replaced_file = folder.glob(".c.resumable-folder") if (folder / "c").is_dir() else ()
        return [*folder.glob(".resumable-*"), *folder.glob("c/**/.resumable-*"), *older_generations, *replaced_file]


class Runs:
    """Each save prunes the one before."""

    @staticmethod
    def save(root, step):
        with warnings.catch_warnings(), Run(root / "run", state_at(0), keep_last=1) as run:
            warnings.filterwarnings("ignore", "An old checkpoint .* could not be deleted")
            run.resume()
            run.state.data.fill_(step)
            run.state.step = step
            run.save()

    @staticmethod
    def load(root):
        run = Run(root / "run", alone())
        for path in run.checkpoints:
            read(path)
        run.resume()
        return whole_step(run.state)

    @staticmethod
    def litter(root):
        return sorted(path.name for path in (root / "run").iterdir())[:-1]
