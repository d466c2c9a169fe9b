"""The table of values: what training has put into slots, as columns of rows that refer to each other by index.

Each value has one index, so what was one object comes back as one. A column holds values of one sort: its `at` gives
their indices, and its other fields what is needed to make them. A million rows take a few tensors and no JSON.
"""

from __future__ import annotations

import array
import datetime
import enum
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from itertools import count, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._format.arrays import describe
from .._format.codec import FACTORIES
from .._format.subclasses import has_own_class
from .._format.tensors import dtype_name, is_sharded
from .._format.tree import type_name
from .._secrets import Credentials
from . import contents
from .built import Built
from .classes import class_with
from .columns import Column, stored_form
from .forms import (
    ARRAY,
    BYTES,
    CREDENTIAL,
    FIXED,
    FUNCTION,
    GENERATOR,
    HANDLE,
    HOOKS,
    LEAF,
    OPAQUE,
    TENSOR,
    TEXTUAL,
    code_name,
    form_of,
    is_leaf,
    same_leaf,
)
from .holders import Attribute, Form, Holder, ModuleForm
from .long import LONG
from .numbering import ABSENT, Numbering
from .walk import Claims, Graph, Ignored, Node, form_at, is_transparent
from .wrappers import unwrapped

_MANY = "*"  # Stands for the position in the names of a long container's items.


class _Unread(NamedTuple):
    """Objects whose slots are still to be added. The rows of a long container are one such group."""

    form: Any
    prefix: str
    column: Column
    values: list[Any]


class Table:
    def __init__(self, graph: Graph, built: Built, claims: Claims, ignored: Ignored) -> None:
        self._graph, self._built, self._claims, self._ignored = graph, built, claims, ignored
        self._credentials = Credentials()
        self._arguments: set[str] = set()  # The names of the words of commands that are credentials.
        self._referred_to: list[Node] = []
        self._weights = set(map(id, claims.weights.values()))
        self._columns: dict[Any, Column] = {}
        self._next_index = count().__next__
        self._indices = Numbering()  # Of all values but numbers and keys.
        self._keys: dict[str, int] = {}
        self._unread: deque[_Unread] = deque()
        self._sharing: list[tuple[int, Any]] = []  # Tensors and views of arrays, placed once all else is known.
        self.opaque: dict[str, str] = {}
        self.unsettled: dict[str, str] = {}
        self.unstored: dict[str, Any] = {}

    def add(self, value: Any, name: str, form: Form | None = None, prefix: str | None = None) -> int:
        """The value's index. `prefix` is what the names of its own slots start with, if not its name."""
        cls = type(value)
        if cls is float or (cls is int and value not in self._graph.nodes):
            column = self._columns.get(cls) or self._columns.setdefault(cls, Column({"sort": "leaf"}))
            column.at.append(index := self._next_index())
            column.rows.append(value)
            return index
        if cls is int:  # As in `shadow[id(parameter)]`.
            self._referred_to.append(self._graph.nodes[value])
            return self._put(self._next_index(), self._graph.nodes[value].name, "id", sort="id")
        if (known := self._indices.of(value)) != ABSENT:
            return known
        index = self._indices.give(value, self._next_index())
        if (node := self._graph.nodes.get(id(value))) is not None:
            self._referred_to.append(node)
            return self._put(index, node.name, "known", sort="known")
        if (place := self._built.texts.get(id(value))) is not None:
            return self._put(index, [place[0].name, place[1]], "member", sort="member")
        if (cls is str or cls is bytes) and (name in self._arguments or self._credentials.is_one(value, name)):
            return self._add_other(index, value, CREDENTIAL, name)
        form = form or form_of(value)
        if form is LEAF:
            is_storable = not (isinstance(value, np.dtype) and value.hasobject)
            return self._add_leaf(index, value) if is_storable else self._add_other(index, value, FIXED, name)
        if form is ARRAY and value.base is None:
            return self._add_array(index, value)
        if form is ARRAY or form is TENSOR:
            return self._add_sharing(index, value, form, name)
        if cls is not tuple and self._claims.is_left(value):
            form = HANDLE
        if isinstance(form, Holder) and _can_be_made(value, form):
            key = "hooks" if form is HOOKS else cls
            column = self._columns.get(key) or self._holders(key, cls)
            column.at.append(index)
            column.rows.append(form.detail(value))
            self._read_later(value, form, prefix or _prefix_after(name), column)
            return index
        return self._add_other(index, value, form, name)

    def add_all(self, values: Collection[Any], prefix: str) -> Sequence[int]:
        if len(values) >= LONG:
            return array.array("i", map(self.add, values, repeat(prefix.removesuffix(_MANY) + _MANY)))
        if prefix.endswith(_MANY):
            return [self.add(value, prefix) for value in values]
        for position, (before, word) in enumerate(pairwise(values), 1):
            if type(word) is str and self._credentials.is_argument(before, word):
                self._arguments.add(f"{prefix}{position}")
        return [self._add_named(value, f"{prefix}{position}") for position, value in enumerate(values)]

    def add_keys(self, keys: Iterable[Any], prefix: str) -> list[int]:
        return [self._add_key(key, prefix) for key in keys]

    def add_items_of(self, node: Node, items: list[Any]) -> Sequence[int]:
        """A string that is still in its place is not stored, however short."""
        assert node.slots is not None
        for position, (item, before) in enumerate(zip(items, node.slots.items, strict=False)):
            if type(item) is str and same_leaf(item, before) and isinstance(node.value, (list, deque)):
                index = self._indices.give(item, self._next_index())
                self._put(index, [node.name, str(position)], "member", sort="member")
        return self.add_all(items, node.prefix)

    def _add_named(self, value: Any, name: str, form: Form | None = None, prefix: str | None = None) -> int:
        return self.add(None, name) if self._ignored and self._ignored(name) else self.add(value, name, form, prefix)

    def _add_key(self, key: Any, prefix: str) -> int:
        if type(key) is str and key in self._keys:
            return self._keys[key]
        if type(key) is not str or self._credentials.is_one(key):
            return self.add(key, f"{prefix}<key>")
        return self._keys.setdefault(key, self._put(self._next_index(), key, str, sort="leaf"))

    def _put(self, index: int, row: Any, key: Any, **header: Any) -> int:
        column = self._columns.get(key) or self._columns.setdefault(key, Column(header))
        column.at.append(index)
        column.rows.append(row)
        return index

    def _holders(self, key: Any, cls: type) -> Column:
        header = {"sort": "hooks"} if key == "hooks" else {"sort": "object", "class": type_name(cls)}
        return self._columns.setdefault(key, Column(header))

    def _add_leaf(self, index: int, value: Any) -> int:
        cls = type(value)
        if cls is Attribute or cls in TEXTUAL:
            row: Any = str(value)
        elif isinstance(value, enum.Enum):
            row = {"name": value.name, "value": value.value if type(value.value) in (int, str) else None}
        elif cls is slice:
            row = [value.start, value.stop, value.step]
        elif cls is datetime.timedelta:
            row = [value.days, value.seconds, value.microseconds]
        else:
            return self._put(index, value, cls, sort="leaf")
        return self._put(
            index, row, cls, sort="named", **{"class": "attribute" if cls is Attribute else type_name(cls)}
        )

    def _add_other(self, index: int, value: Any, form: Form, name: str) -> int:
        cls = type(value)
        if form is GENERATOR:
            state = [contents.content(value, form), contents.generator_detail(value)]
            return self._put(index, state, cls, sort="generator", **{"class": type_name(cls)})
        if form is BYTES and cls in (bytearray, array.array):
            return self._put(index, [getattr(value, "typecode", ""), bytes(value)], "buffer", sort="buffer")
        if cls is type and value in FACTORIES.values():
            return self._put(index, value.__name__, "factory", sort="factory")
        if form is FUNCTION and (owner := class_with(value)):  # Like a bound method, it comes with its class.
            return self._put(index, [type_name(owner), value.__name__], "static", sort="static")
        what = "a new function" if form is FUNCTION else f"a new {cls.__name__} that only the code can make"
        what = form.description if form in OPAQUE or form is CREDENTIAL else what
        is_codes = id(value) in self._built.settled
        if form in OPAQUE:
            self.opaque[name] = what
        elif not is_codes:
            self.unsettled[name] = what
        self.unstored[name] = value
        is_left_alone = form is HANDLE or (form is CREDENTIAL and is_codes)
        row = {"name": name, "what": what, "class": type_name(cls), "is_handle": is_left_alone}
        if called := code_name(value):
            row["function"] = called
        column = self._columns.setdefault("remade", Column({"sort": "remade"}))
        column.at.append(index)
        column.rows.append(row)
        self._read_later(value, form if form is FUNCTION else _NOTHING, _prefix_after(name), column)
        return index

    def _add_array(self, index: int, value: Any) -> int:
        key = (value.dtype, value.shape)
        if key in self._columns:
            return self._put(index, value, key)
        return self._put(index, value, key, sort="array", dtype=describe(value.dtype), shape=value.shape)

    def _add_sharing(self, index: int, value: Any, form: Form, name: str) -> int:
        if not contents.is_storable(value, form) and id(value) not in self._weights:
            return self._add_other(index, value, FIXED, name)
        self._sharing.append((index, value))
        if form is TENSOR:
            fields = TENSOR.read(value).fields
            if len(fields) > 2 or fields.get("requires_grad") or fields.get("grad") is not None:
                column = self._columns.setdefault("attributes", Column({"sort": "attributes"}))
                column.at.append(index)
                self._read_later(value, TENSOR, _prefix_after(name), column)
        return index

    def _read_later(self, value: Any, form: Any, prefix: str, column: Column) -> None:
        last = self._unread[-1] if self._unread else None
        if last is not None and last.column is column and last.form is form and last.prefix == prefix:
            last.values.append(value)
        else:
            self._unread.append(_Unread(form, prefix, column, [value]))

    def work(self) -> list[Node]:
        """Add what the objects added so far hold. Returns the nodes that have newly been referred to."""
        while self._unread:
            form, prefix, column, values = self._unread.popleft()
            for value in values:
                fields, items = form.read(value)
                if form is TENSOR and id(value) in self._weights:
                    fields.pop("grad", None)
                column.counts.extend((len(fields), len(items)))
                if fields:
                    column.links.extend(self.add_keys(fields, prefix))
                    column.links.extend(self._add_fields(form, fields, prefix))
                if items:
                    column.links.extend(self.add_all(items, prefix))
        nodes, self._referred_to = self._referred_to, []
        return nodes

    def _add_fields(self, holder: Holder, fields: dict[Any, Any], prefix: str) -> Sequence[int]:
        if (prefix.endswith(_MANY) or len(fields) >= LONG) and type(holder) is not ModuleForm:
            return self.add_all(fields.values(), prefix)
        indices = []
        for position, (key, value) in enumerate(fields.items()):
            form = form_at(holder, key, value)
            own_prefix = prefix if is_transparent(holder, key, form) else None
            indices.append(self._add_named(value, prefix + self._graph.label(key, position), form, own_prefix))
        return indices

    def finish(self, unchanged_long: Iterable[Node]) -> dict[str, Any]:
        """The columns as the codec takes them. A value that is an item of one of these containers is stored as that."""
        self._place_sharing()
        columns = list(self._columns.values())
        if any(_holds_mutable_values(column) for column in columns):
            columns += filter(None, map(self._items_of, unchanged_long))
        self._indices = Numbering()  # Frees its memory for the packing.
        stored: dict[str, Any] = {}
        for column in columns:
            # Its name is part of the keys of its tensors, on which the ranks must agree.
            header = column.header
            name = key = " ".join(str(header[part]) for part in ("sort", "class", "dtype", "shape") if part in header)
            while key in stored:
                key = f"{name} {len(stored)}"
            stored[key] = stored_form(column)
        return stored

    def _items_of(self, node: Node) -> Column | None:
        items = list(node.value.values()) if isinstance(node.value, dict) else node.value
        if isinstance(items, (set, frozenset)) or (node.long and node.long.is_flat):
            return None
        indices = self._indices
        shared = {indices.of(item): at for at, item in enumerate(items) if item in indices and not is_leaf(item)}
        return Column({"sort": "item", "of": node.name}, list(shared), list(shared.values())) if shared else None

    def _place_sharing(self) -> None:
        """What lies in the memory of another tensor or array is stored as a view of that."""
        owners: dict[object, Any] = {}
        if any(isinstance(value, Tensor) for _, value in self._sharing):
            known = [node.value for node in self._built.shapes if node.form is TENSOR]
            new = sorted((value for _, value in self._sharing), key=lambda v: id(v) not in self._weights)
            for tensor in (*known, *new):
                if isinstance(tensor, Tensor) and contents.fills_its_storage(tensor):
                    owners.setdefault(contents.storage_key(tensor), tensor)
        for index, value in self._sharing:
            owner = owners.get(contents.storage_key(value)) if isinstance(value, Tensor) else value.base
            is_reached = owner in self._indices or id(owner) in self._graph.nodes
            geometry = contents.geometry(value, owner) if is_reached and owner is not value else None
            if geometry is not None and id(value) not in self._weights:
                self._put(index, [self._add_owner(owner), _tensor_class(value), *geometry], "view", sort="view")
            elif isinstance(value, Tensor):
                self._add_tensor(index, value)
            else:
                self._add_array(index, value)

    def _add_owner(self, owner: Any) -> int:
        if owner in self._indices:
            return self._indices.of(owner)
        index = self._indices.give(owner, self._next_index())
        return self._put(index, self._graph.nodes[id(owner)].name, "known", sort="known")

    def _add_tensor(self, index: int, value: Tensor) -> None:
        is_weight, shape = id(value) in self._weights, contents.shape_of(value) or ()
        is_dense = value.layout == torch.strided and not value.is_quantized
        is_stacked = is_dense and not is_weight and not is_sharded(value) and value.is_contiguous()
        key = (type(value), value.dtype, shape, value.device, is_weight, is_stacked)
        if key not in self._columns:
            self._columns[key] = Column(
                {
                    **{"sort": "weight" if is_weight else "tensor", "class": _tensor_class(value)},
                    **{"dtype": dtype_name(value.dtype), "shape": shape, "device": value.device.type},
                    **{"is_sharded": is_sharded(value), "may_stack": is_stacked},
                }
            )
        self._put(index, contents.axes_of(value) if is_weight else contents.content(value, TENSOR), key)


class _Nothing:
    """The form of what is stored without its slots."""

    @staticmethod
    def read(value: Any) -> tuple[dict[Any, Any], list[Any]]:
        return {}, []


_NOTHING = _Nothing()


def _prefix_after(name: str) -> str:
    return name if name.endswith(_MANY) else name + ("." if "/" in name else "/")


def _can_be_made(value: Any, form: Holder) -> bool:
    if type(form) is ModuleForm and unwrapped(value) is not value:
        return False
    return form.can_be_made


def _tensor_class(value: Any) -> str:
    if isinstance(value, nn.Parameter):
        return type_name(nn.Parameter)
    return type_name(type(value)) if isinstance(value, Tensor) and has_own_class(value) else ""


def _holds_mutable_values(column: Column) -> bool:
    return column.header["sort"] in ("object", "array", "tensor") and column.header.get("class") != "builtins.tuple"
