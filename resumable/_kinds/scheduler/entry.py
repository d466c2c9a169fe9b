"""Learning rate schedulers, planned together with their optimizer's groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

from ..._format.lazy import realize
from ..._format.snapshot import SavedScheduler, SavedValue
from ..._format.tree import equivalent, is_flat
from ..._plan.plan import Plan, Step
from ..base import Entry, Live
from ..inplace import restore_containers
from ..optimizer.merge import MOVING_KEYS, Built, GroupPlan, Lineage, trace_groups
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
    phase = 2

    def __init__(self, name: str, value: Any, assign: Callable[[Any], None]) -> None:
        super().__init__(name, value, assign)
        self.scheduler = _unwrapped(value)
        self.code = nodes.to_node(self.scheduler)
        steps = steps_taken(self.code)
        self.unstepped = not Part.of(self.scheduler.optimizer).has_stepped() if steps is None else steps == 0
        self.origin: Node | None = self.code if self.unstepped else None  # The built node that a save records.
        self.start = [settings_of(group) for group in self.groups] if self.unstepped else None

    @staticmethod
    def accepts(value: Any) -> bool:
        return nodes.is_scheduler(_unwrapped(value))

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.scheduler.optimizer.param_groups

    def drives(self, groups: Sequence[Mapping[str, Any]]) -> bool:
        return bool(groups) and any(group is groups[0] for group in self.groups)

    def group_arguments(self) -> set[str]:
        """The keys of a group that are this scheduler's to set, so that a change in them is a change of schedule."""
        keys: set[str] = set()
        for scheduler in nodes.walk(self.scheduler):
            keys.update(key for cls, some in _GROUP_ARGUMENTS.items() if isinstance(scheduler, cls) for key in some)
            if getattr(scheduler, "cycle_momentum", False) and not getattr(scheduler, "use_beta1", False):
                keys.add("momentum")
        return keys

    def _names(self, live: Live) -> list[list[str]]:
        return [[slot.name for p in group["params"] for slot in live.parameters.slots(p)] for group in self.groups]

    def capture(self, live: Live) -> SavedScheduler:
        built = None if self.origin is None else nodes.as_saved(self.origin)
        return SavedScheduler(nodes.as_saved(nodes.to_node(self.scheduler)), built, self._names(live))

    def plan_fresh(self, plan: Plan, live: Live, *, skipped: bool) -> None:
        super().plan_fresh(plan, live, skipped=skipped)
        if not all(id(group) in plan.groups for group in self.groups):
            return
        groups, arguments = [plan.groups[id(group)] for group in self.groups], self.group_arguments()
        for planned, group in zip(groups, self.groups, strict=True):
            planned.values |= {key: value for key, value in settings_of(group).items() if key in arguments}
            if "lr" in arguments:
                planned.take_code("lr", planned.code)
                planned.values["lr"] = settings_of(group)["lr"]
        now = nodes.to_node(self.scheduler)
        if counts_steps(self.scheduler) and steps_taken(now) == 0 and "lr" not in arguments:
            plan.afterwards.append(lambda: self._start_from_saved_rate(plan, groups, now, warn=not skipped))

    def _start_from_saved_rate(self, plan: Plan, groups: list[GroupPlan], now: Node, *, warn: bool) -> None:
        """Its first step has to be taken again, or a warm-up would multiply a rate that is warm already."""
        alone, rebased = id(self.groups[0]) not in plan.schedules, False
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
            plan.note("schedule", self.name, "", detail, warn=warn)

    def plan(self, plan: Plan, live: Live, saved: SavedScheduler | SavedValue, saved_name: str) -> None:
        code = self._code_now()
        if isinstance(saved, SavedValue):
            node = read_state_dict(realize(saved.value), code, nodes.TRANSIENT)
            if node is None:
                return plan.refuse(self.name, f"another scheduler: the saved keys are not a {describe_type(code)}'s")
            saved = SavedScheduler(_without_empty_callables(node))
        if (
            describe_type(saved.current) != describe_type(code)
            or saved.current["children"].keys() != code["children"].keys()
        ):
            return plan.refuse(
                self.name, f"another scheduler: {describe_type(saved.current)} saved, {describe_type(code)} here"
            )
        current, built = Rebuild(plan, self.name, [saved.current, saved.built], None)()
        groups = self._group_plans(plan, live, saved, current, built)
        rates = current["state"].get("_last_lr", current["state"].get("base_lrs"))
        count = len(saved.groups or rates or self.groups)
        merge = ScheduleMerge(groups, count, keep_saved=plan.options.prefer == "checkpoint")
        merged, origin = merge.merge(current, built if self.unstepped else None, code)
        arguments = self.group_arguments()
        for group in groups:
            for key in arguments.intersection(group.conflicts):
                merge.changed("initial_lr" if key == "lr" else key, *group.conflicts[key])
        as_saved = ScheduleMerge(groups, count, keep_saved=True).merge(current, built if self.unstepped else None, code)
        counting = built is not None and _callables(built) != _callables(current)  # Objects that keep state.
        checkable = not counting and not reads_state(self.scheduler, _restored_ids(live))
        loading = Loading(self.name, self.scheduler, merged, origin, as_saved[1], merge, self.start, checkable)
        siblings = plan.schedules.setdefault(id(self.groups[0]), [])
        if not siblings:
            plan.afterwards.append(lambda: settle_rates(plan, siblings))
        siblings.append(loading)

        def apply() -> None:
            nodes.restore(self.scheduler, loading.node)
            self.origin = origin if self.unstepped else None

        custom = not all(nodes.to_node(s)["builtin"] for s in nodes.walk(self.scheduler))
        return plan.steps.append(Step(self.name, apply, backup=self._back_up if custom else None))

    def _code_now(self) -> Node:
        """The built node. Lists that have grown with the groups since registration are taken as they are now."""
        return _grown(self.code, nodes.to_node(self.scheduler))

    def _back_up(self) -> Callable[[], None]:
        origin, attributes = self.origin, [(vars(s), dict(vars(s))) for s in nodes.walk(self.scheduler)]

        def restore() -> None:
            restore_containers(attributes)
            self.origin = origin

        return restore

    def _group_plans(
        self, plan: Plan, live: Live, saved: SavedScheduler, current: Node, built: Node | None
    ) -> list[GroupPlan]:
        if all(id(group) in plan.groups for group in self.groups):
            return [plan.groups[id(group)] for group in self.groups]
        # The optimizer is not being loaded, and loading a scheduler does not set the rate, so that is done here.
        names = self._names(live)
        if saved.groups and all(saved.groups) and all(names):
            lineages = trace_groups([[plan.weights.targets.get(n, n) for n in some] for some in saved.groups], names)
        else:
            lineages = [Lineage([index], same=True) for index in range(len(names))]
        rates, bases = current["state"].get("_last_lr", []), built["state"].get("_last_lr", []) if built else []
        for index, (group, lineage) in enumerate(zip(self.groups, lineages, strict=True)):
            settings = settings_of(group)
            code = Built.of(self.start[index] if self.start and index < len(self.start) else settings)
            planned = plan.groups[id(group)] = GroupPlan(lineage, settings, code, code, set(MOVING_KEYS))
            source = next(iter(lineage.sources), len(rates))
            if counts_steps(self.scheduler) or source >= len(rates):
                continue
            if source < len(bases) and bases[source] and not equivalent(bases[source], code.values["lr"]):
                planned.values["lr"] = code.values["lr"] * rates[source] / bases[source]
                plan.note("schedule", self.name, "", "its past reductions are applied to the rate here")
            elif source < len(bases) or plan.options.prefer != "code":
                planned.values["lr"] = rates[source]
        plan.steps.append(Step(self.name, lambda: self._write_rates(plan)))
        return [plan.groups[id(group)] for group in self.groups]

    def _write_rates(self, plan: Plan) -> None:
        for group in self.groups:
            for key in group.keys() & MOVING_KEYS:
                write_setting(group, key, plan.groups[id(group)].values[key])


def _restored_ids(live: Live) -> set[int]:
    """The state itself, and its mutable values and objects."""
    values = (entry.value for entry in live.entries.values() if entry.kind in ("value", "history", "object"))
    return {id(live.values), *(id(value) for value in values if not is_flat([value]))}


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
    own = [node["state"].get(key) for key in ("lr_lambdas", "_scale_fn_custom")]
    return repr([own, [_callables(child) for items in node["children"].values() for child in items]])
