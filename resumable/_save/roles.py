"""Which of the tensors about to be written are trained: for copying them late, and for judging them finite."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._format.codec import tensor_keys
from .._format.native import Encoded
from .._format.snapshot import SavedOptimizer, Snapshot
from .._kinds import Entry


def changed_only_by_steps(entries: Mapping[str, Entry], snapshot: Snapshot, encoded: Encoded) -> dict[str, Tensor]:
    """The parameters and the state of optimizers whose step can be made to wait, by key."""
    by_name = {name: tensor for entry in entries.values() for name, tensor in entry.tensors()}
    parameters: set[int] = set()
    keys: set[str] = set()
    for name, saved in snapshot.entries.items():
        if isinstance(saved, SavedOptimizer) and (
            saved.inner or isinstance(entries[name].value, torch.optim.Optimizer)
        ):
            parameters.update(id(by_name[parameter]) for parameter in saved.parameters)
            node = encoded.manifest["entries"][name]
            keys.update(tensor_keys(node["state"]), tensor_keys(node["inner"]))
    parameters -= {id(weight) for entry in entries.values() for weight in _renormalised_in_forward(entry.value)}
    trained = set(map(id, by_name.values()))
    return {
        key: tensor
        for key, tensor in encoded.tensors.items()
        if isinstance(tensor, Tensor) and not tensor.is_inference() and not tensor.is_conj() and not tensor.is_neg()
        if (id(tensor) in parameters if id(tensor) in trained else key in keys)
    }


def _renormalised_in_forward(value: object) -> Iterator[Tensor]:
    for module in value.modules() if isinstance(value, nn.Module) else ():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
            yield from module.parameters()


def weight_keys(entries: Mapping[str, Entry], encoded: Encoded) -> dict[str, bool]:
    """The keys of parameters and buffers, each with whether it is trained."""
    by_name = {name: tensor for entry in entries.values() for name, tensor in entry.tensors()}
    trained, found = set(map(id, by_name.values())), dict[str, bool]()
    for name, node in encoded.manifest["entries"].items():
        if name in by_name:  # A loose parameter.
            found |= dict.fromkeys(tensor_keys(node["value"]), True)
        elif node["kind"] == "module":
            keys = (key for key in tensor_keys(node["weights"]) if "_extra_state" not in key)
            found |= {key: id(encoded.tensors[key]) in trained for key in keys}
    return found


def are_finite(tensors: Mapping[str, Any], weights: Mapping[str, bool]) -> bool:
    """Buffers may be infinite, as masks and observers' bounds are, but not NaN."""
    faults: dict[torch.device, list[Tensor]] = {}
    for key, is_trained in weights.items():
        tensor = tensors[key]
        if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex()):
            bounds = _bounds(tensor.detach())
            faults.setdefault(bounds.device, []).append((~bounds.isfinite() if is_trained else bounds.isnan()).any())
    return not any(torch.stack(some).any() for some in faults.values())  # One wait for each device.


def _bounds(values: Tensor) -> Tensor:
    """The least and the greatest value, either of which is NaN if any is. Unlike `isfinite` this needs no memory."""
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return torch.stack(torch.aminmax(values.float() if values.dtype.itemsize == 1 else values))
