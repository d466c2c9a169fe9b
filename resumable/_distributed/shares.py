"""What each rank writes.

Rank 0 writes all that is replicated, and whatever differs on other ranks, which they send to it. Sharded tensors
stay where they are: `torch.distributed.checkpoint`'s planner gives each part to one rank that holds it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from xxhash import xxh3_64_digest

from .._errors import UnsupportedError
from .._format.codec import tensor_keys
from .._format.native import Encoded
from .._format.shards import chunk_key
from .._format.tensorfile import digests
from .._format.tensors import dtype_name, is_sharded, local_part
from .group import Group


@dataclass
class Share:
    state: Encoded | None  # On rank 0 only.
    shard: dict[str, Any] | None = None  # This rank's parts of tensors, if any rank has sharded state.
    layout: dict[str, Any] = field(default_factory=dict)  # Where the parts of each sharded tensor are.


def sharded_keys(encoded: Encoded) -> set[str] | None:
    """The tensors that no one rank holds for all, or None if the state is not sharded."""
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


def divide(encoded: Encoded, group: Group) -> Share:
    keys = sharded_keys(encoded)
    if group.process_group is None:
        if keys is not None:
            raise needs_group("save(path)")
        return Share(encoded)
    sharded = {key: encoded.tensors.pop(key) for key in list(encoded.tensors) if key in (keys or ())}
    share = Share(_merge_ranks(encoded, group))
    if any(group.all_gather(keys is not None)):
        share.shard, share.layout = _plan_shards(sharded, group)
    return share


def _merge_ranks(encoded: Encoded, group: Group) -> Encoded | None:
    entries, tensors = encoded.manifest["entries"], encoded.tensors
    partial = {name: node.pop("state") for name, node in entries.items() if node.pop("partial", False)}

    def summarize() -> tuple[dict[str, bytes], dict[str, bytes]]:
        nodes = {name: xxh3_64_digest(json.dumps(node).encode()) for name, node in entries.items()}
        return nodes, digests(tensors) if group.size > 1 else {}

    my_nodes, my_tensors = summary = group.agree(summarize)
    nodes, first_tensors = group.broadcast(summary)

    def differences() -> dict[str, Any]:
        differing = {key for key, digest in my_tensors.items() if first_tensors.get(key) != digest}
        return {
            "entries": {
                name: entries.get(name) for name in {**nodes, **my_nodes} if nodes.get(name) != my_nodes.get(name)
            },
            "touched": [
                name for name, node in entries.items() if differing and differing.intersection(tensor_keys(node))
            ],
            "tensors": {key: _as_bytes(tensors[key]) for key in sorted(differing)},
            "partial": partial,
        }

    parts = group.gather(group.agree(differences))
    if not parts:
        return None
    per_rank: set[str] = set()
    ranks = encoded.manifest["ranks"] = {}
    for rank, part in enumerate(parts[1:], 1):
        per_rank.update(part["entries"], part["touched"])
        ranks[str(rank)] = {
            "entries": part["entries"],
            "tensors": {key: f"rank{rank}/{key}" for key in part["tensors"]},
        }
        for key, (data, dtype, shape) in part["tensors"].items():
            tensors[f"rank{rank}/{key}"] = data.view(dtype).reshape(shape)
    for name in partial:  # Each rank has the state of some parameters, and any rank may need that of any.
        merged = ["dict", *(item for part in parts for item in part["partial"].get(name, [])[1:])]
        for node in (entries[name], *(rank["entries"].get(name) for rank in ranks.values())):
            if node is not None:
                node["state"] = merged
    encoded.manifest["per_rank"] = sorted(per_rank)
    return encoded


def _as_bytes(tensor: Any) -> tuple[torch.Tensor, torch.dtype, torch.Size]:
    """Pickling a view would send all of its storage, and not every dtype can be pickled."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8), tensor.dtype, tensor.shape


def _plan_shards(tensors: Mapping[str, Any], group: Group) -> tuple[dict[str, Any], dict[str, Any]]:
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)

    def local_plan() -> Any:
        for key, tensor in tensors.items():
            if is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements):
                raise UnsupportedError(
                    f"Cannot store {key}: it is a partial sum that has not been reduced yet. Save after the "
                    "optimizer's step, or redistribute it first. Nothing was written."
                )
        planner.set_up_planner(
            {key: tensor.detach() for key, tensor in tensors.items()}, is_coordinator=group.rank == 0
        )
        return planner.create_local_plan()

    plans = group.all_gather(group.agree(local_plan))
    _require_equal_copies(tensors, plans, group)
    try:
        plans, _ = planner.create_global_plan(plans)
    except (ValueError, AssertionError) as error:
        raise UnsupportedError(
            f"The ranks' shards do not make up whole tensors ({error}). process_group must hold every rank of the "
            "device mesh. Nothing was written."
        ) from error
    layout: dict[str, Any] = {}
    shard = {}
    for rank, plan in enumerate(plans):
        for item in plan.items:
            data: Any = item.tensor_data
            whole = {"shape": list(data.size), "dtype": dtype_name(data.properties.dtype), "chunks": []}
            chunks = layout.setdefault(item.index.fqn, whole)["chunks"]
            if data.chunk.sizes.numel():
                chunks.append([rank, list(data.chunk.offsets), list(data.chunk.sizes)])
                if rank == group.rank:
                    shard[chunk_key(item.index.fqn, data.chunk.offsets)] = planner.resolve_data(item)
    return shard, layout


def _require_equal_copies(tensors: Mapping[str, Any], plans: list[Any], group: Group) -> None:
    """A part that several ranks hold is written once, so theirs had better be the same."""
    holders: dict[Any, list[int]] = {}
    for rank, plan in enumerate(plans):
        for item in plan.items:
            if item.tensor_data.chunk.sizes.numel():
                holders.setdefault(item.index, []).append(rank)
    copied = {index: ranks for index, ranks in holders.items() if len(ranks) > 1}
    if not copied:
        return
    mine = {index.fqn: local_part(tensors[index.fqn])[0] for index, ranks in copied.items() if group.rank in ranks}
    found = group.all_gather(group.agree(lambda: digests(mine)))
    for index, ranks in copied.items():
        if len({found[rank][index.fqn] for rank in ranks}) > 1:
            raise UnsupportedError(
                f"Cannot store {index.fqn}: ranks {ranks} hold the same part of it, with different values. If they "
                "hold different layers, give each its own entry name. Nothing was written."
            )
