"""Faults in a set-up that would spoil a resume, found before they do."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._compat.modules import forward_pre_hooks, pruned_name
from ._compat.optimizers import has_scheduler
from ._errors import UnsupportedError
from ._format.native import encode
from ._format.snapshot import Snapshot
from ._format.tensors import local_part
from ._format.tree import children, leaves
from ._kinds import Entry, Live, Registry
from ._kinds.aliases import place_of
from ._kinds.base import from_torch
from ._kinds.module.entry import ModuleEntry
from ._kinds.optimizer.entry import OptimizerEntry
from ._kinds.optimizer.resize import expected_shape
from ._kinds.parameters import live_shape
from ._kinds.scheduler.entry import SchedulerEntry
from ._kinds.values.objects import StatefulEntry
from ._kinds.wrappers import submodules
from ._plan.names import dotted

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Finding:
    """One fault. `name` says where it is, and `detail` what to do."""

    kind: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"[{self.kind}] {self.name}: {self.detail}"


def check(registry: Registry, device: torch.device | str | int | None) -> list[Finding]:
    live = Live(registry.entries())
    for module in live.of(ModuleEntry):
        module.weights()  # Makes FSDP put back the parameters that the optimizer knows.
    findings = [*_unregistered(live), *_optimizers(live), *_detached(live)]
    foreign = {finding.name.rpartition("/")[0] for finding in findings if finding.kind == "foreign-parameter"}
    for name, entry in live.entries.items():
        try:
            if name not in foreign and getattr(entry, "can_be_asked", True):
                encode(Snapshot({name: entry.capture(live)}))
        except UnsupportedError as error:
            findings.append(Finding("unsupported-value", name, str(error).removesuffix(" Nothing was written.")))
    return findings if device is None else [*findings, *_memory(live, torch.device(device))]


def _unregistered(live: Live) -> Iterator[Finding]:
    modules = live.of(ModuleEntry)
    registered = [t for entry in modules for t in (*entry.value.parameters(), *entry.value.buffers())]
    known = {place_of(tensor) for tensor in (*registered, *live.parameters.by_name.values())}
    inside = {id(module) for entry in modules for module in entry.value.modules()}
    for entry in modules:
        saved = entry.weights()[0]
        known.update(place_of(leaf) for _, leaf in leaves(saved))  # Extra state.
        for path, _, module in submodules(entry.value):
            # The old weight_norm, spectral_norm and pruning recompute an attribute before each forward pass.
            hooks = [hook for hook in forward_pre_hooks(module).values() if from_torch(hook)]
            derived = {getattr(hook, "name", None) or getattr(hook, pruned_name.name, None) for hook in hooks}
            for attribute, value in vars(module).items():
                name = dotted(path, attribute)
                if attribute in _MODULE_INTERNALS or attribute in derived or name in saved:
                    continue
                if _is_bookkeeping(module, attribute):
                    continue
                for item in _held(value):
                    stray_tensor = isinstance(item, Tensor) and item.is_leaf and place_of(item) not in known
                    stray_module = isinstance(item, nn.Module) and id(item) not in inside and item.state_dict()
                    if stray_tensor or stray_module:
                        cure = "register_buffer, a Parameter, or a ModuleList"
                        if hasattr(module, "persistent") and attribute in getattr(module, "_defaults", ()):
                            cure = "the metric's persistent(True)"
                        detail = f"is a plain attribute, which saving, .to() and DataParallel all miss; use {cure}"
                        yield Finding("unregistered-tensor", f"{entry.name}/{name}", detail)
                        break


def _is_bookkeeping(module: nn.Module, attribute: str) -> bool:
    """Private attributes of torch's own layers and wrappers, and torchmetrics' caches."""
    if attribute in ("_defaults", "_computed", "_forward_cache", "_cache") and hasattr(module, "persistent"):
        return True
    return isinstance(module, nn.parallel.DistributedDataParallel) or (
        attribute.startswith("_") and (from_torch(type(module)) or isinstance(module, nn.RNNBase))
    )


def _held(value: Any, depth: int = 0) -> Iterator[Any]:
    items = children(value)
    if items is None:
        yield value
    elif depth < 3:
        for _, item in items:
            yield from _held(item, depth + 1)


def _optimizers(live: Live) -> Iterator[Finding]:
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


def _left_behind(part: Any, parameter: Tensor) -> str | None:
    for key, value in (part.state.get(parameter) or {}).items():
        moment = part.builtin and isinstance(value, Tensor) and expected_shape(key, ()) is not None
        if moment and (value.dtype, value.device) != (parameter.dtype, parameter.device):
            return f"{key} is {value.dtype} on {value.device}, its parameter {parameter.dtype} on {parameter.device}"
    return None


def _detached(live: Live) -> Iterator[Finding]:
    parts = [part for entry in live.of(OptimizerEntry) for part in entry.part.walk()]
    for scheduler in live.of(SchedulerEntry):
        if not any(scheduler.drives(part.groups) for part in parts):
            detail = "drives an optimizer that is not an entry; register that one, or build it on the one that is"
            yield Finding("detached-scheduler", scheduler.name, detail)
    for entry in live.of(OptimizerEntry):
        scheduled = any(has_scheduler(part.optimizer) for part in entry.part.walk())
        if scheduled and not live.of(SchedulerEntry) and not live.of(StatefulEntry):
            yield Finding("unregistered-scheduler", entry.name, "has a scheduler that is not an entry; register it")


def _memory(live: Live, device: torch.device) -> Iterator[Finding]:
    if device.type == "meta":
        return
    weights = [t for entry in live.of(ModuleEntry) for t in (*entry.value.parameters(), *entry.value.buffers())]
    tensors = {id(t): t for t in (*weights, *live.parameters.by_name.values()) if live_shape(t) is not None}

    def is_there(tensor: Tensor) -> bool:
        return tensor.device.type == device.type and device.index in (None, tensor.device.index)

    def size(tensor: Tensor) -> int:
        return local_part(tensor)[0].nbytes if tensor.layout == torch.strided else 0

    needed = sum(size(tensor) for tensor in tensors.values() if not is_there(tensor))
    for entry in live.of(OptimizerEntry):
        for group in entry.part.groups:
            for parameter in (p for p in group["params"] if p.requires_grad and live_shape(p) is not None):
                state = [t for _, t in leaves(entry.part.state.get(parameter, {})) if isinstance(t, Tensor)]
                expected = 2 if "betas" in group else int(bool(group.get("momentum", True)))
                needed += sum(size(t) for t in state if not is_there(t)) if state else expected * size(parameter)
                needed += size(parameter) * (parameter.grad is None or not is_there(parameter))
    free = _free_bytes(device)
    if free is None and device.type in ("cuda", "xpu"):
        yield Finding("device-memory", str(device), f"is not available here; the state needs {needed:,} bytes")
    elif free is not None and needed > free:
        count = getattr(torch, device.type).device_count() if device.type != "cpu" else 0
        others = [torch.device(device.type, index) for index in range(count)]
        roomy = [str(other) for other in others if (_free_bytes(other) or 0) >= needed]
        where = f"there is room on {', '.join(roomy)}" if roomy else "no other device has room"
        detail = f"weights, gradients and optimizer state need {needed:,} bytes more, and {free:,} are free; {where}"
        yield Finding("device-memory", str(device), detail)


def _free_bytes(device: torch.device) -> int | None:
    if device.type == "cpu":
        try:
            with open("/proc/meminfo") as lines:
                return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:"))
        except (OSError, StopIteration):
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None
    backend: Any = getattr(torch, device.type, None)
    if (
        not hasattr(backend, "mem_get_info")
        or not backend.is_available()
        or (device.index or 0) >= backend.device_count()
    ):
        return None
    try:
        free = backend.mem_get_info(device)[0]
    except RuntimeError:  # Too full even for a context.
        return 0
    return int(free + backend.memory_reserved(device) - backend.memory_allocated(device))
