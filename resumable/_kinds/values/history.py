"""Metric histories."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._format.lazy import LazyTensor, realize
from ..._format.snapshot import SavedHistory, SavedValue
from ..._format.tensors import copy_overlap
from ..._format.tree import identical
from ..._graph.undo import refill
from ..._plan.plan import Plan, Step
from ..base import AfterWeights, Assign, IndependentEntry, Live
from ..rebuild import Rebuild


class HistoryEntry(IndependentEntry):
    kind = "history"
    is_built_by_code = False

    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        if not self.accepts(value):
            raise TypeError(
                f"{name} must be a list, or a tensor or array with at least one axis, not {type(value).__name__}. "
                "A single number can be an entry of its own."
            )
        super().__init__(name, value, assign)

    @staticmethod
    def accepts(value: object) -> bool:
        return isinstance(value, (list, deque)) or (isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0)

    def owned(self) -> Iterable[Any]:
        return [self.value]

    def capture(self, live: Live) -> SavedHistory:
        return SavedHistory(
            list(self.value) if isinstance(self.value, (list, deque)) and type(self.value) is not list else self.value
        )

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedHistory | SavedValue) -> None:
        records = saved.content
        load.aliases.reserve(self.value, partial(identical, records))
        if isinstance(records, (LazyTensor, np.ndarray)):
            records = realize(records)
            records = records if records.ndim else records.reshape(1)
        elif isinstance(records, (list, tuple, deque)):
            records = Rebuild(plan, self.name, records if type(records) is list else list(records), None)()
        elif isinstance(records, (int, float, np.number)):
            records = [records]
        else:
            return plan.refuse(self.name, f"is a history, but a {type(records).__name__} was saved under its name")
        if isinstance(self.value, (list, deque)):
            return self._plan_list(plan, records if isinstance(records, list) else records.tolist())
        saved_epoch = load.bindings.get("epoch")
        return self._plan_array(plan, records, saved_epoch and saved_epoch.saved.content)

    def _plan_list(self, plan: Plan, records: list[Any]) -> None:
        if len(records) > (room := getattr(self.value, "maxlen", None) or len(records)):
            plan.note("truncated", self.name, "", f"{len(records)} records saved; the last {room} are kept", warn=True)

        def apply() -> None:
            refill(self.value, records)
            self.assign(self.value)

        plan.steps.append(Step(self.name, apply))

    def _plan_array(self, plan: Plan, records: Any, epoch: object) -> None:
        history, count, room = self.value, len(records), len(self.value)
        if isinstance(history, Tensor) and history.is_meta:
            return plan.refuse(self.name, "is a history on the meta device", "make it on a real device")
        try:
            kept = _as_array(records[:room]) if count and room else np.empty((0, *history.shape[1:]))
            if kept.dtype.kind not in "biufc" and getattr(history.dtype, "kind", None) != kept.dtype.kind:
                raise TypeError("another kind of array")
        except (TypeError, ValueError):
            return plan.refuse(self.name, "is an array here, but its saved records are not all numbers of one shape")
        if kept.shape[1:] != tuple(history.shape[1:]):
            shapes = f"{list(kept.shape[1:])} saved, {list(history.shape[1:])} here"
            return plan.refuse(self.name, f"each record has shape {shapes}")
        with np.errstate(all="ignore"):
            cast = (
                torch.from_numpy(kept).to(history.dtype) if isinstance(history, Tensor) else kept.astype(history.dtype)
            )
        if not np.array_equal(_as_array(cast), kept, equal_nan=kept.dtype.kind in "fcmM"):
            plan.note("cast", self.name, "", f"its records lose precision as {history.dtype}", warn=True)
        if count < room:
            plan.note("padded", self.name, "", f"{count} records saved, room for {room} here", exact=True)
        elif count > room:
            detail = f"{count} records saved, room for {room} here; the first {room} are kept"
            if isinstance(epoch, (int, float)) and epoch >= room:
                detail += f". The checkpoint is at epoch {epoch}, so a run of {room} epochs has no epochs left"
            plan.note("truncated", self.name, "", detail, warn=True)

        def apply() -> None:
            if isinstance(history, Tensor):
                copy_overlap(history, torch.as_tensor(cast))
            else:
                history[: len(cast)] = cast

        return plan.steps.append(Step(self.name, apply))


def _as_array(records: Any) -> np.ndarray[Any, Any]:
    if isinstance(records, Tensor):
        return (records.float() if records.is_floating_point() and records.itemsize < 4 else records).numpy()
    if isinstance(records, list) and Tensor in set(map(type, records)):
        records = [_as_array(record) if isinstance(record, Tensor) else record for record in records]
    array = np.asarray(records)
    if array.dtype.kind not in "biufc" and not isinstance(records, np.ndarray):
        raise TypeError("not numbers")
    return array
