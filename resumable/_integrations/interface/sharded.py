"""State that is sharded across ranks, beside a trainer's own `torch.distributed.checkpoint` folder or gathered file.

The trainer may have copied, renamed or gathered the tensors that it stores, so ours are matched to them by content.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._distributed.group import Group
from ..._foreign.readers.distributed import read_verified
from ..._format.lazy import LazyTensor, as_lazy, fill
from ..._format.tensorfile import digests
from ..._format.tensors import is_sharded, local_part
from ..._format.tree import leaves
from ..._storage import locate

Path = tuple[Any, ...]  # An entry's name, and the keys that lead to a tensor in its state dict.


def links_to_shards(tensors: Mapping[str, Any], stock: Mapping[str, Any], group: Group) -> dict[str, Path]:
    """By key, where the trainer's sharded state dicts hold the same tensor. Called on every rank."""
    theirs = dict(leaves(stock))
    by_rank = group.gather(group.agree(lambda: (_contents(tensors), _contents(theirs))))

    def match() -> dict[str, Path]:
        ours = {key: tuple(found.get(key) for found, _ in by_rank) for key in by_rank[0][0]}
        stored = {path: tuple(found.get(path) for _, found in by_rank) for path in by_rank[0][1]}
        # Of a tensor that is not sharded the folder keeps one rank's copy, and does not say whose.
        return _match({key: each for key, each in ours.items() if is_sharded(tensors[key]) or _alike(each)}, stored)

    return group.on_first_rank(match)


def links_to_gathered(
    shards: Mapping[str, Any], stock: Mapping[str, Any], group: Group
) -> tuple[dict[str, Path], dict[str, Tensor]]:
    """The same for state dicts that rank 0 has gathered. It also gets, whole, the tensors that these lack."""
    unused = _by_content(_contents(dict(leaves(stock))))
    links, others = {}, {}
    for key, tensor in shards.items():
        whole = tensor.detach().full_tensor()
        if group.rank > 0:
            continue
        if paths := unused[_entry(key), _contents({key: whole}).get(key)]:
            links[key] = paths.popleft()
        else:
            others[key] = whole.cpu()
    return links, others


def _alike(contents: tuple[object, ...]) -> bool:
    return len(set(contents)) == 1


def _entry(key: str) -> str:
    return key.partition("/")[0]


def _match(ours: Mapping[str, object], stored: Mapping[Path, object]) -> dict[str, Path]:
    """Equal tensors are paired in order. Each is used once, or a load would take two of them for tied."""
    unused = _by_content(stored)
    return {key: paths.popleft() for key, content in ours.items() if (paths := unused[_entry(key), content])}


def _by_content(stored: Mapping[Path, object]) -> dict[tuple[str, object], deque[Path]]:
    found: dict[tuple[str, object], deque[Path]] = defaultdict(deque)
    for path, content in stored.items():
        found[path[0], content].append(path)
    return found


def _contents(values: Mapping[Any, Any]) -> dict[Any, object]:
    """For each dense tensor, what is equal if this rank holds the same part of an equal tensor."""
    parts = {key: local_part(value) for key, value in values.items() if isinstance(value, Tensor)}
    dense = {key: part for key, (part, _) in parts.items() if type(part) is Tensor and part.layout == torch.strided}
    hashes = digests({str(index): part for index, part in enumerate(dense.values())}).values()
    return {key: (tuple(values[key].shape), parts[key][1], digest) for key, digest in zip(dense, hashes, strict=True)}


def open_shards(folder: Any, resources: ExitStack, group: Group) -> dict[str, Any]:
    """The nested data of a `torch.distributed.checkpoint` folder, checked. Called on every rank.

    Its tensors are read when they are loaded, each rank its own part, so `resources` must stay open until then.
    """
    return group.agree(lambda: read_verified(locate(folder), resources, slice(group.rank, None, group.size)))


def load_weights(live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Write saved weights, read yet or not, into the tensors of a state dict with the same keys and shapes."""
    pairs = ((weight, live[name]) for name, weight in as_lazy(dict(saved)).items())
    fill([(weight, target) for weight, target in pairs if isinstance(weight, LazyTensor)])
