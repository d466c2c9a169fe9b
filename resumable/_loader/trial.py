"""Trying out whether a loader resumes, on its first few samples.

Nothing else shows whether a dataset draws random numbers, or holds samples that its `state_dict` leaves out. The trial
runs in a worker process of its own, so the live dataset and the generators stay as they are.

The report also names a dataset whose code can draw, and does not within 256 samples.
"""

from __future__ import annotations

import copy
import multiprocessing
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from .._compat.loaders import forget_being_a_worker
from .._errors import UserCodeError, user_code
from .._generators import get_state, global_states, set_global_states
from .digest import digest
from .named_globals import generators_among, may_draw, objects_in_use
from .randomness import seed_all
from .reader import TrackedStream, iterate_from, own_states
from .scope import has_state
from .source import Owner
from .workers import items_of, unchanged

BEFORE, _AFTER = 5, 12  # Samples on either side of the stop.
_SEARCHED = 256  # Samples, for the first that draws.
_SECONDS = 120
_UNTRIED = (
    f"its dataset's code can draw random numbers, and does not in {_SEARCHED} samples, so that cannot be tried out"
)
_FAILED = "trying out whether it resumes failed ({})"


@dataclass
class Trial(Dataset[str | None]):
    """Its one sample is the reason why a resume differs, if there is one."""

    dataset: Any
    collate_fn: Any = None  # Of one sample.
    indices: Iterable[Any] | None = None  # None for a stream.
    in_workers: bool = False  # Their generators start over at a resume. Those of the training process are restored.
    looks_ahead: bool = False  # It has read a batch more than it has served, and reads that again.
    mid_epoch: bool = True
    remembers: bool = False  # The same copy of the dataset serves one epoch after another.
    stop: int = BEFORE
    loader: Any = None  # If the dataset stands for a whole loader: that, which the walk does not reach from it.

    def run(self, context: Any = None) -> str | None:
        if not (self.mid_epoch or self.remembers):
            return None
        context = "fork" if "fork" in multiprocessing.get_all_start_methods() and context is None else context
        if context is None and not self.in_workers:
            return "whether it resumes cannot be tried out where processes cannot fork"
        options = {"collate_fn": unchanged, "multiprocessing_context": context, "generator": torch.Generator()}
        try:
            with user_code(), torch.device("cpu"):
                return next(iter(DataLoader(self, None, sampler=[0], num_workers=1, timeout=_SECONDS, **options)))
        except (UserCodeError, OSError) as error:
            return _FAILED.format(error)

    def __getitem__(self, _: int) -> str | None:
        try:
            with user_code():
                return self._flaw()
        except (UserCodeError, OSError) as error:  # Raised, it would keep the worker alive in a reference cycle.
            return _FAILED.format(error)

    def _flaw(self) -> str | None:
        if (
            not self.in_workers or self.loader is not None
        ):  # What the training process does must not look like a worker's doing.
            forget_being_a_worker()
        self._tracked = TrackedStream(self.dataset, self.collate_fn, Owner(), {"loader": self.loader}, in_worker=True)
        objects = objects_in_use(roots := {"dataset": self.dataset, "collate_fn": self.collate_fn}, ())
        self._may_draw = may_draw(objects, roots)
        self._own = list(generators_among(objects).values())
        most = BEFORE + _AFTER + _SEARCHED * self._may_draw
        self._keys = None if self.indices is None else list(islice(items_of(iter(self.indices)), most))
        self._built, self._seeds = self._tracked.begin_pass(), global_states()
        if (first := self._samples_until_a_draw() if self._may_draw else 0) is None:
            return _UNTRIED
        self.stop = max(self.stop, first)
        self._keys = self._keys and self._keys[: max(BEFORE, self.stop) + _AFTER]
        if self.remembers and not has_state(self.dataset) and not self._epochs_are_alike():
            return "its dataset carries random state or a count from one epoch to the next, which is not saved"
        if self.mid_epoch and not self._goes_on_alike():
            where = "in workers " if self.in_workers else ""
            return f"its dataset draws random numbers {where}or holds samples back, and its state leaves that out"
        return None

    def _samples_until_a_draw(self) -> int | None:
        """With the one that draws, as an augmentation of a rare class does. 0 if the epoch has none."""
        before = self._states()
        for count, sample in enumerate(items_of(self._samples()), 1):
            (self.collate_fn or unchanged)(sample)
            if self._states() != before:
                break
            if count > _SEARCHED:
                return None
        else:
            count = 0
        self._start_over()
        return count

    def _states(self) -> int:
        return digest([global_states(), *map(get_state, self._own)])

    def _samples(self, start: int = 0) -> Iterator[Any]:
        return iter(self.dataset) if self._keys is None else map(self.dataset.__getitem__, self._keys[start:])

    def _read(self, samples: Iterator[Any], count: int) -> int:
        return digest(list(map(self.collate_fn or unchanged, islice(items_of(samples), count))))

    def _start_over(self) -> None:
        self._tracked.start_over(self._built)
        set_global_states(self._seeds)

    def _epochs_are_alike(self) -> bool:
        count = max(_AFTER, self.stop)
        first = self._read(self._samples(), count), self._lasting_states()
        for _ in islice(
            items_of(self._samples()), 1 << 10
        ):  # To the end of a short epoch, where some streams count it.
            pass
        if not self.in_workers:
            set_global_states(self._seeds)
        return (self._read(self._samples(), count), self._lasting_states()) == first

    def _lasting_states(self) -> int:
        """Where the next draw may come only after the samples that are compared, and no resume sets the generators."""
        return self._states() if self._may_draw and (self.in_workers or self.looks_ahead) else 0

    def _goes_on_alike(self) -> bool:
        self._start_over()
        samples = self._samples()
        self._read(samples, self.stop)
        states = copy.deepcopy(own_states(self.dataset, samples))
        at_stop = global_states()
        expected = self._outcome(samples)

        self._start_over()
        if self._keys is None:
            samples = iterate_from(self.dataset, states)
        else:
            samples = self._samples(self.stop)
            if states[0] is not None:
                self.dataset.load_state_dict(states[0])
        if self._keys is None and states[0] is None and states[1] is None:  # torchdata reads it again.
            if not self.in_workers:
                set_global_states(at_stop)
            self._read(samples, self.stop)
        if self.looks_ahead and not self.in_workers:
            seed_all(0)
        elif not self.in_workers:
            set_global_states(at_stop)
        return self._outcome(samples) == expected

    def _outcome(self, samples: Iterator[Any]) -> int:
        read = self._read(samples, _AFTER)
        shifts_training = not (self.in_workers or self.looks_ahead)
        return digest(global_states(), read) if shifts_training else digest(self._lasting_states(), read)


def trial_of(loader: Any, *, mid_epoch: bool, looks_ahead: bool) -> Trial:
    """For a loader with a `DataLoader`'s attributes."""
    is_stream, batched = isinstance(loader.dataset, torch.utils.data.IterableDataset), loader.batch_sampler is not None
    in_workers = loader.num_workers > 0
    return Trial(
        loader.dataset,
        partial(_singly, loader.collate_fn) if batched else loader.collate_fn,
        None if is_stream else _Flat(loader.batch_sampler) if batched else loader.sampler,
        in_workers=in_workers,
        looks_ahead=looks_ahead,
        mid_epoch=mid_epoch and (is_stream or in_workers or looks_ahead),
        remembers=loader.persistent_workers if in_workers else is_stream,
    )


def _singly(collate_fn: Any, sample: Any) -> Any:
    return collate_fn([sample])


@dataclass
class _Flat:
    batch_sampler: Iterable[Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.batch_sampler)
