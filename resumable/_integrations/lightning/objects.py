"""The user's objects that a trainer holds. The walk saves what training changes in them, and leaves Lightning's own.

In a subclass of `ModelCheckpoint` or of a progress bar, texts and lists of file names stay as the new process has them.
"""

from __future__ import annotations

import inspect
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

from torchmetrics import Metric

from ..interface import PluginState, is_flat
from . import private
from .hooks import BATCH_END, callbacks_of, is_lightnings
from .packages import Callback, classes

# These report, write files or watch the clock. What they need to go on is in their own state dicts. What a
# subclass adds to one is the user's.
_ONLOOKERS = (
    *("ModelCheckpoint", "OnExceptionCheckpoint", "ProgressBar", "ModelSummary", "Timer", "BasePredictionWriter"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "LearningRateFinder", "BatchSizeFinder"),
)
_LISTS = (list, tuple, set, deque)
_SET_BY_THE_LOOP = ("should_stop", "val_check_batch")


def users_objects(trainer: Any) -> dict[str, Any]:
    """The callbacks and the datamodule, by the names that reports give them."""
    found, counts = {}, Counter[str]()
    onlookers = {id(it) for it in callbacks_of(trainer, *_ONLOOKERS) if is_lightnings(type(it))}
    for callback in callbacks_of(trainer):
        if id(callback) not in onlookers and not isinstance(callback, Callback):
            name = type(callback).__name__
            found[f"callbacks/{name}_{counts[name]}" if counts[name] else f"callbacks/{name}"] = callback
            counts[name] += 1
    return found if trainer.datamodule is None else found | {"datamodule": trainer.datamodule}


def claim(state: PluginState, trainer: Any, objects: Mapping[str, Any]) -> None:
    """Keep the walk out of the trainer, and out of what Lightning notes on the user's objects."""
    users = set(map(id, objects.values()))
    machinery = [trainer, trainer.strategy, trainer.fit_loop, trainer.profiler, trainer.precision_plugin]
    wrappers = trainer.lightning_module.optimizers()  # Lightning's own, around the user's optimizers.
    machinery += wrappers if isinstance(wrappers, list) else [wrappers]
    for part in [*machinery, *(callback for callback in callbacks_of(trainer) if id(callback) not in users)]:
        state.claims.close(part)
    for callback in callbacks_of(trainer):
        state.claims.hide(callback, "log", "log_dict")
    for onlooker in callbacks_of(trainer, *_ONLOOKERS):
        state.claims.hide(onlooker, *_lightnings_attributes(type(onlooker)))
    for saver in callbacks_of(trainer, "Checkpoint"):
        state.claims.hide(saver, BATCH_END)  # `Turns` may have replaced it.
    for module in trainer.lightning_module.modules():
        if isinstance(module, (Metric, *classes("LightningModule"))):
            state.claims.hide(module, *private.MODULE_NOTES)
    if trainer.datamodule is not None:
        state.claims.hide(trainer.datamodule, *private.MODULE_NOTES)


def _lightnings_attributes(cls: type) -> set[str]:
    """All the names that the methods of its stock classes use."""
    members = (it for base in cls.__mro__ if is_lightnings(base) for it in vars(base).values())
    functions = (it.fset if isinstance(it, property) else it for it in members)
    return {name for it in functions if inspect.isfunction(it) for name in inspect.unwrap(it).__code__.co_names}


def file_names(trainer: Any) -> Iterator[tuple[Any, str]]:
    """The attributes in which a subclass of an onlooker lists its files. Those are one job's, as its base's are."""
    subclassed = (it for it in callbacks_of(trainer, *_ONLOOKERS) if not is_lightnings(type(it)))
    for onlooker in subclassed:
        for name, value in vars(onlooker).items():
            if all(isinstance(it, (str, PathLike)) for it in (value if type(value) in _LISTS else [value])):
                yield onlooker, name


def with_own_state(trainer: Any, objects: Mapping[str, Any]) -> dict[str, Any]:
    """Those whose state dicts bear on the training."""
    onlookers = set(map(id, callbacks_of(trainer, *_ONLOOKERS)))
    return {name: it for name, it in objects.items() if id(it) not in onlookers}


def attributes(trainer: Any) -> dict[str, Any]:
    """Those of the module, the callbacks and the datamodule, by the names that reports give them."""
    owners = {"model": trainer.lightning_module, **users_objects(trainer)}
    return {f"{at}/{name}": value for at, owner in owners.items() for name, value in vars(owner).items()}


def trainer_settings(trainer: Any) -> dict[str, Any]:
    """Those that a hook may assign, as `GradientAccumulationScheduler` does."""
    public = (name for name in vars(trainer) if not name.startswith("_") and name not in _SET_BY_THE_LOOP)
    return {name: vars(trainer)[name] for name in public if is_flat([vars(trainer)[name]])}


def differing(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    def is_same(name: str) -> bool:
        return before[name] is now[name] or (is_flat([before[name], now[name]]) and before[name] == now[name])

    return {name: value for name, value in now.items() if name not in before or not is_same(name)}
