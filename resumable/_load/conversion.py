"""Giving the weights in files of transformers and PEFT the names that the live module has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from torch import nn

from .._foreign.adapters import Adapter, has_adapters
from .._foreign.pretrained import from_pretrained_names, is_pretrained, never_saved, obsolete
from .._format.snapshot import SavedValue, Snapshot
from .._graph.wrappers import submodules, unwrapped
from .._kinds.module.entry import ModuleEntry
from .._plan.names import bare, dotted, prefixes
from .._plan.plan import Binding, Plan

Weights = Mapping[str, Any]


def live_names(model: nn.Module, weights: Mapping[str, Any], folder: str = "") -> dict[str, Any]:
    """What `save_pretrained` wrote for this model, under its live names. `folder` is the name of the file's own."""
    module, live = unwrapped(model), ModuleEntry("", model).weights()[0]
    if has_adapters(module):
        return Adapter(module, live, [folder]).convert(weights) or dict(weights)
    return from_pretrained_names(module, live, weights) if is_pretrained(module) else dict(weights)


def converted(plan: Plan, snapshot: Snapshot, entry: ModuleEntry, source: Binding) -> Binding:
    """The binding as it is, unless its weights are for a model of transformers or PEFT."""
    saved = source.saved.content
    if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
        return source
    # With rename={"": "backbone"} the file is that of a child.
    rules, modules = plan.rename.rules, {name: unwrapped(module) for name, _, module in submodules(entry.value)}
    child = rules.get(f"{entry.name}/", rules.get("", "")).rpartition("/")[2]
    outer = "" if child else _only_model(entry, modules, saved)
    module = modules.get(child or outer)
    if module is None or not (has_adapters(module) or any(map(is_pretrained, module.modules()))):
        return source
    live = ModuleEntry("", module).weights()[0]
    convert = _from_peft if has_adapters(module) else _from_transformers
    weights, left_out = convert(plan, snapshot, entry.name, module, live, saved)
    if outer and 2 * len(weights.keys() & live.keys()) <= len(weights):
        return source  # It is not the child's file after all.
    source = replace(source, left_out=frozenset(dotted(child or outer, name) for name in left_out))
    if _differ(saved, weights):
        weights = _in_saved_order(weights, saved, live)
    elif not outer:
        return source
    return replace(source, saved=SavedValue({dotted(outer, name): value for name, value in weights.items()}))


def _only_model(entry: ModuleEntry, modules: Mapping[str, nn.Module], saved: Weights) -> str:
    """The pretrained child that has all of the entry's weights, as in a `SentenceTransformer`, if the file is its."""
    name = next((name for name, module in modules.items() if is_pretrained(module) or has_adapters(module)), "")
    if not name or any(f".{name}." in f".{bare(key, keep_module=True)}" for key in saved):
        return ""
    return name if all(key.startswith(f"{name}.") for key in entry.weights()[0]) else ""


def _from_peft(
    plan: Plan, snapshot: Snapshot, entry: str, model: nn.Module, live: Weights, saved: Weights
) -> tuple[dict[str, Any], set[str]]:
    """The weights under live names, and the live names that such a file leaves out."""
    path = PurePath(snapshot.name)  # Of the adapter's folder, or of the file in it.
    adapter = Adapter(model, live, [snapshot.info.get("adapter", ""), path.name, path.parent.name])
    if (weights := adapter.convert(saved)) is None:
        return dict(saved), set()
    _note_conversion(plan, entry, "PEFT", saved, weights)
    for key, was in snapshot.info.get("adapter_scale", {}).items():
        if (now := getattr(adapter.config, key, was)) != was:
            detail = f"{was!r} saved, {now!r} here, which scales the adapter differently"
            plan.note("setting", entry, key, detail, warn=True)
    if (left_out := adapter.frozen_base().difference(weights)) and not plan.skip.entry(entry):
        detail = "the file holds only an adapter; the frozen base keeps its live values, which cannot be checked"
        plan.note("assumed", entry, "", detail)
    return weights, left_out


def _from_transformers(
    plan: Plan, snapshot: Snapshot, entry: str, model: nn.Module, live: Weights, saved: Weights
) -> tuple[dict[str, Any], set[str]]:
    """The same for a model of transformers, or for a module that holds some."""
    weights, left_out = dict(saved), set[str]()
    if is_pretrained(model):
        renamed = from_pretrained_names(model, live, saved)
        fits_better = len(renamed.keys() & live.keys()) > len(saved.keys() & live.keys())
        if fits_better or "transformers" in snapshot.info.get("versions", {}):  # Conversions may spoil a state dict.
            weights, left_out = renamed, set(never_saved(model).intersection(live).difference(renamed))
            _note_conversion(plan, entry, "transformers", saved, weights)
    if left_out and not plan.skip.entry(entry):
        detail = "transformers does not save the weights that a model computes itself; they keep their live values"
        plan.note("assumed", entry, "", detail)
    # A pattern may match a live weight too, which may still be under a wrapper's prefix here.
    unexpected = [name for name in weights if not _ends_in_one_of(bare(name, keep_module=True), live)]
    for name in obsolete(model, unexpected):
        is_for_the_options = plan.skip.weight(entry, name) or not plan.rename.rules.keys().isdisjoint(prefixes(name))
        if not is_for_the_options:
            del weights[name]
            plan.note("unused", entry, name, "the model no longer has it, and from_pretrained drops it too", exact=True)
    return weights, left_out


def _ends_in_one_of(name: str, names: Weights) -> bool:
    return any(name.split(".", count)[-1] in names for count in range(name.count(".") + 1))


def _differ(saved: Weights, weights: Weights) -> bool:
    return weights.keys() != saved.keys() or any(value is not saved[name] for name, value in weights.items())


def _note_conversion(plan: Plan, entry: str, library: str, saved: Weights, weights: Weights) -> None:
    if _differ(saved, weights):
        plan.note("renamed", entry, "", f"its weights were converted from the form that {library} saves", exact=True)


def _in_saved_order(weights: dict[str, Any], saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """Optimizer state without names is checked against this order. A sorted file says nothing against the live one."""
    if list(saved) == sorted(saved):
        return {name: weights[name] for name in live if name in weights} | weights
    places = {id(value): place for place, value in enumerate(saved.values())}
    return dict(sorted(weights.items(), key=lambda item: places.get(id(item[1]), len(places))))
