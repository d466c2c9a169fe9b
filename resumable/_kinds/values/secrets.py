"""Secrets in plain data. A save hides those of the code and every credential, and a load keeps the live ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ..._format.codec import MAX_DEPTH, as_record
from ..._format.tree import (
    ABSENT,
    children,
    detached_copy,
    identical,
    is_bulk,
    item_name,
    map_children,
    texts_in_bulk,
    without_secrets,
)
from ..._graph.long import LONG
from ..._plan.plan import Plan
from ..._secrets import HIDDEN, Credentials
from ..rebuild import Path


class _Found(NamedTuple):
    path: Path
    secret: Any
    shown: Any  # What may be stored of it.
    is_credential: bool


class Secrets:
    def __init__(self, entry: str) -> None:
        self._entry, self._names = entry, tuple(entry.split("/"))
        self._built: dict[Path, Any] = {}
        self.lost: list[str] = []  # The names of the credentials that training had set, at the last `hide`.

    def remember(self, value: Any, *, only_gaps: bool = False) -> None:
        """A gap is a secret that a load had no value for. Whatever secret comes to fill it is the code's too."""
        found = _Search(self._names).run(value)
        self._built |= {it.path: detached_copy(it.secret) for it in found if _is_gap(it.secret) or not only_gaps}

    def settle(self, value: Any) -> None:
        """Take the credentials that it holds by now as the code's."""
        found = _Search(self._names).run(value, only_credentials=True)
        self._built |= {it.path: detached_copy(it.secret) for it in found}

    def hide(self, value: Any) -> tuple[Any, list[Path]]:
        """The value to store, and the paths at which it has a secret hidden."""
        paths, self.lost = [], []
        for found in list(_Search(self._names).run(value, only_credentials=not self._built)):
            built = self._built.get(found.path)
            is_codes = _is_gap(built) or identical(built, found.secret)
            if is_codes or found.is_credential:
                value = _replaced(value, found.path, found.shown)
                paths.append(found.path)
                self.lost += ["/".join(map(str, (self._entry, *found.path)))] if not is_codes else []
        return value, paths

    def kept(self, plan: Plan, paths: Collection[Path], saved: Any, live: Any) -> set[Path]:
        """Those of the hidden paths at which the live value stays."""
        shown = {found.path: found.shown for found in _Search(self._names).run(live)} if paths else {}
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


def _is_gap(value: object) -> bool:
    return isinstance(value, str) and HIDDEN in value


def _items(value: Any) -> dict[Any, Any] | None:
    items = children(as_record(value) or value)
    return None if items is None else dict(items)


class _Search:
    def __init__(self, names: tuple[Any, ...]) -> None:
        self._names, self._credentials = names, Credentials()
        self._holders: set[int] = set()

    def run(self, value: Any, *, only_credentials: bool = False) -> Iterator[_Found]:
        return self._find(value, self._names, (), only_credentials)

    def _find(self, value: Any, names: tuple[Any, ...], path: Path, only_credentials: bool) -> Iterator[_Found]:
        """A long container is data, in which only credentials count."""
        only_credentials |= isinstance(value, (dict, list, tuple, set, frozenset, deque)) and len(value) >= LONG
        if id(value) in self._holders or len(path) >= MAX_DEPTH:
            return
        if only_credentials and is_bulk(value) and not self._may_hold_one(value, names):
            return
        if isinstance(value, (dict, set, frozenset)) and any(map(self._credentials.is_one, value)):
            yield _Found(path, value, HIDDEN, True)  # No path leads to a key or a member, so their holder is hidden.
        elif (items := _items(value)) is None:
            yield from self._in_leaf(value, names, path, only_credentials)
        elif len(items) == 1 or not all(
            type(item) in (int, float) for item in items.values()
        ):  # As a vocabulary's ids.
            self._holders.add(id(value))
            for key, item in items.items():
                yield from self._find(item, (*names, item_name(value, key)), (*path, key), only_credentials)
            self._holders.remove(id(value))

    def _may_hold_one(self, bulk: Any, names: tuple[Any, ...]) -> bool:
        texts = texts_in_bulk(bulk)
        return bool(texts) and self._credentials.may_be_among([_last_name(names), *texts])

    def _in_leaf(self, value: Any, names: tuple[Any, ...], path: Path, only_credentials: bool) -> Iterator[_Found]:
        is_credential = self._credentials.is_one(value, _last_name(names))
        if only_credentials and not is_credential:
            return
        shown = without_secrets(value, names)
        is_secret = _is_gap(value) or (shown is not value and shown != value)
        if is_secret or is_credential:
            yield _Found(path, value, shown if is_secret else HIDDEN, is_credential)


def _last_name(names: tuple[Any, ...]) -> str:
    return next((name for name in reversed(names) if isinstance(name, str)), "")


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
