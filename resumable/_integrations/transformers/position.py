"""Where the Trainer's loop stands, and the loss that it has summed. Its own checkpoints tell these only roughly."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .private import LOGGED_STEP, TOTAL_LOSS


@dataclass(frozen=True)
class Position:
    """Part of the stored format: rename no field, and give a new one a default."""

    epoch: int = 0
    batches: int = 0  # Trained on in this epoch.
    spent: bool = False  # Whether the epoch has no more batches to train on.
    ended: bool = False  # Whether the Trainer has run the epoch's end: callbacks, evaluation and a save.

    def resumed(self) -> Position:
        """The Trainer also ends an epoch in whose middle it stops. That epoch goes on."""
        return Position(self.epoch + 1) if self.spent and self.ended else replace(self, ended=False)

    def steps(self, accumulation: int) -> int:
        """Those taken in this epoch. The last may have had fewer batches."""
        return math.ceil(self.batches / accumulation)


class Tracker(TrainerCallback):
    """Follows the loop. It is the first of the callbacks, so the others see its work done.

    A resumed loop repeats `on_train_begin` and, inside an epoch, `on_epoch_begin`. `rejoin` is called when that is
    over, and `stopping` when the loop begins to do what it would not if it went on.
    """

    def __init__(self, rejoin: Callable[[], None], stopping: Callable[[], None]) -> None:
        self._rejoin, self._stopping = rejoin, stopping
        self.begin(Position(), None)

    def begin(self, position: Position, length: int | None) -> None:
        """`length` is an epoch's number of batches, or None for a stream."""
        self.position, self.length = position, length
        self.in_step = self.has_gradients = self.has_begun = False

    def now(self, control: TrainerControl) -> Position:
        return replace(self.position, spent=self.position.spent or control.should_epoch_stop)

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.has_begun:
            self.position = Position(self.position.epoch + 1)
        self.has_begun = True
        if not self.position.batches:
            self._rejoin()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.in_step = True

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self._count_batch()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.has_gradients = True

    def on_step_end(self, args: TrainingArguments, *others: Any, **kwargs: Any) -> None:
        self._count_batch()
        if self.position.batches % args.gradient_accumulation_steps:  # A stream has run out inside the window.
            self.position = replace(self.position, spent=True)
        self.in_step = self.has_gradients = False

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._rejoin()
        spent = self.now(control).spent or not control.should_training_stop
        self.position, self.in_step = replace(self.position, spent=spent, ended=True), False
        if not spent:
            self._stopping()

    def _count_batch(self) -> None:
        batches = self.position.batches + 1
        self.position = replace(self.position, batches=batches, spent=batches == self.length)


class RunningLoss:
    """The loss summed since the last line of the log. Some releases keep it in a local variable of the loop."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._sum: Tensor | None = None  # The Trainer's own, which it clears in place.
        self._carried = 0.0  # From before the stop, and not yet in the Trainer's sum.

    def saved(self) -> dict[str, Any]:
        summed = 0.0 if self._sum is None else self._sum.item()
        return {"sum": self._carried + summed, "since": int(LOGGED_STEP(self._trainer))}

    def restore(self, saved: dict[str, Any]) -> None:
        self._carried = saved["sum"]
        LOGGED_STEP.set(self._trainer, saved["since"])
        TOTAL_LOSS.set(self._trainer, -saved["sum"])  # `train_loss` sums only this call's own steps.

    def training_step(self, method: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """The carried sum joins the first loss, so that the terms are added in an unbroken run's order."""
        loss = method(*args, **kwargs)
        if self._carried and loss.isfinite():  # The Trainer drops any other.
            loss, self._carried = loss.to(torch.promote_types(loss.dtype, torch.float32)) + self._carried, 0.0
        return loss

    def log_save_evaluate(self, method: Callable[..., None], tr_loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._carried:  # No step has been taken since the resume.
            tr_loss += self._carried
        self._sum, self._carried = tr_loss, 0.0
        method(tr_loss, *args, **kwargs)
