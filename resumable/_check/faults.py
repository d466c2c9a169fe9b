"""Faults in how modules, optimizers and schedulers are put together."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from .._compat.modules import is_module
from .._compat.optimizers import has_scheduler
from .._format.tree import leaves
from .._graph import Claims
from .._graph.contents import place_of
from .._graph.walk import Graph, Node
from .._kinds import Entry, Live
from .._kinds.base import from_torch, is_named
from .._kinds.module.entry import ModuleEntry
from .._kinds.optimizer.entry import OptimizerEntry
from .._kinds.optimizer.parts import Part
from .._kinds.optimizer.resize import expected_shape
from .._kinds.parameters import live_shape
from .._kinds.scheduler.entry import SchedulerEntry


@dataclass(frozen=True)
class Finding:
    """One fault. `name` says where it is, and `detail` what to do."""

    kind: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"[{self.kind}] {self.name}: {self.detail}"


def stray_tensors(live: Live) -> Iterator[Finding]:
    """Those in plain attributes of layers. A save finds them, but `.to()` and DataParallel leave them behind."""
    modules = {entry.name: entry.value for entry in live.of(ModuleEntry)}
    inside = {id(layer) for module in modules.values() for layer in module.modules()}
    known = {place_of(tensor) for module in modules.values() for tensor in (*module.parameters(), *module.buffers())}
    known.update(map(place_of, live.parameters.by_name.values()))
    known.update(place_of(leaf) for entry in live.of(ModuleEntry) for _, leaf in leaves(entry.weights()[0]))
    graph, strays = Graph(), list[str]()
    for node in graph.add(modules, Claims()):
        if is_module(node.value) and node.model is not None and id(node.model.value) in inside:
            is_stray = id(node.value) not in inside and bool(node.value.state_dict())
        else:
            is_stray = _is_held_by_a_users_layer(node) and node.value.is_leaf and place_of(node.value) not in known
        if is_stray and not node.name.startswith(tuple(f"{name}." for name in strays)):
            strays.append(_attribute(node))
    detail = "is a plain attribute, which .to() and DataParallel miss; use register_buffer, a Parameter or a ModuleList"
    return (Finding("unregistered-tensor", name, detail) for name in sorted(set(strays)))


def _attribute(node: Node) -> str:
    """The name of the attribute that holds it, without its place in a list there."""
    return re.sub(r"(\.\d+)+$", "", node.name)


def _is_held_by_a_users_layer(node: Node) -> bool:
    """A metric moves its own state, and torch's layers know what they keep in private."""
    if not isinstance(node.value, Tensor) or node.layer is None or is_named(node.layer.value, "Metric"):
        return False
    if live_shape(node.value) == () and not node.value.requires_grad:  # A scalar goes with tensors on any device.
        return False
    return not (from_torch(type(node.layer.value)) and node.name.removeprefix(node.layer.prefix).startswith("_"))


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
