"""A state beside a trainer's own checkpoint. It refers to the tensors that are there, and does not repeat them."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._format import native
from ..._format.codec import Decoder, tensor_keys
from ..._format.lazy import as_lazy, realize
from ..._format.snapshot import Saved, SavedValue, Snapshot
from ..._format.tensorfile import digests
from ..._format.tree import leaves
from ..._opening import open_snapshot
from ..._storage import locate

# Beside the trainer's state dicts by entry, `stock` may have these two.
OTHER_SHARDS = "other shards"  # The sharded tensors that those lack.
REST = "rest"  # Whatever else its checkpoint holds, such as a callback's copy of the weights.
_WORTH_A_LINK = 4096  # Bytes. A link into the rest breaks if the user strips that from the file.


@dataclass(frozen=True)
class Captured:
    """What `PluginState.capture` gives."""

    encoded: native.Encoded
    links: dict[str, tuple[Any, ...]] | None = None  # Of sharded state: where the tensors are that `encoded` lacks.

    def beside(self, stock: Mapping[str, Any]) -> dict[str, Any]:
        """As plain data, to be stored with the trainer's own state dicts, which `stock` holds by entry."""
        tensors = self.encoded.tensors
        links = links_to_aliases(tensors, stock) if self.links is None else self.links
        links = links | _links_to_rest({key: it for key, it in tensors.items() if key not in links}, stock)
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
        return cls(snapshot).without(snapshot.entries.keys() - entries)

    def without(self, entries: Collection[str]) -> Opened:
        """As if these had not been saved."""

        def rest(saved: Callable[[], dict[str, Saved]]) -> dict[str, Saved]:
            return {name: entry for name, entry in saved().items() if name not in entries}

        self.snapshot.entries = rest(lambda: self.snapshot.entries)
        self.snapshot.other_ranks = [partial(rest, own) for own in self.snapshot.other_ranks]
        return self

    def names(self) -> list[str]:
        """Those of its entries. This closes it."""
        with self.snapshot:
            return list(self.snapshot.entries)

    def verify(self) -> None:
        """Check what can be checked, and close it."""
        with self.snapshot:
            self.snapshot.verify()

    @classmethod
    def beside(cls, stock: Mapping[str, Any], part: Mapping[str, Any], name: str, edited: Collection[str]) -> Opened:
        """`part` is from `Captured.beside`. The entries that it lacks, or that were `edited`, come from `stock`."""
        found = dict(leaves(stock))
        linked = {key: _linked(found, path, edited) for key, path in part["links"].items()}
        version, manifest, own = part["state"]
        snapshot = native.open_dict({"resumable": version, "manifest": manifest, "tensors": linked | dict(own)}, name)

        def current(entries: Callable[[], dict[str, Saved]]) -> dict[str, Saved]:
            return {entry: saved for entry, saved in entries().items() if entry not in edited}

        named = current(lambda: snapshot.entries)
        snapshot.entries = named | _unnamed({entry: stock[entry] for entry in _entries_of(stock) if entry not in named})
        snapshot.per_rank = [entry for entry in snapshot.per_rank if entry not in edited]
        snapshot.other_ranks = [partial(current, entries) for entries in snapshot.other_ranks]
        return cls(snapshot)


def decode_value(text: str, tensors: Mapping[str, Tensor]) -> Any:
    """A value from the codec's JSON and the tensors that it refers to."""
    return realize(Decoder(as_lazy(dict(tensors)).__getitem__).decode(json.loads(text)))


def stripped_entries(stock: Mapping[str, Any], part: Mapping[str, Any]) -> list[str]:
    """The entries that refer to a tensor which has since been taken out of the rest. Pass them as `edited`."""
    found = dict(leaves({REST: stock.get(REST)}))
    keys = [key for key, path in part["links"].items() if path[0] == REST and not memory_of(found.get(path))]
    entries = json.loads(part["state"][1])["entries"] if keys else {}
    return [entry for entry, node in entries.items() if not set(keys).isdisjoint(tensor_keys(node))]


def _linked(found: Mapping[tuple[Any, ...], Any], path: tuple[Any, ...], edited: Collection[str]) -> Any:
    if path[0] == REST:  # Detached, since tensors that are only equal must not be taken for tied.
        return found[path].detach() if memory_of(found.get(path)) else torch.empty(0)
    return torch.empty(0) if path[0] in edited else found.get(path)


def _entries_of(stock: Mapping[str, Any]) -> list[str]:
    return [entry for entry in stock if entry not in (OTHER_SHARDS, REST)]


def _links_to_rest(tensors: Mapping[str, Any], stock: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """By content, since a callback's `state_dict` may have copied its tensors."""

    def large(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Tensor]:
        return {key: it for key, it in pairs if memory_of(it) and it.nbytes >= _WORTH_A_LINK}

    ours, theirs = large(tensors.items()), large(leaves({REST: stock.get(REST)}))
    shapes = {it.shape for it in ours.values()} & {it.shape for it in theirs.values()}
    paths = {repr(path): path for path in theirs if theirs[path].shape in shapes}
    offered = {digest: paths[name] for name, digest in digests({n: theirs[path] for n, path in paths.items()}).items()}
    wanted = digests({key: it for key, it in ours.items() if it.shape in shapes and not key.startswith("rank")})
    return {key: offered[digest] for key, digest in wanted.items() if digest in offered}


def _unnamed(stock: Mapping[str, Any]) -> dict[str, Saved]:
    return {name: SavedValue(as_lazy(state)) for name, state in stock.items()}


def links_to_aliases(tensors: Mapping[str, Any], stock: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """By key, the path in `stock` of a tensor with the same memory."""
    paths = {
        memory_of(leaf): path for path, leaf in leaves({e: stock[e] for e in _entries_of(stock)}) if memory_of(leaf)
    }
    return {key: paths[memory_of(tensor)] for key, tensor in tensors.items() if memory_of(tensor) in paths}


def memory_of(leaf: object) -> tuple[object, ...] | None:
    """What a tensor and its detached alias have in common."""
    if not isinstance(leaf, Tensor) or type(leaf).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if leaf.layout != torch.strided or torch.nn.parameter.is_lazy(leaf) or not leaf.numel():
        return None
    return leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride(), leaf.is_conj(), leaf.is_neg()
