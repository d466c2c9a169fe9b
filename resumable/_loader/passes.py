"""Following the passes over a loader that is an entry without a wrapper.

Its own state does not say whether the loop has seen the end of a pass, or has left it. So its class's `__iter__` is
wrapped: an attribute of the loader would not be called, and would go into its copies. Other instances work as before.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

from .source import Owner

Around = Callable[[Any, Callable[[], Any]], Any]  # Gets the loader, and what calls the original method.

_arounds: dict[tuple[type, str], weakref.WeakKeyDictionary[Any, Around]] = {}


def intercept(loader: Any, method: str, around: Around) -> None:
    """From now on this method, which takes no arguments, goes through `around` for this loader."""
    cls = type(loader)
    if (cls, method) not in _arounds:
        original, watched = getattr(cls, method), _arounds.setdefault((cls, method), weakref.WeakKeyDictionary())

        @wraps(original)
        def wrapper(self: Any) -> Any:
            is_watched = type(self) is cls and self in watched
            return watched[self](self, partial(original, self)) if is_watched else original(self)

        setattr(cls, method, wrapper)
    _arounds[cls, method][loader] = around


class PassWatcher:
    """Of one loader, which it does not keep alive."""

    def __init__(self, loader: Any, owner: Owner) -> None:
        self._owner = owner
        self.has_ended = False
        self.batches = 0  # Of the latest pass, before a stop too.
        self._loaded_batches = 0
        self._counted_epochs: int | None = None  # `state.epoch` at its last batch. None if there has been no pass.
        self.around_next: Around | None = None  # For the next `iter`, and that one alone.
        intercept(loader, "__iter__", self._begin)

    @property
    def is_abandoned(self) -> bool:
        """Whether the loop has counted the epoch in `state.epoch` without running the pass to its end."""
        return (
            not self.has_ended
            and self._counted_epochs is not None
            and self._owner.count("epoch") > self._counted_epochs
        )

    @property
    def is_over(self) -> bool:
        return self.has_ended or self.is_abandoned

    def reset(self, *, has_ended: bool = False, batches: int = 0) -> None:
        """After a load."""
        self.batches = self._loaded_batches = batches
        self.has_ended, self._counted_epochs, self.around_next = has_ended, None, None

    def note_batch(self) -> None:
        self._counted_epochs = self._owner.count("epoch")

    def _begin(self, loader: Any, make: Callable[[], Any]) -> Iterator[Any]:
        around, self.around_next = self.around_next, None
        iterator = around(loader, make) if around else make()
        self.has_ended, self.batches, self._loaded_batches = False, self._loaded_batches, 0
        self.note_batch()
        return _CountedIterator(iterator, self)


class IteratorProxy(Iterator[Any]):
    """Shows the attributes of the iterator inside."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return True


class _CountedIterator(IteratorProxy):
    def __init__(self, iterator: Any, passes: PassWatcher) -> None:
        super().__init__(iterator)
        self._passes = passes

    def __next__(self) -> Any:
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._passes.has_ended = True
            raise
        self._passes.batches += 1
        self._passes.note_batch()
        return batch
