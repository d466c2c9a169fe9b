"""Version 1 of our part of a checkpoint. It listed attributes by owner, and had an entry for each random generator."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, reduce
from operator import setitem
from typing import Any

from torchmetrics import Metric

from resumable import Change

from ..interface import decode_value, is_generator
from . import private
from .fit import Fit
from .hooks import EPOCH_START, MODULE, listeners
from .packages import package_of


def restore_attributes(fit: Fit, packed: tuple[str, Any, Any], undo: ExitStack) -> list[Change]:
    """Assign them, and name those whose owner is not here."""
    text, tensors, on_device = packed
    move = partial(package_of(fit.trainer).utilities.move_data_to_device, device=fit.trainer.strategy.root_device)
    homeless = []
    for (path, name), value in decode_value(text, dict(tensors)).items():
        if (owner := _owner(fit, path)) is None:
            homeless += [Change("unexpected", path, name, "was changed by training, and is not here; dropped")]
            continue
        assign: Callable[[Any, str, Any], None] = setitem if isinstance(owner, dict) else setattr
        if (before := _part(owner, name)) is not None:
            undo.callback(assign, owner, name, before)
        assign(owner, name, move(value) if (path, name) in on_device else value)
    return [change for change in homeless if change.name != "requires_grad"]


def generators(fit: Fit, part: Mapping[str, Any]) -> dict[str, Any]:
    """The live generators of the module and the callbacks that the checkpoint has an entry for."""
    owners = dict(fit.trainer.lightning_module.named_modules(prefix="model")) | listeners(fit.trainer, EPOCH_START)
    held = ((path, name, it) for path, owner in owners.items() if path != MODULE for name, it in vars(owner).items())
    found = {re.sub(r"\W+", "_", f"rng_{path}_{name}"): it for path, name, it in held if is_generator(it)}
    entries = json.loads(part["state"][1])["entries"]
    return {entry: generator for entry, generator in found.items() if entry in entries}


def restore_rest(fit: Fit, own: Mapping[str, Any]) -> None:
    """The state dicts in which this rank differed from rank 0, and the totals of torchmetrics."""
    for path, state in own["states"].items():
        if (owner := _owner(fit, path)) is not None:
            owner.load_state_dict(state)
    move = package_of(fit.trainer).utilities.move_data_to_device
    for path, (count, totals) in move(own["metrics"]["counters"], fit.trainer.strategy.root_device).items():
        if isinstance(metric := _owner(fit, f"model.{path}"), Metric):
            metric.reset()
            private.UPDATE_COUNT.set(metric, count)
            for name, total in totals.items():
                setattr(metric, name, total)


def _owner(fit: Fit, path: str) -> Any:
    trainer = fit.trainer
    roots = {name: course.original for name, course in fit.courses().items()} | listeners(trainer, EPOCH_START)
    roots |= {"trainer": trainer, "model": trainer.lightning_module, "hparams": trainer.lightning_module.hparams}
    roots["datamodule"] = trainer.datamodule  # type: ignore[attr-defined]
    return roots[path] if path in roots else reduce(_part, path.split("."), roots)


def _part(holder: Any, name: str) -> Any:
    if isinstance(holder, (list, tuple)):
        holder = {str(index): item for index, item in enumerate(holder)}
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)
