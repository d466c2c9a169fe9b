"""A `DataLoader` subclass that keeps its own position in a `state_dict`, as litdata's does.

Whatever position it goes on from, torch draws a seed for the new iterator, and a shuffling sampler a new order. The
unbroken run drew those when the pass began. So a resumed pass draws them from the generators as they were then.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from .._compat import loaders as compat
from .._format.tree import detached_copy
from .._generators import global_states, preserved, set_global_states
from .._graph import Terms
from .bare import Bare
from .indexed import track_samplers
from .passes import IteratorProxy, intercept
from .sampling import length_of
from .source import Owner
from .tracked import StateFit, Tracked
from .trial import BEFORE, Trial
from .workers import has_started_workers, items_of, seed_drawn_aside

T = TypeVar("T")
_FORMAT = "resumable_own_position"


class Subclassed(Bare):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        proxy: Any = weakref.proxy(loader)
        self._starts = _Starts(track_samplers(proxy, self.owner), self.owner)
        intercept(loader, compat.GET_ITERATOR.name, self._starts.make_iterator)

    @staticmethod
    def accepts(value: object) -> bool:
        return isinstance(value, DataLoader) and hasattr(value.__class__, "load_state_dict")

    def capture(self) -> dict[str, Any]:
        starts, under_way = self._starts, None if self.passes.is_over else self._starts.current
        return {
            _FORMAT: 1,
            "own": self.loader.state_dict(),
            "epoch": self.owner.count("epoch"),
            "has_workers": starts.owes_workers or has_started_workers(self.loader),
            "sampler": under_way.sampler if under_way else starts.samplers.capture(),
            "pass": under_way and {key: getattr(under_way, key) for key in ("draws_seed", "rng")},
            "batches": self.passes.batches if under_way else 0,
        }

    def recognize(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return state if _FORMAT in state else {"own": dict(state), "has_workers": False, "sampler": None, "pass": None}

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        if saved["sampler"] is None:
            return ["its own state alone was saved, so a resume inside an epoch shifts the random numbers"]
        served, in_workers = saved["batches"], self.loader.num_workers > 0
        trial = Trial(
            _WithoutWorkers(self),
            in_workers=in_workers,
            mid_epoch=served > 0,
            stop=min(served, BEFORE),
            loader=self.loader,
        )
        return list(filter(None, [trial.run(self.loader.multiprocessing_context)]))

    def restore(self, saved: Mapping[str, Any]) -> None:
        starts = self._starts
        if saved["sampler"] is not None:
            starts.samplers.restore(saved["sampler"], StateFit(), Terms())
        self.loader.load_state_dict(detached_copy(saved["own"]))
        starts.current = saved["pass"] and _Start(saved["sampler"], **detached_copy(saved["pass"]), is_loaded=True)
        starts.owes_workers, starts.loaded_epoch = saved["has_workers"], saved.get("epoch", 0)
        self.passes.reset(batches=saved.get("batches", 0))
        if saved["pass"] and saved["batches"] == length_of(self.loader):
            self.passes.around_next = partial(_end_pass, saved["own"], starts)


def _end_pass(own: Any, starts: _Starts, loader: Any, make: Callable[[], Any]) -> Iterator[Any]:
    """After a stop on the last batch, some loaders serve nothing more, and others take that for the epoch's end."""
    if not starts.is_resuming:
        return make()
    with preserved():
        has_begun_another = bool(list(islice(items_of(make()), 1)))
    if has_begun_another:
        loader.load_state_dict(detached_copy(own))
    return iter(())


@dataclass
class _Start:
    """How a pass began."""

    sampler: dict[str, Any]  # The samplers' state when it began.
    draws_seed: bool  # False if it took over the persistent workers of an earlier pass.
    rng: list[Any] = field(default_factory=list)  # The global generators as it began, and at its first batch.
    is_loaded: bool = False  # No iterator has taken it up yet.

    def draw(self, moment: int, work: Callable[[], T]) -> T:
        """Do what draws a seed or an order at one of those two moments."""
        if moment == len(self.rng):
            self.rng.append(global_states())
            return work()
        with preserved():
            set_global_states(self.rng[moment])
            return work()


class _Starts:
    """Makes the iterators of one loader, which it does not keep alive."""

    def __init__(self, samplers: Tracked, owner: Owner) -> None:
        self.samplers, self._owner = samplers, owner
        self.loaded_epoch = 0  # `state.epoch` in the loaded checkpoint.
        self.current: _Start | None = None
        self.owes_workers = False  # The saved run had started its persistent workers, and this one has not yet.

    @property
    def is_resuming(self) -> bool:
        """Whether the next iterator takes up the loaded pass."""
        return self.current is not None and self.current.is_loaded and self._owner.count("epoch") <= self.loaded_epoch

    def make_iterator(self, loader: DataLoader[Any], make: Callable[[], Any]) -> _TorchIterator:
        return _TorchIterator(self.begin(loader, make), self)

    def begin(self, loader: DataLoader[Any], start: Callable[[], T]) -> T:
        if self.current is None or not self.is_resuming:
            self.current = _Start(self.samplers.capture(), not (self.owes_workers or has_started_workers(loader)))
        self.current.is_loaded = self.owes_workers = False
        with nullcontext() if self.current.draws_seed else seed_drawn_aside(loader):
            return self.current.draw(0, start)


class _TorchIterator(IteratorProxy):
    def __init__(self, iterator: Any, starts: _Starts) -> None:
        super().__init__(iterator)
        self._starts, self._start, self._has_order = starts, starts.current, False

    def _reset(self, loader: DataLoader[Any], *args: Any, **options: Any) -> None:
        """torch begins another pass with persistent workers."""
        self._starts.begin(loader, lambda: compat.RESET_ITERATOR(self._iterator)(loader, *args, **options))
        self._start, self._has_order = self._starts.current, False

    def __next__(self) -> Any:
        assert self._start is not None
        if not self._has_order:
            self._has_order = True
            self._start.draw(1, lambda: compat.draw_first_indices(self._iterator))
        return next(self._iterator)


class _WithoutWorkers:
    """The loader as a stream of batches, for a trial. That runs in a worker, which can have none of its own."""

    def __init__(self, entry: Subclassed) -> None:
        self.loader, self._entry = entry.loader, entry

    def state_dict(self) -> dict[str, Any]:
        return self._entry.capture()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._entry.restore(state)

    def __iter__(self) -> Iterator[Any]:
        self.loader.num_workers = self.loader.timeout = 0
        return iter(self.loader)
