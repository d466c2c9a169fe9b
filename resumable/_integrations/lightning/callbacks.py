"""What Lightning's own callbacks have done beyond their attributes. A resume has two of them do that again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import private
from .hooks import EPOCH_END, callbacks_of, replaced
from .loop import BETWEEN_EPOCHS, Place


def has_drawn_ticket(trainer: Any) -> bool:
    """Whether `ModelPruning` has reset the weights. On one device they then share memory with its copies of them."""
    layers = (private.ORIGINAL_LAYERS(pruning) or {} for pruning in callbacks_of(trainer, "ModelPruning"))
    copies = (layer["data"] for some in layers for layer in some.values())
    originals = {parameter.data_ptr() for copy in copies for parameter in copy.parameters()}
    return bool(originals) and any(each.data_ptr() in originals for each in trainer.lightning_module.parameters())


def has_fired(stopper: Any, trainer: Any) -> bool:
    """Whether this `EarlyStopping` has asked for a stop. Its `stopped_epoch` cannot show one in the first epoch."""
    if stopper.stopped_epoch or stopper.wait_count >= stopper.patience > 0:
        return True
    if (value := trainer.callback_metrics.get(stopper.monitor)) is None:
        return False
    is_better, goal, worst = stopper.monitor_op, stopper.stopping_threshold, stopper.divergence_threshold
    has_diverged = (stopper.check_finite and not value.isfinite()) or (worst is not None and is_better(-value, -worst))
    return bool(has_diverged or (goal is not None and is_better(value, goal)))


def catch_up(trainer: Any, checkpoint: Mapping[str, Any], part: Mapping[str, Any]) -> None:
    if part.get("has_drawn_ticket"):
        for pruning in callbacks_of(trainer, "ModelPruning"):
            pruning.apply_lottery_ticket_hypothesis()
    for averaging in callbacks_of(trainer, "StochasticWeightAveraging"):
        if checkpoint.get("callbacks", {}).get(averaging.state_key, {}).get("scheduler_state") is not None:
            _start_averaging(trainer, averaging, part["place"])


def _start_averaging(trainer: Any, averaging: Any, place: Place) -> None:
    """It replaces the scheduler in its first epoch, and turns off the backward pass in one that it adds at the end."""
    is_in_added_epoch = place["epoch"] > averaging.swa_end and place["stage"] not in (EPOCH_END, BETWEEN_EPOCHS)
    for epoch in [averaging.swa_start, *[place["epoch"]] * is_in_added_epoch]:
        with replaced(private.EPOCH_PROGRESS(trainer.fit_loop).current, "completed", epoch):
            averaging.on_train_epoch_start(trainer, trainer.lightning_module)
