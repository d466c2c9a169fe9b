"""The steps that load one optimizer, with those that it wraps."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._format.lazy import Transfer, fill
from ..._format.snapshot import SavedOptimizer
from ..._format.tree import leaves, map_leaves
from ..._plan.plan import Step
from .classes import complete_state, other_class
from .context import Context, PartLoad
from .groups import GroupLoad, plan_groups
from .merge import Groups
from .own import back_up_optimizer, has_own_loader, run_own_loader, split_extras
from .parts import Part
from .placement import Placement
from .settings import Origins
from .states import plan_states


class OptimizerLoad:
    def __init__(self, context: Context, outer: Part, origins: Origins, planned: Collection[int]) -> None:
        self.context, self.outer, self.origins, self._planned = context, outer, origins, set(planned)
        self.loads: list[PartLoad] = []
        self.groups: list[GroupLoad] = []
        self.own: Any = None  # The optimizer's own state dict, if it can be used whole.
        self.extras: Any = None  # Otherwise, what of it does not go by position.

    def add_steps(self) -> None:
        plan, entry = self.context.plan, self.context.entry
        self._plan_part(self.outer, self.context.saved)
        if has_own_loader(self.outer):
            self._plan_own()
            step = Step(
                entry, self._install_with_own_loader, self._allocate, backup=partial(back_up_optimizer, self.outer)
            )
            # That is a trial, while all can be undone. It may also copy from the weights, so it runs again after them.
            plan.steps.append(Step(entry, self._install_with_own_loader))
        elif any(load.part.state for load in self.loads):
            step = Step(entry, self._replace)
        else:
            step = Step(entry, self._install, self._allocate)
        plan.steps.append(step)

    def _plan_part(self, part: Part, saved: SavedOptimizer) -> None:
        context, inner = self.context, part.inner()
        difference = other_class(saved, part)
        if difference is None and not context.raw and inner.keys() != saved.inner.keys():
            difference = f"it wrapped {sorted(saved.inner) or 'none'} when saved, and {sorted(inner) or 'none'} here"
        if difference is not None:
            context.plan.refuse(context.entry, f"another optimizer: {difference}")
            return
        load = PartLoad(context, part, saved)
        if all(part.state is not other.part.state for other in self.loads):
            self.loads.append(load)
            plan_states(context, load)
        self.groups += plan_groups(context, load, self.origins, self._planned)
        self._planned.update(map(id, part.groups))
        for attribute, fields in saved.inner.items():
            self._plan_part(inner[attribute], SavedOptimizer(**fields))

    def _plan_own(self) -> None:
        context, saved = self.context, self.context.saved
        if saved.own is None:
            return
        if all(load.intact and not load.fused for load in self.loads) and context.can_make(saved.own):
            self.own = saved.own
            return
        covered = {id(leaf) for _, leaf in leaves([saved.state, saved.shared, saved.inner])}
        self.extras, lost = split_extras(saved.own, covered)
        for key in lost:
            context.note("fresh", key, "is kept by position, and the parameters have changed; starts fresh", warn=True)

    def _allocate(self) -> Sequence[Transfer]:
        place, make = Placement(), self.context.make
        near = place.near(next(self.outer.parameters(), None))
        for load in self.loads:
            held = {id(p) for group in load.part.stepper.param_groups for p in group["params"]}
            for group, members in zip(load.part.groups, load.slots, strict=True):
                for parameter, slots in zip(group["params"], members, strict=True):
                    states = [load.states.get(slot.name) for slot in slots]
                    if id(parameter) not in held or not any(states):
                        continue
                    spec = next(load.specs[slot.name] for slot in slots if slot.name in load.specs)
                    if slots[0].tensor is parameter:
                        load.table[parameter] = make(states[0], place.beside(parameter, group, spec))
                    else:
                        load.table[parameter] = place.fuse(slots, states, group, spec)
            load.table |= make(load.shared, near)
        self.own, self.extras = make([self.own, self.extras], near)
        return place.transfers

    def _install(self) -> None:
        for load in self.loads:
            table = self.origins.constructed(load.part) | load.table
            load.part.state.clear()
            load.part.state.update(table)

    def _replace(self) -> None:
        """Beside existing state, new state would be a second copy. So it is read once the old has been let go."""
        self._install()
        fill(self._allocate())
        self._install()

    def _install_with_own_loader(self) -> None:
        self._install()
        tables = [{k: s.copy() if type(s) is dict else s for k, s in load.part.state.items()} for load in self.loads]
        if self.own is None:
            state = self.outer.optimizer.state_dict()
            run_own_loader(self.outer, {**state, **self.extras} if self.extras else state, {})
        else:
            find = self.context.live.parameters.by_name.__getitem__
            layouts = {id(x.part.groups): [list(map(find, names)) for names in x.saved_order] for x in self.loads}
            run_own_loader(self.outer, map_leaves(self.own, lambda leaf: leaf), layouts)
        for load, table in zip(self.loads, tables, strict=True):  # Undo its casts, and keep what it has added.
            for key, state in table.items():
                added: Any = load.part.state.get(key)
                both = isinstance(key, Tensor) and type(added) is dict and type(state) is dict
                load.part.state[key] = {**added, **state} if both else state

    def write_settings(self, final: Groups) -> None:
        for group in self.groups:
            group.write(final[group.group_id])
        for part in (load.part for load in self.loads):
            for stepped, shown in zip(part.stepper.param_groups, part.groups, strict=True):
                settings = stepped | shown  # Two dicts under ZeRO only.
                for parameter in stepped["params"]:
                    complete_state(part, parameter, settings)
