"""Long containers of plain data, which are compared by one digest and stored whole."""

from __future__ import annotations

import marshal
from array import array
from itertools import chain, compress, count, islice
from operator import eq
from typing import Any

import numpy as np
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_hexdigest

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


def long_digest(container: Any) -> str | None:
    """None if it holds more than plain data, simple objects, arrays and constant tensors."""
    items = iter(dict.items(container) if isinstance(container, dict) else container)
    whole, unordered, seen = xxh3_64(), [], {id(container): -1}
    try:
        while some := list(islice(items, _ITEMS_AT_ONCE)):
            if isinstance(container, (set, frozenset)):
                unordered += [as_bytes([item], {}) for item in some]
            else:
                whole.update(as_bytes(some, seen))
    except ValueError:
        return None
    whole.update(b"".join(sorted(unordered)))
    return whole.hexdigest()


def as_bytes(values: list[Any], seen: dict[int, int], depth: int = 0) -> bytes:
    """To be hashed. It goes level by level, so that the loops run in C. `seen` numbers the mutable objects by id."""
    classes = set(map(type, values))
    if classes <= ATOMS or (classes == {tuple} and ATOMS.issuperset(map(type, chain.from_iterable(values)))):
        return marshal.dumps(values, 2)  # Version 2 does not depend on which values are shared.
    if depth == _PLAIN_DEPTH:
        raise ValueError("not plain data")
    if len(classes) == 1:
        return as_bytes(_parts(values, seen), seen, depth + 1)
    by_class: dict[type, list[Any]] = {}
    for value in values:
        by_class.setdefault(type(value), []).append(value)
    order = bytes(map({cls: number % 256 for number, cls in enumerate(by_class)}.__getitem__, map(type, values)))
    return order + b"".join(as_bytes(alike, seen, depth) for alike in by_class.values())


def _parts(alike: list[Any], seen: dict[int, int]) -> list[Any]:
    """Simpler values that stand for these, which are all of one class."""
    cls, form = type(alike[0]), form_of(alike[0])
    if form is LEAF:
        return list(map(str, alike))
    if cls is np.ndarray and not any(value.dtype.hasobject for value in alike):
        return [xxh3_64_hexdigest(value.tobytes()) for value in alike]
    if cls is Tensor and all(is_raw(value) and not value.requires_grad for value in alike):
        return [xxh3_64_hexdigest(memory(value)) for value in alike]
    if cls in (set, frozenset) and None not in (unordered := list(map(long_digest, alike))):
        return unordered
    if not isinstance(form, Holder) or not form.is_data or cls in (np.ndarray, set, frozenset):
        raise ValueError("not plain data")
    numbers: list[int] = []
    if form.is_mutable:  # One that has been met before stands for itself by its number, which also ends a cycle.
        first = len(seen) * _MOST_AT_ONCE
        numbers = list(map(seen.setdefault, map(id, alike), count(first)))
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
