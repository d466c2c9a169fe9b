"""One adapter for each way to checkpoint, used as its own documentation advises.

All save the unwrapped model, the optimizer, scheduler, loader, counters, losses and torch's generator.

- `torch.save` stores a dict of state dicts, loaded with `weights_only=True`. Told of a changed layer, it renames or
  drops the weights' keys and loads with `strict=False`. The optimizer's dict is not edited.
- safetensors stores the same dict, with all but tensors in the metadata. Optimizer state is copied out of the mapped
  file, or it would not be read until the next step.
- DCP uses `get_state_dict` and `set_state_dict`. Told of a changed layer, it renames or drops the requested keys, with
  `strict=False` and `allow_partial_load`.
- accelerate uses its stateful loader and seedable sampler. Told of a changed layer, it passes `strict=False`.
- torch-checkpointing is only timed, without direct I/O, which fails on ext4. Its optimizer state is copied too.
"""

from __future__ import annotations

import ast
import logging
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.utils.data import DataLoader, Dataset

from resumable import ResumableLoader, ResumableState

BATCH = 4


@dataclass
class Job:
    """What a training script has to save. An adapter may replace a field with its own wrapper."""

    model: nn.Module
    optimizer: Any
    scheduler: Any = None
    dataset: Dataset[Any] | None = None
    loader: Any = None  # Made from the dataset by the adapter.
    progress: dict[str, Any] = field(default_factory=dict)  # The script's counters.
    histories: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Hint:
    """What the user tells a load about top-level layers that have changed."""

    renamed: dict[str, str] = field(default_factory=dict)
    added: tuple[str, ...] = ()
    resized: tuple[str, ...] = ()  # These are to start fresh, like the added ones.


NO_HINT = Hint()


class NoOptionError(Exception):
    """The tool has no documented way to take this hint."""


class Peer(ABC):
    name: ClassVar[str]

    def __init__(self, job: Job) -> None:
        self.job = job
        if job.dataset is not None:
            job.loader = self.make_loader(job.dataset)

    def make_loader(self, dataset: Dataset[Any]) -> Any:
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(dataset, BATCH, shuffle=True)

    def save(self, path: Path, *, sync: bool = True) -> None:
        """A tool that cannot sync has it done afterwards."""
        self.write(path)
        if sync:
            sync_files(path)

    @abstractmethod
    def write(self, path: Path) -> None:
        """Save with the tool's defaults."""

    @abstractmethod
    def load(self, path: Path, hint: Hint = NO_HINT) -> str:
        """Restore the job, and return what the tool says about differences."""


class Resumable(Peer):
    name = "resumable"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.state = ResumableState(
            job.model,
            job.optimizer,
            job.scheduler,
            loader=job.loader,
            metrics=job.histories,
            progress=job.progress,
            process_group=dist.group.WORLD if dist.is_initialized() else None,
        )

    def make_loader(self, dataset: Dataset[Any]) -> Any:
        return ResumableLoader(DataLoader(dataset, BATCH, shuffle=True))

    def save(self, path: Path, *, sync: bool = True) -> None:
        self.state.save(path, durable=sync)

    def write(self, path: Path) -> None:
        self.state.save(path)

    def load(self, path: Path, hint: Hint = NO_HINT) -> str:
        fresh = [f"{layer}.*" for layer in (*hint.added, *hint.resized)]
        return str(self.state.load(path, rename=hint.renamed, skip=fresh))


class TorchSave(Peer):
    """A dict of state dicts, as in the tutorial "Saving and Loading Models", with the generator's state added."""

    name = "torch.save"

    def write(self, path: Path) -> None:
        job = self.job
        self.dump({"model": _bare(job.model).state_dict(), "optimizer": job.optimizer.state_dict(), **_rest(job)}, path)

    def load(self, path: Path, hint: Hint = NO_HINT) -> str:
        saved = self.read(path)
        weights = saved["model"]
        if hint != NO_HINT:
            weights = _without(_renamed(weights, hint.renamed), hint.resized)
        outcome = _bare(self.job.model).load_state_dict(weights, strict=not (hint.added or hint.resized))
        self.job.optimizer.load_state_dict(saved["optimizer"])
        _restore_rest(self.job, saved)
        return str(outcome)

    def dump(self, checkpoint: dict[str, Any], path: Path) -> None:
        torch.save(checkpoint, path)

    def read(self, path: Path) -> dict[str, Any]:
        return torch.load(path, map_location="cpu", weights_only=True)


class Safetensors(TorchSave):
    """The same dict. The format holds only tensors and strings, so all else goes into the metadata."""

    name = "safetensors"

    def dump(self, checkpoint: dict[str, Any], path: Path) -> None:
        tensors: dict[str, Tensor] = {}

        def set_aside(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            key = f"tensor:{value.data_ptr()}"  # Tied weights are stored once.
            tensors[key] = value
            return key

        outline = repr(_map_values(checkpoint, set_aside))
        safetensors.torch.save_file(tensors, path, {"outline": outline})

    def read(self, path: Path) -> dict[str, Any]:
        with safetensors.safe_open(path, "pt") as file:

            def fetch(value: Any) -> Any:
                return file.get_tensor(value) if isinstance(value, str) and value.startswith("tensor:") else value

            saved = _map_values(ast.literal_eval(file.metadata()["outline"]), fetch)
        return saved | {"optimizer": _with_own_tensors(saved["optimizer"])}


class Dcp(Peer):
    """`torch.distributed.checkpoint`, through `get_state_dict` and `set_state_dict` as in its recipe."""

    name = "DCP"

    def state(self) -> dict[str, Any]:
        weights, optimizer = get_state_dict(_bare(self.job.model), self.job.optimizer)
        return {"model": weights, "optimizer": optimizer, **_rest(self.job)}

    def save(self, path: Path, *, sync: bool = True) -> None:
        dcp.save(self.state(), storage_writer=dcp.FileSystemWriter(path, sync_files=sync))

    def write(self, path: Path) -> None:
        dcp.save(self.state(), checkpoint_id=path)

    def save_in_background(self, path: Path) -> Any:
        return dcp.async_save(self.state(), checkpoint_id=path)

    def load(self, path: Path, hint: Hint = NO_HINT) -> str:
        saved, fresh = self.state(), (*hint.added, *hint.resized)
        if hint != NO_HINT:  # It loads the keys that it is asked for.
            saved = _renamed(_without(saved, fresh), {new: old for old, new in hint.renamed.items()})
        dcp.load(saved, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=bool(hint.added)))
        if hint.renamed:
            saved = _renamed(saved, hint.renamed)
        outcome = set_state_dict(
            _bare(self.job.model),
            self.job.optimizer,
            model_state_dict=saved["model"],
            optim_state_dict=saved["optimizer"],
            options=StateDictOptions(strict=not fresh),
        )
        _restore_rest(self.job, saved)
        return str(outcome)


class Accelerate(Peer):
    """`save_state` and `load_state` of prepared objects, with its stateful loader and seedable sampler."""

    name = "accelerate"

    def __init__(self, job: Job) -> None:
        from accelerate import Accelerator, DataLoaderConfiguration

        super().__init__(job)
        loaders = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True, data_seed=0)
        self.accelerator = Accelerator(cpu=next(job.model.parameters()).is_cpu, dataloader_config=loaders)
        job.model, job.optimizer, job.scheduler, job.loader = self.accelerator.prepare(
            _bare(job.model), job.optimizer, job.scheduler, job.loader
        )
        self.accelerator.register_for_checkpointing(_Values(job.progress), _Values(job.histories))

    def make_loader(self, dataset: Dataset[Any]) -> Any:
        return DataLoader(dataset, BATCH, shuffle=True)

    def write(self, path: Path) -> None:
        self.accelerator.save_state(str(path))

    def load(self, path: Path, hint: Hint = NO_HINT) -> str:
        if hint.renamed or hint.resized:
            raise NoOptionError
        self.accelerator.load_state(str(path), strict=not hint.added)
        return ""


class TorchCheckpointing(Peer):
    """meta-pytorch's `CheckpointManager`, with one item for each state dict."""

    name = "torch-checkpointing"

    def __init__(self, job: Job, *, background: bool = False) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(job)
        config = CheckpointManager.Config.with_async_save() if background else CheckpointManager.Config.with_sync_save()
        # By default it opens files for direct I/O, and ext4 then refuses its unaligned writes.
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        if background:  # Its writer is a new process, which a busy machine is slow to start.
            config.save.process_config.subprocess_init_timeout_secs = 600
            config.save.process_config.subprocess_shutdown_timeout_secs = 600
        self.manager = config.build()

    def write(self, path: Path) -> Any:
        """In the background, it returns a future. Steps then belong inside `manager.lock()`."""
        job = self.job
        items = {"model": _bare(job.model).state_dict(), "optimizer": job.optimizer.state_dict(), "rest": _rest(job)}
        return self.manager.save(str(path), items)

    def load(self, path: Path, hint: Hint = NO_HINT) -> str:
        into = {"model": _bare(self.job.model).state_dict(), "optimizer": None, "rest": None}
        saved = self.manager.load(path, into=into)
        self.job.optimizer.load_state_dict(_with_own_tensors(saved["optimizer"]))
        _restore_rest(self.job, saved["rest"])
        return ""


PEERS: tuple[type[Peer], ...] = (Resumable, TorchSave, Safetensors, Dcp, Accelerate)
TIMED_PEERS = (*PEERS, TorchCheckpointing)


class _Values:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def state_dict(self) -> dict[str, Any]:
        return self.values

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.values.update(saved)


def _bare(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, nn.DataParallel) else model


def _rest(job: Job) -> dict[str, Any]:
    rest = {name: part.state_dict() for name in ("scheduler", "loader") if (part := getattr(job, name)) is not None}
    return {**rest, "progress": dict(job.progress), "histories": dict(job.histories), "rng": torch.get_rng_state()}


def _restore_rest(job: Job, saved: dict[str, Any]) -> None:
    for name in saved.keys() & {"scheduler", "loader"}:
        getattr(job, name).load_state_dict(saved[name])
    job.progress.update(saved["progress"])
    job.histories.update(saved.get("histories", {}))
    torch.set_rng_state(saved["rng"])


def _map_values(tree: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _map_values(value, convert) for key, value in tree.items()}
    return type(tree)(_map_values(item, convert) for item in tree) if type(tree) in (list, tuple) else convert(tree)


def _with_own_tensors(tree: Any) -> Any:
    """An optimizer would keep tensors that map the file, and read them only at its next step."""
    return _map_values(tree, lambda value: value.clone() if isinstance(value, Tensor) else value)


def _renamed(tree: Any, layers: dict[str, str]) -> Any:
    """With the first segment of parameter names replaced, in keys and in values."""
    if isinstance(tree, dict):
        return {_renamed(key, layers): _renamed(value, layers) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_renamed(item, layers) for item in tree]
    if isinstance(tree, str) and (layer := tree.partition(".")[0]) in layers:
        return layers[layer] + tree.removeprefix(layer)
    return tree


def _without(tree: Any, layers: tuple[str, ...]) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {key: _without(value, layers) for key, value in tree.items() if str(key).partition(".")[0] not in layers}


def files_of(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def sync_files(path: Path) -> None:
    for item in dict.fromkeys([*files_of(path), path, path.parent]):
        descriptor = os.open(item, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def silence_notices() -> None:
    """Hide what the tools say on every call, such as that DCP runs in a single process."""
    warnings.filterwarnings("ignore", module=r"(torch|torchdata|accelerate)\b")
    warnings.filterwarnings("ignore", message="torch.distributed is")
    for name in ("", "accelerate", "torchdata", "torch_checkpointing"):  # DCP logs to the root.
        logging.getLogger(name).setLevel(logging.ERROR)
