"""Tensors that no one rank holds for all: DTensors, and the state of ZeRO."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._errors import UnsupportedError
from .._format.codec import tensor_keys
from .._format.native import Encoded
from .._format.tensors import dtype_name, is_sharded, local_part


class Part(NamedTuple):
    """Where in the whole tensor the values that a rank holds lie."""

    whole_shape: tuple[int, ...]
    dtype: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def all_of(cls, tensor: Any) -> Part:
        shape = tuple(tensor.shape)
        return cls(shape, dtype_name(tensor.dtype), (0,) * len(shape), shape)


def sharded_keys(encoded: Encoded) -> set[str] | None:
    """The keys of such tensors, or None if the state is not sharded."""
    keys = {key for key, tensor in encoded.tensors.items() if is_sharded(tensor)}
    partial = {name: node for name, node in encoded.manifest["entries"].items() if node.get("partial")}
    for name, node in partial.items():
        keys.update(key for key in tensor_keys(node["state"]) if key.startswith(f"{name}/"))
    return keys if keys or partial else None


def needs_group(action: str) -> UnsupportedError:
    return UnsupportedError(
        "This state is sharded across ranks. Build it with process_group=torch.distributed.group.WORLD, and call "
        f"{action} on every rank. Nothing was changed."
    )


def keep_local_parts(encoded: Encoded) -> dict[str, Part] | None:
    """Replace each sharded tensor by what this rank holds of it, and say where that lies. None if not sharded."""
    keys = sharded_keys(encoded)
    if keys is None:
        return None
    parts, known = {}, dict[object, Part]()
    for key in [key for key in encoded.tensors if key in keys]:
        tensor: Any = encoded.tensors[key]
        if not is_sharded(tensor):
            parts[key] = Part.all_of(tensor)
            continue
        sharding = (tensor.shape, tensor.dtype, id(tensor.device_mesh), tensor.placements)
        if sharding not in known:  # Torch is slow to work it out, and training waits.
            known[sharding] = _part_held(key, tensor)
        with torch.no_grad():
            parts[key], encoded.tensors[key] = known[sharding], tensor.to_local()
    return parts


def _part_held(key: str, tensor: Any) -> Part:
    if any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedError(
            f"Cannot store {key}: it is a partial sum that has not been reduced yet. Save after the "
            "optimizer's step, or redistribute it first. Nothing was written."
        )
    local, offsets = local_part(tensor)
    return Part.all_of(tensor)._replace(offsets=offsets, sizes=tuple(local.shape))
