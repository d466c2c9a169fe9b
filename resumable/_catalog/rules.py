"""How a folder remembers its rules: each checkpoint records all that were in force when it was written."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

from .._errors import UnsupportedError
from .retention import Best, Checkpoint, Milestones, Rule, Spared, sound_ones

_RULES: dict[str, type[Rule]] = {"best": Best, "milestones": Milestones, "spared": Spared}
_TAGS = {cls: tag for tag, cls in _RULES.items()}


def as_notes(rules: Iterable[Rule]) -> list[dict[str, Any]]:
    return [{"rule": _TAGS[type(rule)], **asdict(rule)} for rule in rules]


def _from_notes(rule: str, **fields: Any) -> Rule:
    if rule not in _RULES:
        raise UnsupportedError(f"This run keeps checkpoints by a rule that this release lacks, {rule!r}. Upgrade it.")
    return _RULES[rule](**fields)


def in_force(checkpoints: Sequence[Checkpoint], asked: Sequence[Rule] = ()) -> list[Rule]:
    """The rules that a `Run` asks for, and then those that the folder remembers, the latest first."""
    sound = sound_ones(checkpoints)
    recorded = [c.notes["rules"] for c in sorted(checkpoints) if "rules" in c.notes]
    remembered = [_from_notes(**rule) for rule in recorded[-1]] if recorded else []
    if sound and "rules" not in sound[-1].notes:
        remembered += _inferred(checkpoints, asked)
    last = max((c.name.sequence for c in checkpoints), default=0)
    return list(dict.fromkeys([*asked, *(_making_way(rule, asked, last) for rule in remembered)]))


def _making_way(rule: Rule, asked: Sequence[Rule], last: int) -> Rule:
    """A new `keep_every` ends the old one, which still keeps the milestones that it has reached."""
    replaced = rule not in asked and any(isinstance(other, Milestones) for other in asked)
    return replace(rule, until=last) if isinstance(rule, Milestones) and rule.until is None and replaced else rule


def best(checkpoints: Sequence[Checkpoint], asked: Sequence[Rule] = ()) -> Checkpoint | None:
    """By the latest `keep_best` that was asked for."""
    rule = next((rule for rule in in_force(checkpoints, asked) if isinstance(rule, Best)), None)
    return next(iter(rule.keeps(sound_ones(checkpoints))), None) if rule else None


def _inferred(checkpoints: Sequence[Checkpoint], asked: Sequence[Rule]) -> list[Rule]:
    """Release 0.1 recorded metrics but no rules, so any metric's least or greatest may have been its best."""
    sound = sound_ones(checkpoints)
    metrics = sorted({metric for c in sound for metric in c.metrics})
    possible = [Best(metric, mode) for metric in metrics for mode in ("min", "max")]
    if explaining := [rule for rule in possible if _explains_survivor(rule, checkpoints)]:
        if len(explaining) == 1:
            return [*explaining]
        unsettled = explaining
    else:
        named = {rule.metric for rule in asked if isinstance(rule, Best)}
        unsettled = [rule for rule in possible if rule.metric not in named]
    return [Spared(c.name.sequence) for rule in unsettled for c in rule.keeps(sound)]


def _explains_survivor(rule: Best, checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether the oldest checkpoint alone has outlived its successors, and is the best by this rule."""
    ordered = sorted(checkpoints)
    gaps = [old for old, new in pairwise(ordered) if new.name.sequence > old.name.sequence + 1]
    return gaps == ordered[:1] == rule.keeps(sound_ones(ordered)) and any(c.finite for c in ordered[1:])
