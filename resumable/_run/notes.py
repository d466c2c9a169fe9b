"""What a checkpoint records about its place in a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._engine import Engine
from .._format.tensors import local_part
from .._plan.options import Options


@dataclass(frozen=True)
class Applied:
    """The `rename` and `skip` that a run has been through. Repeated, they would undo what it has learnt since."""

    rename: frozenset[tuple[str, str]] = frozenset()
    skip: frozenset[str] = frozenset()

    @classmethod
    def of(cls, notes: Mapping[str, Any]) -> Applied:
        return cls(frozenset(map(tuple, notes.get("rename", ()))), frozenset(notes.get("skip", ())))

    def as_notes(self) -> dict[str, Any]:
        return {"rename": sorted(map(list, self.rename)), "skip": sorted(self.skip)}

    def including(self, options: Options) -> Applied:
        return Applied(self.rename.union(options.rename.items()), self.skip.union(options.skip))

    def remainder(self, options: Options) -> Options:
        rename = dict(rule for rule in options.rename.items() if rule not in self.rename)
        return replace(options, rename=rename, skip=tuple(glob for glob in options.skip if glob not in self.skip))


def logged_metrics(engine: Engine) -> dict[str, float]:
    """The numbers that were logged for the weights as they are now."""
    current = {
        name: value for name, (step, value) in engine.metrics.latest.items() if step == engine.registry.values["step"]
    }
    return {name: float(value) for name, value in current.items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, complex) and not getattr(value, "ndim", 0)


def weights_are_finite(engine: Engine) -> bool:
    """Buffers may be infinite, as masks and observers' bounds are, but not NaN."""
    entries = engine.registry.entries().values()
    parameters = [tensor for entry in entries for _, tensor in entry.tensors() if not _is_empty(tensor)]
    buffers = [b for entry in entries if entry.kind == "module" for b in entry.value.buffers() if not _is_empty(b)]
    flags: dict[torch.device, list[Tensor]] = {}
    for tensors, fault in (parameters, lambda bounds: ~bounds.isfinite()), (buffers, torch.isnan):
        for bounds in map(_bounds, tensors):
            flags.setdefault(bounds.device, []).append(fault(bounds).any())
    return not any(torch.stack(some).any() for some in flags.values())  # One wait for each device.


def _is_empty(tensor: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return True
    return not (tensor.is_floating_point() or tensor.is_complex()) or not local_part(tensor)[0].numel()


def _bounds(tensor: Tensor) -> Tensor:
    """The least and the greatest value, either of which is NaN if any is. Unlike `isfinite` this needs no memory."""
    values = local_part(tensor)[0]
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return torch.stack(torch.aminmax(values.float() if values.dtype.itemsize == 1 else values))
