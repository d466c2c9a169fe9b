"""The state in which a loader is registered, as far as the loader looks at it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any


class Owner:
    """Holds the state weakly, since workers that the cycle collector has to end take seconds over it."""

    def __init__(self) -> None:
        self._entries: weakref.WeakMethod[Callable[[], Mapping[str, Any]]] | None = None

    def __reduce__(self) -> tuple[type[Owner], tuple[()]]:
        """A copy of a loader is not registered."""
        return Owner, ()

    def join(self, entries: Callable[[], Mapping[str, Any]]) -> None:
        self._entries = weakref.WeakMethod(entries)

    @property
    def exists(self) -> bool:
        return self._entries is not None

    def holds(self, value: object) -> bool:
        return any(entry is value for entry in self._values().values())

    def count(self, name: str) -> int:
        """`state.step` or `state.epoch`, and 0 without a state."""
        count: Any = self._values().get(name)
        return int(count) if hasattr(count, "__int__") else 0

    def _values(self) -> Mapping[str, Any]:
        entries = None if self._entries is None else self._entries()
        return {} if entries is None else entries()
