"""Which saved parameter group each live one continues, and whose settings win."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..._format.snapshot import SavedGroup
from ..._format.tree import equivalent
from ..._plan.options import Prefer

# These choose an implementation or describe the live parameters, so a checkpoint has no say.
CODE_KEYS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
# What schedulers and training loops change as they go.
MOVING_KEYS = ("lr", "momentum", "betas")
# Among a saved group's built values, if a later scheduler has given it another base rate, as `OneCycleLR` does.
UNSCHEDULED_RATE = "unscheduled_lr"


@dataclass
class Built:
    """A group's settings as the code made them. `lr` is the base rate, before any schedule."""

    values: dict[str, Any]
    unknown: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, settings: Mapping[str, Any], doubtful: Collection[str] = ()) -> Built:
        """`doubtful` names the settings that training may have changed already."""
        values = {key: value for key, value in settings.items() if key not in CODE_KEYS}
        unknown = {key for key in doubtful if key in values}
        if "initial_lr" in values:
            values["lr"] = values.pop("initial_lr")
            unknown -= {"lr", "initial_lr"}
        return cls(values, unknown)


@dataclass
class Lineage:
    """The saved groups that a live group's parameters come from, the largest share first."""

    sources: list[int]
    same: bool = False  # One saved group held exactly these parameters, of those that both sides know.


def trace_groups(saved: Sequence[Sequence[str]], live: Sequence[Sequence[str]]) -> list[Lineage]:
    group_of = {name: index for index, names in enumerate(saved) for name in names}
    shares = [Counter(group_of[name] for name in set(names) if name in group_of) for names in live]
    heirs = Counter(index for share in shares for index in share)
    empty = [index for index, names in enumerate(saved) if not names]
    lineages = []
    for names, share in zip(live, shares, strict=True):
        sources = sorted(share, key=lambda index: (-share[index], index))
        if not names and empty:
            lineages.append(Lineage([empty.pop(0)], same=True))
        else:
            lineages.append(Lineage(sources, same=len(sources) == 1 and heirs[sources[0]] == 1))
    return lineages


@dataclass
class GroupPlan:
    """The settings that a live group is to have. Its scheduler may still move the rate."""

    lineage: Lineage
    values: dict[str, Any]
    code: Built
    built: Built  # What `values` descend from, for the next checkpoint.
    code_won: set[str] = field(default_factory=set)
    conflicts: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # The saved and the code's built value.

    @classmethod
    def from_code(cls, lineage: Lineage, settings: Mapping[str, Any], code: Built) -> GroupPlan:
        values = {key: value for key, value in settings.items() if key not in CODE_KEYS}
        plan = cls(lineage, values, code, Built(dict(code.values), set(code.unknown)))
        for key in code.values:
            plan.take_code(key, code)
        return plan

    def copy(self) -> GroupPlan:
        return replace(self, values=dict(self.values), code_won=set(self.code_won))

    def take_code(self, key: str, code: Built) -> None:
        self.code_won.add(key)
        if key not in code.unknown:
            self.values[key] = code.values[key]
            if key == "lr" and "initial_lr" in self.values:
                self.values["initial_lr"] = code.values[key]

    def take_saved(self, key: str, saved: SavedGroup) -> None:
        self.code_won.discard(key)
        self.values[key] = saved["settings"][key]
        self.built.unknown.discard(key)
        if key in saved["built"]:
            self.built.values[key] = saved["built"][key]
        if key in saved["unknown"]:
            self.built.unknown.add(key)
        if key == "lr" and "initial_lr" in saved["settings"]:
            self.values["initial_lr"] = saved["settings"]["initial_lr"]


Groups = dict[int, GroupPlan]  # By the id of the live group.


def merge_group(
    lineage: Lineage,
    settings: Mapping[str, Any],
    code: Built,
    saved: Sequence[SavedGroup],
    prefer: Prefer,
    schedule_keys: Collection[str],
) -> GroupPlan:
    """Decide each setting of one live group. `schedule_keys` are arguments of its scheduler that live in the group."""
    present = {key: value for key, value in settings.items() if key in code.values or key == "initial_lr"}
    plan = GroupPlan.from_code(lineage, present, code)
    sources = [saved[index] for index in lineage.sources]
    if sources:
        keys = dict.fromkeys(key for source in sources for key in source["settings"])
    else:  # A new group takes over a hand-made decay, but none of the counters that some optimizers keep in groups.
        sources = list(saved)
        keys = dict.fromkeys(
            key for key, value in code.values.items() if isinstance(value, (float, tuple)) or key == "lr"
        )

    def agrees(key: str, source: SavedGroup) -> bool:
        if key not in code.values or key not in source["built"]:
            return bool(lineage.sources)
        unknown = key in code.unknown or key in source["unknown"]
        lenient = unknown and prefer != "code" and bool(lineage.sources)
        built = (source["built"].get(name, source["built"][key]) for name in (key, *[UNSCHEDULED_RATE] * (key == "lr")))
        return lenient or any(equivalent(value, code.values[key]) for value in built)

    for key in keys:
        holders = [source for source in sources if key in source["settings"]]
        if key in CODE_KEYS or key == "initial_lr" or not holders:
            continue
        winner = next((source for source in holders if agrees(key, source)), None)
        if winner is None and lineage.sources:
            plan.conflicts[key] = holders[0]["built"][key], code.values[key]
            if lineage.same and (prefer == "checkpoint" or (prefer == "auto" and key not in schedule_keys)):
                winner = holders[0]
        if winner is not None:
            plan.take_saved(key, winner)
            differing = [source for source in holders if not equivalent(source["settings"][key], plan.values[key])]
            if differing and lineage.sources:  # Merged groups that disagree.
                plan.conflicts[key] = differing[0]["settings"][key], plan.values[key]
    return plan
