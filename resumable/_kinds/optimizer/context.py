"""What the parts of an optimizer's plan share."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ..._format.snapshot import SavedOptimizer
from ..._format.tree import ParameterName
from ..._plan.plan import Plan
from ..._report import Kind
from ..base import Live
from ..parameters import Slot
from ..weights import Weights
from .parts import Part
from .references import Leaf, References, references_in


@dataclass(frozen=True)
class Context:
    entry: str
    plan: Plan
    live: Live
    weights: Weights
    saved: SavedOptimizer
    references: References
    bound: Collection[str]  # The entries that the checkpoint has.
    raw: bool = False  # It came in torch's layout, and has been given live names already.
    ambiguous: set[str] = field(default_factory=set)  # Parameters whose nameless state could not be told apart.

    def note(self, kind: Kind, name: str, detail: str, **effect: bool) -> None:
        self.plan.note(kind, self.entry, name.removeprefix("model/"), detail, **effect)

    def live_name(self, name: str) -> str:
        if self.raw:
            return name
        targets, parameters = self.weights.targets, self.live.parameters
        spellings = [targets.get(n, n) for n in (name, *self.saved.parameters.get(name, {}).get("aliases", ()))]
        return parameters.primary(next((n for n in spellings if n in parameters.by_name), spellings[0]))

    def can_make(self, value: Any) -> bool:
        """Whether every parameter and class that a saved value refers to is here."""
        return all(
            self.references.knows(self.live_name(item.name))
            if isinstance(item, ParameterName)
            else self.references.class_of(item) is not None
            for item in references_in(value)
        )

    def make(self, value: Any, leaf: Leaf) -> Any:
        return self.references.to_live(value, self.live_name, leaf)


class PartLoad:
    """What one optimizer, outer or wrapped, is to hold."""

    def __init__(self, context: Context, part: Part, saved: SavedOptimizer) -> None:
        self.part, self.saved = part, saved
        # By group, and by tensor in the group.
        self.slots: list[list[list[Slot]]] = [
            list(map(context.live.parameters.slots, g["params"])) for g in part.groups
        ]
        self.live_order = [[slot.name for slots in group for slot in slots] for group in self.slots]
        self.saved_order = [list(map(context.live_name, group["params"])) for group in saved.groups]
        self.states: dict[str, Any] = {}  # By live name, as are the specs.
        self.specs: dict[str, Any] = {}
        self.shared: dict[Any, Any] = {}
        self.intact = True  # The same parameters as when saved, in whatever order, each with its state as it was.
        self.table: dict[Any, Any] = {}  # The new `optimizer.state`, once allocated.

    @property
    def fused(self) -> bool:
        return any(slot.tensor is not slot.owner for group in self.slots for slots in group for slot in slots)
