"""A rank's *share* is what it writes.

The ranks compare what they hold, rank 0 assigns the shares, and all commit one file or one generation of a folder.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from xxhash import xxh3_64_digest

from .._errors import UnsupportedError
from .._format import folder
from .._format.codec import tensor_keys
from .._format.native import Encoded
from .._format.tensorfile import digests, write_tensors
from .._storage import LocalPath, Location, OpenFile
from .group import Group
from .parts import Assignment, Holdings, Part, held_by_several

Node = dict[str, Any]  # One entry in a manifest.


@dataclass
class Share:
    state: Encoded | None  # On rank 0 only: the manifest, and the tensors that go with it.
    shard: dict[str, Any] | None = None  # What goes into this rank's own file, if the checkpoint is a folder.
    sharded: dict[str, Any] = field(default_factory=dict)  # On rank 0: where the parts in those files belong.


@dataclass
class _Differences:
    """How a rank's entries differ from rank 0's."""

    nodes: dict[str, Node | None]  # None for an entry that it lacks.
    partial_states: dict[str, list[Any]]  # Of optimizers that keep on each rank the state of some parameters.
    digests: dict[str, bytes]  # Of the tensors that another rank holds too.


def divide(encoded: Encoded, parts: dict[str, Part] | None, group: Group, *, keep_one_file: bool) -> Share:
    """`parts` is what `keep_local_parts` gave. `keep_one_file` holds unless the state is sharded."""
    if group.size == 1 and parts is None:
        return Share(encoded)
    nodes, tensors = encoded.manifest["entries"], encoded.tensors
    partial_states = {name: node.pop("state") for name, node in nodes.items() if node.pop("partial", False)}
    node_digests = {name: xxh3_64_digest(json.dumps(node).encode()) for name, node in nodes.items()}
    held = Holdings({key: Part.all_of(tensor) for key, tensor in tensors.items() if key not in (parts or ())}, parts)
    holdings = group.gather(held, patient=True)
    to_compare, first_digests = group.on_first_rank(lambda: (held_by_several(holdings), node_digests))

    def compare() -> _Differences:
        differing = [name for name in first_digests | node_digests if first_digests.get(name) != node_digests.get(name)]
        compared = {key: tensors[key] for key, piece in held.pieces().items() if piece in to_compare}
        return _Differences({name: nodes.get(name) for name in differing}, partial_states, digests(compared))

    differences = group.gather(group.agree(compare))

    def assign() -> Assignment:
        must_be_file = keep_one_file and all(other.sharded is None for other in holdings)
        own_files = False if must_be_file else (_holds_other_layers(differences, holdings) or None)
        assignment = Assignment(holdings, [other.digests for other in differences], own_files=own_files)
        _add_other_ranks(encoded.manifest, differences, assignment)
        return assignment

    assignment = group.agree(lambda: assign() if group.rank == 0 else None)
    task, is_folder = group.scatter([(task, assignment.is_folder) for task in assignment.tasks] if assignment else [])
    shard = {name: tensors[key] for name, key in task.for_own_file.items()} if is_folder else None
    for_state = {name: tensors[key] for name, key in task.for_state_file.items()}
    packed = group.agree(lambda: {name: _packed(tensor) for name, tensor in for_state.items() if group.rank > 0})
    for received in group.gather(packed, patient=True):
        for_state |= {name: data.view(dtype).reshape(shape) for name, (data, dtype, shape) in received.items()}
    return Share(replace(encoded, tensors=for_state), shard, assignment.sharded) if assignment else Share(None, shard)


def _holds_other_layers(differences: Sequence[_Differences], holdings: Sequence[Holdings]) -> bool:
    """Whether some rank has weights that rank 0 lacks, as the stages of a pipeline do."""
    modules = (node for other in differences for node in other.nodes.values() if node and node["kind"] == "module")
    first = {*holdings[0].whole, *(holdings[0].sharded or ())}
    return any(key not in first for node in modules for key in tensor_keys(node["weights"]))


def _add_other_ranks(manifest: dict[str, Any], differences: Sequence[_Differences], assignment: Assignment) -> None:
    nodes = manifest["entries"]
    own_keys = {key for stored_as in assignment.stored_as for key in stored_as}
    per_rank = {name for name, node in nodes.items() if not own_keys.isdisjoint(tensor_keys(node))}
    manifest["per_rank"] = sorted(per_rank.union(*(other.nodes for other in differences)))
    manifest["ranks"] = {
        str(rank): {"entries": differences[rank].nodes, "tensors": assignment.stored_as[rank]}
        for rank in range(1, len(differences))
    }
    for name in {name for other in differences for name in other.partial_states}:  # Any rank may need any of it.
        merged = ["dict", *(item for other in differences for item in other.partial_states.get(name, [])[1:])]
        for node in nodes.get(name), *(other.nodes.get(name) for other in differences):
            if node is not None:
                node["state"] = merged


def _packed(tensor: Any) -> tuple[torch.Tensor, torch.dtype, torch.Size]:
    """Pickling a view would send all of its storage, and not every dtype can be pickled."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8), tensor.dtype, tensor.shape


def must_stay_one_file(location: Location) -> bool:
    """Few filesystems can put a folder in a file's place safely, so that is tried only for state that is sharded."""
    return isinstance(location, OpenFile) or (location.exists() and not location.is_dir())


def write_share(share: Share, location: Location, group: Group, *, durable: bool) -> None:
    """Called on every rank. Either all return and the checkpoint is committed, or all raise."""
    # A path that has become a folder stays one, since only its pointer can be replaced atomically.
    if share.shard is None and not group.on_first_rank(lambda: folder.is_sharded_folder(location)):
        group.on_first_rank(lambda: share.state and share.state.write(location, durable=durable))
    elif group.on_first_rank(lambda: location.exists() and not location.is_dir()):
        _replace_file(share, location, group, durable)
    else:
        _write_generation(share, location, group, durable)
        if group.rank == 0 and isinstance(location, LocalPath):
            with suppress(OSError):
                _beside(location).remove()  # A kill just after the exchange leaves the old file there.


def _write_generation(share: Share, location: Location, group: Group, durable: bool) -> None:
    name = group.on_first_rank(lambda: folder.begin(location, durable=durable))
    generation = location.child(name)

    def write_shard() -> str | None:
        if share.shard is None:
            return None
        return write_tensors(generation.child(folder.shard_name(group.rank)), share.shard, {}, durable=durable)

    try:
        written = [digest for digest in group.gather(group.agree(write_shard)) if digest is not None]

        def write_state() -> str:
            assert share.state is not None
            share.state.manifest |= {"sharded": share.sharded, "shard_digests": written}
            return share.state.write(generation.child(folder.STATE), durable=durable)

        digest = group.on_first_rank(write_state)
    except (OSError, UnsupportedError):
        if group.rank == 0:  # All ranks have stopped writing, and a full disk needs the room back.
            with suppress(OSError):
                generation.remove()
        raise
    group.on_first_rank(lambda: folder.commit(location, name, digest, len(written), durable=durable))


def _replace_file(share: Share, location: Location, group: Group, durable: bool) -> None:
    """A run that has outgrown one file: the folder is made beside it, and the two trade places in one step."""
    refusal = UnsupportedError(
        f"A sharded checkpoint is a folder, and {location} is a file that cannot be replaced by one safely. Save to a "
        "new path. Nothing was replaced."
    )
    if not isinstance(location, LocalPath):
        raise refusal
    real, beside = LocalPath(location.identity), _beside(location)
    group.on_first_rank(beside.remove)
    _write_generation(share, beside, group, durable)

    def swap() -> None:
        try:
            if not real.exchange(beside, durable=durable):
                raise refusal
        finally:
            beside.remove()

    group.on_first_rank(swap)


def _beside(location: LocalPath) -> LocalPath:
    real = LocalPath(location.identity)
    return real.parent.child(f".{real.name}.resumable-folder")
