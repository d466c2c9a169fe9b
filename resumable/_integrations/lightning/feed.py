"""The loaders, as Lightning's loop sees them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import lightning
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from ..._errors import UnsupportedError
from ..._generators import preserved
from ..._loader import ResumableLoader
from ..._loader.loader import cursor_of
from ..._loader.randomness import Draws, mix
from .hooks import callers

# A short loader that is combined with a longer one starts over within an epoch, and needs a new order each time.
_EPOCHS_BETWEEN_CYCLES = 1_000_000


class Feed:
    """Stands in for a loader, whose attributes it shows. Lightning's loop gets batches that resume.

    The loop makes its iterator before the checkpoint is loaded, so nothing happens until a batch is asked for.
    """

    def __init__(self, course: Course | ValidationCourse) -> None:
        vars(self).update(original=course.original, course=course)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "original":
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        # A callback that looks at `trainer.train_dataloader` must not move the position.
        *_, caller, _ = callers()
        for_the_loop = caller.f_globals["__name__"] == CombinedLoader.__module__
        return self.course.batches() if for_the_loop else iter(self.original)


class StatefulFeed(Feed):
    """Lightning goes on saving such a loader's state, so that a stock trainer finds it."""

    def state_dict(self) -> Any:
        return self.original.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.original.load_state_dict(state)


def feed(loader: Any, trainer: Trainer) -> Any:
    """What the loop is to iterate over in place of a training or validation loader."""
    original = loader.original if isinstance(loader, Feed) else loader  # A CombinedLoader keeps an earlier fit's.
    if trainer.training:
        return (StatefulFeed if _is_stateful(original) else Feed)(Course(original, trainer))
    has_indices = type(original) is DataLoader and not isinstance(original.dataset, IterableDataset)
    if has_indices and original.persistent_workers:
        with suppress(UnsupportedError):  # As for a DataPipe.
            return Feed(ValidationCourse(original, trainer))
    return original


def courses(trainer: Trainer) -> list[Course]:
    return _courses_of(trainer.train_dataloader)


def validation_courses(trainer: Trainer) -> list[ValidationCourse]:
    return _courses_of(trainer.val_dataloaders)


def _courses_of(loaders: Any) -> list[Any]:
    flattened = [] if loaders is None else CombinedLoader(loaders).flattened
    return [loader.course for loader in flattened if isinstance(loader, Feed)]


def require_fed(trainer: Trainer) -> None:
    """Call it after a batch. Had that not come through a `Feed`, no position would be saved."""
    if all(course.epoch is None for course in courses(trainer)):
        raise UnsupportedError(
            f"lightning {lightning.__version__} does not fetch its batches as torch-resumable relies on. Upgrade "
            "torch-resumable, or install an earlier lightning."
        )


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


class ValidationCourse:
    """Persistent workers go on drawing where the last validation ended. These are seeded for each step instead."""

    def __init__(self, original: DataLoader[Any], trainer: Trainer) -> None:
        self.original, self._trainer = original, trainer
        self._loader = ResumableLoader(original)

    def batches(self) -> Iterator[Any]:
        self._loader.set_epoch(self._trainer.global_step)
        with Draws(mix("validation", self._trainer.global_rank)).active():  # The loader draws its seed here.
            return iter(self._loader)

    def end_workers(self) -> None:
        self._loader = ResumableLoader(self.original)


class Course:
    """One loader's way through the epochs."""

    def __init__(self, original: Any, trainer: Trainer) -> None:
        self.original, self.loader, self._trainer = original, original, trainer
        self.is_kept_by_lightning = _is_stateful(original)
        self.obstacle: str | None = None  # Why the position cannot be saved.
        if isinstance(original, DataLoader) and not self.is_kept_by_lightning:
            try:
                self.loader = ResumableLoader(original)
            except UnsupportedError as error:
                self.obstacle = str(error)
        elif not self.is_kept_by_lightning:
            self.obstacle = f"A {type(original).__name__} is no DataLoader, and has no state_dict()."
        self._is_wrapped = self.loader is not original
        self.epoch: int | None = None  # Of the latest pass.
        self.cycle = 0
        self.ended = False
        self._resumed = False
        self._before_last_batch: dict[str, Any] | None = None

    def place(self) -> tuple[int | None, int, bool]:
        return self.epoch, self.cycle, self.ended

    def resume(self, place: tuple[int | None, int, bool]) -> None:
        self.epoch, self.cycle, self.ended = place
        self._resumed, self._before_last_batch = True, None

    @property
    def is_read_ahead(self) -> bool:
        """Lightning fetches one batch early from data without a length, to know which is the last."""
        return self._trainer.num_training_batches == float("inf")

    @property
    def unread_state(self) -> dict[str, Any] | None:
        """The loader's state without the batch that was fetched early, if there is one."""
        return self._before_last_batch if self.is_read_ahead and not self.ended else None

    @property
    def surprises(self) -> list[str]:
        """What the first iterator after a load has found to differ, and has warned of."""
        return list(cursor_of(self.loader).source.surprises) if isinstance(self.loader, ResumableLoader) else []

    def batches(self) -> Iterator[Any]:
        epoch, resumed = self._trainer.current_epoch, self._resumed
        self._resumed = False
        if epoch != self.epoch:
            if resumed and self.epoch is not None and not self.ended:
                self._leave_saved_pass()
            self.epoch, self.cycle = epoch, 0
        elif self.ended and resumed:
            return
        elif self.ended:
            self.cycle += 1
        self.ended = False
        ours = isinstance(self.loader, ResumableLoader)
        if ours:
            self.loader.set_epoch(epoch + self.cycle * _EPOCHS_BETWEEN_CYCLES)
        rewinds = ours and self.is_read_ahead
        iterator = iter(self.loader)
        self._before_last_batch = self.loader.state_dict() if rewinds else None
        for batch in iterator:
            yield batch
            self._before_last_batch = self.loader.state_dict() if rewinds else None
        self.ended = True

    def seek(self, batches: int) -> None:
        """Without a saved position: go on after this many batches, which is right for an order that the epoch fixes."""
        if self._is_wrapped and not self.is_read_ahead:
            cursor_of(self.loader).seek(self._trainer.current_epoch, batches % len(self.loader))

    def end_workers(self) -> None:
        """Lightning ends persistent workers after a fit, but cannot see ours. They end with their loader."""
        if self._is_wrapped and self.loader.persistent_workers:
            state, self.loader = self.loader.state_dict(), ResumableLoader(self.loader.dataloader)
            self.loader.load_state_dict(state)

    def _leave_saved_pass(self) -> None:
        """Lightning stops short of an iterator's end, so a StatefulDataLoader would serve the rest as an epoch."""
        if self.is_kept_by_lightning and isinstance(self.loader, DataLoader):
            with preserved():
                iter(self.loader)
