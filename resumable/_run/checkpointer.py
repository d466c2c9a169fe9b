"""Saving a state into a run's folder, and loading it from there. Every rank makes the same calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any

from .._engine import Engine, Origin
from .._errors import CheckpointError, CorruptError, warn
from .._format.catalog import LATE_METRICS, Checkpoint, Name, parse
from .._format.search import newest_valid
from .._plan.options import Options
from .._report import Change, LoadReport
from .._save.saver import SaveOptions
from .._storage import Location
from . import retention
from .folder import Folder, Writers
from .retention import Best, Policy, Rule, Spared, of_history, valid_ones
from .scores import Scores
from .unlisted import UNLISTED, Unlisted
from .verifier import Verifier, is_comparable


@dataclass(frozen=True)
class Applied:
    """The `rename` and `skip` that a run has been through. Repeated, they would undo what it has learnt since."""

    rename: frozenset[tuple[str, str]] = frozenset()
    skip: frozenset[str] = frozenset()

    @classmethod
    def of(cls, notes: Mapping[str, Any]) -> Applied:
        return cls(frozenset(map(tuple, notes.get("rename", ()))), frozenset(notes.get("skip", ())))

    def as_notes(self) -> dict[str, Any]:
        return {"rename": sorted(map(list, self.rename)), "skip": sorted(self.skip)}

    def including(self, options: Options) -> Applied:
        return Applied(self.rename.union(options.rename.items()), self.skip.union(options.skip))

    def remainder(self, options: Options) -> Options:
        rename = dict(rule for rule in options.rename.items() if rule not in self.rename)
        return replace(options, rename=rename, skip=tuple(glob for glob in options.skip if glob not in self.skip))


class Checkpointer:
    def __init__(self, engine: Engine, location: Location, keep_last: int | None, asked: Sequence[Rule]) -> None:
        self._engine, self._group = engine, engine.group
        self._keep_last, self._rules = keep_last, asked
        if len(paths := set(self._group.all_gather(str(location)))) > 1:
            raise ValueError(
                f"With process_group all ranks write one run, but they passed {sorted(paths)}. Pass the same path on "
                "all. For a run on each rank, build the state without process_group."
            )
        self.folder = self._group.agree(lambda: Folder(location))
        self.verifier: Verifier | None = None
        self.unlisted: Unlisted | None = None
        self._writers = Writers(location) if self._group.process_group is None else None
        self._history: str | None = None  # The one that the state goes on with, once that is known.
        self._followed: Origin | None = None  # The engine's origin, as last taken into account.
        self.scores = Scores(engine, asked)
        self._unmet: Best | None = None  # The rule asked for, if the last save pruned while none competed for it.
        self._warned_of_best = self._warned_of_pruning = False
        newest = self._group.on_first_rank(self.folder.adopt)
        self._applied = Applied.of(newest.notes if newest else {})

    def begin_training(self) -> None:
        if self._writers is not None:
            self._writers.announce()

    def require_writable(self) -> None:
        def has_surplus(present: Sequence[Checkpoint]) -> bool:
            histories = {c.history for c in present if c.history is not None}
            return any(self._policy(history, present).surplus(present) for history in histories)

        self._group.on_first_rank(partial(self.folder.require_writable, has_surplus))

    def valid(self) -> list[Checkpoint]:
        self._engine.wait()
        return valid_ones(self.folder.catalog.scan_rechecked())

    def best(self) -> Checkpoint | None:
        self._engine.wait()
        return retention.best(self.folder.catalog.scan_rechecked(), self._rules)

    def resume(self, asked: Options, init: Callable[[], Location] | None) -> LoadReport:
        if not asked.dry_run:  # Should it fail, no earlier load permits a save.
            self._history, self._followed = None, self._engine.origin
        self._group.agree(self._engine.wait)
        self._group.on_first_rank(lambda: self._verify_if_diverged(self.folder.adopt()))
        applied = Applied()
        if loaded := self._load_newest(lambda c: Applied.of(c.notes).remainder(asked), finite_only=False):
            report, checkpoint = loaded
            applied = Applied.of(checkpoint.notes)
            if self.verifier and not asked.dry_run and all(self._group.all_gather(is_comparable(report))):
                self.verifier.resumed(checkpoint.name)
        elif init is not None:
            location = init()
            weights = self._engine.load(location, replace(asked, weights_only=True))
            start = [Change("init", "weights", "", f"taken from {location}")] * weights.found
            report = LoadReport(found=False, exact=False, changes=[*start, *weights.changes])
        else:
            self._engine.settle()
            report = LoadReport(found=False, exact=False)
        if not asked.dry_run:
            self._applied = applied.including(asked)
        return report

    def _verify_if_diverged(self, newest: Checkpoint | None) -> None:
        """A resume passes over a newest that is not finite. Damage to it would go unseen, and cost a valid one."""
        if newest is not None and not newest.finite:
            self.folder.catalog.mark(newest.name, damaged=True)  # Until it has been read.
            self.folder.catalog.recheck([replace(newest, damaged=True)])

    def roll_back(self, asked: Options) -> LoadReport:
        def options(checkpoint: Checkpoint) -> Options:
            """A checkpoint from before a `resume(rename=...)` still has the old names."""
            renamed_since = dict(self._applied.rename - Applied.of(checkpoint.notes).rename)
            return replace(asked, rename={**renamed_since, **asked.rename})

        self._group.agree(self._engine.wait)
        if loaded := self._load_newest(options, finite_only=True):
            return loaded[0]
        if asked.missing_ok:
            return LoadReport(found=False, exact=False)
        raise CheckpointError(
            f"{self.folder.location} holds no checkpoint to roll back to. Call run.save() before the first step. "
            "Nothing was changed."
        )

    def _load_newest(
        self, options: Callable[[Checkpoint], Options], *, finite_only: bool
    ) -> tuple[LoadReport, Checkpoint] | None:
        catalog, group = self.folder.catalog, self._group

        def newest_first() -> Iterator[Checkpoint]:
            """Only the first rank lists, so that all see one folder. A rollback stays in its own history."""
            own_only = finite_only and self._history is not None
            listed = (c for c in catalog.newest_first() if not own_only or c.history in (self._history, None))
            return iter(lambda: group.on_first_rank(partial(next, listed, None)), None)

        def load(checkpoint: Checkpoint, passed_over: str | None) -> tuple[LoadReport, Checkpoint]:
            asked = replace(options(checkpoint), missing_ok=False)
            further = None if finite_only else group.on_first_rank(partial(self._further_history, checkpoint))
            try:
                if warning := "\n".join(filter(None, [passed_over, further])):
                    group.on_first_rank(partial(catalog.verify, checkpoint.name))  # It may not be the one either.
                    group.agree(partial(warn, warning))  # Before anything changes.
                report = self._engine.load(catalog.child(checkpoint.name), asked)
            except CorruptError:
                catalog.mark(checkpoint.name, damaged=True)
                raise
            catalog.mark(checkpoint.name, damaged=False)
            if not asked.dry_run:
                self._history = checkpoint.history
                self._follow_origin()
                if not (asked.skip or asked.resize or asked.only) and asked.strict:
                    self.scores.loaded(checkpoint)
            return report, checkpoint

        def was_pruned(checkpoint: Checkpoint) -> bool:
            return group.on_first_rank(partial(catalog.has_lost, checkpoint.name))

        return newest_valid(catalog.location, newest_first, load, was_pruned=was_pruned, finite_only=finite_only)

    def _further_history(self, chosen: Checkpoint) -> str | None:
        """A warning, if another run's checkpoints have been copied in and that run had come further."""
        catalog = self.folder.catalog
        as_far = catalog.scan({name: at for name, at in catalog.listing().items() if name.step >= chosen.name.step})
        others = [c for c in valid_ones(as_far) if c.history != chosen.history and c.finite]
        furthest = max(others, key=lambda c: (c.progress, c), default=chosen)
        if furthest.progress <= chosen.progress:
            return None
        return (
            f"Resuming from {chosen}, the newest in {self.folder.location}. {furthest} is from another run, which had "
            "come further, and is kept. To go on from that one, pass it to state.load() or move the others away."
        )

    def _follow_origin(self) -> None:
        """Go on with the history of the checkpoint that the state was loaded from, if that is one of this folder's."""
        origin = self._engine.origin
        if origin is None or origin is self._followed:
            return
        self._followed, name = origin, _name_of(origin)
        history = origin.notes.get("history", "")

        def is_of_this_folder() -> bool:  # A checkpoint that was copied to another name still has its history.
            present = self.folder.catalog.newest_first()
            return any(c.name == name or (history and c.history == history) for c in present)

        if self._group.on_first_rank(is_of_this_folder):
            self._history = history

    def save(self, options: SaveOptions, *, lock: bool, ends_a_step: bool) -> str | None:
        """Gives the path, or None on a rank that leaves the writing to rank 0."""
        engine, group, folder = self._engine, self._group, self.folder
        if self._writers is not None and not self._writers.includes_this_rank():
            return None
        history = self._require_history()
        name, present, policy = group.on_first_rank(partial(self._claim, history, lock))
        metrics, present = self.scores.assign(present, policy.rules)
        notes: dict[str, Any] = {
            "history": history,
            "metrics": metrics,
            "finite": None,  # The save fills in these two, so that training need not wait for a pass over all weights.
            "nan_buffers": None,
            "damaged": [str(checkpoint.name) for checkpoint in present if checkpoint.damaged],
            "rules": retention.as_notes(policy.rules),
            **self._applied.as_notes(),
        }
        if late := {str(c): dict(c.late_metrics) for c in present if c.late_metrics}:
            notes[LATE_METRICS] = late
        by_rank = group.all_gather(group.agree(self.unlisted.find)) if self.unlisted else []
        if unlisted := {name: what for found in by_rank for name, what in found.items()}:
            notes[UNLISTED] = unlisted
        if self.unlisted:
            notes |= group.on_first_rank(partial(self.unlisted.notes_on_the_place, ends_a_step=ends_a_step))
        engine.save(folder.catalog.child(name), options, notes=notes, committed=partial(folder.prune, name, policy))
        engine.origin = self._followed = Origin(str(name), notes)
        valid = valid_ones(of_history(history, [*present, Checkpoint(name, notes)]))
        self.scores.saved(name, valid)
        if self.verifier:
            self.verifier.saved(name)
        self._unmet = self._unmet_rule(valid)
        return folder.catalog.path(name)

    def _require_history(self) -> str:
        self._follow_origin()
        if self._history is None and self._group.broadcast(self.folder.inherited):
            raise CheckpointError(
                f"{self.folder.location} already holds checkpoints and the state does not go on from one of them, so "
                "saving would bury that run under a new one. Call run.resume() first, or use a new folder. For "
                "pretrained weights, call run.resume(init=path)."
            )
        if self._history is None:
            self._history = self._group.broadcast(self.folder.writer)
        return self._history

    def _policy(self, history: str, present: Sequence[Checkpoint]) -> Policy:
        return Policy(history, self._keep_last, retention.in_force(of_history(history, present), self._rules))

    def _claim(self, history: str, lock: bool) -> tuple[Name, list[Checkpoint], Policy]:
        if lock:
            self.folder.lock()
        name, present = self.folder.claim(int(self._engine.registry.values["step"]))
        policy = self._policy(history, present)
        # Until the new one is whole, the checkpoint that the state came from may be the only one known to be valid.
        loaded = self._engine.origin and _name_of(self._engine.origin)
        spared = [Spared(loaded.sequence)] if loaded else []
        self.folder.make_room(name, replace(policy, rules=[*policy.rules, *spared]))
        return name, present, policy

    def _unmet_rule(self, valid: list[Checkpoint]) -> Best | None:
        rule = next((rule for rule in self._rules if isinstance(rule, Best)), None)
        prunes = self._keep_last is not None and len(valid) > self._keep_last
        return rule if rule is not None and prunes and not rule.keeps(valid) else None

    def warn_if_not_pruned(self) -> None:
        if self._warned_of_pruning or not self._group.all_present:
            return
        if fault := self._group.broadcast(self.folder.pruning_fault):
            self._warned_of_pruning = True
            text = (
                f"An old checkpoint in {self.folder.location} could not be deleted: {fault}. The run goes on, and each "
                "save tries again. To keep every checkpoint, pass keep_last=None."
            )
            self._group.agree(partial(warn, text))

    def warn_if_none_competes(self, *, only_once_logged: bool) -> None:
        """`only_once_logged` suits a periodic save, as many of those may come before the first validation."""
        if self._unmet is None or self._warned_of_best:
            return
        metric = self._unmet.metric
        if only_once_logged and not any(self._group.all_gather(len(self._engine.metrics.histories.get(metric, ())))):
            return
        self._warned_of_best = True
        text = (
            f"Checkpoints are being pruned, but none has competed for keep_best={metric!r}. Call "
            f"state.log({metric}=...) with a finite value before the save, with no optimizer step between."
        )
        self._group.agree(partial(warn, text))


def _name_of(origin: Origin) -> Name | None:
    return parse(PurePath(origin.path).name)
