"""Weights that share memory on one side of a load only."""

from __future__ import annotations

from ..._plan.plan import Plan
from ..aliases import place_of
from ..weights import Weights


def note_changed_ties(plan: Plan, weights: Weights, *, foreign: bool) -> None:
    """Also between entries. Other tools may store a tied weight twice, so with their files only a lost tie shows."""
    first_by_source: dict[int, str] = {}
    first_by_place: dict[object, str] = {}
    for name, (tensor, saved) in weights.written.items():
        if not tensor.requires_grad or not saved.shape.numel():
            continue
        tied_there = first_by_source.setdefault(id(saved), name)
        tied_here = first_by_place.setdefault(place_of(tensor), name)
        entry, short = name.rpartition("/")[::2] if "/" in name else (name, "")
        if place_of(weights.written[tied_there][0]) != place_of(tensor):
            plan.note("tie", entry, short, f"was tied to {tied_there}, and is not here", warn=True)
        elif weights.written[tied_here][1] is not saved and not foreign:
            plan.note("tie", entry, short, f"is tied to {tied_here}, and was not when saved", warn=True)
