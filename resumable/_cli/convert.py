"""`resumable convert`: into this library's file, and back out of it."""

from __future__ import annotations

import json
import pathlib
from collections import Counter, OrderedDict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .._errors import UnsupportedError
from .._foreign.natural import natural
from .._foreign.recognize import unlinked
from .._format import arrays, native
from .._format.lazy import ComputedTensor, LazyTensor, realize
from .._format.snapshot import Snapshot
from .._format.tensorfile import DTYPE_CODES
from .._format.tensors import memory
from .._format.tree import ParameterName, children, is_flat, leaves
from .._progress import progress
from .._report import abridge
from .._storage import Location
from .parts import parts
from .text import UsageError, count, describe

_TORCH_ENDINGS = (".pt", ".pth", ".th", ".bin", ".ckpt", ".tar")
_CODES = {dtype: code for code, dtype in DTYPE_CODES.items()}


def convert(snapshot: Snapshot, target: Location, to: str, entry: str | None) -> list[str]:
    """Write `target`, atomically, and return what to tell the user."""
    snapshot.verify()
    notes = [f"Note: {note}." for note in snapshot.info.get("notes", ())]
    if to == "native":
        snapshot.info.pop("checksums", None)
        native.encode(snapshot).write(target, durable=True)
        notes += ["For a file that torch.load() reads, add --to torch."] * target.name.endswith(_TORCH_ENDINGS)
        return [f"Wrote {target}, which state.load() reads.", *notes]
    if unshared := snapshot.unshared_weights():
        notes.append(f"Note: the weights of {abridge(unshared)} differ by rank, and only rank 0's were written.")
    if to == "torch":
        data = _plain(natural(snapshot))
        _write_torch(target, data)
        keys = f", with the keys {abridge(list(map(str, data)), 12)}" if isinstance(data, dict) and data else ""
        return [f"Wrote {target}, which torch.load() reads{keys}.", *notes]
    weights, remarks = _weights(snapshot, entry)
    if target.name.endswith(_TORCH_ENDINGS):
        _write_torch(target, _plain(weights))
        return [f"Wrote {count(len(weights), 'tensor')} to {target}, which torch.load() reads.", *remarks, *notes]
    _write_safetensors(target, weights)
    return [f"Wrote {count(len(weights), 'tensor')} to {target}, as plain safetensors.", *remarks, *notes]


def _weights(snapshot: Snapshot, entry: str | None) -> tuple[Any, list[str]]:
    modules = {part.name: part.value for part in parts(snapshot) if part.kind == "module" and part.value}
    if not modules:
        raise UsageError(f"{snapshot.name} holds no weights. `resumable inspect` shows what it has.")
    if entry is not None and entry not in modules:
        raise UsageError(f"{snapshot.name} has no module {entry}. It has {abridge(list(modules), 12)}.")
    chosen = {entry: modules[entry]} if entry is not None else modules
    weights: Any = OrderedDict()
    weights._metadata, remarks = OrderedDict(), []
    for name, module in chosen.items():
        prefix, wrappers = f"{name.replace('/', '.')}." * (len(chosen) > 1), ""
        while snapshot.foreign and module and (more := _shared_wrapper(module, wrappers)):
            wrappers += more
        remarks += [f"The prefix {wrappers!r} was taken off the names in {name}."] * bool(wrappers)
        weights.update((prefix + key.removeprefix(wrappers), _plain(value)) for key, value in module.items())
        for key, version in getattr(module, "_metadata", {}).items():
            weights._metadata[(prefix + f"{key}.".removeprefix(wrappers)).strip(".")] = version
    if len(chosen) > 1:
        remarks.append(f"Each name starts with its module's ({abridge(list(chosen))}). For one alone, add --entry.")
    return weights, remarks


def _shared_wrapper(names: Mapping[str, Any], before: str) -> str | None:
    return next((w for w in ("module.", "_orig_mod.") if all(name.startswith(before + w) for name in names)), None)


def _plain(value: Any) -> Any:
    """The nearest value that `torch.load` accepts with its default, `weights_only=True`."""
    if isinstance(value, np.ndarray) and value.dtype.isnative and value.dtype.str[1:] in arrays._TORCH_HAS:
        return ComputedTensor.of(arrays.from_numpy(value))
    if isinstance(value, (np.ndarray, np.generic)):
        return _plain(
            value.astype(str).tolist() if value.dtype.kind in "mM" or value.dtype.char in "gG" else value.tolist()
        )
    if isinstance(value, (set, frozenset)):
        return {_key(item) for item in value}
    if isinstance(value, (pathlib.PurePath, np.dtype, range)) or (type(value) is bytes and not value):
        return str(value) if not isinstance(value, bytes) else bytearray()
    if isinstance(value, ParameterName):
        return value.name
    value = unlinked(value)
    items = children(value)
    if items is None or (type(value) is list and is_flat(value) and b"" not in value):
        return value
    if not isinstance(value, dict) and not hasattr(value, "__dict__"):
        return (tuple if isinstance(value, tuple) else list)(_plain(item) for _, item in items)
    pairs = {_key(key): _plain(item) for key, item in items}
    result: Any = type(value)(pairs) if type(value) in (OrderedDict, Counter) else pairs
    if type(value) is OrderedDict and hasattr(value, "_metadata"):
        result._metadata = _plain(value._metadata)
    return result


def _key(key: Any) -> Any:
    plain = _plain(key)
    return (
        str(key)
        if any(isinstance(leaf, (set, bytearray)) for _, leaf in leaves(plain)) or isinstance(plain, dict)
        else plain
    )


def _write_torch(target: Location, tree: Any) -> None:
    total = sum({leaf: leaf.nbytes for _, leaf in leaves(tree) if isinstance(leaf, LazyTensor)}.values())
    data = realize(tree)
    with target.create(size=total, durable=True) as write, progress("writing", total) as advance:
        faults: list[BaseException] = []

        def counted(piece: Any) -> int:
            # torch's writer turns an exception into a RuntimeError without its cause, so it is kept for later.
            try:
                if not faults:
                    write(memoryview(piece).cast("B"))
                    advance(len(piece))
            except BaseException as fault:
                faults.append(fault)
            return len(piece)

        file: Any = SimpleNamespace(write=counted, flush=lambda: None)
        torch.save(data, file)
        if faults:
            raise faults[0]


def _write_safetensors(target: Location, weights: Mapping[str, Any]) -> None:
    """One tensor at a time: the library needs them all in memory, and writes to local paths only."""
    for key, value in weights.items():
        if not isinstance(value, LazyTensor) or value.dtype not in _CODES or key == "__metadata__":
            raise UnsupportedError(
                f"safetensors cannot hold {key}, which is {describe(value)}. "
                "Give the result a name that ends in .pt to get a torch.save file."
            )
    ordered = sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize)
    fields: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, lazy in ordered:
        fields[key] = {"dtype": _CODES[lazy.dtype], "shape": lazy.shape, "data_offsets": [end, end + lazy.nbytes]}
        end += lazy.nbytes
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with target.create(size=8 + len(header) + end, durable=True) as write, progress("writing", end) as advance:
        write(len(header).to_bytes(8, "little") + header)
        for _, lazy in ordered:
            write(memory(lazy.read().contiguous()))
            advance(lazy.nbytes)
