"""`resumable inspect`: one summary, as JSON or as text. No weights are read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..._foreign.natural import unfolded
from ..._foreign.recognize import spell
from ..._format import arrays
from ..._format.damage import parsing
from ..._format.lazy import LazyTensor
from ..._format.snapshot import CHANGES, Snapshot
from ..._format.tree import leaves, without_secrets
from ..._graph import Changes
from ..._load.stages import join_stages
from ..._report import abridge
from ..weights.parts import Part, has_torch_layout, parts
from .histories import Series, histories, progress_of, sparkline
from .text import clipped, count, describe, jsonable, size, table

_MOST_GROUPS = 8
_MOST_VALUES = 30
# Shown for a group unless every setting is asked for.
_MAIN_SETTINGS = ("name", "lr", "momentum", "betas", "weight_decay")


def summarize(snapshot: Snapshot, *, everything: bool = False) -> dict[str, Any]:
    info = snapshot.info
    with parsing(snapshot.name):
        joined = join_stages(snapshot)
        changes = snapshot.entries.get(CHANGES)
        opaque = Changes.parse(changes.content).opaque if changes else {}
        lost = {name: str(what) for name, what in opaque.items()}
        versions = {str(name): str(version) for name, version in info.get("versions", {}).items()}
    found = parts(unfolded(snapshot, with_unchanged=everything))
    stored = {id(tensor): tensor for part in found for tensor in _tensors(part.value).values()}
    return {
        "path": snapshot.name,
        "format": snapshot.format,
        "tensor_bytes": sum(map(_bytes, stored.values())),
        "versions": versions,
        "world_size": jsonable(info.get("world_size")),
        "rank": jsonable(info.get("rank")),
        "per_rank": snapshot.per_rank,
        "stages_joined": joined,
        **{"epoch": None, "step": None, **{name: jsonable(value) for name, value in progress_of(found).items()}},
        "entries": {part.name: _entry(part, everything) for part in found},
        "not_stored": lost,
        "histories": {one.name: _history(one) for one in histories(found, everything=everything)},
    }


def _tensors(value: Any) -> dict[str, Any]:
    return {spell(path): leaf for path, leaf in leaves(value) if isinstance(leaf, (LazyTensor, Tensor, np.ndarray))}


def _bytes(tensor: Any) -> int:
    if isinstance(tensor, Tensor):  # Sparse or quantized.
        return sum(part.nbytes for part in arrays.take_apart(tensor)[1] if isinstance(part, Tensor))
    return tensor.nbytes


def _entry(part: Part, everything: bool) -> dict[str, Any]:
    named = _tensors(part.value)
    distinct = {id(tensor): tensor for tensor in named.values()}.values()
    entry: dict[str, Any] = {
        "kind": part.kind,
        "type": part.type,
        "tensors": len(distinct),
        "elements": sum(math.prod(tensor.shape) for tensor in distinct),
        "bytes": sum(map(_bytes, distinct)),
        "dtypes": sorted({str(tensor.dtype).removeprefix("torch.") for tensor in distinct}),
    }
    if part.kind == "optimizer" and has_torch_layout(part.value):
        entry["groups"] = [_group(group) for group in part.value["param_groups"]]
        entry["parameters_with_state"] = len(part.value.get("state", ()))
    elif part.kind == "scheduler":
        entry["last_epoch"] = jsonable(part.value.get("last_epoch"))
        entry["last_lr"] = jsonable(part.value.get("_last_lr"))
    elif part.kind == "random":
        entry["generators"] = list(map(str, part.value))
    elif part.kind not in ("module", "instance"):
        shown = without_secrets(part.value, tuple(part.name.split("/")))
        entry["value"], entry["summary"] = jsonable(shown), describe(shown)
    if part.base:
        entry["not_stored"] = list(map(str, part.base))
    if everything:
        entry["shapes"] = {name: list(tensor.shape) for name, tensor in named.items()}
    return entry


def _group(group: dict[Any, Any]) -> dict[str, Any]:
    names = group.get("param_names", group["params"])
    settings = {str(key): value for key, value in group.items() if key not in ("params", "param_names")}
    settings = {key: jsonable(value) for key, value in without_secrets(settings).items()}
    named = all(isinstance(name, str) for name in names)
    return {"parameters": len(group["params"]), "names": list(names) if named else None, "settings": settings}


def _history(series: Series) -> dict[str, Any]:
    values = series.values
    finite = values[np.isfinite(values)]
    return {
        "entry": series.part,
        "records": len(values),
        "length": series.length,
        "first": jsonable(values[0]),
        "last": jsonable(values[-1]),
        "min": jsonable(finite.min()) if len(finite) else None,
        "max": jsonable(finite.max()) if len(finite) else None,
        "sparkline": sparkline(values),
    }


def render(summary: dict[str, Any], *, everything: bool = False) -> list[str]:
    head = [("format", f"{summary['format']}, {size(summary['tensor_bytes'])} of tensors")]
    if reached := [f"{key} {_shown(summary[key])}" for key in ("epoch", "step") if summary[key] is not None]:
        head.append(("progress", ", ".join(reached)))
    writer = [f"{name} {version}" for name, version in summary["versions"].items()]
    if summary["world_size"] not in (None, 1):
        writer.append(f"rank {summary['rank']} of {summary['world_size']}")
    if writer:
        head.append(("written by", ", ".join(writer)))
    if summary["per_rank"]:
        shown = "the pipeline stages are shown together" if summary["stages_joined"] else "rank 0's are shown"
        head.append(("by rank", f"{abridge(summary['per_rank'])}; {shown}"))
    lines = [summary["path"], *table(head)]
    plotted = {history["entry"] for history in summary["histories"].values()}
    objects, values = [], []
    for name, entry in summary["entries"].items():
        if entry["kind"] not in ("value", "history", "config", "attribute"):
            objects += _object_rows(name, entry, everything)
        elif name not in ("epoch", "step") and name not in plotted and not _is_unused_slot(name, entry):
            values.append((name, entry["summary"]))
    values.sort(key=lambda row: summary["entries"][row[0]]["kind"] == "attribute")
    if len(values) > _MOST_VALUES + 1 and not everything:
        values[_MOST_VALUES:] = [("...", f"{len(values) - _MOST_VALUES:,} more; --all lists them")]
    series = [_history_row(name, history) for name, history in summary["histories"].items()]
    lost = list(summary["not_stored"].items())
    for title, rows in (("Entries", objects), ("Histories", series), ("Values", values), ("Not stored", lost)):
        lines += ["", title, *table(rows)] if rows else []
    return lines


def _is_unused_slot(name: str, entry: dict[str, Any]) -> bool:
    return name in ("model", "optimizer", "scheduler") and entry["value"] is None


def _shown(value: Any) -> str:
    """A value that has been through `jsonable`."""
    if isinstance(value, list):
        return f"({', '.join(map(_shown, value))})"
    return f"{value:.4g}" if isinstance(value, float) else clipped(str(value), 60)


def _object_rows(name: str, entry: dict[str, Any], everything: bool) -> list[tuple[str, ...]]:
    kind, details = entry["kind"], []
    if kind == "module":
        what = f"{count(entry['elements'], 'value')} in {count(entry['tensors'], 'tensor')}"
        what += f" ({', '.join(entry['dtypes'])})" if entry["dtypes"] else ""
        if frozen := entry.get("not_stored"):
            details.append(f"without its frozen base of {count(len(frozen), 'tensor')}: {abridge(frozen, 2)}")
    elif "groups" in entry:
        groups = entry["groups"]
        what = (
            f"{count(sum(g['parameters'] for g in groups), 'parameter')}, {entry['parameters_with_state']:,} with state"
        )
        what += "" if all(group["names"] is not None for group in groups) else ", no names"
        most = len(groups) if everything or len(groups) <= _MOST_GROUPS + 1 else _MOST_GROUPS
        details = [f"group {index}: {_group_text(group, everything)}" for index, group in enumerate(groups[:most])]
        details += [f"... {len(groups) - most:,} more groups; --all lists them"] * (most < len(groups))
    elif kind == "scheduler":
        known = (("at step", entry["last_epoch"]), ("lr", entry["last_lr"]))
        what = ", ".join(f"{label} {_shown(value)}" for label, value in known if value is not None)
    elif kind == "random":
        what = ", ".join(entry["generators"])
    else:
        is_ours = entry["type"] in ("Position", "ResumableLoader")  # Its fields would tell a user nothing.
        what = "" if is_ours and not everything else entry.get("summary", "")
    details += [f"{key} {shape}" for key, shape in entry.get("shapes", {}).items()]
    label = (entry["type"] or "").rpartition(".")[2] or {"module": "weights", "random": "generators"}.get(kind, kind)
    return [(name, label, size(entry["bytes"]) if entry["bytes"] else "", what), *(("", "", "", x) for x in details)]


def _group_text(group: dict[str, Any], everything: bool) -> str:
    settings = group["settings"]
    keys = settings if everything else [key for key in _MAIN_SETTINGS if key in settings]
    members = abridge(group["names"], 2) if group["names"] else count(group["parameters"], "parameter")
    return "; ".join(filter(None, [members, ", ".join(f"{key} {_shown(settings[key])}" for key in keys)]))


def _history_row(name: str, history: dict[str, Any]) -> tuple[str, ...]:
    records, length = history["records"], history["length"]
    amount = count(records, "record") if records == length else f"first {records:,} of {length:,}"
    figures = ", ".join(f"{key} {_shown(history[key])}" for key in ("last", "min", "max") if history[key] is not None)
    return name, history["sparkline"], amount, figures
