"""An iterator that can be brought back to its place, by making it again and reading as many items.

`len`, `isinstance`, `copy` and `pickle` see the iterator inside.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from io import IOBase
from typing import Any, SupportsIndex

from ..._graph import is_handle
from ..._graph.forms import ITERATOR, form_of
from ..._loader.digest import digest
from ..._loader.randomness import Draws


def is_bare_iterator(value: object) -> bool:
    """Whether it has a place that the walk cannot see. A file is more than an iterator, so none can stand in for it."""
    has_hidden_place = form_of(value) is ITERATOR or is_handle(value)
    return has_hidden_place and isinstance(value, Iterator) and not isinstance(value, (IOBase, Counted))


class Counted(Iterator[Any]):
    """Stands in for the user's iterator. It has random numbers of its own, so its items do not depend on training's."""

    def __init__(self, iterator: Iterator[Any], seed: int) -> None:
        self._iterator, self._draws = iterator, Draws(seed)
        self._calls = self._digest = 0

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("_iterator"), name)
        if name in ("send", "throw", "close", "_reset"):  # These move it unseen.
            self._digest = digest(name, self._digest)
        return found

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._iterator)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A copy is one of the iterator, and moves by itself."""
        return iter, (copy.copy(self._iterator),)

    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]  # A DataLoader's has one.

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __next__(self) -> Any:
        self._calls += 1
        with self._draws.active():
            item = next(self._iterator)
        self._digest = digest(item, self._digest)
        return item

    @property
    def place(self) -> list[int]:
        """How often it has been asked, and a digest of all that it gave."""
        return [self._calls, self._digest]

    def seek(self, place: list[int]) -> bool:
        """Returns whether it gave the same items on the way."""
        for _ in range(place[0] - self._calls):
            next(self, None)
        return self.place == list(place)
