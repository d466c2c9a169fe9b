"""A stored value's *counterpart* is what the same slot holds in this process.

One that the code has made is filled in place, so that whatever else refers to it sees the saved state.
"""

from __future__ import annotations

import mmap
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._format.arrays import parse_dtype
from .._format.tensors import DTYPES
from .._format.tree import type_name
from . import contents
from .built import Built
from .columns import UNMADE, StoredColumn, StoredTable
from .forms import HANDLE, HOOKS, TENSOR, code_name, form_of, is_leaf
from .holders import Form, Holder, ModuleForm
from .long import LONG
from .walk import Graph


class Counterparts:
    """It enters each counterpart that is to be filled in `values` and in `reused`, by index."""

    def __init__(
        self, table: StoredTable, graph: Graph, built: Built, values: list[Any], reused: dict[int, Any]
    ) -> None:
        self._table, self._graph, self._built, self.values, self._reused = table, graph, built, values, reused
        self._taken: set[object] = {id(values[index]) for column in table.columns("known") for index in column.at}

    def pair(self, index: int, live: Any, *, is_codes: bool = False) -> None:
        """`is_codes`: the saved run's code put nothing in this slot, so even an object of the baseline may serve."""
        pairs, seen = [(index, live)], set[tuple[int, int]]()
        for index, live in pairs:
            if self.values[index] is not UNMADE or is_leaf(live) or id(live) in self._taken:
                continue
            if (index, id(live)) in seen or (id(live) in self._graph.nodes and not is_codes):
                continue
            seen.add((index, id(live)))
            (column, row), form = self._table.place(index), form_of(live)
            form = HOOKS if column.sort == "hooks" and isinstance(live, dict) else form
            if not _is_same_sort(column, row, live, form):
                continue
            is_made_by_code = is_codes or id(live) in self._built.settled
            if self._may_reuse(column, live, form, is_made_by_code):
                self.values[index] = self._reused[index] = live
                self._taken.add(id(live))
            if isinstance(form, Holder) and column.counts and (is_made_by_code or len(column.links) < LONG):
                (keys, values, items), slots = column.parts(row), form.read(live)
                for key, value in zip(keys, values, strict=True):
                    if is_leaf(self.values[key]) or id(self.values[key]) in self._graph.nodes:
                        pairs.append((value, slots.fields.get(self.values[key])))
                pairs += zip(items, slots.items, strict=False) if len(items) < LONG else ()

    def _may_reuse(self, column: StoredColumn, live: Any, form: Form, is_made_by_code: bool) -> bool:
        if column.sort in ("remade", "weight", "hooks") or type(form) is ModuleForm:
            return True
        if column.sort == "tensor" and (is_made_by_code or isinstance(live, nn.Parameter)):
            memory = ("memory", contents.storage_key(live))
            is_its_own = id(live) in self._graph.nodes or memory not in self._baseline_memory
            if not is_its_own or memory in self._taken or not contents.fills_its_storage(live) or not live.is_leaf:
                return False
            self._taken.add(memory)
            return True
        if column.sort == "array":
            return is_made_by_code and (live.base is None or isinstance(live.base, mmap.mmap)) and live.flags.writeable
        return is_made_by_code and (not isinstance(form, Holder) or form.is_mutable)

    @cached_property
    def _baseline_memory(self) -> set[object]:
        return {("memory", contents.storage_key(node.value)) for node in self._built.shapes if node.form is TENSOR}


def _is_same_sort(column: StoredColumn, row: int, live: Any, form: Form) -> bool:
    stored, cls = column.stored, type_name(type(live))
    if column.sort == "remade":
        saved = column.rows[row]
        is_same_function = saved.get("function") in (None, code_name(live))
        return bool(form is HANDLE if saved["is_handle"] else cls == saved["class"] and is_same_function)
    if column.sort in ("weight", "tensor"):
        is_alike = isinstance(live, Tensor) and isinstance(live, nn.Parameter) == stored["class"].endswith(".Parameter")
        # A weight's owner compares its shape and dtype with the saved ones.
        fits = is_alike and (contents.shape_of(live), live.dtype) == (tuple(stored["shape"]), DTYPES[stored["dtype"]])
        return bool(fits and contents.is_storable(live, TENSOR)) or (is_alike and column.sort == "weight")
    if column.sort == "array":
        saved = tuple(stored["shape"]), parse_dtype(stored["dtype"])
        return type(live) in (np.ndarray, np.memmap) and (live.shape, live.dtype) == saved
    return form is HOOKS or (column.sort in ("object", "generator") and cls == stored["class"])
