"""A number for each of millions of objects, by identity."""

from __future__ import annotations

from array import array

_PAGE_BITS, _OBJECT_BITS = 12, 4  # No two objects begin within the same 16 bytes.
_PLACES = 1 << (_PAGE_BITS - _OBJECT_BITS)
ABSENT = -1


class Numbering:
    """It keeps the objects alive, so that their ids are not used again.

    A dict by id would take 130 bytes for each, more than a row of a replay buffer has. Objects lie close together, so
    a small array for each page of memory takes a fifth of that.
    """

    def __init__(self) -> None:
        self._pages: dict[int, array[int]] = {}
        self._objects: list[object] = []

    def of(self, value: object) -> int:
        """`ABSENT` if it has none."""
        address = id(value)
        page = self._pages.get(address >> _PAGE_BITS)
        return ABSENT if page is None else page[(address >> _OBJECT_BITS) % _PLACES]

    def __contains__(self, value: object) -> bool:
        return self.of(value) != ABSENT

    def give(self, value: object, number: int) -> int:
        address = id(value)
        if (page := self._pages.get(address >> _PAGE_BITS)) is None:
            page = self._pages[address >> _PAGE_BITS] = array("i", [ABSENT]) * _PLACES
        page[(address >> _OBJECT_BITS) % _PLACES] = number
        self._objects.append(value)
        return number
