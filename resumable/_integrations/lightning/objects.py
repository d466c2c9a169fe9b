"""The user's objects that a trainer holds. The walk saves what training changes in them, and leaves Lightning's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torchmetrics import Metric

from ..interface import PluginState, is_flat
from . import private
from .hooks import BATCH_END, callbacks_of
from .packages import Callback, classes

# These report, write files or watch the clock. What they need to go on is in their own state dicts.
_ONLOOKERS = (
    *("ModelCheckpoint", "OnExceptionCheckpoint", "ProgressBar", "ModelSummary", "Timer", "BasePredictionWriter"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "LearningRateFinder", "BatchSizeFinder"),
)
_SET_BY_THE_LOOP = ("should_stop", "val_check_batch")


def users_objects(trainer: Any) -> dict[str, Any]:
    """The callbacks and the datamodule, by the names that reports give them."""
    found, counts = {}, Counter[str]()
    onlookers = set(map(id, callbacks_of(trainer, *_ONLOOKERS)))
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
    for saver in callbacks_of(trainer, "Checkpoint"):
        state.claims.hide(saver, BATCH_END)  # `Turns` may have replaced it.
    for module in trainer.lightning_module.modules():
        if isinstance(module, (Metric, *classes("LightningModule"))):
            state.claims.hide(module, *private.MODULE_NOTES)
    if trainer.datamodule is not None:
        state.claims.hide(trainer.datamodule, *private.MODULE_NOTES)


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
