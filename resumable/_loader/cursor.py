"""Which epoch is under way, and where the next iterator starts."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from .._compat.loaders import PERSISTENT_ITERATOR, around_next_iterator
from .._errors import MismatchError, UnsupportedError
from .._format.tree import detached_copy
from .._graph import Note, Terms
from . import released
from .frameworks import delivery_of
from .indexed import Indexed
from .randomness import draw_seed
from .source import VERSION, DataSource, Epoch, Owner
from .streamed import Streamed
from .trial import trial_of
from .workers import has_started_workers, is_persistent, seed_drawn_aside

_FIELDS = {"seed", "origin", "next_epoch", "layout", "position"}


class EpochCursor:
    """The position is that of the iterator used last, unless that was a peek at the data within one training step."""

    def __init__(self, dataloader: DataLoader[Any]) -> None:
        self.owner = Owner()
        self.loads = 0
        self._seed: int | None = None  # Drawn for the first epoch, when a DataLoader would draw too.
        self._next_epoch: int | None = None  # The first is numbered like `state.epoch`.
        self._current: Epoch | None = None
        self._loaded: dict[str, Any] | None = None  # A mid-epoch state that no iterator has taken up yet.
        self._last_used: weakref.ref[EpochIterator] | None = None
        self._interrupted: weakref.ref[EpochIterator] | None = None  # The loop's iterator, during a peek at the data.
        self._counted_epochs = 0  # `state.epoch` at the last batch.
        self._endless = False  # Whether that batch was for `forever`, which leaves no epoch early.
        self._steps_fed: tuple[int, ...] = ()  # The last two values of `state.step` at which it was asked for a batch.
        self.left_a_batch = False  # Whether the loop took a batch for its next step, and ended instead.
        self._flaw_of_bare_workers: str | None = None  # Found by one trial.
        self._owes_bare_workers = False  # The saved run had started the persistent workers of the loader inside.
        self.wrap(dataloader)

    def wrap(self, dataloader: DataLoader[Any]) -> None:
        self.delivery, self.dataloader = delivery_of(dataloader), dataloader
        self.owner.is_prepared = dataloader is not self.delivery.stock
        self.source = self._new_source()

    def _new_source(self) -> DataSource:
        is_stream = isinstance(self.delivery.read.dataset, IterableDataset)
        return Streamed(self.delivery, self.owner) if is_stream else Indexed(self.delivery.read, self.owner)

    @cached_property
    def source(self) -> DataSource:
        """Of a copy, which takes a baseline of its own once it is whole."""
        self.owner.is_prepared = self.dataloader is not self.delivery.stock
        return self._new_source()

    def join(self, entries: Callable[[], Mapping[str, Any]]) -> None:
        """Become an entry of the state whose entries this method gives."""
        self.owner.join(entries)
        self._counted_epochs = self.owner.count("epoch")

    def __getstate__(self) -> dict[str, Any]:
        """Like a copy of a DataLoader, a copy has no iterator under way."""
        kept = {name: value for name, value in vars(self).items() if name != "source"}
        return kept | dict.fromkeys(["_current", "_last_used", "_interrupted"])

    def __iter__(self) -> EpochIterator:
        return EpochIterator(self)

    def forever(self) -> Iterator[Any]:
        left_off = self._loaded is None and self.last_used is None and self._under_way()[0] is not None
        if left_off:  # Go on there, as a run that was saved and resumed at this moment would.
            self.load_state_dict(self.state_dict())
        while True:
            batches = EpochIterator(self, endless=True)
            yield from batches
            if not batches.epoch.batches:
                raise ValueError(
                    f"Epoch {batches.epoch.number} of this loader has no batches, so forever() would never yield. A "
                    "stream has to start over when it is iterated again, and drop_last needs one whole batch."
                )

    def seek(self, number: int, batches: int) -> None:
        """Be as after the load of a state that was saved this many batches into that epoch."""
        self._loaded, self._next_epoch = None, number
        epoch = self.open_epoch()
        self.source.pass_over(epoch, batches)
        self.load_state_dict(self._state_in(epoch))

    @property
    def position(self) -> int:
        if self._loaded is not None:
            return self.source.batches_served(self._loaded)
        epoch, iterator = self._under_way()
        return epoch.batches if epoch and iterator is not None else 0  # The next iterator would start an epoch.

    @property
    def is_inside_an_epoch(self) -> bool:
        """Whether a resume from here would go on with one, as it does after a `break`."""
        return self._under_way()[0] is not None

    def set_epoch(self, number: int) -> None:
        if self._loaded is not None and self._loaded["position"]["epoch"] == number:
            return
        self._loaded, self._next_epoch = None, operator.index(number)
        if self._current is not None and self._current.number != number:
            self._current = None

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return detached_copy(self._loaded)
        return self._state_in(self._under_way()[0])

    def _state_in(self, epoch: Epoch | None) -> dict[str, Any]:
        return {
            self.source.format: VERSION,
            "seed": self._seed,
            "next_epoch": self._next_epoch,
            "bare_workers": self._owes_bare_workers or has_started_workers(self.delivery.stock),
            **self.source.capture(epoch),
        }

    def parse(self, state: object) -> dict[str, Any]:
        """A state of this kind of loader, in the present version."""
        version = state.get(self.source.format) if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > VERSION:
            raise UnsupportedError(f"This loader state has format version {version}. Upgrade torch-resumable.")
        if not isinstance(state, Mapping) or version is None or not state.keys() >= _FIELDS:
            raise MismatchError(
                f"This is not the state of a ResumableLoader over {self.source.kind}. Pass what its state_dict() "
                "returned."
            )
        return released.upgraded(state) | {self.source.format: VERSION} if version == 1 else dict(state)

    def load_state_dict(self, state: Mapping[str, Any], terms: Terms | None = None) -> None:
        saved = detached_copy(self.parse(state))
        self._seed, self._next_epoch = self.source.restore(saved, terms or Terms()), saved["next_epoch"]
        self._current, self._loaded = None, saved if saved["position"] else None
        self._interrupted, self._steps_fed, self.left_a_batch = None, (), False
        self.loads += 1
        self._owe_bare_workers(saved["bare_workers"])

    def notes(self, saved: Mapping[str, Any], terms: Terms) -> list[Note]:
        """What a resume from this parsed state would find to differ."""
        return [*self.source.notes(saved, terms), *self.lost(saved)]

    def lost(self, saved: Mapping[str, Any]) -> list[Note]:
        """What no resume from this state can bring back."""
        if saved["bare_workers"] and self._flaw_of_bare_workers is None:
            self._flaw_of_bare_workers = trial_of(self.delivery.stock, mid_epoch=False, looks_ahead=False).run() or ""
        cure = "Iterate over its ResumableLoader, also inside a prefetcher, or pass persistent_workers=False"
        detail = f"{self._flaw_of_bare_workers} for the DataLoader's own persistent workers. {cure}"
        is_flawed = saved["bare_workers"] and self._flaw_of_bare_workers
        return [*self.source.lost(saved), *[Note("loader", "", detail)] * bool(is_flawed)]

    def _owe_bare_workers(self, had_started: bool) -> None:
        """A script may iterate the `DataLoader` itself, as to validate. Persistent workers draw one seed in all."""
        stock = self.delivery.stock

        def without_seed(make: Callable[[], Any]) -> Any:
            with seed_drawn_aside(stock):
                return make()

        if is_persistent(stock) and not had_started:
            PERSISTENT_ITERATOR.set(stock, None)
        self._owes_bare_workers = had_started and is_persistent(stock)
        around_next_iterator(
            stock, without_seed if self._owes_bare_workers and not has_started_workers(stock) else None
        )

    def open_epoch(self) -> Epoch:
        """The loaded epoch, or else the next one."""
        if self._loaded is None:
            self.delivery.before_epoch()
        seed = self._draw_seed()
        if self._loaded is not None:
            epoch, self._loaded = self.source.resume(seed, self._loaded), None
            return epoch
        number = self.owner.count("epoch") if self._next_epoch is None else self._next_epoch
        epoch, self._next_epoch = self.source.start(seed, number), number + 1
        return epoch

    def run(self, epoch: Epoch) -> Iterator[tuple[Any, Any]]:
        return self.delivery.deliver(self.source.run(epoch), partial(self.source.flag_last, epoch))

    def _draw_seed(self) -> int:
        generator = self.delivery.stock.generator
        if self._seed is None:
            self._seed = draw_seed(generator)
        elif not self.owner.exists and self._loaded is None and generator is None:
            # Nothing saves this loader, so after a resume it draws its seed again. One draw for every epoch, as a
            # DataLoader makes, keeps the global generator in step with an unbroken run's.
            draw_seed()
        return self._seed

    @property
    def last_used(self) -> EpochIterator | None:
        """The iterator used last, if the loop still holds it."""
        return None if self._last_used is None else self._last_used()

    def use(self, iterator: EpochIterator) -> None:
        """Note that this iterator has been made, or asked for a batch."""
        last, outer = self.last_used, None if self._interrupted is None else self._interrupted()
        step, epochs = self.owner.counts()
        if outer is iterator or step != iterator.first_step:
            self._interrupted = None
        elif outer is None and last is not None and last is not iterator and last.epoch is self._current:
            self._interrupted = weakref.ref(last)
        self._current, self._last_used, self._endless = iterator.epoch, weakref.ref(iterator), iterator.endless
        self._counted_epochs = iterator.counted_epochs = epochs
        self.left_a_batch = False
        if step not in self._steps_fed[-1:]:
            self._steps_fed = (*self._steps_fed[-1:], step)

    def end_loop(self) -> None:
        """The training loop is over. A loader that validates does not feed two steps in a row, so it is not blamed."""
        step, epoch = self.owner.count("step"), self._under_way()[0]
        self.left_a_batch = self._steps_fed == (step - 1, step) and epoch is not None and epoch.batches > 0

    def end_epoch(self) -> None:
        self._current = None

    def _under_way(self) -> tuple[Epoch | None, EpochIterator | None]:
        """The epoch that a resume would go on with, and its iterator if the loop still holds it."""
        last, outer = self.last_used, None if self._interrupted is None else self._interrupted()
        peek_is_over = last is None or last.ended
        if outer is not None and peek_is_over and self._is_training(outer):
            return outer.epoch, outer
        return (None, None) if self._current is None or self._is_abandoned(self._current) else (self._current, last)

    def _is_training(self, iterator: EpochIterator) -> bool:
        """Whether steps have been counted since it was made, and no epoch since its last batch."""
        return self.owner.count("step") != iterator.first_step and self.owner.count("epoch") == iterator.counted_epochs

    def _is_abandoned(self, epoch: Epoch) -> bool:
        """Whether the loop has counted the epoch in `state.epoch` without running the iterator to its end.

        A `break` alone does not say so, since it is also how a loop stops in order to save.
        """
        if self._endless or self.owner.count("epoch") <= max(self._counted_epochs, epoch.number):
            return False
        try:
            return self.last_used is None or epoch.batches == len(self.dataloader)
        except TypeError:  # The sampler has no length.
            return False


class EpochIterator(Iterator[Any]):
    """An iterator over one epoch. It alone holds the workers, unless they are persistent, so that they end with it."""

    def __init__(self, cursor: EpochCursor, *, endless: bool = False) -> None:
        self._cursor, self.endless = cursor, endless
        self._made: Iterator[tuple[Any, Any]] | None = None
        self.counted_epochs = 0  # `state.epoch` at its last batch.
        self._open()

    def _open(self) -> None:
        cursor = self._cursor
        self._loads, self.first_step = cursor.loads, cursor.owner.count("step")
        self.epoch = cursor.open_epoch()
        self._made = cursor.run(self.epoch)
        self._unused: list[Any] = []  # The note of a batch that the loop has read ahead.
        cursor.use(self)

    @property
    def ended(self) -> bool:
        return self._made is None

    def __len__(self) -> int:
        return len(self._cursor.dataloader)

    def __next__(self) -> Any:
        cursor = self._cursor
        if self._made is None:
            raise StopIteration
        if self._unused:
            self.epoch.served(self._unused.pop())
        if self._loads != cursor.loads:  # A load inside the loop, to roll back, moves the loop too.
            self._open()
        elif cursor.last_used is not self and cursor.source.reclaim(self.epoch):
            self._made = cursor.run(self.epoch)
        cursor.use(self)
        try:
            note, batch = next(self._made)
        except StopIteration:
            self._made = None
            cursor.end_epoch()
            raise
        if cursor.owner.reads_ahead:
            self._unused.append(note)
        else:
            self.epoch.served(note)
        return batch
