"""Which weights are read straight into place, and which go through a module's own load code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from ..._format.tensors import copy_overlap, is_sharded
from ..._graph.wrappers import unwrapped
from ..._plan.names import all_prefixes, prefixes
from ..._plan.plan import Plan, Step
from ..aliases import has_memory
from ..inplace import copy_into
from ..rebuild import Rebuild
from .hooks import Hooked, find_hooked
from .layout import Layout
from .matching import Match


class Routing:
    """`metadata` gives a submodule's saved version. `remade` are the buffers that may take another shape or dtype,
    each with whether it keeps its live dtype."""

    def __init__(
        self, plan: Plan, layout: Layout, match: Match, metadata: Callable[[str], Any], remade: Mapping[str, bool]
    ) -> None:
        self.plan, self.layout, self.match, self.metadata, self.remade = plan, layout, match, metadata, remade
        self.entry, self.weights = layout.entry, layout.weights

    def add_steps(self, values: dict[str, Any], kept: Collection[str]) -> None:
        """`kept` are the weights that keep their live values. What a module's hooks settle is taken out of `match`."""
        unmatched = [*self.match.missing, *self.match.unexpected, *self.match.misshapen]
        hooked = self._hooked(values, unmatched)
        routed: dict[str | None, dict[str, Any]] = defaultdict(dict)
        for name, value in values.items():
            routed[_part_of(name, hooked)][name] = value
        for name in self.weights.keys() & kept:
            if (part := _part_of(name, hooked)) is not None and not is_lazy(self.weights[name]):
                routed[part][name] = self.weights[name]
        troubled = defaultdict(list)
        for name in unmatched:
            troubled[_part_of(name, hooked)].append(name)
        for part, names in troubled.items():
            if part is not None:
                self._rehearse(hooked[part], routed[part], names)
        self._add_direct_step({n: v for n, v in routed.pop(None, {}).items() if n in self.weights or n in self.remade})
        for part, some in routed.items():
            self._add_hooked_step(hooked[str(part)], some)

    def _hooked(self, values: Mapping[str, Any], unmatched: list[str]) -> dict[str, Hooked]:
        held = {id(tensor) for _, tensor in self.layout.tensors() if not is_lazy(tensor)}
        indirect = [name for name in values if name in self.weights and id(self.weights[name]) not in held]
        migrating = [name for name, now in self.layout.metadata.items() if self.metadata(name) != now]
        irregular = all_prefixes([*indirect, *unmatched, *migrating, *self.remade])
        hooked = {part.name: part for part in find_hooked(self.layout.root, {"", *irregular} if irregular else ())}
        if any(_part_of(name, hooked) is None for name in indirect):
            return {"": Hooked("", unwrapped(self.layout.root), top=True)}
        return hooked

    def _ready(self, values: dict[str, Any]) -> Rebuild:
        """Makes what `load_state_dict` is given: sharded tensors sharded, and extra state with its classes."""
        guides = {n: v for n in values if is_sharded(v := self.weights.get(n)) or not isinstance(v, Tensor)}
        return Rebuild(self.plan, self.entry, values, guides)

    def _rehearse(self, part: Hooked, values: dict[str, Any], unmatched: list[str]) -> None:
        lazy = {name for name, weight in self.weights.items() if is_lazy(weight)}
        outcome = part.rehearse(self._ready({n: v for n, v in values.items() if n not in lazy})(), self.metadata)
        if outcome is None:
            return
        match, (missing, unexpected), tried = self.match, outcome, set(unmatched)
        missing = [n for n in missing if n in tried or (n in values and n not in lazy)]
        match.missing = [*(name for name in match.missing if name not in tried), *missing]
        match.unexpected = [*(name for name in match.unexpected if name not in tried), *unexpected]
        match.misshapen = [name for name in match.misshapen if name not in tried]
        for name in sorted(tried.difference(missing, unexpected)):
            present = name in values and name in self.weights
            self.plan.note("migrated", self.entry, name, "settled by the module's own load hook", exact=present)

    def _add_direct_step(self, values: dict[str, Any]) -> None:
        def apply() -> None:
            targets = {}
            for name, value in values.items():
                if name in self.remade and value is not None:
                    self.layout.buffers.put(name, value, keep_dtype=self.remade[name])
                elif value is not None:
                    targets[id(self.weights[name])] = value, self.weights[name]
            copy_into(list(targets.values()))

        self.plan.steps.append(Step(self.entry, apply))

    def _add_hooked_step(self, part: Hooked, values: dict[str, Any]) -> None:
        make = self._ready(values)
        changed = (self.match.skipped | self.match.resized).intersection(values) if part.runs_user_code else ()
        untouched = [name for name in changed if has_memory(self.weights[name]) and self.weights[name].is_leaf]

        def apply() -> None:
            ready = make()
            for name in self.remade.keys() & ready:
                if isinstance(ready[name], Tensor):
                    self.layout.buffers.put(name, ready[name], keep_dtype=self.remade[name])
            kept = {name: self.weights[name].detach().clone() for name in untouched}
            part.load(ready, self.metadata)
            for name, before in kept.items():  # A hook that migrates saved values has had these too.
                if name in self.match.resized:
                    overlap = tuple(map(slice, self.match.saved[name].shape))
                    before[overlap] = self.weights[name].detach()[overlap]
                copy_overlap(self.weights[name], before)

        self.plan.steps.append(Step(self.entry, apply, backup=part.backup if part.runs_user_code else None))


def _part_of(name: str, hooked: Collection[str]) -> str | None:
    return next((prefix for prefix in (*prefixes(name), "") if prefix in hooked), None) if hooked else None
