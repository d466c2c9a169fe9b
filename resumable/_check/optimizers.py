"""Optimizers and schedulers that are not wired to the entries."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from .._compat.optimizers import has_scheduler
from .._kinds import Entry, Live
from .._kinds.optimizer.entry import OptimizerEntry
from .._kinds.optimizer.parts import Part
from .._kinds.optimizer.resize import expected_shape
from .._kinds.parameters import live_shape
from .._kinds.scheduler.entry import SchedulerEntry
from .finding import Finding


def miswired_optimizers(live: Live) -> Iterator[Finding]:
    trained: set[int] = set()
    entry: Entry
    for entry in live.of(OptimizerEntry):
        for index, group in enumerate(entry.part.groups):
            for position, parameter in enumerate(group["params"]):
                slots = live.parameters.slots(parameter)
                trained.update(id(slot.tensor) for slot in slots)
                if not slots:
                    detail = (
                        f"this tensor of shape {list(live_shape(parameter) or ())} is in no entry. Register it or its "
                        "module; if it was replaced in the model, build the optimizer again"
                    )
                    yield Finding("foreign-parameter", f"{entry.name}/group {index}, parameter {position}", detail)
                elif left := _left_behind(entry.part, parameter):
                    detail = f"{left}: the model was moved or cast after its state was made. Do that before loading"
                    yield Finding("stale-state", f"{entry.name}/{slots[0].name.removeprefix('model/')}", detail)
    if not live.of(OptimizerEntry):
        return
    for entry in live.entries.values():
        tensors = list(entry.tensors())
        # A module of which nothing is trained is an EMA or a teacher, unless it is the model itself.
        if entry.kind == "module" and entry.name != "model" and not any(id(t) in trained for _, t in tensors):
            continue
        for name, tensor in tensors:
            if tensor.requires_grad and id(tensor) not in trained and live.parameters.primary(name) == name:
                yield Finding("untrained-parameter", name, "requires grad but is in no optimizer; add it or freeze it")


def _left_behind(part: Part, parameter: Tensor) -> str | None:
    for key, value in (part.state.get(parameter) or {}).items():
        moment = part.builtin and isinstance(value, Tensor) and expected_shape(key, ()) is not None
        if moment and (value.dtype, value.device) != (parameter.dtype, parameter.device):
            return f"{key} is {value.dtype} on {value.device}, its parameter {parameter.dtype} on {parameter.device}"
    return None


def miswired_schedulers(live: Live) -> Iterator[Finding]:
    parts = [part for entry in live.of(OptimizerEntry) for part in entry.part.walk()]
    for scheduler in live.of(SchedulerEntry):
        if not any(scheduler.drives(part.groups) for part in parts):
            detail = "drives an optimizer that is not an entry; register that one, or build it on the one that is"
            yield Finding("detached-scheduler", scheduler.name, detail)
    for entry in live.of(OptimizerEntry):
        scheduled = any(has_scheduler(part.optimizer) for part in entry.part.walk())
        if scheduled and not live.of(SchedulerEntry) and not any(e.kind == "object" for e in live.entries.values()):
            yield Finding("unregistered-scheduler", entry.name, "has a scheduler that is not an entry; register it")
