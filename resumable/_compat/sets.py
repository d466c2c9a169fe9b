"""The order of a set. It follows from the set's past, which only CPython's hash table remembers.

A *layout* is the slot at which `pop` goes on, and then a byte for each slot of that table: empty, taken or vacated.
A set with the same members and layout iterates, pops and grows like the original.
"""

from __future__ import annotations

import ctypes
import dataclasses
import os
from collections.abc import Collection, Iterable
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np

_EMPTY, _TAKEN, _VACATED = range(3)
_SMALLEST_TABLE, _FINGER_BYTES = 8, 8
# Every process hashes these alike. Each hashes text in its own way, unless it is given a seed.
_NUMBERS = (int, float, complex, np.number, np.bool_)


class Members(list[Any]):
    """A set's members in its order. `layout` is None where no other process would have that order anyway."""

    def __init__(self, items: Iterable[Any], layout: bytes | None) -> None:
        super().__init__(items)
        self.layout = layout


class _Header(ctypes.Structure):
    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")]


def members_of(value: set[Any] | frozenset[Any], *, trusts_seed: bool = True) -> Members:
    """A script may set PYTHONHASHSEED itself, too late for any effect. What is compared must not trust it."""
    items = list((set if isinstance(value, set) else frozenset).__iter__(value))  # type: ignore[arg-type]
    header = _header(value)
    is_unused = not (header.fill or header.finger or header.mask >= _SMALLEST_TABLE)
    is_seeded = trusts_seed and not is_unused and os.environ.get("PYTHONHASHSEED", "").isdigit()
    leaves = (*_NUMBERS, str, bytes) if is_seeded else _NUMBERS
    if _vacated_key() is None or is_unused or not _are_made_of(items, leaves):
        return Members(items, None)
    keys = _table(value)[:, 0]
    slots = (keys != 0).astype(np.uint8) + (keys == _vacated_key())
    return Members(items, header.finger.to_bytes(_FINGER_BYTES, "little") + slots.tobytes())


def layout_of(items: Collection[Any]) -> bytes | None:
    return items.layout if type(items) is Members else None


def with_layout(items: list[Any], layout: bytes | None) -> list[Any]:
    """Raises `ValueError` for a layout that no set of these items can have."""
    if layout is None:
        return items
    slots = layout[_FINGER_BYTES:] if type(layout) is bytes else b""
    empty, taken, vacated = map(slots.count, (_EMPTY, _TAKEN, _VACATED))
    is_table = len(slots) >= _SMALLEST_TABLE and len(slots).bit_count() == 1 and empty + taken + vacated == len(slots)
    if not is_table or taken != len(items) or 3 * empty < len(slots):
        raise ValueError("a set's layout does not fit its members")
    return Members(items, layout)


def fill_set(target: set[Any], items: Collection[Any]) -> None:
    """Give it these members, and their layout if they are a set or have one."""
    items = members_of(items) if isinstance(items, (set, frozenset)) else items
    set.clear(target)
    if (layout := layout_of(items)) is None:
        set.update(target, items)
        return
    # Merging a set of n members gives the smallest table that has more than 2n slots.
    size = len(layout) - _FINGER_BYTES
    count = max(size // 4, 5) if size > _SMALLEST_TABLE else 0
    padding = [object() for _ in range(count - len(items))]
    set.update(target, set(islice(chain(items, padding), count)), iter(items))
    for item in padding:
        set.discard(target, item)
    _lay_out(target, items, layout)


def make_set(cls: Any, items: Collection[Any]) -> Any:
    """A set or frozen set of this class, as `fill_set` would leave it. No code of the class is run."""
    items = members_of(items) if isinstance(items, (set, frozenset)) else items
    if issubclass(cls, set):
        fill_set(made := set.__new__(cls), items)
        return made
    if not items or (layout := layout_of(items)) is None:
        return frozenset.__new__(cls, items)
    # Its table has the size that adding its members gives, or merging them, once or twice.
    once = set(items)
    for made in (frozenset.__new__(cls, items), frozenset.__new__(cls, once), frozenset(items).union(once)):
        if type(made) is cls and _lay_out(made, items, layout):
            break
    return made if type(made) is cls else frozenset.__new__(cls, items)


def _lay_out(target: Any, items: Collection[Any], layout: bytes) -> bool:
    """Move the members within a table of the right size, unless their hashes do not lead to those slots here."""
    slots = np.frombuffer(layout, np.uint8, offset=_FINGER_BYTES)
    if _vacated_key() is None or ((header := _header(target)).mask + 1, header.used) != (len(slots), len(items)):
        return False
    table = _table(target)
    before, after = table.copy(), np.zeros_like(table)
    by_address = before[np.argsort(before[:, 0])]
    after[slots == _TAKEN] = by_address[np.searchsorted(by_address[:, 0], np.fromiter(map(id, items), np.intp))]
    after[slots == _VACATED] = _vacated_key(), -1
    fill, finger = header.fill, int.from_bytes(layout[:_FINGER_BYTES], "little") % 2**62
    _overwrite(target, after, np.count_nonzero(slots))
    if not (set if isinstance(target, set) else frozenset).issuperset(target, items):
        _overwrite(target, before, fill)
        return False
    header.finger = finger
    return True


def _overwrite(target: Any, table: np.ndarray, fill: Any) -> None:
    """In one step that holds the interpreter's lock, so that the collector never sees half a table."""
    _table(target).data.cast("B")[:] = table.tobytes()
    _header(target).fill = int(fill)


def _header(value: object) -> _Header:
    return _Header.from_address(id(value) + object.__basicsize__)


def _table(value: object) -> np.ndarray:
    """The live one, with a row for each slot: the member's address and its hash."""
    header = _header(value)
    return np.frombuffer((ctypes.c_char * (16 * (header.mask + 1))).from_address(header.table), np.intp).reshape(-1, 2)


@cache
def _vacated_key() -> int | None:
    """What stands in a slot whose member has gone. None if this interpreter's sets are built in another way."""
    probe = {1, 2, 3}
    probe.pop()
    header = _header(probe)
    if ctypes.sizeof(ctypes.c_ssize_t) != 8 or (header.fill, header.used, header.mask, header.finger) != (3, 2, 7, 2):
        return None
    return int(_table(probe)[1, 0])


def _are_made_of(items: Collection[Any], leaves: tuple[type, ...]) -> bool:
    others = {cls for cls in set(map(type, items)) if not issubclass(cls, leaves)}
    if not all(issubclass(cls, (tuple, frozenset)) or dataclasses.is_dataclass(cls) for cls in others):
        return False
    parts = (_parts(item) for item in items if type(item) in others)
    return not others or _are_made_of(list(chain.from_iterable(parts)), leaves)


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, (tuple, frozenset)):
        return (tuple if isinstance(item, tuple) else frozenset).__iter__(item)  # type: ignore[arg-type]
    is_by_value = type(item).__hash__ is not object.__hash__
    hashed = (field.name for field in dataclasses.fields(item) if field.compare)
    return [object.__getattribute__(item, name) for name in hashed] if is_by_value else [None]
