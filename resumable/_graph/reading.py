"""Stored changes as plain data by name, for somebody who has no live objects to restore them into.

An object becomes a `Record`, and a module its state dict. What is not stored is a text in angle brackets.
"""

from __future__ import annotations

import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._compat.modules import VERSIONS, with_versions
from .._format.lazy import ComputedTensor, LazyTensor
from .._format.tree import Record
from .changes import Changes, Edit
from .columns import StoredColumn, unpacked
from .contents import view_of

AS_BUILT = "<as the code builds it>"
_MAX_DEPTH = 40
_MIN_REPEATS = 100_000  # At least so many values may be given again where several places hold one container.
_SEQUENCES = {f"{cls.__module__}.{cls.__name__}": cls for cls in (list, tuple, deque)}
_MAPPINGS = ("builtins.dict", "collections.defaultdict", "collections.Counter", "collections.OrderedDict")
_SETS = ("builtins.set", "builtins.frozenset")


class Value(NamedTuple):
    name: str  # As reports print it.
    value: Any
    has_changed: bool


def stored_values(changes: Changes) -> Iterator[Value]:
    """First what training has changed, then what the checkpoint has of the rest. Tensors stay lazy."""
    table, roots = _Table(changes), set(changes.roots)

    def slot(holder: str, label: str) -> str:
        return f"{holder}{'/' if holder in roots else '.'}{label}" if holder else label

    yield from (Value(name, content, True) for name, content in changes.contents.items())
    for holder, edit in changes.edits.items():
        if "items" in edit:
            yield Value(holder, table.whole(edit), True)
        for label, index in zip(edit.get("labels", ()), unpacked(edit.get("values", [])), strict=False):
            yield Value(slot(holder, label), table[index], True)
    yield from (Value(slot(layer, "training"), mode[0], True) for layer, mode in changes.modes.items())
    yield from (Value(name, changes.kept.get(name, AS_BUILT), False) for name in changes.digests)
    for holder, constants in changes.constants.items():
        is_tensor = holder in changes.contents or holder in changes.digests
        yield from (Value(slot(holder, label), value, False) for label, value in constants.items() if not is_tensor)


class _Table:
    """The table of values as a tree: without cycles, and of bounded depth and size."""

    def __init__(self, changes: Changes) -> None:
        self._contents = changes.kept | changes.contents
        self._leaves: dict[int, Any] = {}
        self._places: dict[int, tuple[StoredColumn, int]] = {}  # Of the values that are made of others.
        self._made: dict[int, tuple[Any, int, int] | None] = {}  # With its size and height. None while it is open.
        self._size = self._depth = self._deepest = 0
        for column in map(StoredColumn, changes.values.values()):
            if column.sort in ("object", "view"):
                self._places |= {index: (column, row) for row, index in enumerate(column.at)}
            elif column.sort not in ("attributes", "item"):  # These say more of values that another column has.
                self._leaves |= zip(column.at, self._rows(column), strict=True)
        self._repeats_left = _MIN_REPEATS + 4 * (len(self._leaves) + len(self._places))

    def _rows(self, column: StoredColumn) -> Any:
        if stacks := column.stored.get("stacks"):
            return column.stacked_arrays() if column.sort == "array" else chain.from_iterable(map(_unstacked, stacks))
        readers: dict[str, Callable[[Any], Any]] = {
            "known": lambda name: self._contents.get(name, f"<{name}>"),
            "member": lambda _: AS_BUILT,
            "remade": lambda row: f"<{row['what']}>",
            "weight": lambda _: "<a weight of a model>",
            "hooks": lambda _: {},
            "named": lambda row: row["name"] if isinstance(row, dict) else row,
            "generator": lambda row: row[0],
            "buffer": lambda row: array.array(*row).tolist() if row[0] else row[1],
        }
        return map(readers[column.sort], column.rows) if column.sort in readers else column.rows

    def whole(self, edit: Edit) -> Any:
        """A list, set or long dict of the baseline, which an edit gives whole."""
        if edit.get("is_whole") and (keys := unpacked(edit["keys"])):
            return self._mapping(keys, unpacked(edit["values"]))
        items = [self[index] for index in unpacked(edit["items"])]
        return _as_set(items) if "layout" in edit else items

    def _mapping(self, keys: Sequence[int], values: Sequence[int]) -> dict[Any, Any]:
        pairs = enumerate(zip(map(self.__getitem__, keys), map(self.__getitem__, values), strict=True))
        return {key if _can_be_a_key(key) else f"<key {position}>": item for position, (key, item) in pairs}

    def __getitem__(self, index: int) -> Any:
        self._size += 1
        if index in self._leaves:
            return self._leaves[index]
        if index in self._made:
            return self._again(self._made[index])
        if self._depth >= _MAX_DEPTH:
            return "<nested too deeply>"
        column, row = self._places[index]
        self._made[index], size, deepest = None, self._size, self._deepest
        self._deepest = self._depth = self._depth + 1
        value = self._view(*column.rows[row]) if column.sort == "view" else self._object(column, row)
        self._depth -= 1
        self._made[index] = value, self._size - size, self._deepest - self._depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _again(self, made: tuple[Any, int, int] | None) -> Any:
        if made is None:
            return "<an object that holds this place>"
        value, size, height = made
        if size > self._repeats_left or self._depth + height > _MAX_DEPTH:
            return "<given in full at an earlier place>"
        self._repeats_left -= size
        self._size += size
        self._deepest = max(self._deepest, self._depth + height)
        return value

    def _view(self, owner: int, _: str, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
        whole = self[owner]
        if not isinstance(whole, (LazyTensor, np.ndarray)) or prod(shape) > 16 * max(whole.nbytes, 64):
            return "<a view of what is not stored here>"
        view = view_of(whole.read() if isinstance(whole, LazyTensor) else whole, dtype, shape, strides, offset)
        return ComputedTensor.of(view.clone()) if isinstance(view, Tensor) else view.copy()

    def _object(self, column: StoredColumn, row: int) -> Any:
        keys, values, indices = column.parts(row)
        name, fields, items = str(column.stored["class"]), self._mapping(keys, values), [self[i] for i in indices]
        if name in _SEQUENCES:
            return _SEQUENCES[name](items)
        if name in _SETS:
            return _as_set(items)
        if name in _MAPPINGS:
            fields.pop("default_factory", None)
            versions = fields.pop(VERSIONS) if isinstance(fields.get(VERSIONS), dict) else None
            return fields if versions is None else with_versions(fields, versions)
        if all(isinstance(fields.get(table), dict) for table in ("_parameters", "_buffers", "_modules")):
            return _state_dict(fields)
        return Record(name, {**fields, "items": items} if items else fields)


def _as_set(items: list[Any]) -> Any:
    return set(items) if all(map(_can_be_a_key, items)) else items


def _can_be_a_key(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_can_be_a_key, value))
    return value is None or isinstance(value, (str, bytes, int, float, np.number))


def _unstacked(stack: Any) -> Iterator[Any]:
    read = cache(stack.read)
    return (ComputedTensor(stack.shape[1:], stack.dtype, partial(_row, read, row)) for row in range(stack.shape[0]))


def _row(read: Callable[[], Tensor], row: int) -> Tensor:
    return read()[row]


def _state_dict(module: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Of a module that training has made, such as a copy of the best model."""
    unsaved = module.get("_non_persistent_buffers_set", ())
    tensors = {**module["_parameters"], **{key: item for key, item in module["_buffers"].items() if key not in unsaved}}
    weights = with_versions({str(key): item for key, item in tensors.items() if item is not None}, {})
    for name, child in module["_modules"].items():
        weights |= {f"{name}.{key}": item for key, item in child.items()} if isinstance(child, OrderedDict) else {}
    return weights
