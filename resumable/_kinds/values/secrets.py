"""The code's secrets in plain data. While they are unchanged, a save hides them and a load keeps the live ones."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

from ..._format.codec import MAX_DEPTH, as_record
from ..._format.tree import ABSENT, children, item_name, map_children, without_secrets
from ..._graph.long import LONG
from ..._plan.plan import Plan
from ..._secrets import HIDDEN
from ..rebuild import Path


class Secrets:
    def __init__(self, entry: str) -> None:
        self._entry, self._names = entry, tuple(entry.split("/"))
        self._built: dict[Path, Any] = {}

    def remember(self, value: Any, *, only_gaps: bool = False) -> None:
        """A gap is a secret that a load had no value for. Whatever secret comes to fill it is the code's too."""
        found = self._find(value)
        self._built |= {path: copy.copy(secret) for path, secret, _ in found if _is_gap(secret) or not only_gaps}

    def hide(self, value: Any) -> tuple[Any, list[Path]]:
        """The value to store, and the paths at which it has a secret hidden."""
        paths = []
        for path, secret, shown in list(self._find(value)) if self._built else ():
            if _is_gap(built := self._built.get(path)) or built == secret:
                value = _replaced(value, path, shown)
                paths.append(path)
        return value, paths

    def kept(self, plan: Plan, paths: Collection[Path], saved: Any, live: Any) -> set[Path]:
        """Those of the hidden paths at which the live value stays."""
        shown = {path: text for path, _, text in self._find(live)} if paths else {}
        kept = set()
        for path in paths:
            name, here, there = "/".join(map(str, path)), _at(live, path), _at(saved, path)
            if here is ABSENT or (live is None and not path):
                plan.note("unsaved", self._entry, name, "is a secret, so it was not stored; set it in the code")
                continue
            kept.add(path)
            is_list_item = bool(path) and type(path[-1]) is int
            if is_list_item and shown.get(path) != there:  # As where texts are shuffled anew at each start.
                plan.note("code", self._entry, name, "holds a secret, and is another text here; that one is used")
        return kept

    def _find(self, value: Any) -> Iterator[tuple[Path, Any, Any]]:
        return _find(value, self._names, (), set())


def _is_gap(value: object) -> bool:
    return isinstance(value, str) and HIDDEN in value


def _items(value: Any) -> dict[Any, Any] | None:
    items = children(as_record(value) or value)
    return None if items is None else dict(items)


def _find(value: Any, names: tuple[Any, ...], path: Path, holders: set[int]) -> Iterator[tuple[Path, Any, Any]]:
    """Each secret's path, the secret, and what may be shown of it. A long container is data, and is not searched."""
    is_long = isinstance(value, (dict, list, tuple, set, frozenset, deque)) and len(value) >= LONG
    if is_long or id(value) in holders or len(path) >= MAX_DEPTH:
        return
    if (items := _items(value)) is None:
        shown = without_secrets(value, names)
        if _is_gap(value) or (shown is not value and shown != value):
            yield path, value, shown
    elif len(items) == 1 or not all(type(item) in (int, float) for item in items.values()):  # As a vocabulary's ids.
        for key, item in items.items():
            yield from _find(item, (*names, item_name(value, key)), (*path, key), {*holders, id(value)})


def _at(value: Any, path: Path) -> Any:
    for key in path:
        value = (_items(value) or {}).get(key, ABSENT)
    return value


def _replaced(value: Any, path: Path, new: Any) -> Any:
    """A copy that shares all but the containers on the path."""
    if not path:
        return new
    return map_children(
        as_record(value) or value, lambda k, item: _replaced(item, path[1:], new) if k == path[0] else item
    )
