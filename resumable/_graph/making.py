"""Making the values of a stored table. No class is called and nothing is imported."""

from __future__ import annotations

import array
import datetime
import enum
import math
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._compat.sets import with_layout
from .._format.codec import FACTORIES
from .._format.lazy import LazyTensor, fill, realize
from .._format.tensors import DTYPES
from .._format.tree import type_name
from .._generators import is_generator_class, set_whole_state
from . import contents
from .built import Built
from .classes import defined_class, enum_member, loaded_class, static_method
from .columns import UNMADE, StoredColumn, StoredTable, unpacked
from .counterparts import Counterparts
from .forms import (
    CACHE,
    DATA_FRAME,
    FUNCTION,
    GENERATOR,
    HANDLE,
    HOOKS,
    ITERATOR,
    NATIVE,
    PROCESS,
    QUEUE,
    TENSOR,
    TEXTUAL,
    form_for_class,
    form_of,
    is_leaf,
)
from .holders import Attribute, Form, Holder, MappingForm, SequenceForm, Slots
from .walk import Graph, Node

# Python's own classes that no module holds under their names.
_BUILT_IN = {type_name(cls): cls for cls in (types.MethodType, types.BuiltinMethodType, types.CellType)}
_NAMED: dict[str, Callable[[Any], Any]] = {
    **{type_name(cls): parse for cls, parse in TEXTUAL.items()},
    type_name(datetime.timedelta): lambda row: datetime.timedelta(*row),
    type_name(slice): lambda row: slice(*row),
    "attribute": lambda row: Attribute(str(row)),
}
# By how a failure's reason begins.
_CURES = {
    ITERATOR.description: "take batches from resumable.ResumableLoader(dataloader).forever(), or loop over it",
    CACHE.description: "keep the results in a dict",
    "a new function": "keep it in a variable or attribute that is set before the load",
    **dict.fromkeys(
        (DATA_FRAME.description, NATIVE.description, PROCESS.description, QUEUE.description, "a special tensor"),
        "hold it in an object of a class that you pass to resumable.register",
    ),
}


class Failure(NamedTuple):
    """Why a value cannot be made. `name` is that of the part that is to blame, if it is known."""

    why: str
    name: str = ""
    is_handle: bool = False

    @property
    def cure(self) -> str:
        return next((cure for what, cure in _CURES.items() if self.why.startswith(what)), "make it before the load")


class Maker:
    """First `pair` the counterparts, then `make`. Live objects are not touched: `refills` and `overwrites` say how."""

    def __init__(
        self, stored: Mapping[str, Any], graph: Graph, built: Built, find: Callable[[str], Node | None], device: str
    ) -> None:
        self._graph, self._built, self._find, self._saved_device = graph, built, find, device
        self._table = StoredTable(stored)
        self.values: list[Any] = [UNMADE] * self._table.count
        self.failures: dict[int, Failure] = {}
        self.refills: list[tuple[Holder, Any, Slots]] = []
        self.overwrites: list[tuple[Any, Form, Any]] = []
        self.gaps: list[Failure] = []  # What a counterpart has had to keep as it is.
        self._reused: dict[int, Any] = {}
        self._classes: dict[str, type | None] = {}
        self._fill("leaf", "named", "factory", "static", "known", "id", "member", "item")
        self.pair = Counterparts(self._table, graph, built, self.values, self._reused).pair

    def make(self) -> None:
        self._fill("remade", "generator", "buffer", "array", "weight", "tensor", "view", "hooks", "object")
        self._spread_failures()
        holders = [
            (column, self._form(column)) for column in self._table.columns("attributes", "remade", "hooks", "object")
        ]
        holders = [(column, form) for column, form in holders if form is not None]
        # An object may be hashed by its attributes, so those come before the sets and dicts that hold it.
        holders.sort(key=lambda pair: isinstance(pair[1], (MappingForm, SequenceForm)))
        frozen = [column for column, form in holders if not form.is_mutable]
        if any(form.native is frozenset for _, form in holders):
            for column, form in holders:
                self._write(column, form, early=True)
        for column in frozen:
            self._make_frozen(column)
        for column, form in holders:
            if form.is_mutable or any(column.counts[::2]):
                self._write(column, form)

    def _fill(self, *sorts: str) -> None:
        values = self.values
        for column in self._table.columns(*sorts):
            for index, value in zip(column.at, getattr(self, f"_{column.sort}_values")(column), strict=True):
                if index in self._reused or (values[index] is not UNMADE and column.sort != "item"):
                    continue
                if type(value) is Failure:
                    self.failures[index] = value
                else:
                    values[index] = value

    def _leaf_values(self, column: StoredColumn) -> list[Any]:
        if not all(map(is_leaf, {type(row): row for row in column.rows}.values())):
            raise TypeError("a leaf is no leaf")
        return column.rows

    def _named_values(self, column: StoredColumn) -> Iterator[Any]:
        name = column.stored["class"]
        cls = None if name in _NAMED else self._class(name)
        for row in column.rows:
            if name in _NAMED:
                yield _NAMED[name](row)
            elif cls is None or not issubclass(cls, enum.Enum):
                yield _unknown_class(name)
            else:
                member = enum_member(cls, row)
                yield Failure(f"{cls.__name__} has no member {row['name']}") if member is None else member

    def _factory_values(self, column: StoredColumn) -> list[Any]:
        return [FACTORIES[row] for row in column.rows]

    def _static_values(self, column: StoredColumn) -> list[Any]:
        return [static_method(self._class(cls), name) or _unknown_class(cls) for cls, name in column.rows]

    def _known_values(self, column: StoredColumn) -> Iterator[Any]:
        for name in column.rows:
            node = self._find(name)
            yield Failure(f"it refers to {name}, which is not here") if node in (None, self._graph.top) else node.value

    def _id_values(self, column: StoredColumn) -> list[Any]:
        return [value if type(value) is Failure else id(value) for value in self._known_values(column)]

    def _member_values(self, column: StoredColumn) -> Iterator[Any]:
        for name, label in column.rows:
            node = self._find(name)
            parts = self._graph.parts(node, node.slots) if node is not None and node.slots is not None else ()
            absent = Failure(f"it holds the text of {name}.{label}, which is not here")
            yield next((item for at, _, item in parts if at == label and is_leaf(item)), absent)

    def _item_values(self, column: StoredColumn) -> Iterator[Any]:
        node = self._find(column.stored["of"])
        held = node.value if node is not None and node.long else ()
        items = list(held.values()) if isinstance(held, dict) else held
        for position in unpacked(column.rows):
            yield items[position] if position < len(items) else UNMADE

    def _remade_values(self, column: StoredColumn) -> Iterator[Failure]:
        for row in column.rows:
            yield Failure(f"{row['what']} cannot be stored", str(row["name"]), bool(row["is_handle"]))

    def _generator_values(self, column: StoredColumn) -> Iterator[Any]:
        cls = self._class(column.stored["class"])
        for index, (state, detail) in zip(column.at, column.rows, strict=True):
            if index in self._reused and contents.fits(self._reused[index], GENERATOR, state):
                self.overwrites.append((self._reused[index], GENERATOR, state))
                yield None
            elif cls is None or not is_generator_class(cls):
                yield _unknown_class(column.stored["class"])
            elif detail.startswith("cuda") and not torch.cuda.is_available():
                yield Failure("it is a generator on a device that is not here")
            else:
                self._reused.pop(index, None)
                self.values[index] = generator = contents.new_generator(cls, detail)
                set_whole_state(generator, realize(state))
                yield generator

    def _buffer_values(self, column: StoredColumn) -> list[Any]:
        return [
            array.array(code, bytes(memoryview(data))) if code else bytearray(memoryview(data))
            for code, data in column.rows
        ]

    def _array_values(self, column: StoredColumn) -> list[Any]:
        arrays = list(column.stacked_arrays() if "stacks" in column.stored else map(np.ndarray.copy, column.rows))
        self._overwrite_reused(column, arrays)
        return arrays

    def _weight_values(self, column: StoredColumn) -> Iterator[Any]:
        for index, axes in zip(column.at, column.rows, strict=True):
            weight = None if index in self._reused else self._empty(column, axes)
            # Its owner fills it, unless the load skips it.
            yield self._dressed(column, weight.zero_() if isinstance(weight, Tensor) else weight)

    def _tensor_values(self, column: StoredColumn) -> list[Any]:
        if stacks := column.stored.get("stacks"):
            if not all(isinstance(stack, LazyTensor) and stack.nbytes for stack in stacks):
                raise TypeError("a stack is no tensor")
            device = self._device(column)
            tensors = [row.clone() for stack in stacks for row in stack.read().to(device).unbind()]
            self._overwrite_reused(column, tensors)
            return [self._dressed(column, tensor) for tensor in tensors] if column.stored["class"] else tensors
        self._overwrite_reused(column, column.rows)
        made, transfers = list[Any](), []
        for index, saved in zip(column.at, column.rows, strict=True):
            if isinstance(saved, LazyTensor) and index not in self._reused:
                made.append(self._empty(column, saved.order, saved))
                transfers += [(saved, made[-1])] if isinstance(made[-1], Tensor) else []
            else:  # Sparse or quantized.
                made.append(None if index in self._reused else saved.to(self._device(column), copy=True))
        fill(transfers)
        return [self._dressed(column, tensor) for tensor in made]

    def _overwrite_reused(self, column: StoredColumn, saved: list[Any]) -> None:
        for index, content in zip(column.at, saved, strict=True) if self._reused else ():
            if index in self._reused:
                if contents.shape_of(content) != contents.shape_of(live := self._reused[index]):
                    raise ValueError("a row has another shape than its column")
                self.overwrites.append((live, form_of(live), content))

    def _empty(self, column: StoredColumn, axes: Any, saved: LazyTensor | None = None) -> Tensor | Failure:
        shape, dtype = tuple(column.stored["shape"]), DTYPES[column.stored["dtype"]]
        if saved is not None and (tuple(saved.shape), saved.dtype) != (shape, dtype):
            raise ValueError("a row has another shape than its column")
        guide = self._built.sharded_like(shape) if column.stored["is_sharded"] else None
        if guide is not None:
            return torch.empty_like(guide.detach(), dtype=dtype)
        if column.stored["is_sharded"] and self._built.sharded_like(None) is not None:
            return Failure("it is a sharded tensor, and none of its shape is here to show how")
        return torch.empty_permuted(shape, axes or tuple(range(len(shape))), dtype=dtype, device=self._device(column))

    def _device(self, column: StoredColumn) -> torch.device:
        """What was beside the weights is beside them again."""
        saved, home = str(column.stored["device"]), self._built.device()
        if saved in (self._saved_device, home.type):
            return home
        return torch.device("cuda" if saved == "cuda" and torch.cuda.is_available() else "cpu")

    def _dressed(self, column: StoredColumn, tensor: Any, name: str | None = None) -> Any:
        """The tensor with its class."""
        name = column.stored["class"] if name is None else name
        if not name or not isinstance(tensor, Tensor):
            return tensor
        if (cls := self._class(name)) is None or not issubclass(cls, Tensor):
            return _unknown_class(name)
        return nn.Parameter(tensor, requires_grad=False) if cls is nn.Parameter else tensor.as_subclass(cls)

    def _view_values(self, column: StoredColumn) -> Iterator[Any]:
        for owner, cls, *geometry in column.rows:
            (owner,) = unpacked([owner])
            if not isinstance(self.values[owner], (Tensor, np.ndarray)):
                yield self.failures.get(owner, Failure("it is a view of what is no tensor or array here"))
                continue
            try:
                yield self._dressed(column, contents.view_of(self.values[owner], *geometry), cls)
            except (RuntimeError, TypeError, ValueError):
                yield Failure("it is a view of a tensor or array that is smaller here")

    def _hooks_values(self, column: StoredColumn) -> list[Any]:
        return [HOOKS.make(None, []) for _ in column.at]

    def _object_values(self, column: StoredColumn) -> Iterator[Any]:
        form = self._form(column)
        for row, detail in enumerate(column.rows):
            if form is None:
                yield _unknown_class(column.stored["class"])
            elif not form.is_mutable or column.at[row] in self._reused:
                yield UNMADE
            elif form.cls is np.ndarray and math.prod(detail) != column.counts[2 * row + 1]:
                raise ValueError("an array of objects has another size than its items")
            else:
                yield form.make(detail, [])

    def _form(self, column: StoredColumn) -> Any:
        """None for a class that is not here, or whose objects are never stored."""
        if column.sort != "object":
            return {"attributes": TENSOR, "remade": FUNCTION, "hooks": HOOKS}[column.sort]
        cls = self._class(column.stored["class"])
        form = None if cls is None else form_for_class(cls)
        return form if isinstance(form, Holder) and form.can_be_made else None

    def _class(self, name: str) -> type | None:
        if name not in self._classes:
            # A function may define a class of one name many times. The one that this run uses is meant.
            used = (type(value) for value in (*self._reused.values(), *(n.value for n in self._graph.nodes.values())))
            found = _BUILT_IN.get(name) or loaded_class(name)
            self._classes[name] = found or next((c for c in used if type_name(c) == name), None) or defined_class(name)
        return self._classes[name]

    def _spread_failures(self) -> None:
        """An object that would lack a part is not made, unless it is a counterpart, which keeps its own."""
        if not self.failures:
            return
        holders: dict[int, list[int]] = {}
        for column in self._table.columns("object", "hooks"):
            for row, index in enumerate(column.at):
                for part in chain(*column.parts(row)) if index not in self._reused else ():
                    holders.setdefault(part, []).append(index)
        failed = list(self.failures)
        for part in failed:
            for index in holders.get(part, ()):
                if index not in self.failures:
                    self.failures[index] = self.failures[part]._replace(is_handle=False)
                    failed.append(index)

    def _make_frozen(self, column: StoredColumn) -> None:
        """Tuples and the like are made after their items, which may be tuples too."""
        values, form = self.values, self._form(column)
        for row, index in enumerate(column.at):
            if values[index] is not UNMADE or index in self.failures:
                continue
            start = column.starts[row] + 2 * column.counts[2 * row]
            items = [values[item] for item in column.links[start : column.starts[row + 1]]]
            if any(item is UNMADE for item in items):
                self._make_nested(index)
            else:
                values[index] = form.make(column.rows[row], items)

    def _make_nested(self, index: int) -> None:
        path, open_ones = [index], set()
        while path:
            column, row = self._table.place(index := path[-1])
            items = column.parts(row)[2]
            waiting = [item for item in items if self.values[item] is UNMADE]
            if waiting and index in open_ones:
                raise ValueError("a tuple holds itself")
            open_ones.add(index)
            path += waiting
            if not waiting and self.values[path.pop()] is UNMADE:
                self.values[index] = self._form(column).make(column.rows[row], [self.values[item] for item in items])

    def _write(self, column: StoredColumn, form: Holder, *, early: bool = False) -> None:
        values = self.values
        for row, index in enumerate(column.at):
            if index in self.failures or (early and (index in self._reused or form.native is not object)):
                continue
            keys, fields, items = column.parts(row)
            value = values[index]
            if form is FUNCTION and form_of(value) is not FUNCTION:
                continue
            if form is TENSOR and not isinstance(value, Tensor):
                raise TypeError("what is no tensor has a tensor's attributes")
            if index in self._reused or form is TENSOR:
                slots = self._beside(form.read(value), keys, fields, items)
            else:
                named = zip(map(values.__getitem__, keys), map(values.__getitem__, fields), strict=True)
                slots = Slots(dict(named), list(map(values.__getitem__, items)))
            if form.native is set and self.failures.keys().isdisjoint(items):
                slots = Slots(slots.fields, with_layout(slots.items, column.rows[row]))
            if index in self._reused:
                if form.native is deque and len(items) > (value.maxlen or len(items)):
                    self.gaps.append(Failure(f"a deque has room for {value.maxlen} of its {len(items)} saved items"))
                self.refills.append((form, value, slots))
            elif form is TENSOR:
                with suppress(RuntimeError):  # A gradient that no longer fits.
                    form.write(value, slots)
            else:
                form.write(value, slots)

    def _beside(self, live: Slots, keys: Sequence[int], fields: Sequence[int], items: Sequence[int]) -> Slots:
        """The saved slots of a counterpart, with its own in place of those that cannot be made."""
        self.gaps += (self.failures[part] for part in (*keys, *fields, *items) if part in self.failures)
        slots = {key: item for key, item in live.fields.items() if form_of(item) is HANDLE}
        for key, value in zip(keys, fields, strict=True):
            if key not in self.failures and value not in self.failures:
                slots[self.values[key]] = self.values[value]
            elif key not in self.failures and self.values[key] in live.fields:
                slots[self.values[key]] = live.fields[self.values[key]]
        is_whole = self.failures.keys().isdisjoint(items)
        return Slots(slots, [self.values[item] for item in items] if is_whole else live.items)

    def __getitem__(self, index: int) -> Any:
        if self.values[index] is UNMADE:
            raise ValueError("a value is referred to and not stored")
        return self.values[index]


def _unknown_class(name: str) -> Failure:
    return Failure(f"it is a {name}, and no such class that can be rebuilt has been imported here")
