"""The user's objects that a trainer can reach, and their plain attributes."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset
from torchmetrics import Metric

from ..._compat import modules
from ..._format.tree import is_flat
from ..._kinds.base import from_torch
from ..._plan.names import dotted
from . import hooks, private
from .feed import courses_of
from .stored import numbered

MODEL, HPARAMS = "model", "hparams"
TRAINABLE = "requires_grad"
_MAX_PARTS = 64  # A longer list holds samples, and no datasets or transforms.
_BOOKKEEPING = frozenset(vars(LightningModule()))


def owners(trainer: Trainer) -> dict[str, Any]:
    """By the name that a report gives them."""
    module = trainer.lightning_module
    found: dict[str, Any] = {"trainer": trainer, HPARAMS: module.hparams}
    for path, part in [*module.named_modules(prefix=MODEL), *module.named_parameters(MODEL)]:
        if not isinstance(part, Metric):
            found[path] = part
    for name, listener in hooks.listeners(trainer, hooks.EPOCH_START).items():
        if _is_users(type(listener)) and not isinstance(listener, (LightningModule, Checkpoint, ProgressBar)):
            found[name] = listener
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    holders = {
        MODEL: module,
        "datamodule": datamodule,
        **numbered("loader", (c.original for c in courses_of(trainer.fit_loop))),
    }
    if datamodule is not None:
        found |= {"datamodule": datamodule, f"datamodule.{HPARAMS}": datamodule.hparams}
    seen = set(map(id, found.values()))
    for name, holder in holders.items():
        found.update(data_parts(name, holder, seen))
    return found


def stateful(trainer: Trainer) -> dict[str, Any]:
    """The user's callbacks and datamodule, whose `state_dict` Lightning takes from rank 0 alone."""
    return {path: it for path, it in owners(trainer).items() if isinstance(it, (Callback, LightningDataModule))}


def data_parts(path: str, holder: object, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The datasets, transforms and collators in an object, at any depth. A stream's attributes are its loader's."""
    for name, value in getattr(holder, "__dict__", {}).items():
        if name.startswith("__"):  # Lightning's note of a loader's arguments.
            continue
        is_short_list = isinstance(value, (list, tuple)) and len(value) <= _MAX_PARTS
        for key, item in ((f"{name}.{i}", each) for i, each in enumerate(value)) if is_short_list else [(name, value)]:
            if id(item) not in seen and _is_data_part(name, item):
                seen.add(id(item))
                yield dotted(path, key), item
                yield from data_parts(dotted(path, key), item, seen)


def _is_data_part(name: str, value: object) -> bool:
    is_callable_object = callable(value) and not inspect.isroutine(value) and not inspect.isclass(value)
    is_dataset = isinstance(value, Dataset) or (name == "dataset" and hasattr(value, "__dict__"))
    return (is_dataset or is_callable_object) and not isinstance(value, IterableDataset)


def attributes_of(owner: Any) -> dict[str, Any]:
    """Those that neither a state dict nor Lightning looks after."""
    if isinstance(owner, Trainer):
        public = (name for name in vars(owner) if not name.startswith("_") and name != "should_stop")
        return {name: vars(owner)[name] for name in public if is_flat([vars(owner)[name]])}
    if isinstance(owner, Tensor):
        return {TRAINABLE: owner.requires_grad}
    if isinstance(owner, dict):
        return dict(owner)
    hparams = owner.hparams if isinstance(owner, (LightningModule, LightningDataModule)) else object()
    own = {name: value for name, value in getattr(owner, "__dict__", {}).items() if value is not hparams}
    if not isinstance(owner, nn.Module):
        return own
    found = {name: modules.buffers_of(owner).get(name) for name in modules.non_persistent_names(owner)}
    for name, value in own.items():
        # What torch's own layers hold besides numbers, such as a pruned weight, they compute in each forward pass.
        is_derived = name in _BOOKKEEPING or from_torch(type(owner))
        if name != private.CURRENT_HOOK.name and (is_flat([value]) or not is_derived):
            found[name] = value
    return found | modules.children_of(owner)


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in ("lightning", "torch", "resumable", "builtins")


@cache
def emptied_by(cls: type) -> frozenset[str]:
    """The attributes that the class calls `clear()` on, or that its `on_train_epoch_end` assigns.

    In the first epoch, only the code tells a list of the steps' outputs from a log that grows for ever.
    """
    names = set()
    for base in filter(_is_users, cls.__mro__):
        for name, method in vars(base).items():
            for step, following in pairwise(dis.get_instructions(method) if inspect.isfunction(method) else ()):
                is_cleared = step.opname == "LOAD_ATTR" and following.argval == "clear"
                if is_cleared or (step.opname == "STORE_ATTR" and name == hooks.EPOCH_END):
                    names.add(step.argval)
    return frozenset(names)
