"""Which checkpoints to keep: small rules, each a pure function of what the checkpoints recorded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any

from .._errors import UnsupportedError
from .._format.catalog import Checkpoint


@dataclass(frozen=True)
class Best:
    metric: str
    mode: str = "min"
    count: int = 1

    def keeps(self, valid: Sequence[Checkpoint]) -> list[Checkpoint]:
        """The best first. The earliest wins a tie, and a score that is not finite does not compete.

        A loss is often taken before the update that ruins the weights, so those that are not finite rank last.
        """
        sign = 1 if self.mode == "min" else -1
        rivals = [c for c in valid if math.isfinite(c.metrics.get(self.metric, math.nan))]
        return sorted(rivals, key=lambda c: (not c.finite, sign * c.metrics[self.metric], c))[: self.count]


@dataclass(frozen=True)
class Milestones:
    every: int
    until: int | None = None  # The last sequence number that it holds for, once another interval has taken over.

    def keeps(self, valid: Sequence[Checkpoint]) -> list[Checkpoint]:
        until = math.inf if self.until is None else self.until
        return [c for c in valid if c.name.step % self.every == 0 and c.name.sequence <= until]


@dataclass(frozen=True)
class Spared:
    """One checkpoint that may have been the best by a rule that nobody recorded."""

    sequence: int

    def keeps(self, valid: Sequence[Checkpoint]) -> list[Checkpoint]:
        return [c for c in valid if c.name.sequence == self.sequence]


Rule = Best | Milestones | Spared


def valid_ones(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Oldest first."""
    return sorted(c for c in checkpoints if not c.damaged)


def surplus(checkpoints: Sequence[Checkpoint], keep_last: int | None, rules: Iterable[Rule] = ()) -> list[Checkpoint]:
    """What may be deleted, oldest first. The last finite checkpoint never may.

    A damaged checkpoint takes no valid one's place, and stays for inspection until `keep_last` newer ones exist.
    """
    valid = valid_ones(checkpoints)
    if keep_last is None or len(valid) < keep_last:
        return []
    last_finite = [c for c in valid if c.finite][-1:]
    kept = {*last_finite, *(c for rule in rules for c in rule.keeps(valid))}
    return sorted(c for c in checkpoints if c < valid[-keep_last] and c not in kept)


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
    valid = valid_ones(checkpoints)
    recorded = [c.notes["rules"] for c in sorted(checkpoints) if "rules" in c.notes]
    remembered = [_from_notes(**rule) for rule in recorded[-1]] if recorded else []
    if valid and "rules" not in valid[-1].notes:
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
    return next(iter(rule.keeps(valid_ones(checkpoints))), None) if rule else None


def _inferred(checkpoints: Sequence[Checkpoint], asked: Sequence[Rule]) -> list[Rule]:
    """Release 0.1 recorded metrics but no rules, so any metric's least or greatest may have been its best."""
    valid = valid_ones(checkpoints)
    metrics = sorted({metric for c in valid for metric in c.metrics})
    possible = [Best(metric, mode) for metric in metrics for mode in ("min", "max")]
    if explaining := [rule for rule in possible if _explains_survivor(rule, checkpoints)]:
        if len(explaining) == 1:
            return [*explaining]
        unsettled = explaining
    else:
        named = {rule.metric for rule in asked if isinstance(rule, Best)}
        unsettled = [rule for rule in possible if rule.metric not in named]
    return [Spared(c.name.sequence) for rule in unsettled for c in rule.keeps(valid)]


def _explains_survivor(rule: Best, checkpoints: Sequence[Checkpoint]) -> bool:
    """Whether the oldest checkpoint alone has outlived its successors, and is the best by this rule."""
    ordered = sorted(checkpoints)
    gaps = [old for old, new in pairwise(ordered) if new.name.sequence > old.name.sequence + 1]
    return gaps == ordered[:1] == rule.keeps(valid_ones(ordered)) and any(c.finite for c in ordered[1:])
