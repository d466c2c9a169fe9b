"""Which checkpoints to keep. A run deletes only one that a newer one of the same history has made needless.

All is a pure function of what the checkpoints recorded.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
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


_RISING = re.compile(
    r"\b((val|valid|eval|dev|test|train)?(acc|accuracy|accuracies|auc|iou)|au[cr]\w*|roc|m?ap|f ?(1|beta|score|measure)"
    r"|prec|precision|recall|m?iou|jaccard|dice|(sacre)?bleu"
    r"|rouge\w*|meteor|cider|chrf|psnr|ssim|rewards?|returns?|r 2|ndcg|mrr|top \d+|exact match|mcc|matthews"
    r"|pearsonr?|spearmanr?|corr|correlation|kappa|win ?rate|success|hits?|pass (at )?\d+|sensitivity|specificity"
    r"|em|pq|pck|elo|fitness|similarity|(si)?(snr|sdr)|pesq|stoi)\b"
)
_FALLING = re.compile(r"loss|\b(err|errors?|neg|negative|cost|penalty|gap|drop|distance|mse|mae|rmse|nll|std)\b")


def plainly_rises(metric: str) -> bool:
    """Whether the name says that more is better, as `val_acc` and `eval/mIoU` do, and `dice_loss` does not."""
    plain = " ".join(re.findall(r"[a-z]+|\d+", metric.lower()))
    split_at_capitals = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", metric)).lower()
    words = f"{plain}, {split_at_capitals}"
    return _RISING.search(words) is not None and _FALLING.search(words) is None


@dataclass(frozen=True)
class Milestones:
    every: int
    until: int | None = None  # The last sequence number that it holds for, once another interval has taken over.

    def keeps(self, valid: Sequence[Checkpoint]) -> list[Checkpoint]:
        """A loop that counts no steps goes by its epochs. Of many saves at one count, the first and the last stay."""
        until = math.inf if self.until is None else self.until
        by_count: dict[float, list[Checkpoint]] = {}
        for c in valid:
            count = c.name.step or c.epoch or 0
            if count % self.every == 0 and c.name.sequence <= until:
                by_count.setdefault(count, []).append(c)
        return [saves[end] for saves in by_count.values() for end in (0, -1)]


@dataclass(frozen=True)
class Spared:
    """One checkpoint, by its number."""

    sequence: int

    def keeps(self, valid: Sequence[Checkpoint]) -> list[Checkpoint]:
        return [c for c in valid if c.name.sequence == self.sequence]


Rule = Best | Milestones | Spared


def valid_ones(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Oldest first."""
    return sorted(c for c in checkpoints if not c.damaged)


@dataclass(frozen=True)
class Policy:
    """What one run keeps. It never deletes a checkpoint of another history."""

    history: str
    keep_last: int | None
    rules: Sequence[Rule] = ()

    def surplus(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        """What may be deleted, oldest first. A damaged checkpoint takes no valid one's place."""
        own = of_history(self.history, checkpoints)
        valid = valid_ones(own)
        if self.keep_last is None or len(valid) < self.keep_last:
            return []
        kept = {c for rule in self.rules for c in rule.keeps(valid)}
        kept.update(c for c in valid if c.metrics and "rules" not in c.notes)  # Any may be the best by some rule.
        old = [c for c in own if c < valid[-self.keep_last] and c not in kept]
        return [c for c in old if any(_makes_needless(newer, c) for newer in reversed(valid))]


def of_history(history: str, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Oldest first, with those whose history cannot be read."""
    return sorted(c for c in checkpoints if c.history in (history, None))


def _makes_needless(newer: Checkpoint, older: Checkpoint) -> bool:
    """So these always stay: the furthest, the last finite one, the last without a NaN, and the last with each entry."""
    is_as_healthy = (newer.finite, not newer.nan_buffers) >= (older.finite, not older.nan_buffers) or not older.finite
    return newer > older and newer.progress >= older.progress and is_as_healthy and _has_entries_of(newer, older)


_NUMBER = re.compile(r"\d+")


def _has_entries_of(newer: Checkpoint, older: Checkpoint) -> bool:
    """The numbered items of a container count as one entry, or a pool of past models would keep every checkpoint."""

    def unnumbered(entry: str) -> str:
        container, _, item = entry.partition("/")
        return f"{container}/{_NUMBER.sub('#', item)}"

    renamed = tuple(f"{old}/" for old, _ in newer.notes.get("rename", ()))
    lacking = {entry for entry in older.objects - newer.objects if not f"{entry}/".startswith(renamed)}
    return not lacking or set(map(unnumbered, lacking)) <= set(map(unnumbered, newer.objects))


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
    recorded = [c.notes["rules"] for c in sorted(checkpoints) if "rules" in c.notes]
    remembered = [_from_notes(**rule) for rule in recorded[-1]] if recorded else []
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
