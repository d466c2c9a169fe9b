"""Logged values. Lightning does not save them, although a plateau scheduler or early stopping may need them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ..interface import copy_to_cpu
from . import private
from .packages import package_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_LOG_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
# The latest values, which hooks read from the trainer, by the keys under which they are stored.
_LATEST = {
    "monitored": private.CALLBACK_METRICS,
    "for_loggers": private.LOGGED_METRICS,
    "for_progress_bar": private.PROGRESS_BAR_METRICS,
}


def capture_metrics(trainer: Trainer) -> dict[str, Any]:
    """The epoch's running totals in `self.log`, and the values that callbacks monitor."""
    epoch_loop = private.EPOCH_LOOP(trainer.fit_loop)
    validated = {id(private.TOTAL(each)) for each in _unreset(private.RESULTS(private.VALIDATION_LOOP(epoch_loop)))}
    return copy_to_cpu(
        {
            "logged": [_describe(logged) for logged in _unreset(private.RESULTS(epoch_loop))],
            "validated": [path for path, metric in _metrics(trainer).items() if id(metric) in validated],
            **{key: dict(latest(private.LOGGER_CONNECTOR(trainer))) for key, latest in _LATEST.items()},
        }
    )


def reset_validated(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    """Lightning resets the torchmetrics that a validation has logged, right after `on_validation_end`."""
    for path, metric in _metrics(trainer).items():
        if path in saved.get("validated", ()):
            metric.reset()


def _metrics(trainer: Trainer) -> dict[str, Metric]:
    return {path: each for path, each in trainer.lightning_module.named_modules() if isinstance(each, Metric)}


def restore_metrics(trainer: Trainer, saved: Mapping[str, Any]) -> None:
    saved = package_of(trainer).utilities.move_data_to_device(saved, trainer.strategy.root_device)
    metrics = _metrics(trainer)
    results = private.RESULTS(private.EPOCH_LOOP(trainer.fit_loop))
    for options, total, weight, step_value in saved["logged"]:
        value = metrics.get(options["metric_attribute"]) if total is None else total
        if value is None:
            continue
        results.log(value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce, **options)
        logged = results[f"{options['fx']}.{options['name']}"]
        private.TOTAL.set(logged, value)
        private.STEP_VALUE.set(logged, step_value)
        if weight is not None:
            private.WEIGHT.set(logged, weight)
    for key, latest in _LATEST.items():
        latest(private.LOGGER_CONNECTOR(trainer)).update(saved.get(key, {}))


def unkept_metrics(trainer: Trainer) -> list[str]:
    """The names of those that are reduced over a process group of their own, which cannot be stored."""
    logged = private.RESULTS(private.EPOCH_LOOP(trainer.fit_loop)).values()
    return [private.LOG_ARGUMENTS(each).name for each in logged if _has_own_group(each)]


def _has_own_group(logged: object) -> bool:
    return private.LOG_ARGUMENTS(logged).sync.group is not None


def _unreset(results: Mapping[str, object]) -> Iterable[object]:
    return [logged for logged in results.values() if not private.WAS_RESET(logged) and not _has_own_group(logged)]


def _describe(logged: object) -> tuple[dict[str, Any], Tensor | None, Tensor | None, Any]:
    """The arguments with which it was logged, its total, the total's weight, and its latest value."""
    arguments, total = private.LOG_ARGUMENTS(logged), private.TOTAL(logged)
    options = {name: getattr(arguments, name) for name in (*_LOG_OPTIONS, "metric_attribute")} | {
        "reduce_fx": arguments.reduce_fx.__name__,
        "sync_dist": arguments.sync.should,
        "rank_zero_only": arguments.sync.rank_zero_only,
    }
    if not isinstance(total, Tensor):
        return options, None, None, private.STEP_VALUE(logged)
    weight = private.WEIGHT(logged) if arguments.reduce_fx is torch.mean else None
    return options, total, weight, private.STEP_VALUE(logged)
