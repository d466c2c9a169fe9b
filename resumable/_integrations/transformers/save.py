"""A save: the Trainer writes its folder, which is then sealed, and only after that are old ones deleted.

What `on_save` changes is added once it returns. If no save was due and one callback asks for both the save and a stop,
those changes are left out, as in an unbroken run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerControl, TrainingArguments

from ... import UnsupportedError
from ..interface import (
    PROGRESS,
    Earlier,
    PluginState,
    RandomState,
    Sealer,
    drawing_from,
    random_state,
    set_random_state,
    warn,
)
from . import callbacks
from .events import Events
from .folders import Writing
from .private import PUSH, HookedTrainer
from .setups import model_of


class Saves:
    """The saves of one loop. `damaged` has the steps of the folders that are known to be damaged."""

    def __init__(self, trainer: HookedTrainer, state: PluginState, events: Events, damaged: set[int]) -> None:
        self._trainer, self._state, self._events, self._damaged = trainer, state, events, damaged
        self._random_at_stop: RandomState | None = None
        self._at_stop: Earlier | None = None
        self._seal_again: Callable[[], None] | None = None
        self.ending = ExitStack()  # From `spare_last` until `on_train_end`.
        self.latest: int | None = None  # The step of this loop's last one.
        self.is_owed = False  # Whether a save has been put off until the Trainer's own would be due.

    def note_stop(self) -> None:
        """What follows, a run that did not stop here would not do. So it stays out of a checkpoint."""
        if self._random_at_stop is None:
            self._random_at_stop = random_state()
            is_due = self.is_owed or self._trainer.control.should_save
            if is_due or self._trainer.args.save_strategy in ("epoch", "best"):
                self._at_stop = self._state.earlier(grads=True)

    def put_off(self, run: Path) -> None:
        """Until the end of this step or epoch."""
        self.is_owed = True
        self._state.ranks.on_first_rank(Writing(run, self._trainer.state.global_step).withdraw)

    def save(self, run: Path, stock: Callable[[], None], notes: Callable[[], dict[str, Any]]) -> None:
        trainer, args, ranks = self._trainer, self._trainer.args, self._state.ranks
        writing, self._seal_again = Writing(run, trainer.state.global_step), None
        self.is_owed = False
        if self._random_at_stop:
            set_random_state(self._random_at_stop)
        ranks.on_first_rank(writing.begin)
        with writing.undone_on_error(owner=ranks.rank == 0):
            with _without_rotation_and_push(args):
                stock()
            ranks.on_first_rank(partial(_rewrite_arguments, args, writing.path))
            # A subclass may write something else than a checkpoint, such as one layer.
            if ranks.on_first_rank((writing.path / PROGRESS).exists):
                seal = partial(self._seal, Sealer(writing.path, model_of(trainer), ranks), notes)
                # A save that the loop has not asked for gets no `on_save`, and nor does a run that goes on.
                gets_on_save = trainer.control.should_save and not self._events.saves_only_to_stop
                unfinished = callbacks.after_a_save(trainer) if gets_on_save else []
                unfinished = sorted(set().union(*ranks.all_gather(unfinished)))
                seal(unfinished)
                self._seal_again = partial(seal, []) if unfinished else None
        if not ranks.on_first_rank(writing.finish):
            return
        self.latest = writing.step
        self._events.job.note_save(str(writing.path))
        self._damaged.discard(writing.step)
        best = trainer.state.best_model_checkpoint
        ranks.on_first_rank(partial(writing.prune, args.save_total_limit, best, self._damaged))
        if args.push_to_hub:
            PUSH(trainer)(str(writing.path))

    def spare_last(self) -> None:
        """With a limit of 1 the Trainer ends by deleting all but the best, though the last may yet be needed."""
        self.ending.enter_context(_without_rotation_and_push(self._trainer.args))

    def on_train_end(self, method: Callable[..., TrainerControl], *args: Any, **kwargs: Any) -> TrainerControl:
        self.ending.close()
        return method(*args, **kwargs)

    def _seal(self, sealer: Sealer, take_notes: Callable[[], dict[str, Any]], unfinished: list[str]) -> None:
        """`unfinished` names the hooks that may yet change the state."""
        notes = take_notes() | {"unfinished": unfinished}
        # The Trainer leaves the gradients of a loss's own parameters. Those of a step that is taken again must go.
        grads = not notes["in_step"]
        without = ("optimizer", "scheduler", "scaler") if self._trainer.args.save_only_model else ()
        is_intact = all(self._state.ranks.all_gather(self._at_stop is not None and self._at_stop.is_intact()))
        earlier = self._at_stop if is_intact else None
        try:
            sealer.write(self._state.encoded(grads=grads, without=without, earlier=earlier), notes)
        except UnsupportedError as error:
            self._state.ranks.agree(partial(warn, f"This checkpoint has only what the stock Trainer saves. {error}"))

    def on_save(self, method: Callable[..., TrainerControl], *args: Any, **kwargs: Any) -> TrainerControl:
        """A run that resumes from this save does not call `on_save`, which may upload, move files or end the job.

        So its draws from the global generators are undone, and what else it changes is added to the checkpoint. That is
        left out if the callback which has asked for the save now asks for a stop.
        """
        before = self._state.earlier(grads=True) if self._seal_again and self._events.saver else None
        with drawing_from(random_state()):
            control = method(*args, **kwargs)
        seal, self._seal_again = self._seal_again, None
        if before is not None and self._events.saves_only_to_stop:
            self._at_stop = self._at_stop or before
        is_lost = self._at_stop is not None and self._at_stop is before and not before.is_intact()
        if seal and not any(self._state.ranks.all_gather(is_lost)):
            seal()
        return control


@contextmanager
def _without_rotation_and_push(args: TrainingArguments) -> Iterator[None]:
    """The Trainer's save ends with both, and they must wait until the folder is sealed."""
    limit, push = args.save_total_limit, args.push_to_hub
    args.save_total_limit, args.push_to_hub = None, False
    try:
        yield
    finally:
        args.save_total_limit, args.push_to_hub = limit, push


def _rewrite_arguments(args: TrainingArguments, folder: Path) -> None:
    """With the two that were turned off."""
    if (path := folder / "training_args.bin").exists():
        torch.save(args, path)
