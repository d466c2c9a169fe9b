"""Modules whose frozen base is stored as fingerprints alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import nn

from ..._format.tensors import is_sharded
from ..._graph.contents import fingerprints
from ..._graph.wrappers import clean_parameters
from ..._plan.plan import Plan

M = TypeVar("M", covariant=True)
Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Trainable(Generic[M]):
    """What `trainable` returns. The registry keeps the module, and gives the fingerprints to its entry."""

    module: M
    fingerprints: Mapping[str, str]


@dataclass(frozen=True)
class Fingerprint:
    """Stands for a weight of the base while names are matched."""

    text: str


def trainable(model: Module) -> Trainable[Module]:
    """Register a module without its frozen base: `ResumableState(resumable.trainable(model), optimizer)`.

    `state.model` is still the module. A frozen parameter that is unchanged since this call is stored as a fingerprint
    alone, and a load checks the live one against it. Buffers, and parameters that have changed, are stored whole.

    Args:
        model: The module, with its base loaded, cast and wrapped.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trainable takes an nn.Module, not a {type(model).__name__}.")
    return Trainable(model, fingerprints(dict(clean_parameters(model))))


def unchanged_base(weights: Mapping[str, object], built: Mapping[str, str]) -> dict[str, str]:
    """Every save reads the whole base, since a write through `.data` leaves no other trace."""
    frozen = {n: w for n, w in weights.items() if n in built and isinstance(w, nn.Parameter) and not w.requires_grad}
    return {name: text for name, text in fingerprints(frozen).items() if text == built[name]}


def changed_shards(weights: Mapping[str, object], built: Mapping[str, str]) -> set[str]:
    """The sharded weights that this rank would store whole. Then every rank must, though its part may be unchanged."""
    sharded = {name: weight for name, weight in weights.items() if name in built and is_sharded(weight)}
    return sharded.keys() - unchanged_base(sharded, built)


def check_base(plan: Plan, entry: str, weights: Mapping[str, object], saved: Mapping[str, Fingerprint]) -> None:
    live = fingerprints({name: weights.get(name) for name in saved})
    others = [name for name in saved if name in weights and live.get(name) != saved[name].text]
    detail = "not stored, and other than the frozen base that the checkpoint was trained on"
    if others and plan.options.strict:
        cure = "load that base first, in the same dtype and sharding, or go on with this one with strict=False"
        plan.refuse(entry, detail, cure, names=others)
    else:
        for name in others:
            plan.note("base", entry, name, f"{detail}; keeps its live value", warn=True)
