"""Learning rate schedulers, planned together with their optimizer's groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

from ..._compat import optimizers as private
from ..._format.lazy import realize
from ..._format.snapshot import Saved, SavedScheduler
from ..._format.tree import equivalent, is_flat
from ..._graph import Claims, Undo, back_up
from ..._plan.plan import Plan, Step
from ..base import AfterWeights, Assign, Entry, Live
from ..optimizer.merge import MOVING_KEYS, Built, GroupPlan, Groups, Lineage, trace_groups
from ..optimizer.parts import Part
from ..optimizer.settings import settings_of, write_setting
from ..rebuild import Rebuild
from . import nodes
from .functions import reads_state
from .merge import PER_GROUP, Node, ScheduleMerge, describe_type, read_state_dict, steps_taken
from .rates import Loading, describe_rates, move, settle_rates
from .replay import counts_steps, quietly

# Arguments that these schedulers keep in the optimizer's groups.
_GROUP_ARGUMENTS: dict[type, tuple[str, ...]] = {
    lr.OneCycleLR: ("lr", "max_lr", "min_lr", "base_momentum", "max_momentum"),
    lr.CyclicLR: ("lr", "base_momentum", "max_momentum"),
    SWALR: ("swa_lr",),
}


def _unwrapped(value: Any) -> Any:
    return value.scheduler if type(value).__name__ == "AcceleratedScheduler" else value


class SchedulerEntry(Entry):
    kind = "scheduler"

    def __init__(self, name: str, value: Any, assign: Assign) -> None:
        super().__init__(name, value, assign)
        self.scheduler = _unwrapped(value)
        self.code = nodes.to_node(self.scheduler)
        steps = steps_taken(self.code)
        self.unstepped = not Part.of(self.scheduler.optimizer).has_stepped() if steps is None else steps == 0
        self.origin: Node | None = self.code if self.unstepped else None  # The built node that a save records.
        self.start = [settings_of(group) for group in self.groups] if self.unstepped else None

    @staticmethod
    def accepts(value: object) -> bool:
        return nodes.is_scheduler(_unwrapped(value))

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.scheduler.optimizer.param_groups

    def drives(self, groups: Sequence[Mapping[str, Any]]) -> bool:
        return bool(groups) and any(group is groups[0] for group in self.groups)

    def group_arguments(self, groups: Sequence[Mapping[str, Any]]) -> set[str]:
        """A change in one of these is a change of schedule."""
        keys: set[str] = set()
        for scheduler in nodes.walk(self.scheduler) if self.drives(groups) else ():
            keys.update(key for cls, some in _GROUP_ARGUMENTS.items() if isinstance(scheduler, cls) for key in some)
            if getattr(scheduler, "cycle_momentum", False) and not getattr(scheduler, "use_beta1", False):
                keys.add("momentum")
        return keys

    def _names(self, live: Live) -> list[list[str]]:
        return [[slot.name for p in group["params"] for slot in live.parameters.slots(p)] for group in self.groups]

    def claim(self, claims: Claims, captured: object) -> None:
        for scheduler in nodes.walk(self.scheduler):
            for owner, names in nodes.stored_attributes(scheduler):
                claims.hide(owner, *names)

    def capture(self, live: Live) -> SavedScheduler:
        built = None if self.origin is None else nodes.as_saved(self.origin)
        return SavedScheduler(nodes.as_saved(nodes.to_node(self.scheduler)), built, self._names(live))

    def plan_fresh(self, groups: list[GroupPlan]) -> bool:
        """For a scheduler that is not loaded, on an optimizer that is. Whether it must `start_from_saved_rate`."""
        arguments = self.group_arguments(self.groups)
        for planned, group in zip(groups, self.groups, strict=True):
            planned.values |= {key: value for key, value in settings_of(group).items() if key in arguments}
            if "lr" in arguments:
                planned.take_code("lr", planned.code)
                planned.values["lr"] = settings_of(group)["lr"]
        return (
            counts_steps(self.scheduler) and steps_taken(nodes.to_node(self.scheduler)) == 0 and "lr" not in arguments
        )

    def start_from_saved_rate(self, plan: Plan, groups: list[GroupPlan], *, alone: bool) -> None:
        """Its first step has to be taken again, or a warm-up would multiply a rate that is warm already."""
        now, rebased = nodes.to_node(self.scheduler), False
        bases = [group.values.get("initial_lr") for group in groups]
        for group in groups:
            # A schedule that has ended leaves no rate to go on from.
            own = alone and (plan.options.prefer == "code" or not group.values["lr"])
            group.values["initial_lr"] = group.code.values["lr"] if own else group.values["lr"]
            rebased |= not equivalent(group.values["initial_lr"], group.code.values["lr"])
            group.code_won.add("lr")
        loading = Loading(self.name, self.scheduler, now, now, now, ScheduleMerge(groups, 0, False), self.start)
        with quietly():
            move([loading], whole=True)
        for group, base in zip(groups, bases, strict=True):
            group.code_won.discard("lr")
            if not alone:  # The group's base is the other scheduler's.
                group.values["initial_lr"] = base
        plan.steps.append(Step(self.name, lambda: nodes.restore(self.scheduler, loading.node)))
        if rebased:
            detail = f'starts at {describe_rates(groups)}, with the saved rate as its base; prefer="code" takes its own'
            plan.note("schedule", self.name, "", detail, warn=not plan.skip.entry(self.name))

    def _fitting(self, plan: Plan, saved: Saved, code: Node) -> SavedScheduler | None:
        if not isinstance(saved, SavedScheduler):
            node = read_state_dict(realize(saved.content), code, nodes.TRANSIENT)
            if isinstance(node, str):
                plan.refuse(self.name, node)
                return None
            saved = SavedScheduler(_without_empty_callables(node))
        there, here = describe_type(saved.current), describe_type(code)
        if there != here or saved.current["children"].keys() != code["children"].keys():
            plan.refuse(self.name, f"another scheduler: {there} saved, {here} here")
            return None
        return saved

    def plan(self, plan: Plan, load: AfterWeights, source: Saved, planned: Groups) -> Loading | None:
        """Adds its optimizer's groups to `planned` if they are not there. The rates are still to be settled."""
        code = self._code_now()
        if (saved := self._fitting(plan, source, code)) is None:
            return None
        current, built = Rebuild(plan, self.name, [saved.current, saved.built], None)()
        if not all(id(group) in planned for group in self.groups):
            planned |= self._plan_groups(plan, load, saved, current, built)
        groups = [planned[id(group)] for group in self.groups]
        rates = current["state"].get(private.last_rates.name, current["state"].get("base_lrs"))
        count = len(saved.groups or rates or self.groups)
        merge = ScheduleMerge(groups, count, keep_saved=plan.options.prefer == "checkpoint")
        merged, origin = merge.merge(current, built if self.unstepped else None, code)
        arguments = self.group_arguments(self.groups)
        for group in groups:
            for key in arguments.intersection(group.conflicts):
                merge.changed("initial_lr" if key == "lr" else key, *group.conflicts[key])
        as_saved = ScheduleMerge(groups, count, keep_saved=True).merge(current, built if self.unstepped else None, code)
        counting = built is not None and _callables(built) != _callables(current)  # Objects that keep state.
        checkable = not counting and not reads_state(self.scheduler, _restored_ids(load.live))
        loading = Loading(self.name, self.scheduler, merged, origin, as_saved[1], merge, self.start, checkable)

        def apply() -> None:
            nodes.restore(self.scheduler, loading.node)
            self.origin = origin if self.unstepped else None

        custom = not all(nodes.to_node(s)["builtin"] for s in nodes.walk(self.scheduler))
        backup = self._back_up if custom else None
        plan.steps.append(Step(self.name, apply, backup=backup))
        return loading

    def _back_up(self) -> Undo:
        undo = back_up([self.scheduler], closed=[self.scheduler.optimizer])
        undo.add(partial(setattr, self, "origin", self.origin))
        return undo

    def _code_now(self) -> Node:
        """The built node. Lists that have grown with the groups since registration are taken as they are now."""
        return _grown(self.code, nodes.to_node(self.scheduler))

    def _plan_groups(
        self, plan: Plan, load: AfterWeights, saved: SavedScheduler, current: Node, built: Node | None
    ) -> Groups:
        """The optimizer is not being loaded, and loading a scheduler does not set the rate, so that is done here."""
        names, groups = self._names(load.live), Groups()
        if saved.groups and all(saved.groups) and all(names):
            lineages = trace_groups([[load.weights.targets.get(n, n) for n in some] for some in saved.groups], names)
        else:
            lineages = [Lineage([index], same=True) for index in range(len(names))]
        rates, bases = (
            current["state"].get(private.last_rates.name, []),
            built["state"].get(private.last_rates.name, []) if built else [],
        )
        for index, (group, lineage) in enumerate(zip(self.groups, lineages, strict=True)):
            settings = settings_of(group)
            code = Built.of(self.start[index] if self.start and index < len(self.start) else settings)
            planned = groups[id(group)] = GroupPlan(lineage, settings, code, code, set(MOVING_KEYS))
            source = next(iter(lineage.sources), len(rates))
            if counts_steps(self.scheduler) or source >= len(rates):
                continue
            if source < len(bases) and bases[source] and not equivalent(bases[source], code.values["lr"]):
                planned.values["lr"] = code.values["lr"] * rates[source] / bases[source]
                plan.note("schedule", self.name, "", "its past reductions are applied to the rate here")
            elif source < len(bases) or plan.options.prefer != "code":
                planned.values["lr"] = rates[source]
        plan.steps.append(Step(self.name, lambda: self._write_rates(groups)))
        return groups

    def _write_rates(self, groups: Groups) -> None:
        for group in self.groups:
            for key in group.keys() & MOVING_KEYS:
                write_setting(group, key, groups[id(group)].values[key])


def _restored_ids(live: Live) -> set[int]:
    """Of the mutable values and objects that a load fills after the schedulers."""
    values = (entry.value for entry in live.entries.values() if entry.kind in ("value", "history", "object"))
    return {id(value) for value in values if not is_flat([value])}


def _map_nodes(node: Node, other: Node, convert: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]) -> Node:
    children = {
        attribute: [_map_nodes(*pair, convert) for pair in zip(items, other["children"][attribute], strict=True)]
        for attribute, items in node["children"].items()
    }
    return {**node, "state": convert(node["state"], other["state"]), "children": children}


def _without_empty_callables(node: Node) -> Node:
    return _map_nodes(node, node, lambda state, _: nodes.without_empty_callables(state))


def _grown(built: Node, now: Node) -> Node:
    def grow(state: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
        longer = {k: v for k, v in current.items() if k in PER_GROUP and len(v) > len(state.get(k, v))}
        return {**state, **{key: [*state[key], *value[len(state[key]) :]] for key, value in longer.items()}}

    return _map_nodes(built, now, grow) if describe_type(built) == describe_type(now) else now


def _callables(node: Node) -> str:
    own = [node["state"].get(key) for key in ("lr_lambdas", private.scale_function.name)]
    return repr([own, [_callables(child) for items in node["children"].values() for child in items]])


def plan_schedulers(load: AfterWeights, settings: Groups) -> tuple[Plan, Groups]:
    """Takes the groups' settings as the optimizers have planned them, and returns them with their final rates."""
    plan, groups = Plan(load.options), {key: group.copy() for key, group in settings.items()}
    entries = load.live.of(SchedulerEntry)
    loaded: dict[int, list[Loading]] = {}  # By the id of their optimizer's first group.
    starting: list[SchedulerEntry] = []
    for entry in entries:
        if source := entry.source(plan, load):
            if loading := entry.plan(plan, load, source.saved, groups):
                loaded.setdefault(id(entry.groups[0]), []).append(loading)
        elif entry.name not in load.left_out and all(id(group) in groups for group in entry.groups):
            starting += [entry] * entry.plan_fresh([groups[id(group)] for group in entry.groups])
    for entry in entries:  # A rate depends on all the schedulers of its optimizer, so this waits until all are known.
        siblings = loaded.get(id(entry.groups[0]), [])
        if entry in starting:
            entry.start_from_saved_rate(plan, [groups[id(group)] for group in entry.groups], alone=not siblings)
        elif siblings and siblings[0].entry == entry.name:
            settle_rates(plan, siblings)
    return plan, groups
