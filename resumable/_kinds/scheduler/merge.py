"""Merging a saved scheduler with the live one: progress from the checkpoint, the schedule from whoever wins."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._compat import optimizers as private
from ..._format.snapshot import Node
from ..._format.tree import equivalent
from ..._report import brief
from ..optimizer.merge import GroupPlan
from ..plausibility import odd_form

_PROGRESS = frozenset(
    {
        "last_epoch",
        private.step_count.name,
        private.last_rates.name,
        "T_cur",
        "T_i",
        "best",
        "num_bad_epochs",
        "cooldown_counter",
    }
)
PER_GROUP = frozenset(
    {"base_lrs", private.last_rates.name, "min_lrs", "lr_lambdas", "max_lrs", "base_momentums", "max_momentums"}
)
_NOT_PER_GROUP = frozenset({private.milestones.name, "milestones", private.phases.name})
_ABSENT: Any = object()


def describe_type(node: Node) -> str:
    inner = [describe_type(child) for nodes in node["children"].values() for child in nodes]
    return f"{node['type']}({', '.join(inner)})" if inner else str(node["type"])


@dataclass
class ScheduleMerge:
    """Merges one tree of schedulers, and collects what the code has changed in it."""

    groups: Sequence[GroupPlan]
    saved_count: int  # Of groups.
    keep_saved: bool
    changes: list[str] = field(default_factory=list)
    # Groups that were split, merged or added and now have a schedule of their own.
    rescheduled: set[int] = field(default_factory=set)

    def merge(self, saved: Node, saved_built: Node | None, code: Node) -> tuple[Node, Node]:
        """The node to restore, and the built node that it descends from. `code` is the live one as it was built."""
        state, built = dict(code["state"]), dict(code["state"])
        for key, value in saved["state"].items():
            if key not in code["state"]:
                state[key] = value
                continue
            origin = value if saved_built is None else saved_built["state"].get(key, _ABSENT)
            # Without the built state, a changed argument can be told from progress only by its name.
            telling = key not in _PROGRESS and (saved_built is not None or key in code["arguments"])
            if self._is_per_group(key, value, origin, code["state"][key]):
                state[key], built[key] = self._merge_list(key, value, origin, code, telling)
            elif not telling or origin is _ABSENT or equivalent(origin, code["state"][key]):
                state[key] = value
            else:
                self.changed(key, origin, code["state"][key])
                if self.keep_saved:
                    state[key], built[key] = value, origin
        if state.get("mode") != saved["state"].get("mode") and "best" in state:
            state["best"] = code["state"]["best"]  # The best of a minimum says nothing about a maximum.
        current: Node = {**code, "state": state, "children": {}}
        origins: Node = {**code, "state": built, "children": {}}
        for attribute, nodes in code["children"].items():
            olds: Sequence[Node | None] = saved_built["children"][attribute] if saved_built else [None] * len(nodes)
            pairs = [self.merge(*three) for three in zip(saved["children"][attribute], olds, nodes, strict=True)]
            current["children"][attribute] = [pair[0] for pair in pairs]
            origins["children"][attribute] = [pair[1] for pair in pairs]
        return current, origins

    def changed(self, key: str, saved: Any, code: Any) -> None:
        text = f"{key.lstrip('_')} {brief(_shown(saved))} saved, {brief(_shown(code))} here"
        self.changes.append("its phases" if key == private.phases.name else text)

    def _is_per_group(self, key: str, saved: Any, origin: Any, code: Any) -> bool:
        if not isinstance(saved, list) or not isinstance(code, list) or key in _NOT_PER_GROUP:
            return False
        if key in PER_GROUP:  # Shorter lists are left by groups that were added after the scheduler.
            return len(code) <= len(self.groups)
        if len(saved) != self.saved_count or len(code) != len(self.groups):
            return False
        # An argument such as [10, 20] may have that length by chance, and then it stays put when groups move.
        return not equivalent(origin, code) or all(equivalent(item, code[0]) for item in code)

    def _merge_list(
        self, key: str, saved: list[Any], origin: Any, node: Node, telling: bool
    ) -> tuple[list[Any], list[Any]]:
        code = node["state"][key]
        origin = origin if isinstance(origin, list) else []
        values, built = list(code), list(code)
        holds_bases = key == "base_lrs"
        if (
            not node["builtin"] and key != private.last_rates.name
        ):  # Other packages have other names, and other uses for this one.
            holds_bases = equivalent(code, [group.code.values.get("lr") for group in self.groups[: len(code)]])
        for index, group in enumerate(self.groups[: len(code)]):
            sources = [source for source in group.lineage.sources if source < len(saved)]
            if key == private.last_rates.name or holds_bases:  # These follow the rate that won in the group.
                if group.lineage.same and sources and "lr" not in group.code_won:
                    values[index] = saved[sources[0]]
                else:
                    values[index] = group.values.get("initial_lr" if holds_bases else "lr", code[index])
                continue
            alike = [s for s in sources if not telling or s >= len(origin) or equivalent(origin[s], code[index])]
            if alike:
                values[index] = saved[alike[0]]
            elif sources and group.lineage.same:
                self.changed(key, origin[sources[0]], code[index])
                if self.keep_saved:
                    values[index], built[index] = saved[sources[0]], origin[sources[0]]
            else:
                self.rescheduled.add(index)
        return values, built


def _shown(value: Any) -> Any:
    return sorted(value) if type(value).__name__ == "Counter" else value


def steps_taken(node: Node) -> int | None:
    """How often a scheduler has stepped, if it keeps count."""
    if isinstance(count := node["state"].get("last_epoch"), (int, float)):
        return max(0, int(count))
    return next((steps_taken(child) for nodes in node["children"].values() for child in nodes), None)


def read_state_dict(data: object, code: Node, optional: Collection[str]) -> Node | str:
    """A scheduler's own state dict as a node, or why it cannot be the live one's."""
    other_class = f"another scheduler: the saved keys are not a {describe_type(code)}'s"
    if not isinstance(data, Mapping):
        return other_class
    state = {key: value for key, value in data.items() if key not in code["children"] and key not in optional}
    if fault := odd_form(state, code["state"]):
        return fault
    children: dict[str, list[Node]] = {}
    for attribute, nodes in code["children"].items():
        items = data.get(attribute)
        items = items if isinstance(items, (list, tuple)) else [items]
        read = (read_state_dict(item, node, optional) for item, node in zip(items, nodes, strict=False))
        children[attribute] = [child for child in read if not isinstance(child, str)]
        if not len(items) == len(children[attribute]) == len(nodes):
            return other_class
    if code["builtin"]:
        # Torch's versions differ in private attributes and have added a few public ones.
        state = {key: value for key, value in state.items() if key in code["state"] or not key.startswith("_")}
        younger = {"default_min_lr", "use_beta1", "scale_mode"}
        public = {key for key in code["state"] if not key.startswith("_")}
        if (public ^ {key for key in state if not key.startswith("_")}) - younger:
            return other_class
        if isinstance(milestones := state.get("milestones"), (list, tuple)):
            state["milestones"] = type(code["state"]["milestones"])(milestones)
    return {"type": code["type"], "state": state, "children": children}
