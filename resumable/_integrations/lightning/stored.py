"""Our part of a Lightning checkpoint. It names the tensors that are there already, and does not repeat them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor
from xxhash import xxh3_64_hexdigest

from resumable import UnsupportedError

from ..interface import OTHER_SHARDS, REST, Captured, Opened, is_flat, leaves, map_leaves, stripped_entries

KEY = "resumable"
VERSION = 2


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
    optimizers, schedulers = checkpoint.get("optimizer_states", ()), checkpoint.get("lr_schedulers", ())
    weights = checkpoint[_weights_key(checkpoint)]
    return {"model": weights, **numbered("optimizer", optimizers), **numbered("scheduler", schedulers)}


def _weights_key(checkpoint: Mapping[str, Any]) -> str:
    """`WeightAveraging` puts its average under "state_dict"."""
    return "current_model_state" if "current_model_state" in checkpoint else "state_dict"


def rest_of(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What callbacks and hooks have put there, in containers of its own, since hooks may take it out at a load."""
    others = (KEY, _weights_key(checkpoint), "optimizer_states", "lr_schedulers", "loops", "hyper_parameters")
    return map_leaves({key: value for key, value in checkpoint.items() if key not in others}, lambda leaf: leaf)


def own_states(checkpoint: Mapping[str, Any], objects: Mapping[str, Any]) -> dict[str, Any]:
    """The state dicts of the callbacks and the datamodule, which Lightning has written and loads."""
    by_key = {**checkpoint, **checkpoint.get("callbacks", {})}
    keys = {name: getattr(it, "state_key", type(it).__qualname__) for name, it in objects.items()}
    return {name: by_key.get(key) for name, key in keys.items()}


def our_part(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    part = checkpoint.get(KEY)
    if not isinstance(part, dict) or "lightning" not in part:
        return None
    if part["lightning"] > VERSION:
        raise UnsupportedError("This checkpoint was written by a newer torch-resumable. Upgrade it.")
    return part


def pack(
    captured: Captured, checkpoint: Mapping[str, Any], objects: Mapping[str, Any], *, in_folder: bool
) -> dict[str, Any]:
    stock = stock_entries(checkpoint)
    # A folder does not give back the shape of what it holds in shards, and hooks do not see that at a load.
    editable = {name: state for name, state in stock.items() if not in_folder or name.startswith("scheduler")}
    outlines = {name: _outline(state) for name, state in (editable | own_states(checkpoint, objects)).items()}
    part = captured.beside(stock | {REST: rest_of(checkpoint)})
    return {"lightning": VERSION, **part, "outlines": outlines, "counted": _counted(checkpoint)}


def has_other_counters(part: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> bool:
    """Whether a hook or a script has reset or removed Lightning's counters, so that our place is void."""
    return "loops" not in checkpoint or _counted(checkpoint) != part.get("counted", _counted(checkpoint))


def _counted(checkpoint: Mapping[str, Any]) -> str:
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    return _outline({name: counters for name, counters in fit_loop.items() if name.endswith("progress")})


def edited(part: Mapping[str, Any], checkpoint: Mapping[str, Any], objects: Mapping[str, Any]) -> list[str]:
    """The entries in which a hook or a script has changed keys or settings since the save."""
    now = stock_entries(checkpoint) | own_states(checkpoint, objects)
    gone = {name for name in part["outlines"].keys() - now.keys() if name.startswith(("callbacks/", "datamodule"))}
    changed = [name for name, was in part["outlines"].items() if name not in gone and _outline(now.get(name)) != was]
    return [*changed, *stripped_entries(checkpoint, part)]


def unpack(checkpoint: Mapping[str, Any], name: str, edited: Collection[str]) -> Opened:
    stock, part = stock_entries(checkpoint), our_part(checkpoint)
    if part is None:
        return Opened.stock(stock | {"step": checkpoint.get("global_step", 0)}, name)
    return Opened.beside(stock | {key: checkpoint.get(key) for key in (OTHER_SHARDS, REST)}, part, name, edited)


def _outline(state: object) -> str:
    """A digest of the keys and the plain values."""
    lines = (repr((path, leaf if is_flat([leaf]) else None)) for path, leaf in leaves(state))
    return xxh3_64_hexdigest("\n".join(sorted(lines)).encode())
