"""Whether the state would fit on a device."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._format.tensors import local_part
from .._format.tree import leaves
from .._kinds import Live
from .._kinds.module.entry import ModuleEntry
from .._kinds.optimizer.entry import OptimizerEntry
from .._kinds.parameters import live_shape
from .faults import Finding


def lack_of_memory(live: Live, device: torch.device) -> Iterator[Finding]:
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
