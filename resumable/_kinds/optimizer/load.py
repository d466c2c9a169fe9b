"""The steps that load one optimizer, with those that it wraps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._format.lazy import ComputedTensor, Transfer, fill
from ..._format.snapshot import SavedOptimizer
from ..._format.tree import leaves, map_leaves
from ..._plan.plan import Step
from ..gradients import grad_of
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
        self._made_own: Any = None  # Those two with live tensors, once allocated.
        self._made_extras: Any = None

    def add_steps(self) -> None:
        plan, entry = self.context.plan, self.context.entry
        self._plan_part(self.outer, self.context.saved)
        former = [dict(load.part.state) for load in self.loads]
        if has_own_loader(self.outer):
            self._plan_own()
            install = self._install_with_own_loader
            # That is a trial, while all can be undone. It may also copy from the weights, so it runs again after them.
            plan.steps.append(Step(entry, install, self._allocate, backup=partial(back_up_optimizer, self.outer)))
            plan.steps.append(Step(entry, partial(self._refill, former, install) if any(former) else install))
        elif any(former):
            plan.steps.append(Step(entry, partial(self._refill, former, self._install)))
        else:
            plan.steps.append(Step(entry, self._install, self._allocate))
        if any(former) and self.context.live.has_cuda_graph:
            self._note_dropped_state()

    def _note_dropped_state(self) -> None:
        detail = "has no saved state to fill its own with, so a CUDA graph that holds this step must be captured again"
        for load in self.loads:
            for slot in (slot for group in load.slots for slots in group for slot in slots):
                if load.part.state.get(slot.owner) and slot.name not in load.states:
                    self.context.note("fresh", slot.name, detail, warn=True)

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

    def _allocate(self, former: Sequence[dict[Any, Any]] = ()) -> Sequence[Transfer]:
        """`former` has each part's live state, to be filled where it fits. What does not fit is let go at once."""
        place, make = Placement(self._off_limits() if former else ()), self.context.make
        near = place.near(next(self.outer.parameters(), None))
        for load, table in zip(self.loads, former or [{} for _ in self.loads], strict=True):
            load.table = {}
            held = {id(p) for group in load.part.stepper.param_groups for p in group["params"]}
            for group, members in zip(load.part.groups, load.slots, strict=True):
                for parameter, slots in zip(group["params"], members, strict=True):
                    states, present = [load.states.get(slot.name) for slot in slots], table.pop(parameter, None)
                    if id(parameter) not in held or not any(states):
                        continue
                    place.offer(next(filter(None, states)), present)
                    spec = next(load.specs[slot.name] for slot in slots if slot.name in load.specs)
                    if slots[0].tensor is parameter:
                        load.table[parameter] = make(states[0], place.beside(parameter, group, spec))
                    else:
                        load.table[parameter] = place.fuse(slots, states, group, spec)
            place.offer(load.shared, table)
            load.table |= make(load.shared, near)
            table.clear()
        self._made_own, self._made_extras = make([self.own, self.extras], near)
        return place.transfers

    def _off_limits(self) -> Iterator[Tensor]:
        """Live state may share memory with the parameters, their gradients, or the dict that is being loaded."""
        for parameter in self.outer.parameters():
            yield from (tensor for tensor in (parameter, grad_of(parameter)) if tensor is not None)
        saved = self.context.saved
        for _, value in leaves([saved.state, saved.shared, saved.inner, saved.own]):
            if isinstance(value, ComputedTensor) and value.source is not None:
                yield value.source

    def _install(self) -> None:
        for load in self.loads:
            table = self.origins.constructed(load.part) | load.table
            load.part.state.clear()
            load.part.state.update(table)

    def _refill(self, former: Sequence[dict[Any, Any]], install: Callable[[], None]) -> None:
        """Live state cannot be put back, so it is written to only once the whole checkpoint has been verified."""
        for load in self.loads:
            load.table = {}
        self._made_own = self._made_extras = None
        self._install()  # Now only `former` holds the old state.
        fill(self._allocate(former))
        install()

    def _install_with_own_loader(self) -> None:
        self._install()
        tables = [{k: s.copy() if type(s) is dict else s for k, s in load.part.state.items()} for load in self.loads]
        if self.own is None:
            state = self.outer.optimizer.state_dict()
            run_own_loader(self.outer, {**state, **self._made_extras} if self.extras else state, {})
        else:
            find = self.context.live.parameters.by_name.__getitem__
            layouts = {id(x.part.groups): [list(map(find, names)) for names in x.saved_order] for x in self.loads}
            run_own_loader(self.outer, map_leaves(self._made_own, lambda leaf: leaf), layouts)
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
