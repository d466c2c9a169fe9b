"""A state beside a trainer's own checkpoint. It refers to the tensors that are there, and does not repeat them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._format import native
from ..._format.lazy import as_lazy
from ..._format.snapshot import Saved, SavedValue, Snapshot
from ..._format.tree import leaves
from ..._opening import open_snapshot
from ..._storage import locate

OTHER_SHARDS = "other shards"  # Where, among the trainer's state dicts, a load finds the shards that those lack.


@dataclass(frozen=True)
class Captured:
    """What `PluginState.capture` gives."""

    encoded: native.Encoded
    links: dict[str, tuple[Any, ...]] | None = None  # Of sharded state: where the tensors are that `encoded` lacks.

    def beside(self, stock: Mapping[str, Any]) -> dict[str, Any]:
        """As plain data, to be stored with the trainer's own state dicts, which `stock` holds by entry."""
        tensors = self.encoded.tensors
        links = links_to_aliases(tensors, stock) if self.links is None else self.links
        own = native.to_dict(
            native.Encoded(self.encoded.manifest, {k: t for k, t in tensors.items() if k not in links})
        )
        # Pairs, since whoever looks for weights in this checkpoint would take a dict of tensors for some.
        return {"state": (own["resumable"], own["manifest"], list(own["tensors"].items())), "links": links}


@dataclass(frozen=True)
class Opened:
    """What `PluginState.restore` takes."""

    snapshot: Snapshot

    @classmethod
    def stock(cls, stock: Mapping[str, Any], name: str) -> Opened:
        """A trainer's own state dicts by entry, from a run without the plug-in."""
        return cls(Snapshot(_unnamed(stock), foreign=True, name=name))

    @classmethod
    def foreign(cls, path: Path, entries: Collection[str]) -> Opened:
        """These entries of a trainer's own folder, from a run without the plug-in."""
        snapshot = open_snapshot(locate(path))
        snapshot.entries = {name: saved for name, saved in snapshot.entries.items() if name in entries}
        return cls(snapshot)

    def verify(self) -> None:
        """Check what can be checked, and close it."""
        with self.snapshot:
            self.snapshot.verify()

    @classmethod
    def beside(cls, stock: Mapping[str, Any], part: Mapping[str, Any], name: str, edited: Collection[str]) -> Opened:
        """`part` is from `Captured.beside`. The entries that it lacks, or that were `edited`, come from `stock`."""
        found = dict(leaves(stock))
        linked = {key: torch.empty(0) if path[0] in edited else found.get(path) for key, path in part["links"].items()}
        version, manifest, own = part["state"]
        snapshot = native.open_dict({"resumable": version, "manifest": manifest, "tensors": linked | dict(own)}, name)

        def current(entries: Callable[[], dict[str, Saved]]) -> dict[str, Saved]:
            return {entry: saved for entry, saved in entries().items() if entry not in edited}

        named = current(lambda: snapshot.entries)
        snapshot.entries = named | _unnamed({entry: state for entry, state in stock.items() if entry not in named})
        snapshot.entries.pop(OTHER_SHARDS, None)
        snapshot.per_rank = [entry for entry in snapshot.per_rank if entry not in edited]
        snapshot.other_ranks = [partial(current, entries) for entries in snapshot.other_ranks]
        return cls(snapshot)


def _unnamed(stock: Mapping[str, Any]) -> dict[str, Saved]:
    return {name: SavedValue(as_lazy(state)) for name, state in stock.items()}


def links_to_aliases(tensors: Mapping[str, Any], stock: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """By key, the path in `stock` of a tensor with the same memory."""
    paths = {memory_of(leaf): path for path, leaf in leaves(stock) if memory_of(leaf)}
    return {key: paths[memory_of(tensor)] for key, tensor in tensors.items() if memory_of(tensor) in paths}


def memory_of(leaf: object) -> tuple[object, ...] | None:
    """What a tensor and its detached alias have in common."""
    if not isinstance(leaf, Tensor) or type(leaf).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if leaf.layout != torch.strided or torch.nn.parameter.is_lazy(leaf) or not leaf.numel():
        return None
    return leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride(), leaf.is_conj(), leaf.is_neg()
