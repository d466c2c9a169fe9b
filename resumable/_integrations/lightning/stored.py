"""Our part of a Lightning checkpoint. It names the tensors that are there already, and does not repeat them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from xxhash import xxh3_64_hexdigest

from resumable import UnsupportedError

from ..interface import OTHER_SHARDS, Captured, Opened, is_flat, leaves

KEY = "resumable"
VERSION = 1


def numbered(kind: str, items: Iterable[Any]) -> dict[str, Any]:
    """By entry name: `optimizer`, `optimizer_1` and so on."""
    return {f"{kind}_{index}" if index else kind: item for index, item in enumerate(items)}


def is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` gives this back."""
    if type(value) in (dict, OrderedDict):
        return is_flat(value) and all(map(is_plain, value.values()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return type(value) is Tensor or (is_flat([value]) and value != b"")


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


def pack(captured: Captured, checkpoint: Mapping[str, Any], *, in_folder: bool) -> dict[str, Any]:
    stock = stock_entries(checkpoint)
    # A folder does not give back the shape of what it holds in shards, and hooks do not see that at a load.
    editable = [name for name in stock if not in_folder or name.startswith("scheduler")]
    return {
        "lightning": VERSION,
        **captured.beside(stock),
        "outlines": {name: _outline(stock[name]) for name in editable},
    }


def edited(part: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> list[str]:
    """The entries in which a hook or a script has changed keys or settings since the save."""
    stock = stock_entries(checkpoint)
    return [name for name, was in part["outlines"].items() if name not in stock or _outline(stock[name]) != was]


def unpack(checkpoint: Mapping[str, Any], name: str) -> Opened:
    stock, part = stock_entries(checkpoint), our_part(checkpoint)
    if part is None:
        return Opened.stock(stock | {"step": checkpoint["global_step"]}, name)
    stock[OTHER_SHARDS] = checkpoint.get(OTHER_SHARDS, {})
    return Opened.beside(stock, part, name, edited(part, checkpoint))


def _outline(state: object) -> str:
    """A digest of the keys and the plain values."""
    lines = (repr((path, leaf if is_flat([leaf]) else None)) for path, leaf in leaves(state))
    return xxh3_64_hexdigest("\n".join(sorted(lines)).encode())
