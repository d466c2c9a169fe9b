"""The plan for one optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._format.lazy import ComputedTensor, LazyTensor, Transfer, fill, realize
from ..._format.snapshot import SavedOptimizer
from ..._format.tensors import dtype_name
from ..._format.tree import ParameterName, equivalent, leaves
from ..._plan.groups import CODE_KEYS, GroupPlan, merge_group, trace_groups
from ..._plan.nameless import fits
from ..._plan.plan import Plan, Step
from ..._plan.problems import describe_shapes
from ..._plan.resize import resize_state
from ..._report import abridge, brief
from ..base import Live
from ..inplace import overlay
from ..parameters import Slot, live_shape
from .classes import complete_state, other_class
from .own import back_up, has_own_loader, run_own_loader, split_extras
from .parts import Part, is_code
from .placement import Placement, why_not_fusable
from .references import References, references_in
from .settings import settings_of, write_setting

if TYPE_CHECKING:
    from . import OptimizerEntry


def fingerprint(state: Any) -> list[Any]:
    """Changes when a value is replaced or written to."""
    return [(id(v), v._version) if isinstance(v, Tensor) and not v.is_inference() else id(v) for _, v in leaves(state)]


@dataclass
class _PartLoad:
    """What one optimizer, outer or wrapped, is to hold."""

    part: Part
    slots: list[list[list[Slot]]]  # By group and by tensor.
    saved_order: list[list[str]]  # The saved groups, in live names.
    states: dict[str, Any] = field(default_factory=dict)  # By live name.
    specs: dict[str, Any] = field(default_factory=dict)
    shared: dict[Any, Any] = field(default_factory=dict)
    intact: bool = True  # The same parameters as when saved, in whatever order, each with its state as it was.
    table: dict[Any, Any] = field(default_factory=dict)  # The new `optimizer.state`, once allocated.

    @property
    def live_order(self) -> list[list[str]]:
        return [[slot.name for slots in group for slot in slots] for group in self.slots]


class OptimizerLoad:
    def __init__(
        self, entry: OptimizerEntry, plan: Plan, live: Live, saved: SavedOptimizer, ambiguous: set[str] | None = None
    ) -> None:
        """`ambiguous` is given for state from another tool, which already has live names."""
        self.entry, self.name, self.plan, self.live, self.saved = entry, entry.name, plan, live, saved
        self.raw, self.ambiguous = ambiguous is not None, ambiguous or set()
        self.references = References(entry.part, live.parameters)
        self.placement = Placement()
        self.loads: list[_PartLoad] = []
        self.group_steps: list[Callable[[], None]] = []
        self.own: Any = None  # The optimizer's own state dict, if it can be used whole.
        self.extras: Any = None  # Otherwise, what of it does not go by position.

    def note(self, kind: str, name: str, detail: str, **effect: bool) -> None:
        self.plan.note(kind, self.name, name.removeprefix("model/"), detail, **effect)

    def live_name(self, name: str) -> str:
        if self.raw:
            return name
        targets, parameters = self.plan.weights.targets, self.live.parameters
        spellings = [targets.get(n, n) for n in (name, *self.saved.parameters.get(name, {}).get("aliases", ()))]
        return parameters.primary(next((n for n in spellings if n in parameters.by_name), spellings[0]))

    def add_steps(self) -> None:
        problems = len(self.plan.problems)
        self._plan_part(self.entry.part, self.saved)
        if len(self.plan.problems) > problems:
            return
        custom = has_own_loader(self.entry.part)
        if custom:
            self._plan_own()
        # Beside existing state, new state would be a second copy. It is then read once the old has been let go.
        early = custom or not any(load.part.state for load in self.loads)

        def apply() -> None:
            if not early:
                for load in self.loads:
                    self._install(load, self._kept(load))
                fill(self._allocate())
            for load in self.loads:
                self._install(load, {**self._kept(load), **load.table})
            if custom:
                self._run_own_loader()

        def finish() -> None:
            for step in self.group_steps:
                step()
            for load in self.loads:
                for group in load.part.stepper.param_groups:
                    for parameter in group["params"]:
                        complete_state(load.part, parameter, self._outer_group(load.part, group))

        backup = (lambda: back_up(self.entry.part)) if custom else None
        self.plan.steps += Step(self.name, apply, self._allocate if early else None, backup), Step(self.name, finish)

    @staticmethod
    def _outer_group(part: Part, group: dict[str, Any]) -> dict[str, Any]:
        if not part.partial:
            return group
        return {**group, **next(o for i, o in zip(part.stepper.param_groups, part.groups, strict=True) if i is group)}

    def _plan_part(self, part: Part, saved: SavedOptimizer) -> None:
        inner = part.inner()
        difference = other_class(saved, part)
        if difference is None and not self.raw and inner.keys() != saved.inner.keys():
            difference = (
                f"it wrapped {sorted(saved.inner) or 'nothing'} when saved, and {sorted(inner) or 'nothing'} here"
            )
        if difference is not None:
            return self.plan.refuse(self.name, f"another optimizer: {difference}")
        slots = [[self.live.parameters.slots(p) for p in group["params"]] for group in part.groups]
        load = _PartLoad(part, slots, [[self.live_name(name) for name in group["params"]] for group in saved.groups])
        if all(part.state is not other.part.state for other in self.loads):
            self.loads.append(load)
            self._plan_states(load, saved)
        if any(id(group) not in self.plan.groups for group in part.groups):
            self._plan_groups(load, saved)
        for attribute, fields in saved.inner.items():
            self._plan_part(inner[attribute], SavedOptimizer(**fields))
        return None

    def _plan_states(self, load: _PartLoad, saved: SavedOptimizer) -> None:
        sources: dict[str, str] = {}
        for group, names in zip(saved.groups, load.saved_order, strict=True):
            for old, name in zip(group["params"], names, strict=True):
                if sources.setdefault(name, old) != old:
                    self.note("tie", old, f"is now tied to {name}; its own state is dropped", warn=True)
        here = {name for names in load.live_order for name in names}
        for name, old in sources.items():
            if name not in here:
                load.intact = False
                if not (self.ambiguous and old.startswith("position ")):
                    asked = name in self.plan.weights.skipped
                    self.note("dropped", name, "is no longer in the optimizer", warn=not asked)
        for group, members in zip(load.part.groups, load.slots, strict=True):
            for parameter, slots in zip(group["params"], members, strict=True):
                if not slots:
                    load.intact = False
                    self.note(
                        "fresh", "", f"a parameter of shape {live_shape(parameter)} belongs to no entry", warn=True
                    )
                for slot in slots:
                    self._plan_state(load, saved, slot, sources.get(slot.name), group)
                fused = slots and slots[0].tensor is not parameter
                if fused and (why := why_not_fusable(slots, [load.states.get(slot.name) for slot in slots])):
                    self.plan.refuse(self.name, f"{abridge([s.name for s in slots])} share a buffer here, but {why}")
        moved = [n for names in load.saved_order for n in names] != [n for names in load.live_order for n in names]
        if (moved or not load.intact) and _spans_parameters(load.part, saved):
            self.plan.refuse(
                self.name, "its state spans all parameters, which are no longer the same and in the same order"
            )
        elif moved and load.intact:
            self.note("reordered", "", "its parameters are in another order; state follows their names", exact=True)
        for key, value in saved.shared.items():
            if not self._can_make(value) or (not load.intact and references_in(value)):
                self.note(
                    "fresh", str(key), "refers to parameters or classes that have changed; starts fresh", warn=True
                )
            else:
                load.shared[key] = value

    def _plan_state(self, load: _PartLoad, saved: SavedOptimizer, slot: Slot, old: str | None, group: Any) -> None:
        name, weights = slot.name, self.plan.weights
        aliases = self.live.parameters.names(slot.tensor)
        state, spec = saved.state.get(old or ""), dict(saved.parameters.get(old or "", {}))
        if self.raw:
            spec["builtin"] = load.part.builtin
            if (weight := weights.saved.get(name)) is not None:
                spec["shape"] = tuple(weight.shape)
                spec.update({} if load.part.builtin else {"dtype": dtype_name(weight.dtype)})
        else:
            spec.setdefault("order", None)
        before, after = spec.get("shape", live_shape(slot.tensor)), live_shape(slot.tensor)
        reason, asked = None, False
        if weights.skipped.issuperset(aliases) or (weights.skipped.intersection(aliases) and old is None):
            reason, asked = "was skipped", True
        elif old is None:
            reason = "is new in the optimizer"
            if name in self.ambiguous:
                reason = "cannot be told from others of its shape without order=[names]"
        elif state and not self._can_make(state):
            reason = "its state refers to parameters or classes that are not here"
        elif state and self.raw and load.part.builtin and not fits(state, before, known_state=True):
            reason = "its saved state has another shape"
        elif state and before and after and tuple(before) != after:
            reason = describe_shapes(before, after)
            if weights.resized.intersection(aliases) and isinstance(state, dict):
                load.intact = False
                state = resize_state(state, before, after, group, _resized_weight(slot, weights.saved.get(name)))
                reason, asked = (
                    (f"was resized, and the meaning of {state} is unknown" if isinstance(state, str) else None),
                    False,
                )
                if reason is None:
                    self.note("resized", name, "new slots get zero momentum and the mean second moment")
        if reason is not None:
            load.intact = False
            self.note(
                "ambiguous" if name in self.ambiguous else "fresh", name, f"{reason}; starts fresh", warn=not asked
            )
        elif state:
            load.states[name], load.specs[name] = state, spec

    def _can_make(self, value: Any) -> bool:
        return all(
            self.references.knows(self.live_name(item.name))
            if isinstance(item, ParameterName)
            else self.references.class_of(item) is not None
            for item in references_in(value)
        )

    def _plan_groups(self, load: _PartLoad, saved: SavedOptimizer) -> None:
        part, prefer, order = load.part, self.plan.options.prefer, load.live_order
        groups = realize([{key: group[key] for key in ("settings", "built", "unknown")} for group in saved.groups])
        schedulers = [entry for entry in self.live.of_kind("scheduler") if entry.drives(part.groups)]
        schedule_keys = {key for entry in schedulers for key in entry.group_arguments()}
        lineages = trace_groups(load.saved_order, order)
        for index, (group, lineage) in enumerate(zip(part.groups, lineages, strict=True)):
            if id(group) in self.plan.groups:
                continue
            code = self.entry.origins.code(part, index)
            current = settings_of(group, self.references.to_saved)
            merged = merge_group(lineage, current, code, groups, prefer, schedule_keys)
            self.plan.groups[id(group)] = merged
            self.group_steps.append(self._group_step(part, index, merged, current))
            label = abridge([name.removeprefix("model/") for name in order[index]], 2)
            if not lineage.same and lineage.sources:
                self.note("regrouped", label, "its group was split or merged", exact=True)
            for key, (there, here) in merged.conflicts.items():
                if key not in schedule_keys:
                    self._note_conflict(label, key, there, here, merged)

    def _note_conflict(self, label: str, key: str, there: Any, here: Any, merged: GroupPlan) -> None:
        restored = merged.lineage.same and key not in merged.code_won
        outcome = 'the saved one is used; prefer="code" takes the other' if restored else "the one here is used"
        detail = f"{key} {brief(there)} saved, {brief(here)} here; {outcome}"
        self.note("setting", label, detail, exact=restored, warn=self.plan.options.prefer == "auto")

    def _group_step(self, part: Part, index: int, merged: GroupPlan, before: dict[str, Any]) -> Callable[[], None]:
        def write() -> None:
            group = part.groups[index]
            device = group["params"][0].device if group["params"] else "cpu"
            for key in [
                k for k, v in group.items() if k not in CODE_KEYS and k not in merged.values and not is_code(v)
            ]:
                del group[key]  # Left by steps of the run that is being abandoned.
            for key, value in merged.values.items():
                if references_in(value):
                    if not equivalent(value, before.get(key)) and self._can_make(value):
                        group[key] = self.references.to_live(value, self.live_name, lambda _, item: item)
                elif key in ("lr", "initial_lr") and isinstance(value, Tensor) and not isinstance(group["lr"], Tensor):
                    group[key] = value.item()
                else:
                    moved = isinstance(value, Tensor) and (value.dim() or key in ("lr", "initial_lr"))
                    write_setting(group, key, value.to(device, copy=True) if moved else value)
            self.entry.origins.loaded(part, index, merged.built)

        return write

    def _plan_own(self) -> None:
        own = self.saved.own
        if own is not None and all(load.intact and _unfused(load) for load in self.loads) and self._can_make(own):
            self.own = own
        elif own is not None:
            covered = {id(leaf) for _, leaf in leaves([self.saved.state, self.saved.shared, self.saved.inner])}
            self.extras, lost = split_extras(own, covered)
            for key in lost:
                self.note("fresh", key, "is kept by position, and the parameters have changed; starts fresh", warn=True)

    def _allocate(self) -> Sequence[Transfer]:
        place, make = self.placement, self.references.to_live
        for load in self.loads:
            held = {id(p) for group in load.part.stepper.param_groups for p in group["params"]}
            for group, members in zip(load.part.groups, load.slots, strict=True):
                for parameter, slots in zip(group["params"], members, strict=True):
                    states = [load.states.get(slot.name) for slot in slots]
                    if id(parameter) not in held or not any(states):
                        continue
                    spec = next(load.specs[slot.name] for slot in slots if slot.name in load.specs)
                    if slots[0].tensor is parameter:
                        load.table[parameter] = make(states[0], self.live_name, place.beside(parameter, group, spec))
                    else:
                        load.table[parameter] = place.fuse(slots, states, group, spec)
            load.table |= make(load.shared, self.live_name, place.near(next(load.part.parameters(), None)))
        near = place.near(next(self.entry.part.parameters(), None))
        self.own, self.extras = make([self.own, self.extras], self.live_name, near)
        return place.transfers

    def _kept(self, load: _PartLoad) -> dict[Any, Any]:
        """Live state that is as the constructor made it, for whatever starts fresh."""
        return {k: s for k, s in load.part.state.items() if self.entry.constructed.get(id(s)) == fingerprint(s)}

    @staticmethod
    def _install(load: _PartLoad, table: dict[Any, Any]) -> None:
        load.part.state.clear()
        load.part.state.update(table)

    def _run_own_loader(self) -> None:
        outer, by_name = self.entry.part, self.live.parameters.by_name
        tables = [
            {key: s.copy() if type(s) is dict else s for key, s in load.part.state.items()} for load in self.loads
        ]
        if self.own is None:
            run_own_loader(outer, lambda: _with(outer.optimizer.state_dict(), self.extras), {})
        else:
            layouts = {
                id(load.part.groups): [[by_name[n] for n in names] for names in load.saved_order] for load in self.loads
            }
            run_own_loader(outer, lambda: self.own, layouts)
        for load, table in zip(self.loads, tables, strict=True):  # Undo its casts, and keep what it has added.
            for key, state in table.items():
                added = load.part.state.get(key)
                load.part.state[key] = (
                    {**added, **state}
                    if type(added) is dict and type(state) is dict and isinstance(key, Tensor)
                    else state
                )


def _with(state: Any, extras: Any) -> Any:
    return {**state, **extras} if extras else state


def _unfused(load: _PartLoad) -> bool:
    return all(slot.tensor is slot.owner for group in load.slots for slots in group for slot in slots)


def _resized_weight(slot: Slot, saved: LazyTensor | None) -> LazyTensor:
    return ComputedTensor.of(slot.tensor) if saved is None else overlay(slot.tensor, saved)


def _spans_parameters(part: Part, saved: SavedOptimizer) -> bool:
    """Whether some state is one flat vector over several parameters, as LBFGS's is."""
    if isinstance(part.stepper, torch.optim.LBFGS):
        return bool(saved.state)
    sizes = [math.prod(spec.get("shape", ())) for spec in saved.parameters.values()]
    if part.builtin or len(sizes) < 2:
        return False
    tensors = (leaf for _, leaf in leaves([saved.state, saved.shared]) if isinstance(leaf, LazyTensor))
    return sum(sizes) > max(sizes) and any(tensor.shape == (sum(sizes),) for tensor in tensors)
