"""Giving the weights in files of transformers and PEFT the names that the live module has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from torch import nn

from .._foreign.adapters import Adapter, has_adapters
from .._foreign.pretrained import from_pretrained_names, is_pretrained, never_saved
from .._format.snapshot import SavedValue, Snapshot
from .._graph.wrappers import submodules, unwrapped
from .._kinds.module.entry import ModuleEntry
from .._plan.names import dotted
from .._plan.plan import Binding, Plan


def live_names(model: nn.Module, weights: Mapping[str, Any], folder: str = "") -> dict[str, Any]:
    """What `save_pretrained` wrote for this model, under its live names. `folder` is the name of the file's own."""
    module, live = unwrapped(model), ModuleEntry("", model).weights()[0]
    if has_adapters(module):
        return Adapter(module, live, [folder]).convert(weights) or dict(weights)
    return from_pretrained_names(module, live, weights) if is_pretrained(module) else dict(weights)


def converted(plan: Plan, snapshot: Snapshot, entry: ModuleEntry, source: Binding) -> Binding:
    """The binding as it is, unless its weights were written by `save_pretrained`."""
    saved = source.saved.content
    is_state_dict = isinstance(saved, Mapping) and all(isinstance(key, str) for key in saved)
    # With rename={"": "backbone"} the file is that of a child.
    rules = plan.rename.rules
    child = rules.get(f"{entry.name}/", rules.get("", "")).rpartition("/")[2]
    module = next((unwrapped(module) for name, _, module in submodules(entry.value) if name == child), None)
    if not is_state_dict or module is None or not (has_adapters(module) or is_pretrained(module)):
        return source
    live = ModuleEntry("", module).weights()[0]
    if has_adapters(module):
        path = PurePath(snapshot.name)  # Of the adapter's folder, or of the file in it.
        adapter = Adapter(module, live, [snapshot.info.get("adapter", ""), path.name, path.parent.name])
        if (weights := adapter.convert(saved)) is None:
            return source
        for key, was in snapshot.info.get("adapter_scale", {}).items():
            if (now := getattr(adapter.config, key, was)) != was:
                detail = f"{was!r} saved, {now!r} here, which scales the adapter differently"
                plan.note("setting", entry.name, key, detail, warn=True)
        library, left_out = "PEFT", adapter.frozen_base().difference(weights)
        omitted = "the file holds only an adapter; the frozen base keeps its live values, which cannot be checked"
    else:
        weights, library = from_pretrained_names(module, live, saved), "transformers"
        fits_better = len(weights.keys() & live.keys()) > len(saved.keys() & live.keys())
        if not (fits_better or "transformers" in snapshot.info.get("versions", {})):
            return source  # A plain state dict, which some conversions would spoil.
        left_out = set(never_saved(module).intersection(live).difference(weights))
        omitted = "transformers does not save the weights that a model computes itself; they keep their live values"
    if left_out and not plan.skip.entry(entry.name):
        plan.note("assumed", entry.name, "", omitted)
    source = replace(source, left_out=frozenset(dotted(child, name) for name in left_out))
    if weights.keys() == saved.keys() and all(value is saved[name] for name, value in weights.items()):
        return source
    plan.note("renamed", entry.name, "", f"its weights were converted from the form that {library} saves", exact=True)
    return replace(source, saved=SavedValue(_in_saved_order(weights, saved, live)))


def _in_saved_order(weights: dict[str, Any], saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """Optimizer state without names is checked against this order. A sorted file says nothing against the live one."""
    if list(saved) == sorted(saved):
        return {name: weights[name] for name in live if name in weights} | weights
    places = {id(value): place for place, value in enumerate(saved.values())}
    return dict(sorted(weights.items(), key=lambda item: places.get(id(item[1]), len(places))))
