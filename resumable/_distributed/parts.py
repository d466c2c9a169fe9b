"""Which parts of which tensors each rank holds, and rank 0's decision of who writes them.

What several ranks hold alike is written once. A tensor that a rank holds with other values than rank 0, or that rank 0
lacks, is stored under `rank<n>/<key>`.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._errors import UnsupportedError
from .._format.codec import tensor_keys
from .._format.lazy import chunk_key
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


MOST_SENT = 16 << 20  # Up to this many bytes of the other ranks' own tensors go to rank 0, to keep to one file.


@dataclass
class Holdings:
    """One rank's tensors, by key."""

    whole: dict[str, Part]
    sharded: dict[str, Part] | None  # None if its state is not sharded.

    def pieces(self) -> dict[str, object]:
        """For each key, what is equal on two ranks if they hold the same tensor, or the same part of it."""
        parts = {key: (key, part.offsets) for key, part in (self.sharded or {}).items() if math.prod(part.sizes)}
        return {**{key: key for key in self.whole}, **parts}


def held_by_several(holdings: Sequence[Holdings]) -> set[object]:
    """The pieces that have to be compared."""
    counts = Counter(piece for held in holdings for piece in held.pieces().values())
    return {piece for piece, count in counts.items() if count > 1}


@dataclass
class Task:
    """What one rank does with its tensors. Each dict goes from the name in a file to the rank's own key."""

    for_state_file: dict[str, str] = field(default_factory=dict)
    for_own_file: dict[str, str] = field(default_factory=dict)


class Assignment:
    def __init__(self, holdings: Sequence[Holdings], digests: Sequence[dict[str, bytes]], *, own_files: bool | None):
        """`own_files` says whether ranks write their own whole tensors. None leaves it to how large those are."""
        self.tasks = [Task() for _ in holdings]
        self.stored_as: list[dict[str, str]] = [{} for _ in holdings]  # For each rank, by key, unless as rank 0's.
        self.sharded: dict[str, Any] = {}  # The manifest's field of that name.
        self._bytes_to_write = [0] * len(holdings)
        versions: dict[tuple[str, bytes | None], list[int]] = defaultdict(list)
        for rank, held in enumerate(holdings):
            for key in held.whole:
                versions[key, digests[rank].get(key)].append(rank)
        if own_files is None:
            others = (holdings[ranks[0]].whole[key] for (key, _), ranks in versions.items() if ranks[0] > 0)
            own_files = sum(map(_nbytes, others)) > MOST_SENT
        self.is_folder = own_files or any(held.sharded is not None for held in holdings)
        for (key, _), ranks in versions.items():
            name = f"rank{ranks[0]}/{key}" if ranks[0] else key
            for rank in ranks if ranks[0] else ():
                self.stored_as[rank][key] = name
            if own_files and len(ranks) < len(holdings):
                self._assign(name, key, holdings[ranks[0]].whole[key], ranks)
            else:
                self.tasks[ranks[0]].for_state_file[name] = key
        self._assign_shards(holdings, digests)

    def _assign_shards(self, holdings: Sequence[Holdings], digests: Sequence[dict[str, bytes]]) -> None:
        holders: dict[str, dict[Part, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, held in enumerate(holdings):
            for key, part in (held.sharded or {}).items():
                holders[key][part].append(rank)
        for key, parts in holders.items():
            for part, ranks in parts.items():
                if len({digests[rank].get(key) for rank in ranks}) > 1:
                    raise UnsupportedError(
                        f"Cannot store {key}: ranks {ranks} hold the same part of it, with different values. If they "
                        "hold different layers, give each layer its own name. Nothing was written."
                    )
                self._assign(key, key, part, ranks)
            (shape, _), *other_forms = {(part.whole_shape, part.dtype) for part in parts}
            covered = sum(math.prod(part.sizes) for part in parts)
            if other_forms or covered != math.prod(shape) or key in holdings[0].whole:
                raise UnsupportedError(
                    f"The ranks' shards do not make up whole tensors ({key}). process_group must hold every rank of "
                    "the device mesh. Nothing was written."
                )

    def _assign(self, name: str, key: str, part: Part, ranks: list[int]) -> None:
        """Give a part to whichever of its holders has least to write."""
        whole = self.sharded.setdefault(name, {"shape": list(part.whole_shape), "dtype": part.dtype, "chunks": []})
        if math.prod(part.sizes):
            writer = min(ranks, key=self._bytes_to_write.__getitem__)
            self._bytes_to_write[writer] += _nbytes(part)
            self.tasks[writer].for_own_file[chunk_key(name, part.offsets)] = key
            whole["chunks"].append([writer, list(part.offsets), list(part.sizes)])


def _nbytes(part: Part) -> int:
    return math.prod(part.sizes) * getattr(torch, part.dtype).itemsize
