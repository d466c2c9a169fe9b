"""Lists whose items cannot be saved, or are too many, and that a sampler or a stream shuffles. Their order can."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from .._format.tree import is_flat

_SPOTS = 1024
Items = TypeVar("Items", bound=Any)


def spots(items: Items) -> Items:
    """Evenly spaced items: enough to show a shuffle, and quick to compare at every save."""
    return items[:: len(items) // _SPOTS + 1]


class Order:
    """Of one list, in terms of the items that it had when the loader was wrapped."""

    def __init__(self, original: list[Any]) -> None:
        self._original, self._items, self._by_value = original, list(original), is_flat(original)

    def _keys(self, items: list[Any]) -> list[Any]:
        return items if self._by_value and is_flat(items) else list(map(id, items))

    def capture(self, live: object) -> dict[str, Any] | None:
        """None if the list is as it was, or has other items now."""
        if type(live) is not list:
            return None
        if len(live) == len(self._items) and self._keys(spots(live)) == self._keys(spots(self._items)):
            return None
        first_place = {key: place for place, key in enumerate(self._keys(self._items))}
        places = [first_place.get(key, -1) for key in self._keys(live)]
        if -1 in places:
            return None
        return {
            "length": len(self._items),
            "places": np.array(places, np.uint32),
            "rebound": live is not self._original,
        }

    def restored(self, live: object, saved: Mapping[str, Any] | None) -> object:
        """The list in the saved order, or in its first if none was saved."""
        if saved is not None and saved["length"] == len(self._items):
            items = [self._items[place] for place in saved["places"].tolist()]
            if saved["rebound"]:
                return items
        elif self.capture(live) is not None:
            items = self._items
        else:
            return live
        self._original[:] = items
        return self._original
