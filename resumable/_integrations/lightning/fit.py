"""One call of `Trainer.fit`, and its entries."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import nn

from ..._generators import global_generators, is_generator
from ..._report import Change, LoadReport
from ..interface import PluginState
from .feed import Course, courses, validation_courses
from .loop import Loop
from .owners import attributes_of, owners
from .stored import numbered

_SETTINGS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "limit_train_batches")
_HOLDERS = (nn.Module, Callback)


class Fit:
    """It outlives the call, since a checkpoint may be saved afterwards."""

    def __init__(self, trainer: Trainer, options: Mapping[str, Any]) -> None:
        self.trainer, self.loop, self.state = trainer, Loop(trainer), PluginState(options)
        self.report = LoadReport(found=False, exact=False)
        self.settings = {name: getattr(trainer, name) for name in _SETTINGS}
        self.settings["gradient_clip_algorithm"] = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
        self.unloaded: dict[str, Any] | None = None  # The checkpoint, from when Lightning reads it until it is loaded.
        self._courses: dict[str, Course] = {}

    def courses(self) -> dict[str, Course]:
        # After a call of `validate` or `test`, the trainer has forgotten its training loaders.
        self._courses = numbered("loader", courses(self.trainer)) or self._courses
        return self._courses

    def note_surprises(self) -> None:
        """Whether the data repeats its order shows only once batches are read."""
        found = [Change("loader", name, "", text) for name, each in self._courses.items() for text in each.surprises]
        if new := [change for change in found if change not in self.report.changes]:
            self.report = LoadReport(self.report.found, False, [*self.report.changes, *new])

    def end(self) -> None:
        self.loop.end()
        for course in self.courses().values():
            course.end_workers()
        for validation in validation_courses(self.trainer):
            validation.end_workers()
        self.register()

    def register(self, *, loaders: bool = True) -> None:
        """Callbacks add optimizers and replace schedulers, and loaders are built anew, so this is repeated."""
        trainer = self.trainer
        in_module = {id(parameter) for parameter in trainer.lightning_module.parameters()}
        trained = [p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]]
        entries = {
            "model": trainer.strategy.model,
            "step": trainer.global_step,
            **numbered("parameter", [parameter for parameter in trained if id(parameter) not in in_module]),
            **numbered("optimizer", trainer.optimizers),
            **numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs]),
            **_generators(trainer),
            **{name: course.loader for name, course in self.courses().items() if loaders and not course.obstacle},
        }
        self.state.hold(entries)


def _generators(trainer: Trainer) -> dict[str, Any]:
    """Those that the model or a callback holds. The loaders keep the generators of their data."""
    found = {}
    for path, owner in owners(trainer).items():
        for name, value in attributes_of(owner).items() if isinstance(owner, _HOLDERS) else ():
            if is_generator(value) and value not in global_generators():
                found[re.sub(r"\W+", "_", f"rng_{path}_{name}")] = value
    return found
