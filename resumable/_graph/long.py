"""Long containers of plain data, which are compared by one digest and stored whole."""

from __future__ import annotations

import marshal
from array import array
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain, compress, count, islice, takewhile
from operator import countOf, eq, iadd, is_
from typing import Any

import numpy as np
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_hexdigest, xxh3_64_intdigest

from .._compat.sets import members_of
from .._format.tensors import is_raw, memory
from .forms import ATOMS, LEAF, form_of
from .holders import Holder, MappingForm, SequenceForm

LONG = 1_000  # From this many items on, a container of plain data is compared and stored whole.
_MANY_NUMBERS = 32  # A list of so many numbers is data, as an array is, rather than a setting.
_ITEMS_AT_ONCE = 1024
_MOST_AT_ONCE = 1 << 25
_PLAIN_DEPTH = 8


def is_long(value: Any, form: Holder) -> bool:
    """Whether this container, if it holds only plain data, is compared and stored whole."""
    if not isinstance(form, (MappingForm, SequenceForm)) or (size := form.native.__len__(value)) < _MANY_NUMBERS:
        return False
    if form.attributes(value).keys() - {"default_factory"}:
        return False
    return size >= LONG or (type(value) is list and {int, float}.issuperset(map(type, value)))


class Seen:
    """What a digest has met on its way."""

    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}  # Of the mutable objects, by id.
        self.order = 0  # A hash of the sets' layouts.


class LongBaseline:
    """A long container as the code built it.

    Items that cannot change are kept, so a save only has to see that each is still in its place.
    """

    def __init__(self, digest: str | None, items: list[Any] | None = None, order: int = 0) -> None:
        self._digest, self._items, self._order = digest, items, order

    @classmethod
    def of(cls, container: Any) -> LongBaseline | None:
        """None if it holds more than `long_digest` takes."""
        if type(container) in (list, tuple) and all(map(_are_flat, _batches(container))):
            return cls(None, list(container))
        digest = long_digest(container, seen := Seen())
        return None if digest is None else cls(digest, order=seen.order)

    @property
    def is_flat(self) -> bool:
        return self._items is not None

    @property
    def digest(self) -> str:
        if self._digest is None:
            whole = xxh3_64()
            for some in _batches(self._items or ()):
                whole.update(_flat_bytes(some))
            self._digest = whole.hexdigest()
        return self._digest

    def digest_of(self, container: Any, seen: Seen | None = None) -> str | None:
        """The `long_digest` of the container as it is now."""
        items = self._items
        is_untouched = items is not None and len(items) == len(container) and all(map(is_, items, container))
        return self.digest if is_untouched else long_digest(container, seen)

    def is_like(self, container: Any) -> bool:
        """A set's order counts here and not in the digest, since the next process may build it in another."""
        return self.digest_of(container, seen := Seen()) == self.digest and seen.order == self._order


def _at_once(container: Any) -> Iterable[Any]:
    """Its items, copied in C. Another thread may add one meanwhile, and only a list's iterator puts up with that."""
    if isinstance(container, dict):
        return zip(list(dict.keys(container)), list(dict.values(container)), strict=False)
    return container if isinstance(container, (list, tuple)) else list(container)


def _batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while some := list(islice(rest, _ITEMS_AT_ONCE)):
        yield some


def _are_flat(values: list[Any]) -> bool:
    """Whether these are scalars, or tuples of scalars."""
    if type(values[0]) is not tuple:
        return ATOMS.issuperset(map(type, values))
    return countOf(map(type, values), tuple) == len(values) and ATOMS.issuperset(map(type, reduce(iadd, values, [])))


def _flat_bytes(values: list[Any]) -> bytes:
    return marshal.dumps(values, 2)  # Version 2 does not depend on which values are shared.


def long_digest(container: Any, outer: Seen | None = None, depth: int = 0) -> str | None:
    """None if it holds more than plain data, simple objects, arrays and constant tensors."""
    items = _at_once(container)
    whole, unordered, seen = xxh3_64(), [], Seen()
    seen.numbers[id(container)] = -1
    try:
        for some in _batches(items):
            if isinstance(container, (set, frozenset)):
                unordered += [as_bytes([item], Seen(), depth) for item in some]
            else:
                whole.update(as_bytes(some, seen, depth))
    except ValueError:
        return None
    whole.update(b"".join(sorted(unordered)))
    layout = members_of(container).layout if outer and isinstance(container, set) else None
    if outer and (layout or seen.order):
        outer.order = xxh3_64_intdigest(layout or str(seen.order).encode(), outer.order)
    return whole.hexdigest()


def as_bytes(values: list[Any], seen: Seen, depth: int = 0) -> bytes:
    """To be hashed. It goes level by level, so that the loops run in C."""
    if not values or _are_flat(values):
        return _flat_bytes(values)
    if depth == _PLAIN_DEPTH:
        raise ValueError("not plain data")
    if len(set(map(type, values))) == 1:
        return as_bytes(_parts(values, seen, depth + 1), seen, depth + 1)
    by_class: dict[type, list[Any]] = {}
    for value in values:
        by_class.setdefault(type(value), []).append(value)
    order = bytes(map({cls: number % 256 for number, cls in enumerate(by_class)}.__getitem__, map(type, values)))
    return order + b"".join(as_bytes(alike, seen, depth) for alike in by_class.values())


def _parts(alike: list[Any], seen: Seen, depth: int) -> list[Any]:
    """Simpler values that stand for these, which are all of one class."""
    cls, form = type(alike[0]), form_of(alike[0])
    if form is LEAF:
        return list(map(str, alike))
    if cls is np.ndarray and not any(value.dtype.hasobject for value in alike):
        return [xxh3_64_hexdigest(value.tobytes()) for value in alike]
    if cls is Tensor and all(is_raw(value) and not value.requires_grad for value in alike):
        return [xxh3_64_hexdigest(memory(value)) for value in alike]
    if cls in (set, frozenset):
        unordered = list(takewhile(bool, (long_digest(one, seen, depth) for one in alike)))
        if len(unordered) == len(alike):
            return unordered
    if not isinstance(form, Holder) or not form.is_data or cls in (np.ndarray, set, frozenset):
        raise ValueError("not plain data")
    numbers: list[int] = []
    if form.is_mutable:  # One that has been met before stands for itself by its number, which also ends a cycle.
        first = len(seen.numbers) * _MOST_AT_ONCE
        numbers = list(map(seen.numbers.setdefault, map(id, alike), count(first)))
        alike = list(compress(alike, map(eq, numbers, count(first))))
    if form.has_only_a_dict:
        alike, cls = list(map(vars, alike)), dict
    if cls not in (tuple, list, dict) and not (form.native is tuple and not form.cls.__dictoffset__):
        alike, cls = [(*fields, *fields.values(), *items) for fields, items in map(form.read, alike)], tuple
    sizes = array("q", chain(numbers, map(len, alike)))
    if sum(sizes[len(numbers) :]) > _MOST_AT_ONCE:
        raise ValueError("too much data")
    values = chain.from_iterable(map(dict.values, alike)) if cls is dict else ()
    return [sizes.tobytes(), *chain.from_iterable(alike), *values]
