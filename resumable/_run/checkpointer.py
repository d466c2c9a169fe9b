"""Saving a state into a run's folder, and loading it from there. Every rank makes the same calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from .._engine import Engine
from .._errors import CheckpointError, CorruptError, warn
from .._format.catalog import Checkpoint, Name
from .._format.search import newest_valid
from .._opening import open_snapshot
from .._plan.options import Options
from .._report import Change, LoadReport
from .._save.saver import SaveOptions
from .._storage import Location
from . import retention
from .folder import Folder, Writers
from .retention import Best, Rule, surplus, valid_ones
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
        self._writers = Writers(location) if self._group.process_group is None else None
        self._stale_loads = 0  # Loads before a resume say nothing about this folder, should the resume fail.
        self._unmet: Best | None = None  # The rule asked for, if the last save pruned while none competed for it.
        self._warned_of_best = False
        newest = self._group.on_first_rank(self.folder.adopt)
        self._applied = Applied.of(newest.notes if newest else {})

    def begin_training(self) -> None:
        if self._writers is not None:
            self._writers.announce()

    def valid(self) -> list[Checkpoint]:
        self._engine.wait()
        return valid_ones(self.folder.catalog.scan())

    def best(self) -> Checkpoint | None:
        self._engine.wait()
        return retention.best(self.folder.catalog.scan(), self._rules)

    def resume(self, asked: Options, init: Callable[[], Location] | None) -> LoadReport:
        if not asked.dry_run:
            self._stale_loads = self._engine.loads
        self._group.agree(self._engine.wait)
        self._group.on_first_rank(self.folder.adopt)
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
            report = LoadReport(found=False, exact=False)
        if not asked.dry_run:
            self._applied = applied.including(asked)
        return report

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
            listed = catalog.newest_first()  # Only the first rank takes from it, so that all see one folder.
            return iter(lambda: group.on_first_rank(partial(next, listed, None)), None)

        def load(checkpoint: Checkpoint, warning: str | None) -> tuple[LoadReport, Checkpoint]:
            location = catalog.child(checkpoint.name)
            try:
                if warning:  # Before anything changes, and only if this one is valid.
                    group.on_first_rank(partial(_verify, location))
                    group.agree(partial(warn, warning))
                return self._engine.load(location, replace(options(checkpoint), missing_ok=False)), checkpoint
            except CorruptError:
                catalog.mark_damaged(checkpoint.name)
                raise

        def was_pruned(checkpoint: Checkpoint) -> bool:
            return group.on_first_rank(partial(catalog.has_lost, checkpoint.name))

        return newest_valid(catalog.location, newest_first, load, was_pruned=was_pruned, finite_only=finite_only)

    def save(self, options: SaveOptions, *, lock: bool) -> str | None:
        """Gives the path, or None on a rank that leaves the writing to rank 0."""
        engine, group, folder = self._engine, self._group, self.folder
        if self._writers is not None and not self._writers.includes_this_rank():
            return None
        name, present = group.on_first_rank(partial(self._claim, lock))
        in_force = retention.in_force(present, self._rules)
        logged = group.all_gather(engine.metrics.fresh())
        notes: dict[str, Any] = {
            # Where ranks have logged different values, the lowest rank's counts.
            "metrics": {key: value for metrics in reversed(logged) for key, value in metrics.items()},
            "finite": None,  # The save fills it in, so that training need not wait for a pass over all weights.
            "damaged": [str(checkpoint.name) for checkpoint in present if checkpoint.damaged],
            "rules": retention.as_notes(in_force),
            **self._applied.as_notes(),
        }
        newest = Checkpoint(name, notes)
        prune = partial(folder.prune, newest, self._keep_last, in_force)
        engine.save(folder.catalog.child(name), options, notes=notes, committed=prune)
        engine.metrics.forget_fresh()
        if self.verifier:
            self.verifier.saved(name)
        self._unmet = self._unmet_rule([*present, newest], in_force)
        return folder.catalog.path(name)

    def _claim(self, lock: bool) -> tuple[Name, list[Checkpoint]]:
        if self.folder.inherited and self._engine.loads == self._stale_loads:
            raise CheckpointError(
                f"{self.folder.location} already holds checkpoints and none has been loaded, so saving would bury them "
                "under a run that started from nothing. Call run.resume() first, or use a new folder."
            )
        if lock:
            self.folder.lock()
        return self.folder.claim(int(self._engine.registry.values["step"]))

    def _unmet_rule(self, checkpoints: list[Checkpoint], in_force: list[Rule]) -> Best | None:
        rule = next((rule for rule in self._rules if isinstance(rule, Best)), None)
        if rule is None or rule.keeps(valid_ones(checkpoints)):
            return None
        return rule if surplus(checkpoints, self._keep_last, in_force) else None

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
            f"state.log({metric}=...) with a finite value and then run.save(), with no run.step() between."
        )
        self._group.agree(partial(warn, text))


def _verify(location: Location) -> None:
    with open_snapshot(location) as snapshot:
        snapshot.verify()
