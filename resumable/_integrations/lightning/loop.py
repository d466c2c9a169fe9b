"""Where in Lightning's loop a checkpoint is taken, and going on from exactly there.

Lightning's own restart passes over what was left of the step or epoch: validation, hooks and plateau schedulers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

from torch import nn

from ..interface import RandomState, drawing_from, random_state
from . import feed, hooks, metrics, private
from .hooks import BATCH_END, EPOCH_END, EPOCH_START, VALIDATION_END, Turns, nothing, replaced
from .packages import classes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# A stage is one of these, or the name of the hook that is running.
IN_STEP, IN_VALIDATION, BETWEEN_BATCHES, BETWEEN_EPOCHS = "step", "validation", "between batches", "between epochs"
_VALIDATION_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end", VALIDATION_END)


class Place(TypedDict):
    stage: str
    epoch: int
    cut_short: bool  # A stop made Lightning end the epoch before its last batch.
    still_to_run: list[str]  # Those whose turn in the running hook had not come.
    loaders_epoch: int  # When the training loaders were last built.
    stop_is_pending: bool  # It was asked for, and waits for `min_epochs` or `min_steps`.


def _modes_of(model: nn.Module) -> list[tuple[nn.Module, bool]]:
    return [(module, module.training) for module in model.modules()]


@contextmanager
def _in_modes(modes: Sequence[tuple[nn.Module, bool]]) -> Iterator[None]:
    with ExitStack() as afterwards:
        for module, mode in modes:
            afterwards.callback(setattr, module, "training", module.training)
            module.training = mode
        yield


class Loop:
    """Follows one trainer's fit loop."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.fit = trainer, trainer.fit_loop
        self.epochs = private.EPOCH_LOOP(self.fit)
        self.validation = private.VALIDATION_LOOP(self.epochs)
        self.training_random: RandomState | None = None  # While something other than training is drawing.
        self.turns = Turns(trainer)
        self.batch_end_arguments: Sequence[Any] = (None, None)  # The outputs and the batch of the latest step.
        # A stop makes Lightning validate and end the epoch, which an unbroken run would not do there.
        self.before_stop: Callable[[Place], None] = nothing  # Called ahead of that, with where to go on from.
        self.is_pausing: Callable[[], bool] = lambda: False  # Whether a stop is only for this job.
        self.extra_hooks: list[str] = []  # The user's hooks that this has run.
        self._stage, self._epoch, self._cut_short = BETWEEN_EPOCHS, 0, False
        self._modes: list[tuple[nn.Module, bool]] = []  # As training had them, during validation.

    def follow(self, patches: ExitStack) -> None:
        trainer = self.trainer
        start_epoch, end_epoch = private.ON_ADVANCE_START(self.fit), private.ON_ADVANCE_END(self.fit)
        validate, prepare_validation = private.RUN(self.validation), private.RESET(self.validation)

        def run_validation() -> Any:
            with self._validating():
                return validate()

        def reset_validation() -> None:
            loaders = feed.loaders_of(self.validation)
            loaders[:] = [feed.for_validation(loader, trainer) for loader in loaders]
            # A loader with persistent workers draws a seed only for its first iterator, which a resume makes again.
            with drawing_from(self.training_random):
                prepare_validation()

        self.turns.follow(patches)
        for loop, name, method in [
            (self.fit, private.ON_ADVANCE_START, partial(self._start_epoch, start_epoch)),
            (self.fit, private.ON_ADVANCE_END, partial(self._end_epoch, end_epoch)),
            (self.validation, private.RUN, run_validation),
            (self.validation, private.RESET, reset_validation),
        ]:
            patches.enter_context(replaced(loop, name.name, method))

    @property
    def is_among_batches(self) -> bool:
        """Whether it is in a training batch or between two, rather than validating or between epochs."""
        return self._stage == BETWEEN_BATCHES

    def _start_epoch(self, start: Callable[[], None]) -> None:
        self._epoch = self.trainer.current_epoch
        self._stage, self._cut_short, self.training_random = EPOCH_START, False, None
        start()
        self._stage = BETWEEN_BATCHES

    def _end_epoch(self, end: Callable[[], None]) -> None:
        trainer = self.trainer
        stopped = trainer.should_stop or self._is_at_max_steps()
        self._stage, self._cut_short = EPOCH_END, stopped and not private.BATCHES_ARE_DONE(self.epochs)()
        if self._cut_short:
            self.before_stop(self.place())
            self.training_random = random_state()
            self._note_extra([EPOCH_END])
        try:
            end()
        finally:  # A SIGTERM is raised after the epoch has been counted.
            self._stage = BETWEEN_EPOCHS if trainer.current_epoch > self._epoch else EPOCH_END

    def _is_at_max_steps(self) -> bool:
        return 0 <= self.trainer.max_steps <= self.trainer.global_step

    @contextmanager
    def _validating(self) -> Iterator[None]:
        """Validation leaves the generators as it found them, so it matters not whether a stop has added one."""
        if self.trainer.sanity_checking:
            yield
            return
        if self.trainer.should_stop and not self._is_validation_due():
            self.before_stop(self.place() | {"stage": VALIDATION_END})
            self._note_extra(_VALIDATION_HOOKS)
        self._modes = _modes_of(self.trainer.lightning_module)
        self._stage, self.training_random = IN_VALIDATION, random_state()
        with drawing_from(self.training_random):
            yield
        self._stage, self.training_random, self._modes = BETWEEN_BATCHES, None, []

    def _is_validation_due(self) -> bool:
        with replaced(self.trainer, "should_stop", False):
            return private.VALIDATION_IS_DUE(self.epochs)(private.FETCHER(self.fit))

    @contextmanager
    def as_training_left_it(self) -> Iterator[None]:
        """The global generators and the layers' modes are training's in the block, also during a validation."""
        with drawing_from(self.training_random), _in_modes(self._modes):
            yield

    def _note_extra(self, ran: Sequence[str]) -> None:
        for hook in ran:
            for name, listener in hooks.listeners(self.trainer, hook).items():
                if hooks.acts_in(listener, hook) and not isinstance(listener, classes("callbacks.Checkpoint")):
                    self.extra_hooks.append(f"{name}.{hook}")

    def end(self) -> None:
        """Whatever is drawn between the end of training and a save is no part of the run."""
        self.training_random = self.training_random or random_state()
        feed.remove_feeds(self.fit)
        feed.remove_feeds(self.validation)  # Their persistent workers end with them.

    def place(self) -> Place:
        stage, batches = self._stage, private.BATCH_PROGRESS(self.epochs).current
        if self._cut_short:
            stage = BETWEEN_BATCHES
        elif stage == BETWEEN_BATCHES and batches.completed < batches.ready:
            stage = BATCH_END if batches.processed == batches.ready else IN_STEP
        elif stage == IN_VALIDATION and self.turns.still_to_run(VALIDATION_END) is not None:
            stage = VALIDATION_END
        return Place(
            stage=stage,
            epoch=self.trainer.current_epoch if stage == BETWEEN_EPOCHS else self._epoch,
            cut_short=self._cut_short,
            still_to_run=(self.turns.still_to_run(stage) or []) if stage in hooks.RESUMABLE_HOOKS else [],
            loaders_epoch=int(max(0, private.LOADERS_EPOCH(self.fit))),
            stop_is_pending=bool(self.trainer.should_stop) and not private.MAY_STOP(self.fit) and not self.is_pausing(),
        )

    def batches_before_restart(self) -> int:
        """How far into an epoch Lightning's own restart goes on."""
        in_mid_epoch = private.RESTARTING(self.epochs) and not private.BATCHES_ARE_DONE(self.epochs)()
        return private.BATCH_PROGRESS(self.epochs).current.processed if in_mid_epoch else 0

    def take_over_restart(self, place: Place) -> None:
        """Lightning has loaded its counters. Keep it from acting on them, and from a second sanity check."""
        for loop in (self.fit, self.epochs, self.validation):
            private.END_RESTART(loop)()
        private.RESTARTING.set(self.validation, True)
        if place["cut_short"] and self._is_at_max_steps():
            self._count_epochs(place["epoch"] + 1)
        elif place["cut_short"]:
            progress = private.EPOCH_PROGRESS(self.fit)
            progress.total.processed -= 1
            progress.current.processed -= 1
            self._count_epochs(place["epoch"])

    def build_loaders(self, place: Place) -> None:
        """Ask for the training loaders in the epoch in which they were last asked for."""
        private.END_RESTART(self.validation)()
        with replaced(private.EPOCH_PROGRESS(self.fit).current, "completed", place["loaders_epoch"]):
            private.SETUP_DATA(self.fit)()

    def _count_batches_like_loaders(self) -> None:
        """With another number of devices or batch size, the samples served so far make another number of batches."""
        progress = private.BATCH_PROGRESS(self.epochs)
        served = max(filter(None, (course.position for course in feed.courses_of(self.fit))), default=None)
        if served is None or progress.is_last_batch:
            return
        more = min(served, self.trainer.num_training_batches) - progress.current.ready
        for tracker in (progress.total, progress.current):
            for name in ("ready", "started", "processed", "completed"):
                setattr(tracker, name, getattr(tracker, name) + more)

    def _count_epochs(self, completed: int) -> None:
        progress = private.EPOCH_PROGRESS(self.fit)
        progress.total.completed = progress.current.completed = completed

    def go_on(self, place: Place, batch_end_arguments: Sequence[Any], own: Mapping[str, Any]) -> None:
        """Run what is left of the epoch in which the checkpoint was taken. `own` is what this rank saved."""
        stage, names = place["stage"], place["still_to_run"]
        self._stage, self._epoch, self.batch_end_arguments = stage, place["epoch"], batch_end_arguments
        self._count_epochs(self._epoch)
        self._count_batches_like_loaders()
        self.trainer.should_stop |= place["stop_is_pending"]
        if stage == BETWEEN_EPOCHS:
            self._renew_first_iterator()
        elif stage == EPOCH_END:
            self._finish_epoch_end(names)
        elif stage == EPOCH_START:
            self.turns.call(EPOCH_START, names)
            self._stage = BETWEEN_BATCHES
            private.EPOCH_PROGRESS(self.fit).increment_started()
            self._train_and_end_epoch()
        else:
            self._finish_batch(stage, names, own)
            if private.BATCHES_ARE_DONE(self.epochs)():
                private.ON_ADVANCE_END(self.fit)()
            else:
                with replaced(self.epochs, private.RESET.name, nothing):
                    self._train_and_end_epoch()

    def _renew_first_iterator(self) -> None:
        """Lightning made the iterator for epoch 0 before the load. It makes later ones as their epochs start."""
        if self._epoch == 0:
            iter(private.FETCHER(self.fit))

    def _train_and_end_epoch(self) -> None:
        self._renew_first_iterator()
        private.ADVANCE(self.fit)()
        private.ON_ADVANCE_END(self.fit)()

    def _finish_batch(self, stage: str, names: list[str], own: Mapping[str, Any]) -> None:
        connector, batches = private.LOGGER_CONNECTOR(self.trainer), private.BATCH_PROGRESS(self.epochs)
        self._stage = BETWEEN_BATCHES
        if batches.current.ready:  # Or the next `self.log` would start the epoch's totals anew.
            private.IN_FIRST_BATCH.set(connector, False)
        if stage in (IN_STEP, BATCH_END):
            for tracker in (batches.total, batches.current):
                tracker.started = tracker.processed = tracker.ready
            self.turns.call(BATCH_END, names, [*self.batch_end_arguments, batches.current.ready - 1])
            private.ON_BATCH_END(connector)()
            batches.increment_completed()
            private.LOG_STEP(connector)()
        with ExitStack() as patches:
            if stage == VALIDATION_END:
                self._finish_validation(names, own)
                patches.enter_context(replaced(self.validation, private.RUN.name, nothing))
            metrics.reset_validated(self.trainer, own["metrics"])
            if stage != BETWEEN_BATCHES:
                private.ON_ADVANCE_END(self.epochs)(private.FETCHER(self.fit))

    def _finish_validation(self, names: list[str], own: Mapping[str, Any]) -> None:
        self.trainer.validating = True
        evaluating = [(module, False) for module in self.trainer.lightning_module.modules()]
        with self._validating(), _in_modes(evaluating), drawing_from(own["validation_random"]):
            self.turns.call(VALIDATION_END, names)
        self.trainer.training = True

    def _finish_epoch_end(self, names: list[str]) -> None:
        connector = private.LOGGER_CONNECTOR(self.trainer)
        self.turns.call(EPOCH_END, names)
        private.ON_EPOCH_END(connector)()
        if private.BATCHES_ARE_DONE(self.epochs)():
            private.UPDATE_SCHEDULERS(self.epochs)("epoch", update_plateau_schedulers=True)
        # Loggers file an epoch's metrics under its last step.
        with replaced(self.epochs, private.LOGGED_STEPS.name, private.LOGGED_STEPS(self.epochs) - 1):
            private.LOG_EPOCH(connector)()
        private.EPOCH_PROGRESS(self.fit).increment_completed()
        self._stage = BETWEEN_EPOCHS
