"""New memory for saved optimizer state: on the live parameter's device, in its layout, fused if it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._format.lazy import ComputedTensor, LazyTensor, Transfer, realize
from ..._format.tensors import DTYPES, axis_order, is_sharded
from ..._format.tree import identical
from ..parameters import Slot, live_shape
from .references import Leaf
from .resize import SCALARS, expected_shape, is_scalar, starting_value


class Placement:
    """Allocates tensors, and lists the transfers that will fill them."""

    def __init__(self) -> None:
        self.transfers: list[Transfer] = []
        self._made: dict[LazyTensor, Tensor] = {}

    def _once(self, value: Any, allocate: Callable[[], Tensor], device: torch.device | str) -> Any:
        if isinstance(value, Tensor):  # Sparse, as SGD's momentum is under sparse gradients.
            return value.to(device, copy=True)
        if not isinstance(value, LazyTensor):
            return value
        if value not in self._made:
            self._made[value] = allocate()
            self.transfers.append((value, self._made[value]))
        return self._made[value]

    def near(self, parameter: Tensor | None) -> Leaf:
        """For state that is no one parameter's. Scalars stay on the CPU, where they suit any device."""

        def leaf(key: Any, value: Any) -> Any:
            device = parameter.device if parameter is not None and not is_scalar(value) else "cpu"
            return self._once(value, lambda: value.empty(device), device)

        return leaf

    def beside(self, parameter: Tensor, group: Mapping[str, Any], spec: Mapping[str, Any]) -> Leaf:
        """For one parameter's state. `spec` describes the parameter as it was saved."""
        on_device = group.get("fused") or group.get("capturable")

        def allocate(key: Any, value: LazyTensor) -> Tensor:
            if key in SCALARS and not value.shape:
                host = key in ("step", "mu_product") and not on_device
                dtype = torch.float32 if key == "step" and group.get("fused") else value.dtype
                return value.empty("cpu" if host else parameter.device, dtype)
            dtype = state_dtype(key, value, parameter, spec)
            if value.shape == live_shape(parameter):
                # Fused Adam ignores strides, so moments must share the parameter's layout.
                relaid = group.get("fused") or spec.get("order", "unknown") != axis_order(parameter)
                if relaid or is_sharded(parameter):
                    return torch.empty_like(parameter.detach(), dtype=dtype)
            elif is_sharded(parameter) and len(value.shape) == parameter.dim():
                return _sharded_factor(parameter, value.shape, dtype)
            return value.empty(parameter.device, dtype)

        return lambda key, value: self._once(value, lambda: allocate(key, value), parameter.device)

    def fuse(
        self, slots: Sequence[Slot], states: Sequence[Any], group: Mapping[str, Any], spec: Mapping[str, Any]
    ) -> Any:
        """One state for a flat buffer from those of its members, which `why_not_fusable` has passed."""
        owner, leaf = slots[0].owner, self.beside(slots[0].owner, group, spec)
        present = [state for state in states if state]
        fused = {}
        for key, first in present[0].items():
            if not _is_elementwise(key, [state[key] for state in present]):
                fused[key] = leaf(key, first)
                continue
            fused[key] = flat = torch.zeros_like(owner.detach(), dtype=state_dtype(key, first, owner, spec))
            for slot, state in zip(slots, states, strict=True):
                value = state[key] if state else _newcomer(key, slot, [other[key] for other in present], group)
                self.transfers.append((value, slot.view(flat)))
        return fused


def state_dtype(key: Any, value: LazyTensor, parameter: Tensor, spec: Mapping[str, Any]) -> torch.dtype:
    """The saved dtype, unless the value had its parameter's and that has changed."""
    if "dtype" in spec:
        follows = value.dtype == DTYPES.get(spec["dtype"]) and bool(
            value.shape or is_lazy(parameter) or not parameter.dim()
        )
    else:
        follows = bool(spec.get("builtin")) and value.dtype.is_floating_point and expected_shape(key, ()) is not None
    return parameter.dtype if follows else value.dtype


def _sharded_factor(parameter: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """State such as Adafactor's, which is sharded only along the axes that it has in full."""
    from torch.distributed.tensor import Replicate, empty

    placements = [
        p if p.is_shard() and shape[p.dim] == parameter.shape[p.dim] else Replicate() for p in parameter.placements
    ]
    return empty(*shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)


def _is_elementwise(key: Any, values: Sequence[Any]) -> bool:
    return not all(map(is_scalar, values)) or (expected_shape(key, ()) is not None and values[0] is not None)


def _newcomer(key: str, slot: Slot, others: Sequence[LazyTensor], group: Mapping[str, Any]) -> LazyTensor:
    """A member without state shares the buffer's step count, so it starts as a resized weight's new slots do."""

    def compute() -> Tensor:
        if key == "ax":
            return slot.tensor.detach()
        kept = torch.cat([other.read().reshape(-1) for other in others])
        return torch.empty(slot.tensor.shape, dtype=kept.dtype, device="cpu").fill_(starting_value(key, kept, group))

    return ComputedTensor(slot.tensor.shape, others[0].dtype, compute)


def why_not_fusable(slots: Sequence[Slot], states: Sequence[Any]) -> str | None:
    present = [(slot, state) for slot, state in zip(slots, states, strict=True) if state]
    if any(not isinstance(state, dict) or state.keys() != present[0][1].keys() for _, state in present):
        return "they were saved with different kinds of state"
    for key in present[0][1] if present else ():
        values = [state[key] for _, state in present]
        if not _is_elementwise(key, values):
            first, *others = realize(values)
            if not all(identical(first, other) for other in others):
                return f"they were saved with different values of {key}"
        elif any(not isinstance(s[key], LazyTensor) or s[key].shape != slot.tensor.shape for slot, s in present):
            return f"their {key} does not go element by element"
        elif len(present) < len(slots) and expected_shape(key, ()) is None:
            return f"some have no saved state, and how {key} starts is unknown"
    return None
