"""Whether the weights that a save writes are finite. A run notes that, so that a resume can pass over a divergence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat.modules import is_module
from .._distributed.group import Group
from .._format.codec import tensor_keys
from .._format.native import Encoded
from .._kinds import Live


def notes_on_weights(tensors: Mapping[str, Any], weights: Mapping[str, bool], group: Group) -> dict[str, bool]:
    """For all ranks together. `weights` is what `weight_keys` gave."""
    faults = group.all_gather(group.agree(lambda: _find_faults(tensors, weights)))
    return {"finite": not any(ruined for ruined, _ in faults), "nan_buffers": any(nan for _, nan in faults)}


def weight_keys(live: Live, encoded: Encoded) -> dict[str, bool]:
    """The keys of parameters and buffers, each with whether the model is ruined unless it is finite."""
    by_name = live.parameters.by_name
    statistics = (buffer for entry in live.entries.values() for buffer in _running_statistics(entry.value))
    vital, found = set(map(id, [*by_name.values(), *statistics])), dict[str, bool]()
    for name, node in encoded.manifest["entries"].items():
        if name in by_name:  # A loose parameter.
            found |= dict.fromkeys(tensor_keys(node["value"]), True)
        elif node["kind"] == "module":
            keys = (key for key in tensor_keys(node["weights"]) if "_extra_state" not in key)
            found |= {key: id(encoded.tensors[key]) in vital for key in keys}
    return found


def _running_statistics(value: object) -> Iterator[Tensor]:
    for module in value.modules() if is_module(value) else ():
        if vars(module).get("track_running_stats"):  # torch's norm layers, which evaluate with these buffers.
            yield from (buffer for name, buffer in module.named_buffers() if name in ("running_mean", "running_var"))


def _find_faults(tensors: Mapping[str, Any], weights: Mapping[str, bool]) -> tuple[bool, bool]:
    """Whether a vital tensor is not finite, and whether another holds a NaN. Masks and bounds may be infinite."""
    faults: dict[tuple[bool, torch.device], list[Tensor]] = {}
    for key, is_vital in weights.items():
        tensor = tensors[key]
        if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
            bounds = _bounds(tensor.detach())
            fault = ~bounds.isfinite() if is_vital else bounds.isnan()
            faults.setdefault((is_vital, bounds.device), []).append(fault.any())
    found = {is_vital for (is_vital, _), some in faults.items() if torch.stack(some).any()}  # One wait for each.
    return True in found, False in found


def _bounds(values: Tensor) -> Tensor:
    """The least and the greatest value, either of which is NaN if any is. Unlike `isfinite` this needs no memory."""
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return torch.stack(torch.aminmax(values.float() if values.dtype.itemsize == 1 else values))
