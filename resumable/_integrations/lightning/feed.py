"""The loaders, as Lightning's loop sees them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from resumable import Change, ResumableLoader, UnsupportedError

from ..interface import PluginLoader
from . import private

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# A short loader that is combined with a longer one starts over within an epoch, and needs a new order each time.
_EPOCHS_BETWEEN_CYCLES = 1_000_000


class Feed:
    """Stands in for a loader in Lightning's loop, and gives it batches that resume.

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
        return self.course.batches()


class StatefulFeed(Feed):
    """Lightning goes on saving such a loader's state, so that a stock trainer finds it."""

    def state_dict(self) -> Any:
        return self.original.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.original.load_state_dict(state)


def for_training(loader: Any, trainer: Trainer) -> Feed:
    original = _original(loader)
    return (StatefulFeed if _is_stateful(original) else Feed)(Course(original, trainer))


def for_validation(loader: Any, trainer: Trainer) -> Any:
    has_indices = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    if has_indices and loader.persistent_workers:
        with suppress(UnsupportedError):  # As for a DataPipe.
            return Feed(ValidationCourse(loader, trainer))
    return loader


def loaders_of(loop: object) -> list[Any]:
    """The list that a loop iterates over. Editing it leaves what the trainer shows to hooks as it is."""
    combined = private.COMBINED_LOADER(loop)
    return [] if combined is None else combined.flattened


def courses_of(loop: object) -> list[Any]:
    return [loader.course for loader in loaders_of(loop) if isinstance(loader, Feed)]


def generators_of(loop: object) -> list[torch.Generator]:
    """Those that a loop's loaders shuffle by, and seed their workers from."""
    owners = (owner for loader in loaders_of(loop) for owner in (loader, getattr(loader, "sampler", None)))
    found = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def start_over(loop: object) -> None:
    for course in courses_of(loop):
        course.resume((None, 0, False))
    iter(private.FETCHER(loop))


def hide_feeds(loop: object) -> None:
    """Let `trainer.train_dataloader` be the user's own again. A hook that looks at it then moves no position."""
    if feeds := list(loaders_of(loop)):
        private.COMBINED_LOADER(loop).flattened = list(map(_original, feeds))
        loaders_of(loop)[:] = feeds


def remove_feeds(loop: object) -> None:
    loaders_of(loop)[:] = map(_original, loaders_of(loop))


def _original(loader: Any) -> Any:
    return loader.original if isinstance(loader, Feed) else loader


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


class ValidationCourse:
    """Persistent workers go on drawing where the last validation ended. These are seeded for each step instead."""

    def __init__(self, original: DataLoader[Any], trainer: Trainer) -> None:
        self.original, self._trainer = original, trainer
        self._loader = PluginLoader(original)

    def batches(self) -> Iterator[Any]:
        share = (self._trainer.distributed_sampler_kwargs or {}).get("rank", 0)  # Tensor-parallel ranks have one.
        return self._loader.seeded_iterator(self._trainer.global_step, "validation", share)


class Course:
    """One loader's way through the epochs."""

    def __init__(self, original: Any, trainer: Trainer) -> None:
        self.original, self.loader, self._trainer = original, original, trainer
        self.is_kept_by_lightning = _is_stateful(original)
        self.obstacle: str | None = None  # Why the position cannot be saved.
        if isinstance(original, DataLoader) and not self.is_kept_by_lightning:
            try:
                self.loader = PluginLoader(original).loader
            except UnsupportedError as error:
                self.obstacle = str(error)
        elif not self.is_kept_by_lightning:
            self.obstacle = f"A {type(original).__name__} is no DataLoader, and has no state_dict()."
        self._is_wrapped = self.loader is not original
        self.epoch: int | None = None  # Of the latest pass.
        self.cycle = 0
        self.ended = False
        self._resumed = False
        self._accumulation = trainer.accumulate_grad_batches
        self._describe_loop()

    def place(self) -> tuple[int | None, int, bool]:
        return self.epoch, self.cycle, self.ended

    def resume(self, place: tuple[int | None, int, bool]) -> None:
        self.epoch, self.cycle, self.ended = place
        self._resumed = True

    @property
    def is_read_ahead(self) -> bool:
        """Lightning fetches one batch early from data without a length, to know which is the last."""
        return self._trainer.num_training_batches == float("inf")

    @property
    def is_read_by_step(self) -> bool:
        """Whether `training_step` gets the iterator, and takes as many batches as it likes."""
        return "dataloader_iter" in inspect.signature(self._trainer.lightning_module.training_step).parameters

    @property
    def has_lost_batch(self) -> bool:
        """Whether its state counts as served a batch that Lightning has only fetched."""
        is_under_way = self.epoch is not None and not self.ended
        return self.is_read_ahead and is_under_way and not isinstance(self.loader, ResumableLoader)

    @property
    def position(self) -> int | None:
        """How many batches of this epoch it counts as served. None if that need not be the loop's count."""
        is_first_pass = self.epoch == self._trainer.current_epoch and not self.cycle and not self.ended
        counts = isinstance(self.loader, ResumableLoader) and not self.is_read_ahead and not self.is_read_by_step
        return self.loader.position if counts and is_first_pass else None

    def surprises(self, entry: str) -> list[Change]:
        """What the first batch after a load has shown to differ. The loader has warned of it."""
        return PluginLoader(self.loader).surprises(entry) if isinstance(self.loader, ResumableLoader) else []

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
        if isinstance(self.loader, ResumableLoader):
            self._describe_loop()
            self.loader.set_epoch(epoch + self.cycle * _EPOCHS_BETWEEN_CYCLES)
        for batch in self.loader:  # noqa: UP028 - `yield from` would close the user's iterator.
            yield batch
        self.ended = True

    def seek(self, batches: int) -> None:
        """Without a saved position: go on after this many batches, which is right for an order that the epoch fixes."""
        if self._is_wrapped and not self.is_read_ahead:
            PluginLoader(self.loader).seek(self._trainer.current_epoch, batches % len(self.loader))

    def end_workers(self) -> None:
        """Lightning ends persistent workers after a fit, but cannot see ours. They end with their loader."""
        if self._is_wrapped and self.loader.persistent_workers:
            state, self.loader = self.loader.state_dict(), PluginLoader(self.original).loader
            self._describe_loop()
            self.loader.load_state_dict(state)

    def _describe_loop(self) -> None:
        if isinstance(self.loader, ResumableLoader):
            PluginLoader(self.loader).describe_loop(accumulation=self._accumulation, reads_ahead=self.is_read_ahead)

    def _leave_saved_pass(self) -> None:
        """Lightning stops short of an iterator's end, so a StatefulDataLoader would serve the rest as an epoch."""
        if self.is_kept_by_lightning and isinstance(self.loader, DataLoader):
            with PluginLoader.undrawn():
                iter(self.loader)
