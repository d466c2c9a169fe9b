"""Memory for saved optimizer state: on the live parameter's device, in its layout, fused if it is.

A live tensor that fits is filled in place, since a captured CUDA graph goes on using its address.

Padding between the views of a fused buffer is not saved. A parameter in it that has no saved state starts as new slots
do under `resize`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._format.lazy import ComputedTensor, LazyTensor, Transfer, realize
from ..._format.subclasses import as_tensor_record, attributes_of, has_own_class
from ..._format.tensors import DTYPES, axis_order, is_sharded, local_part
from ..._format.tree import identical, leaves
from ..aliases import storage_of
from ..parameters import Slot, live_shape
from .references import Leaf
from .resize import SCALARS, expected_shape, is_scalar, starting_value

_CPU = torch.device("cpu")


class Placement:
    """Finds or allocates tensors, and lists the transfers that will fill them."""

    def __init__(self, off_limits: Iterable[Tensor] = ()) -> None:
        """No tensor is filled in place that shares its storage with one of `off_limits`."""
        self.transfers: list[Transfer] = []
        self._made: dict[LazyTensor, Tensor] = {}
        self._offered: dict[object, Tensor] = {}  # By saved value, the live tensor that is in its place.
        self._off_limits = {_storage(tensor) for tensor in off_limits}
        self._filled: set[tuple[torch.device, int]] = set()  # Two places may hold one tensor now, and two when saved.

    def offer(self, saved: Any, live: Any) -> None:
        """Until the next offer, the tensors of `live` may take the values in the same places of `saved`."""
        present = dict(_tensors_by_path(live)) if live else {}
        places = [(path, value) for path, value in leaves(saved) if path in present] if present else []
        self._offered = {value: present[path] for path, value in places if isinstance(value, LazyTensor)}

    def _take(self, present: Tensor | None, like: Callable[[Tensor], bool]) -> Tensor | None:
        if present is None or not like(present) or _storage(present) in self._off_limits:
            return None
        address = present.device, local_part(present)[0].data_ptr()
        if address in self._filled:
            return None
        self._filled.add(address)
        return present

    def _as_saved(self, value: LazyTensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """In the layout that it had."""
        dtype = _supported(dtype, device)

        def fits(present: Tensor) -> bool:
            return not is_sharded(present) and _form(present) == (value.shape, dtype, device, value.order)

        present = self._take(self._offered.get(value), fits)
        return value.empty(device, dtype) if present is None else present

    def _as_parameter(self, parameter: Tensor, dtype: torch.dtype, present: Tensor | None) -> Tensor:
        """In the parameter's layout, and sharded as it is."""
        dtype = _supported(dtype, parameter.device)

        def fits(present: Tensor) -> bool:
            same_form = _form(present) == (parameter.shape, dtype, parameter.device, axis_order(parameter))
            return same_form and _sharding(present) == _sharding(parameter)

        present = self._take(present, fits)
        return torch.empty_like(parameter.detach(), dtype=dtype) if present is None else present

    def _once(self, value: Any, allocate: Callable[[], Tensor], device: torch.device) -> Any:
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
            device = parameter.device if parameter is not None and not is_scalar(value) else _CPU
            return self._once(value, lambda: self._as_saved(value, self._home(value, device), value.dtype), device)

        return leaf

    def _home(self, value: LazyTensor, default: torch.device) -> torch.device:
        """A scalar stays on the device on which the live optimizer keeps it."""
        return self._offered[value].device if value in self._offered and not value.shape else default

    def beside(self, parameter: Tensor, group: Mapping[str, Any], spec: Mapping[str, Any]) -> Leaf:
        """For one parameter's state. `spec` describes the parameter as it was saved."""
        on_device = group.get("fused") or group.get("capturable")

        def allocate(key: Any, value: LazyTensor) -> Tensor:
            if key in SCALARS and not value.shape:
                host = key in ("step", "mu_product") and not on_device
                dtype = torch.float32 if key == "step" and group.get("fused") else value.dtype
                return self._as_saved(value, self._home(value, _CPU) if host else parameter.device, dtype)
            dtype = state_dtype(key, value, parameter, spec)
            if value.shape == live_shape(parameter):
                # Fused Adam ignores strides, so moments must share the parameter's layout.
                relaid = group.get("fused") or spec.get("order", "unknown") != axis_order(parameter)
                if relaid or is_sharded(parameter):
                    return self._as_parameter(parameter, dtype, self._offered.get(value))
            elif is_sharded(parameter) and len(value.shape) == parameter.dim():
                return _sharded_factor(parameter, value.shape, dtype)
            return self._as_saved(value, parameter.device, dtype)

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
            dtype = state_dtype(key, first, owner, spec)
            fused[key] = flat = self._as_parameter(owner, dtype, self._offered.get(first)).zero_()
            for slot, state in zip(slots, states, strict=True):
                value = state[key] if state else _newcomer(key, slot, [other[key] for other in present], group)
                self.transfers.append((value, slot.view(flat)))
        return fused


def _tensors_by_path(state: Any, start: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    """Those that can be written to, under the paths that they have when saved."""
    for path, value in leaves(state, start):
        if not isinstance(value, Tensor):
            continue
        if has_own_class(value) or (type(value) is Tensor and attributes_of(value)):  # Saved as a record.
            yield from _tensors_by_path(as_tensor_record(value), path)
        elif value.layout == torch.strided and not (value.requires_grad or value.is_inference() or value.is_meta):
            yield path, value


def _form(tensor: Tensor) -> tuple[Any, ...] | None:
    """None if it is expanded, so that its elements share memory."""
    expanded = not tensor.is_contiguous() and 0 in tensor.stride()
    return None if expanded else (tensor.shape, tensor.dtype, tensor.device, axis_order(tensor))


def _sharding(tensor: Any) -> object:
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def _storage(tensor: Tensor) -> object:
    return storage_of(local_part(tensor)[0] if is_sharded(tensor) else tensor)


def _supported(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 and device.type == "mps" else dtype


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
