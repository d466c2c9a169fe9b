"""An optimizer and the optimizers that it wraps, each seen as groups and state."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat.optimizers import stepped_under_scheduler
from ..._errors import UnsupportedError
from ..._format.tree import children, type_name
from ..base import from_torch, is_named, is_stateful


def is_optimizer(value: Any) -> bool:
    return isinstance(value, torch.optim.Optimizer) or (
        is_stateful(value) and isinstance(getattr(value, "param_groups", None), list) and hasattr(value, "step")
    )


def is_zero(optimizer: object) -> bool:
    """ZeroRedundancyOptimizer shows all groups, and keeps the state of this rank's share in `.optim`."""
    return is_named(optimizer, "ZeroRedundancyOptimizer")


def is_code(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, (type, partial))


def counts_steps(holder: object) -> bool:
    """Whether a group, or a parameter's state, has a step count above zero."""
    count = holder.get("step") if isinstance(holder, dict) else None
    return (
        bool(count.is_meta or count.any())
        if isinstance(count, Tensor)
        else isinstance(count, (int, float)) and count > 0
    )


@dataclass
class Part:
    optimizer: Any
    stepper: Any  # The optimizer whose arithmetic and state this is. Under ZeRO it has only some parameters.

    @classmethod
    def of(cls, optimizer: Any) -> Part:
        # These add no state, and come and go between runs.
        while is_named(optimizer, "AcceleratedOptimizer") or is_named(optimizer, "_FabricOptimizer"):
            optimizer = optimizer.optimizer
        if is_zero(optimizer) and not hasattr(optimizer, "optim"):
            raise UnsupportedError("ZeroRedundancyOptimizer with overlap_with_ddp=True cannot be saved. Turn that off.")
        return cls(optimizer, optimizer.optim if is_zero(optimizer) else optimizer)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def state(self) -> dict[Any, Any]:
        return getattr(self.stepper, "state", {})

    @property
    def defaults(self) -> dict[str, Any]:
        return getattr(self.stepper, "defaults", None) or {}

    @property
    def builtin(self) -> bool:
        return from_torch(type(self.stepper))

    @property
    def partial(self) -> bool:
        return self.stepper is not self.optimizer

    @property
    def type(self) -> str:
        return type_name(type(self.stepper))

    def parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.groups for parameter in group["params"])

    def inner(self) -> dict[str, Part]:
        """The optimizers among its attributes that train its own parameters."""
        if self.partial or self.builtin:
            return {}
        mine = {id(parameter) for parameter in self.parameters()}
        found = {}
        for attribute, value in vars(self.optimizer).items():
            nested = children(value) if attribute not in ("state", "param_groups") else ()
            for key, item in [(None, value)] if nested is None else nested:
                if item is not self.optimizer and is_optimizer(item) and not isinstance(key, Tensor):
                    part = Part.of(item)
                    if all(id(parameter) in mine for parameter in part.parameters()):
                        found[attribute if key is None else f"{attribute}.{key}"] = part
        return found

    def walk(self) -> Iterator[Part]:
        yield self
        for part in self.inner().values():
            yield from part.walk()

    def has_stepped(self) -> bool:
        holders = [*self.groups, *(state for state in self.state.values() if isinstance(state, dict) and state)]
        if any("step" in holder for holder in holders):
            return any(map(counts_steps, holders))
        if stepped_under_scheduler(self.optimizer) or len(holders) > len(self.groups):
            return True
        return any(parameter.is_leaf and parameter.grad is not None for parameter in self.parameters())
