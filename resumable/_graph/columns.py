"""The columns of a table of values: as they are gathered, as they are stored, and checked as they are opened."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .._format.arrays import to_numpy
from .._format.lazy import LazyTensor, Stack

_PACK_FROM = 64
_STACKED_UP_TO = 64 << 10  # Arrays and tensors of one shape are stacked up to this size each,
_STACK = 4 << 20  # into pieces of about this size.


def _numbers() -> MutableSequence[int]:
    return array("i")  # A tenth of the memory of a list.


@dataclass
class Column:
    header: dict[str, Any]  # Its "sort", and what all its rows have in common.
    at: MutableSequence[int] = field(default_factory=_numbers)
    rows: list[Any] = field(default_factory=list)
    # For objects with slots: each row's numbers of fields and of items, and all their keys, values and items.
    counts: MutableSequence[int] = field(default_factory=_numbers)
    links: MutableSequence[int] = field(default_factory=_numbers)


def stored_form(column: Column) -> dict[str, Any]:
    stored, rows = {**column.header, "at": packed(column.at)}, column.rows
    if column.counts:
        stored |= {"counts": packed(column.counts), "links": packed(column.links)}
    is_dense = stored.pop("may_stack", stored["sort"] == "array")
    if is_dense and len(rows) >= _PACK_FROM and 0 < rows[0].nbytes <= _STACKED_UP_TO:
        height = _STACK // rows[0].nbytes
        return stored | {"stacks": [Stack(rows[start : start + height]) for start in range(0, len(rows), height)]}
    if stored["sort"] == "leaf" and type(rows[0]) in (str, bytes) and len(rows) >= _PACK_FROM:
        is_text = type(rows[0]) is str
        joined = "".join(rows).encode(errors="surrogatepass") if is_text else b"".join(rows)
        return stored | {"text" if is_text else "bytes": joined, "lengths": packed(list(map(len, rows)))}
    if stored["sort"] == "array":
        rows = [np.asarray(row) for row in rows]
    if stored["sort"] == "object" and all(row is None for row in rows):
        return stored
    return stored | {"rows": rows}


def packed(indices: Sequence[int]) -> Any:
    if len(indices) < _PACK_FROM:
        return list(indices)
    return np.asarray(indices, np.min_scalar_type(-1 - max(indices)))


def unpacked(indices: Any) -> Sequence[int]:
    """A packed array stays packed: a list of its numbers would take ten times the memory."""
    if isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.dtype.kind == "i":
        indices = np.require(indices, indices.dtype.newbyteorder("="), ["C", "A"]).data
    elif type(indices) is not list or not {int}.issuperset(map(type, indices)):
        raise TypeError("indices are no list of numbers")
    if min(indices, default=0) < 0:
        raise TypeError("an index is negative")
    return indices


@dataclass
class StoredColumn:
    stored: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.sort, self.at = str(self.stored["sort"]), unpacked(self.stored["at"])
        self.counts, self.links = unpacked(self.stored.get("counts", [])), unpacked(self.stored.get("links", []))
        sizes = (2 * fields + items for fields, items in zip(self.counts[::2], self.counts[1::2], strict=True))
        self.starts = array("q", accumulate(sizes, initial=0))
        if self.starts[-1] != len(self.links) or (self.counts and len(self.starts) != len(self.at) + 1):
            raise ValueError("the links of a column do not fit its rows")

    @cached_property
    def rows(self) -> list[Any]:
        stored = self.stored
        if "lengths" in stored:
            joined = stored["text"].decode(errors="surrogatepass") if "text" in stored else stored["bytes"]
            return [joined[start:end] for start, end in pairwise([0, *accumulate(unpacked(stored["lengths"]))])]
        return list(stored.get("rows") or [None] * len(self.at))

    def stacked_arrays(self) -> Iterator[np.ndarray[Any, Any]]:
        """The rows of a column of arrays that has `stacks`, each in memory of its own."""
        shape = list(self.stored["shape"])
        for stack in self.stored["stacks"]:
            if not isinstance(stack, LazyTensor) or not stack.nbytes:
                raise TypeError("a stack is no tensor")
            arrays = to_numpy(stack.read(), self.stored["dtype"], [stack.shape[0], *shape])
            yield from map(np.ndarray.copy if shape else np.array, arrays)

    def parts(self, row: int) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        """The keys, values and items of one row."""
        if not self.counts:
            return [], [], []
        start, count = self.starts[row], self.counts[2 * row]
        links = self.links[start : self.starts[row + 1]]
        return links[:count], links[count : 2 * count], links[2 * count :]


class StoredTable:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._columns = list(map(StoredColumn, stored.values()))
        self.count = sum(len(column.at) for column in self._columns)  # No index is as high as this.
        self._column_of, self._row_of = np.zeros(self.count, np.int32), np.full(self.count, -1, np.int32)
        for number, column in enumerate(self._columns):
            if column.sort not in ("attributes", "item"):  # These say more of values that another column has.
                if (self._row_of[column.at] >= 0).any():  # One column could fill the live object that another names.
                    raise ValueError("two columns hold one value")
                self._column_of[column.at], self._row_of[column.at] = number, np.arange(len(column.at))

    def columns(self, *sorts: str) -> Iterator[StoredColumn]:
        return (column for sort in sorts for column in self._columns if column.sort == sort)

    def place(self, index: int) -> tuple[StoredColumn, int]:
        """The column and the row of a value."""
        if self._row_of[index] < 0:
            raise ValueError("a value is referred to and not stored")
        return self._columns[self._column_of[index]], int(self._row_of[index])


UNMADE: Any = object()  # Stands for a value of the table until it is made.
