"""Our part of a Lightning checkpoint. It names the tensors that are there already, and does not repeat them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from ..._errors import UnsupportedError
from ..._format import native
from ..._format.lazy import as_lazy
from ..._format.snapshot import Saved, SavedValue, Snapshot
from ..._format.tree import is_flat, leaves

KEY = "resumable"
VERSION = 1


def numbered(kind: str, items: Iterable[Any]) -> dict[str, Any]:
    """By entry name: `optimizer`, `optimizer_1` and so on."""
    return {f"{kind}_{index}" if index else kind: item for index, item in enumerate(items)}


def stock_entries(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The state dicts that Lightning wrote, by the names of our entries."""
    # WeightAveraging puts its average under "state_dict".
    weights = checkpoint.get("current_model_state", checkpoint["state_dict"])
    optimizers, schedulers = checkpoint.get("optimizer_states", ()), checkpoint.get("lr_schedulers", ())
    return {"model": weights, **numbered("optimizer", optimizers), **numbered("scheduler", schedulers)}


def our_part(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    part = checkpoint.get(KEY)
    if not isinstance(part, dict) or "lightning" not in part:
        return None
    if part["lightning"] > VERSION:
        raise UnsupportedError("This checkpoint was written by a newer torch-resumable. Upgrade it.")
    return part


def pack(encoded: native.Encoded, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    stock = stock_entries(checkpoint)
    paths = {_memory(leaf): path for path, leaf in leaves(stock) if _memory(leaf)}
    links = {key: paths[_memory(tensor)] for key, tensor in encoded.tensors.items() if _memory(tensor) in paths}
    own = native.to_dict(native.Encoded(encoded.manifest, {k: t for k, t in encoded.tensors.items() if k not in links}))
    return {
        "lightning": VERSION,
        # Pairs, since whoever looks for weights in this checkpoint would take a dict of tensors for some.
        "state": (own["resumable"], own["manifest"], list(own["tensors"].items())),
        "links": links,
        "outlines": {name: _outline(state) for name, state in stock.items()},
    }


def edited(part: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> list[str]:
    """The entries in which a hook or a script has changed keys or settings since the save."""
    stock = stock_entries(checkpoint)
    return [name for name, was in part["outlines"].items() if name not in stock or _outline(stock[name]) != was]


def unpack(checkpoint: Mapping[str, Any], name: str) -> Snapshot:
    """What our part lacks, or no longer describes, is taken from Lightning's own state dicts."""
    stock, part = stock_entries(checkpoint), our_part(checkpoint)
    if part is None:
        return Snapshot(_unnamed(stock | {"step": checkpoint["global_step"]}), foreign=True, name=name)
    outdated = edited(part, checkpoint)
    found = dict(leaves(stock))
    linked = {key: torch.empty(0) if path[0] in outdated else found.get(path) for key, path in part["links"].items()}
    version, manifest, own = part["state"]
    snapshot = native.open_dict({"resumable": version, "manifest": manifest, "tensors": linked | dict(own)}, name)

    def current(entries: Callable[[], dict[str, Saved]]) -> dict[str, Saved]:
        return {entry: saved for entry, saved in entries().items() if entry not in outdated}

    named = current(lambda: snapshot.entries)
    snapshot.entries = named | _unnamed({entry: state for entry, state in stock.items() if entry not in named})
    snapshot.per_rank = [entry for entry in snapshot.per_rank if entry not in outdated]
    snapshot.other_ranks = [partial(current, entries) for entries in snapshot.other_ranks]
    return snapshot


def _unnamed(stock: Mapping[str, Any]) -> dict[str, Saved]:
    return {name: SavedValue(as_lazy(state)) for name, state in stock.items()}


def _memory(leaf: object) -> tuple[object, ...] | None:
    """What a tensor and its detached alias have in common."""
    if not isinstance(leaf, Tensor) or type(leaf).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if leaf.layout != torch.strided or torch.nn.parameter.is_lazy(leaf) or not leaf.numel():
        return None
    return leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride(), leaf.is_conj(), leaf.is_neg()


def _outline(state: object) -> str:
    """A digest of the keys and the plain values."""
    lines = (repr((path, leaf if is_flat([leaf]) else None)) for path, leaf in leaves(state))
    return xxh3_64_hexdigest("\n".join(sorted(lines)).encode())
