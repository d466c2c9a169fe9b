"""One call of `Trainer.fit`, and its entries."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import nn

from resumable import LoadReport

from ..._generators import global_generators, is_generator
from ..interface import PluginState
from . import files
from .feed import Course, courses_of
from .hooks import replaced
from .loop import Loop
from .owners import attributes_of, owners
from .packages import classes
from .stored import numbered

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SETTINGS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "limit_train_batches")
_HOLDERS = (nn.Module, *classes("Callback"))


class Fit:
    """It outlives the call, since a checkpoint may be saved afterwards."""

    def __init__(self, trainer: Trainer, options: Mapping[str, Any], ignore: Collection[str]) -> None:
        self.trainer, self.loop, self.state = trainer, Loop(trainer), PluginState(options, ignore)
        self.report = LoadReport(found=False, exact=False)
        self.settings = {name: getattr(trainer, name) for name in _SETTINGS}
        self.settings["gradient_clip_algorithm"] = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
        self.unloaded: dict[str, Any] | None = None  # The checkpoint, from when Lightning reads it until it is loaded.
        self.accident: str | None = None  # What would be causing a save now, at a moment that nobody chose.
        self._courses: dict[str, Course] = {}
        self._is_set_up = False

    def follow(self, patches: ExitStack) -> None:
        """Patch the trainer's parts until `patches` is closed."""
        set_up = self.trainer.strategy.setup

        def setup(trainer: Trainer) -> None:
            set_up(trainer)
            self._is_set_up = True
            self.register()

        patches.enter_context(replaced(self.trainer.strategy, "setup", setup))
        self.loop.follow(patches, self.register)
        files.follow(self.trainer, self.loop.turns, patches)

    def courses(self) -> dict[str, Course]:
        """By entry name. They are kept after the fit, when the loop has the user's loaders back."""
        self._courses = numbered("loader", courses_of(self.trainer.fit_loop)) or self._courses
        return self._courses

    def global_batch_size(self) -> int | None:
        """The samples of one optimizer step, over all devices. None if a loader does not say."""
        sizes = [getattr(course.original, "batch_size", None) for course in self.courses().values()]
        if not sizes or not all(isinstance(size, int) for size in sizes):
            return None
        replicas = (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        return sum(filter(None, sizes)) * replicas * self.settings["accumulate_grad_batches"]

    def note_surprises(self) -> None:
        """Whether the data repeats its order shows only once batches are read."""
        found = [change for name, course in self._courses.items() for change in course.surprises(name)]
        if new := [change for change in found if change not in self.report.changes]:
            self.report = LoadReport(self.report.found, False, [*self.report.changes, *new])

    def end(self) -> None:
        for course in self.courses().values():
            course.end_workers()
        self.loop.end()
        self.register()

    def register(self, *, loaders: bool = True) -> None:
        """Callbacks add optimizers and replace schedulers, and loaders are built anew, so this is repeated."""
        if not self._is_set_up:  # `configure_optimizers` has asked for the loaders.
            return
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
