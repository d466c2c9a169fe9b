"""The result of a load's first stage, which optimizer state and copies of the weights follow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property

from torch import Tensor

from .._format.lazy import LazyTensor
from .._plan.names import bare
from .._plan.plan import Plan
from .aliases import place_of


@dataclass(frozen=True)
class Weights:
    """What becomes of the weights. Names are full names."""

    targets: dict[str, str] = field(default_factory=dict)  # Live name by saved name.
    saved: dict[str, LazyTensor] = field(default_factory=dict)  # By live name, in the checkpoint's order.
    written: dict[str, tuple[Tensor, LazyTensor | Tensor]] = field(default_factory=dict)  # Live tensor, new value.
    skipped: set[str] = field(default_factory=set)
    resized: set[str] = field(default_factory=set)
    gone: set[str] = field(default_factory=set)  # Saved, but not here.

    @classmethod
    def join(cls, parts: Iterable[Weights]) -> Weights:
        whole = cls()
        for part in parts:
            for table in fields(cls):
                getattr(whole, table.name).update(getattr(part, table.name))
        return whole

    @cached_property
    def by_short_name(self) -> dict[str, dict[str, str]]:
        """`targets` by live entry and by saved name, also without wrappers."""
        found: dict[str, dict[str, str]] = {}
        for old, new in self.targets.items():
            names, short = found.setdefault(new.rpartition("/")[0], {}), old.rpartition("/")[2]
            names[short] = new
            names.setdefault(bare(short), new)
        return found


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
