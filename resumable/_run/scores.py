"""Which checkpoint a logged value counts for: the next one of its weights, or else the last one.

A checkpoint never changes. So a *late* value, which comes after the save of its weights, is noted by all later ones.

An optimizer's step ends a value's validity. Where steps cannot be seen, as in a compiled optimizer, it lasts for one
`run.step()`. A late value that is one of the best causes a save at the next `run.step()` or at the end of the block.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from .._engine import Engine
from .._format.catalog import Checkpoint, Name
from .retention import Best, Rule


class Scores:
    def __init__(self, engine: Engine, asked: Iterable[Rule]) -> None:
        self._log, self._group = engine.metrics, engine.group
        self._rules = [rule for rule in asked if isinstance(rule, Best)]
        self._last_save: Name | None = None
        self._offered = 0  # How many calls of `log` had come before that save.
        self._taken = 0  # Likewise, before the last save that is known to be committed.
        self._rivals: Sequence[Checkpoint] = ()  # Those known at the last save or load.
        self._wants_save = self._was_saved_for_score = False

    def assign(self, present: Sequence[Checkpoint], rules: Iterable[Rule]) -> tuple[dict[str, float], list[Checkpoint]]:
        """The values of the checkpoint that is about to be saved, and the present ones with their late values.

        A value counts for one checkpoint, and a failed save uses up none. The lowest rank's value decides.
        """
        if any(c.name == self._last_save for c in present):
            self._taken = self._offered
            self._log.forget_late(until=self._taken)
        current = self._log.current(after=self._taken)
        if self._wants_save:  # Where steps cannot be seen, the value that has caused this save may still seem current.
            current = {metric: value for metric, value in current.items() if not self._log.is_late(metric)}
        by_rank = self._group.all_gather((current, self._log.late(after=self._taken, without=current)))
        ranked = {rule.metric for rule in rules if isinstance(rule, Best)}
        scored = list(present)
        for _, late in by_rank:
            scored = _with_late(scored, late, ranked)
        return {key: value for metrics, _ in reversed(by_rank) for key, value in metrics.items()}, scored

    def saved(self, name: Name, valid: Sequence[Checkpoint]) -> None:
        self._last_save, self._offered, self._rivals = name, self._log.count, valid
        self._wants_save, self._was_saved_for_score = False, self._wants_save
        self._log.weights_are_in(str(name))

    def loaded(self, checkpoint: Checkpoint) -> None:
        """Call if all the weights have come from it."""
        self._rivals = sorted({checkpoint, *self._rivals})
        self._log.weights_are_in(str(checkpoint))

    def has_unsaved(self) -> bool:
        """Whether the weights as they are now have been given a value of `keep_best` since the last save."""
        logged = self._log.current(after=self._offered)
        return any(rule.metric in logged for rule in self._rules)

    def has_late_best(self) -> bool:
        """Whether a late value that no checkpoint notes yet changes which are the best."""
        if not self._rules or not (late := self._log.late(after=self._offered)):
            return False
        scored = _with_late(self._rivals, late, {rule.metric for rule in self._rules})
        return any(rule.keeps(scored) != rule.keeps(self._rivals) for rule in self._rules)

    def calls_for_a_save(self) -> bool:
        """So that a kill does not lose such a value. Not twice in a row, since a loop may log after every step."""
        if self._wants_save or self._was_saved_for_score:
            return False
        self._wants_save = self.has_late_best()
        return self._wants_save


def _with_late(
    checkpoints: Iterable[Checkpoint], late: Mapping[str, Mapping[str, float]], metrics: set[str]
) -> list[Checkpoint]:
    """A checkpoint keeps the values that it has."""

    def scored(c: Checkpoint) -> Checkpoint:
        new = {name: value for name, value in late[str(c)].items() if name in metrics and name not in c.metrics}
        return replace(c, late_metrics={**c.late_metrics, **new})

    return [scored(c) if str(c) in late else c for c in checkpoints]
