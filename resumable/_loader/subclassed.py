"""A `DataLoader` subclass that keeps its own position in a `state_dict`, as litdata's does.

Whatever position it goes on from, torch draws a seed for the new iterator, and a shuffling sampler a new order. The
unbroken run drew those when the pass began. So a resumed pass draws them from the generators as they were then.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from .._compat import loaders as compat
from .._format.tree import detached_copy
from .._generators import preserved
from .._graph import Terms
from .bare import Bare
from .indexed import track_samplers
from .randomness import global_states, set_global_states
from .source import Owner
from .tracked import Fit, Tracked
from .trial import BEFORE, Trial
from .workers import has_started_workers, seed_drawn_aside

T = TypeVar("T")
_FORMAT = "resumable_own_position"

_watched: weakref.WeakKeyDictionary[DataLoader[Any], _Passes] = weakref.WeakKeyDictionary()
_hooked: weakref.WeakSet[type] = weakref.WeakSet()


class Subclassed(Bare):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._passes = _watched.get(loader) or _Passes(track_samplers(weakref.proxy(loader), Owner()))
        _watched[loader] = self._passes
        self._passes.owner = self.owner
        _hook(type(loader))

    @staticmethod
    def accepts(value: object) -> bool:
        return isinstance(value, DataLoader) and hasattr(value.__class__, "load_state_dict")

    def capture(self) -> dict[str, Any]:
        passes, under_way = self._passes, self._passes.under_way()
        return {
            _FORMAT: 1,
            "own": self.loader.state_dict(),
            "has_workers": passes.owes_workers or has_started_workers(self.loader),
            "sampler": under_way.sampler if under_way else passes.samplers.capture(),
            "pass": under_way and {key: getattr(under_way, key) for key in ("batches", "draws_seed", "rng")},
        }

    def recognize(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return state if _FORMAT in state else {"own": dict(state), "has_workers": False, "sampler": None, "pass": None}

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        if saved["sampler"] is None:
            return ["its own state alone was saved, so a resume inside an epoch shifts the random numbers"]
        served, in_workers = saved["pass"]["batches"] if saved["pass"] else 0, self.loader.num_workers > 0
        trial = Trial(
            _WithoutWorkers(self),
            in_workers=in_workers,
            mid_epoch=served > 0,
            stop=min(served, BEFORE),
            more={"loader": self.loader},
        )
        return list(filter(None, [trial.run(self.loader.multiprocessing_context)]))

    def restore(self, saved: Mapping[str, Any]) -> None:
        passes = self._passes
        if saved["sampler"] is not None:
            passes.samplers.restore(saved["sampler"], Fit(), Terms())
        self.loader.load_state_dict(detached_copy(saved["own"]))
        passes.current = saved["pass"] and _Pass(saved["sampler"], **detached_copy(saved["pass"]), is_loaded=True)
        passes.owes_workers, passes.counted_epochs = saved["has_workers"], None


@dataclass
class _Pass:
    sampler: dict[str, Any]  # The samplers' state when it began.
    draws_seed: bool  # False if it took over the persistent workers of an earlier pass.
    batches: int = 0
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


class _Passes:
    """Follows the passes over one loader."""

    def __init__(self, samplers: Tracked) -> None:
        self.samplers, self.owner = samplers, Owner()
        self.current: _Pass | None = None
        self.owes_workers = False  # The saved run had started its persistent workers, and this one has not yet.
        self.counted_epochs: int | None = None  # `state.epoch` at the last batch. None after a load.

    def under_way(self) -> _Pass | None:
        """A pass that has not ended is over all the same, once the loop has counted the epoch."""
        is_counted = self.counted_epochs is not None and self.owner.count("epoch") > self.counted_epochs
        return None if is_counted else self.current

    def begin(self, loader: DataLoader[Any], start: Callable[[], T]) -> T:
        current = self.under_way()
        if current is None or not current.is_loaded:
            current = _Pass(self.samplers.capture(), not (self.owes_workers or has_started_workers(loader)))
        self.current, current.is_loaded, self.owes_workers = current, False, False
        self.counted_epochs = self.owner.count("epoch")
        with nullcontext() if current.draws_seed else seed_drawn_aside(loader):
            return current.draw(0, start)


class _WatchedIterator(Iterator[Any]):
    """Stands in for torch's iterator."""

    def __init__(self, iterator: Any, passes: _Passes) -> None:
        self._iterator, self._passes, self._pass, self._has_order = iterator, passes, passes.current, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        return len(self._iterator)

    def _reset(self, loader: DataLoader[Any], *args: Any, **options: Any) -> None:
        """torch begins another pass with persistent workers."""
        self._passes.begin(loader, lambda: compat.RESET_ITERATOR(self._iterator)(loader, *args, **options))
        self._pass, self._has_order = self._passes.current, False

    def __next__(self) -> Any:
        passes, this_pass = self._passes, self._pass
        assert this_pass is not None
        if not self._has_order:
            self._has_order = True
            this_pass.draw(1, lambda: compat.draw_first_indices(self._iterator))
        passes.current = None
        batch = next(self._iterator)
        passes.current, passes.counted_epochs = this_pass, passes.owner.count("epoch")
        this_pass.batches += 1
        return batch


def _hook(cls: type) -> None:
    """On the class, since an attribute of the loader would go into its copies. Other instances work as before."""
    if cls in _hooked:
        return
    original = compat.GET_ITERATOR(cls)

    @wraps(original)
    def get_iterator(loader: DataLoader[Any]) -> Any:
        passes = _watched.get(loader) if type(loader) is cls else None
        if passes is None:
            return original(loader)
        return _WatchedIterator(passes.begin(loader, lambda: original(loader)), passes)

    compat.GET_ITERATOR.set(cls, get_iterator)
    _hooked.add(cls)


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
