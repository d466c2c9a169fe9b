"""`resumable diff`: tensors are read a pair at a time and compared bit for bit."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._foreign.natural import natural
from ..._foreign.recognize import TENSORS, Path, is_tensor_dict, kind_of, spell
from ..._format import arrays
from ..._format.lazy import LazyTensor
from ..._format.snapshot import SavedModule, Snapshot
from ..._format.tree import ABSENT, Record, aligned, children, is_flat, leaves, without_secrets
from ..._progress import progress
from ..weights.parts import has_torch_layout, hide_config, parts
from .text import clipped, describe, table

_MOST_PER_ENTRY = 8
_PIECE = 1 << 20
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Fields of our own files that torch's layouts have no place for.
_EXTRAS = ("type", "frozen", "grads", "grad", "buffers", "lost")
_TIME_OF_THE_SAVE = ("loop", "time")  # It differs between any two runs.


def differences(a: Snapshot, b: Snapshot, *, everything: bool) -> tuple[list[str], int]:
    """The lines to print, and how many differences there are."""
    sides = [_data(a, b), _data(b, a)]
    if (a.foreign or b.foreign) and all(isinstance(side, dict) for side in sides):
        sides[1] = _under_names_of(*sides)
    total = sum(leaf.nbytes for _, leaf in leaves(sides[0]) if isinstance(leaf, LazyTensor))
    by_entry = defaultdict(list)
    with progress("comparing", total) as advance:
        for path, left, right in aligned(sides[0], sides[1], _items):
            if path[-2:] != _TIME_OF_THE_SAVE and (detail := _difference(path, left, right)):
                by_entry[path[:1]].append((spell(without_secrets(path)) or "everything", detail))
            advance(left.nbytes if isinstance(left, LazyTensor) else 0)
    a.verify()
    b.verify()
    if generators := by_entry.pop(("rng",), None):  # By how much their bytes differ says nothing.
        names = dict.fromkeys("/".join(path.split("/")[:2]) for path, _ in generators)
        alone = {path: detail for path, detail in generators if detail.startswith("only in")}
        by_entry["rng",] = [(name, alone.get(name, "in another state")) for name in names]
    rows = []
    for entry, some in sorted(by_entry.items(), key=lambda item: item[0] in (("metrics",), ("rng",))):
        most = len(some) if everything or len(some) <= _MOST_PER_ENTRY + 1 else _MOST_PER_ENTRY
        rows += some[:most]
        if most < len(some):
            rows.append((f"{spell(entry)}/...", f"{len(some) - most:,} more; --all lists them"))
    return table(rows), sum(map(len, by_entry.values()))


def _data(snapshot: Snapshot, other: Snapshot) -> Any:
    hide_config(snapshot)
    data = natural(snapshot)
    if not snapshot.foreign and not other.foreign:
        for name, saved in snapshot.entries.items():
            data |= {f"{name} ({key})": getattr(saved, key) for key in _EXTRAS if getattr(saved, key, None)}
            if isinstance(saved, SavedModule) and saved.base:
                data[f"{name} (fingerprints of the frozen base)"] = saved.base
        for rank, own in enumerate(snapshot.other_ranks, 1):
            data[f"rank {rank}"] = natural(Snapshot(own()))
    elif is_tensor_dict(data) and not is_tensor_dict(natural(other)):  # Weights alone meet the other's first module.
        return {next((part.name for part in parts(other) if part.kind == "module"), "state_dict"): data}
    return data


def _under_names_of(a: dict[Any, Any], b: dict[Any, Any]) -> dict[Any, Any]:
    """A module, optimizer or scheduler that each side has under a name of its own is compared under A's."""
    names = {}
    for kind in ("module", "optimizer", "scheduler"):
        here, there = ([k for k in x if k not in y and kind_of(x[k]) == kind] for x, y in ((a, b), (b, a)))
        if len(here) == len(there) == 1:
            names[there[0]] = here[0]
    return {names.get(key, key): value for key, value in b.items()}


def _names(optimizer: dict[str, Any]) -> dict[Any, Any] | None:
    groups = optimizer["param_groups"]
    pairs = [pair for g in groups for pair in zip(g["params"], g.get("param_names", g["params"]), strict=False)]
    return dict(pairs) if all(isinstance(name, str) for _, name in pairs) else None


def _by_name(optimizer: dict[str, Any], names: dict[Any, Any] | None) -> dict[Any, Any]:
    """State under its parameter's name, so that another order alone does not make all of it differ."""
    names = names or {}
    groups = [
        {**{k: v for k, v in group.items() if k != "param_names"}, "params": [names.get(p, p) for p in group["params"]]}
        for group in optimizer["param_groups"]
    ]
    rest = {key: value for key, value in optimizer.items() if key not in ("state", "param_groups")}
    return {"groups": groups, **rest, **{names.get(key, key): item for key, item in optimizer.get("state", {}).items()}}


def _items(a: Any, b: Any) -> tuple[dict[Any, Any], dict[Any, Any]] | None:
    """Both values' items, unless they are compared as wholes."""
    if has_torch_layout(a) and has_torch_layout(b):
        names = _names(a), _names(b)
        both_named = None not in names
        return _by_name(a, names[0] if both_named else None), _by_name(b, names[1] if both_named else None)
    left, right = children(a), children(b)
    if left is None or right is None or _are_flat_lists(a, b):
        return None
    if type(a) is type(b) is Record:
        return {"(class)": a.type_name, **a}, {"(class)": b.type_name, **b}
    return dict(left), dict(right)


def _are_flat_lists(*values: Any) -> bool:
    return all(isinstance(value, (list, tuple)) and is_flat(value) for value in values)


def _difference(path: Path, a: Any, b: Any) -> str | None:
    if a is ABSENT or b is ABSENT:
        return "only in A" if b is ABSENT else "only in B"
    if isinstance(a, TENSORS) and isinstance(b, TENSORS):
        return _tensor_difference(a, b)
    describe_difference = _flat_difference if _are_flat_lists(a, b) else _scalar_difference
    if describe_difference(a, b) is None:
        return None
    return describe_difference(without_secrets(a, path), without_secrets(b, path)) or "another secret, not shown"


def _scalar_difference(a: Any, b: Any) -> str | None:
    return None if _same(a, b) else _change(a, b)


def _same(a: Any, b: Any) -> bool:
    a, b = (x.item() if isinstance(x, np.generic) and x.dtype.kind in "biufc" else x for x in (a, b))
    if type(a) is not type(b):
        return False
    if isinstance(a, np.generic):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()
    return repr(a) == repr(b) if isinstance(a, (float, complex)) else bool(a == b)


def _change(a: Any, b: Any) -> str:
    shown = [describe(a), describe(b)]
    if shown[0] == shown[1]:
        alike = type(a) is type(b)
        shown = [
            clipped(repr(x), 80) if alike else f"{text} ({type(x).__name__})"
            for x, text in ((a, shown[0]), (b, shown[1]))
        ]
    return " -> ".join(shown)


def _flat_difference(a: Any, b: Any) -> str | None:
    unequal = [index for index, pair in enumerate(zip(a, b, strict=False)) if not _same(*pair)]
    words = [f"{len(a):,} -> {len(b):,} items"] * (len(a) != len(b))
    if unequal:
        first = unequal[0]
        words.append(
            f"{len(unequal):,} of {min(len(a), len(b)):,} differ, first at {first}: {_change(a[first], b[first])}"
        )
    return "; ".join(words) + (", the same as far as both go" if words and not unequal else "") or None


def _dense_parts(value: Any) -> list[Any]:
    if isinstance(value, LazyTensor):
        return [value.read()]
    return [arrays.from_numpy(value)] if isinstance(value, np.ndarray) else arrays.take_apart(value)[1]


def _tensor_difference(a: Any, b: Any) -> str | None:
    dtypes = [str(x.dtype).removeprefix("torch.") for x in (a, b)]
    if tuple(a.shape) != tuple(b.shape):
        return f"shape {list(a.shape)} -> {list(b.shape)}"
    left, right = _dense_parts(a), _dense_parts(b)
    words = [" -> ".join(dtypes)] * (dtypes[0] != dtypes[1])
    if len(left) != len(right):
        return "stored in another layout"
    for x, y in zip(left, right, strict=True):
        if not isinstance(x, Tensor) or not isinstance(y, Tensor):
            words += [] if type(x) is type(y) and x == y else [_change(x, y)]
        elif x.shape != y.shape:
            words.append("another number of stored values")
        else:
            words += filter(None, [_value_difference(x.contiguous().view(-1), y.contiguous().view(-1))])
    return "; ".join(words) or None


def _value_difference(a: Tensor, b: Tensor) -> str | None:
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    changed = broken = 0
    largest = scale = gap = 0.0
    for start in range(0, len(a), _PIECE):
        x, y = a[start : start + _PIECE], b[start : start + _PIECE]
        if x.dtype != y.dtype:
            x, y = x.to(wide), y.to(wide)
        word = _WORDS[min(x.itemsize, 8)]
        unequal = x.view(word).numpy() != y.view(word).numpy()
        unequal = unequal.reshape(len(x), -1).any(1) if x.itemsize > 8 else unequal
        changed += int(np.count_nonzero(unequal))
        if unequal.any() and "float4" not in str(x.dtype):
            with np.errstate(all="ignore"):
                distance = np.abs(x.to(wide).numpy() - y.to(wide).numpy())
                finite = np.isfinite(distance)
                broken += int(np.count_nonzero(unequal & ~finite))
                largest = max(largest, float(distance.max(where=finite, initial=0)))
                gap += float(np.square(distance).sum(where=finite))
    if not changed:
        return None
    if len(a) == 1 and gap:
        return _change(a.item(), b.item())
    for start in range(0, len(a) if gap else 0, _PIECE):
        with np.errstate(all="ignore"):
            squares = np.square(np.abs(a[start : start + _PIECE].to(wide).numpy()))
            scale += float(squares.sum(where=np.isfinite(squares)))
    text = f"{changed:,} of {len(a):,} values differ" + (f", by up to {largest:.3g}" if largest else "")
    text += f" ({100 * (gap / scale) ** 0.5:.3g}% of A's norm)" if scale else ""
    return text + (f"; {broken:,} not finite on one side" if broken else "")
