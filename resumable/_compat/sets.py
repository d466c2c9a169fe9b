"""The order of a set. It follows from the set's past, which only CPython's hash table remembers.

A *layout* is the slot at which `pop` goes on, and then a byte for each slot of that table: empty, taken or vacated.
A set with the same members and layout iterates, pops and grows like the original.
"""

from __future__ import annotations

import ctypes
import dataclasses
import inspect
import os
from collections.abc import Collection, Iterable
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np

_EMPTY, _TAKEN, _VACATED = range(3)
_SMALLEST_TABLE, _FINGER_BYTES = 8, 8
# Every process hashes these alike, None from Python 3.12 on. Each hashes text in its own way, unless it has a seed.
_NUMBERS = (int, float, complex, np.number, np.bool_, type(None))


class Members(list[Any]):
    """A set's members in its order. `layout` is None where no other process would have that order anyway."""

    def __init__(self, items: Iterable[Any], layout: bytes | None) -> None:
        super().__init__(items)
        self.layout = layout


class _Header(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask")),
        ("table", ctypes.POINTER(ctypes.c_char)),
        *((name, ctypes.c_ssize_t) for name in ("hash", "finger")),
    ]


def members_of(value: set[Any] | frozenset[Any]) -> Members:
    items = list((set if isinstance(value, set) else frozenset).__iter__(value))  # type: ignore[arg-type]
    if _vacated_key() is None or is_unused(value):
        return Members(items, None)
    is_seeded = os.environ.get("PYTHONHASHSEED", "").isdigit()
    if not _are_made_of(items, (*_NUMBERS, str, bytes) if is_seeded else _NUMBERS):
        return Members(items, None)
    keys = _table(value)[:, 0]
    slots = (keys != 0).astype(np.uint8) + (keys == _vacated_key())
    if np.count_nonzero(slots == _TAKEN) != len(items):  # Another thread has just changed it.
        return Members(items, None)
    return Members(items, _header(value).finger.to_bytes(_FINGER_BYTES, "little") + slots.tobytes())


def is_unused(value: set[Any] | frozenset[Any]) -> bool:
    """Whether it is like a new one. A set that has been emptied is not."""
    if value or _vacated_key() is None:
        return not value
    header = _header(value)
    return not (header.fill or header.finger or header.mask >= _SMALLEST_TABLE)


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
    if _vacated_key() is not None:
        _header(target).finger = 0  # `clear` leaves it.
    if (layout := layout_of(items)) is None:
        set.update(target, items)
        return
    set.update(target, sizing := _sizing(items, layout))
    set.symmetric_difference_update(target, sizing.symmetric_difference(items))
    _lay_out(target, items, layout)


def _sizing(items: Collection[Any], layout: bytes) -> set[Any]:
    """Some of the items, or all and some padding: as many as give an empty set the layout's size if they are merged in.

    Merging n members gives the smallest table that has more than 2n slots.
    """
    size = len(layout) - _FINGER_BYTES
    return set(islice(chain(items, iter(object, None)), max(size // 4, 5) if size > _SMALLEST_TABLE else 0))


def make_set(cls: Any, items: Collection[Any]) -> Any:
    """A set or frozen set of this class, as `fill_set` would leave it. No code of the class is run."""
    items = members_of(items) if isinstance(items, (set, frozenset)) else items
    if issubclass(cls, set):
        fill_set(made := set.__new__(cls), items)
        return made
    if not items or (layout := layout_of(items)) is None:
        return frozenset.__new__(cls, items)
    if cls is frozenset:  # A symmetric difference merges its argument, and then adds and discards without shrinking.
        sizing = _sizing(items, layout)
        _lay_out(made := frozenset(sizing.symmetric_difference(items)).symmetric_difference(sizing), items, layout)
        return made
    for source in (items, set(items)):  # A subclass's table has the size that adding or merging its members gives.
        if _lay_out(made := frozenset.__new__(cls, source), items, layout):
            break
    return made


def _lay_out(target: Any, items: Collection[Any], layout: bytes) -> bool:
    """Move the members within a table of the right size, unless their hashes do not lead to those slots here."""
    slots = np.frombuffer(layout, np.uint8, offset=_FINGER_BYTES)
    if _vacated_key() is None or len(before := _table(target)) != len(slots):
        return False
    header, after, addresses = _header(target), np.zeros_like(before), np.fromiter(map(id, items), np.intp)
    taken = before[(before[:, 0] != 0) & (before[:, 0] != _vacated_key())]
    by_address = taken[np.argsort(taken[:, 0])]
    if not np.array_equal(by_address[:, 0], np.sort(addresses)):  # Only its own members, and each of them once.
        return False
    after[slots == _TAKEN] = by_address[np.searchsorted(by_address[:, 0], addresses)]
    after[slots == _VACATED] = _vacated_key(), -1
    fill, finger = header.fill, int.from_bytes(layout[:_FINGER_BYTES], "little") % 2**62
    if not _replace(target, before, after, int(np.count_nonzero(slots))):
        return False
    if not (set if isinstance(target, set) else frozenset).issuperset(target, items):
        _replace(target, after, before, fill)
        return False
    header.finger = finger
    return True


def _replace(target: Any, old: np.ndarray, new: np.ndarray, fill: int) -> bool:
    """Unless another thread has changed the table."""
    header, expected, content = _header(target), old.tobytes(), new.tobytes()
    address = ctypes.c_ssize_t.from_buffer(header, _Header.table.offset)
    start = address.value
    live = memoryview((ctypes.c_char * len(content)).from_address(start)).cast("B")
    # No call comes between the test and the writes, so neither a thread nor the collector runs there.
    if is_as_read := address.value == start and header.table[: 16 * (header.mask + 1)] == expected:
        live[:], header.fill = content, fill
    return is_as_read


def _header(value: object) -> _Header:
    return _Header.from_address(id(value) + object.__basicsize__)


def _table(value: object) -> np.ndarray:
    """A copy, with a row for each slot: the member's address and its hash.

    It is taken without a call, during which another thread could grow the set and so free the table.
    """
    header = _header(value)
    return np.frombuffer(header.table[: 16 * (header.mask + 1)], np.intp).reshape(-1, 2)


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
    if any(not issubclass(cls, (tuple, frozenset)) and not inspect.isfunction(cls.__hash__) for cls in others):
        return False
    parts = (_parts(item) for item in items if type(item) in others)
    return not others or _are_made_of(list(chain.from_iterable(parts)), leaves)


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, (tuple, frozenset)):
        return (tuple if isinstance(item, tuple) else frozenset).__iter__(item)  # type: ignore[arg-type]
    if not dataclasses.is_dataclass(item):
        return ()  # What its own `__hash__` goes by is unknown. A layout that does not fit is not used.
    return [object.__getattribute__(item, field.name) for field in dataclasses.fields(item) if field.compare]
