"""Giving the weights in files of transformers and PEFT the names that the live module has."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from .._foreign.adapters import adapter_names, choose_adapter, from_adapter_names, has_adapters, is_adapter_file
from .._foreign.pretrained import from_pretrained_names, is_pretrained, never_saved
from .._format.snapshot import SavedValue, Snapshot
from .._kinds.module.entry import ModuleEntry
from .._kinds.wrappers import submodules, unwrapped
from .._plan.plan import Binding, Plan


def live_names(model: nn.Module, weights: Mapping[str, Any], folder: str = "") -> dict[str, Any]:
    """What `save_pretrained` wrote for this model, under its live names. `folder` is the name of the file's own."""
    module, live = unwrapped(model), ModuleEntry("", model).weights()[0]
    if has_adapters(module):
        return from_adapter_names(adapter_names(module, choose_adapter(module, [folder]), live), live, weights)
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
        folders = [snapshot.info.get("adapter", ""), *re.split(r"[/\\]+", snapshot.name.rstrip("/\\"))[:-3:-1]]
        names = adapter_names(module, choose_adapter(module, folders), live)
        if not is_adapter_file(names, saved):
            return source
        weights, library = from_adapter_names(names, live, saved), "PEFT"
        frozen = {name for name, value in live.items() if not getattr(value, "requires_grad", False)}
        left_out = frozen.difference(names.values(), weights)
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
    if weights.keys() == saved.keys() and all(value is saved[name] for name, value in weights.items()):
        return source
    plan.note("renamed", entry.name, "", f"its weights were converted from the form that {library} saves", exact=True)
    # The file's order says nothing of the saved model's, so it must not speak against the live one.
    in_live_order = {name: weights[name] for name in live if name in weights} | weights
    return replace(source, saved=SavedValue(in_live_order))
