"""Finding the checkpoint that a run's folder stands for: the newest that is sound, and finite if any is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from .._errors import CheckpointError, CorruptError, warn
from .._format.snapshot import Snapshot
from .._storage import Location
from .catalog import Catalog, open_checkpoint
from .retention import Checkpoint


class Search:
    """Hands out checkpoints in the order in which to try them, and remembers why each was passed over."""

    def __init__(self, catalog: Catalog, newest_first: Iterable[Checkpoint], finite_only: bool = False) -> None:
        self._catalog, self._newest_first, self._finite_only = catalog, newest_first, finite_only
        self._faults: dict[Checkpoint, CorruptError] = {}
        self._diverged: list[Checkpoint] = []

    def __iter__(self) -> Iterator[Checkpoint]:
        for checkpoint in self._newest_first:
            if checkpoint.finite:
                yield checkpoint
            else:
                self._diverged.append(checkpoint)
        if not self._finite_only:
            yield from self._diverged

    def found_damaged(self, checkpoint: Checkpoint, error: CorruptError) -> None:
        self._faults[checkpoint] = error
        self._catalog.mark_damaged(checkpoint.name)

    def notice(self, chosen: Checkpoint) -> str | None:
        """The warning that is due before this one is used, if any."""
        diverged = [] if self._finite_only else [c for c in self._diverged if c > chosen and c not in self._faults]
        if not diverged and not self._faults:
            return None
        causes = " or ".join(["damaged"] * bool(self._faults) + ["not finite"] * bool(diverged))
        return f"Resuming from {self._catalog.child(chosen.name)}, since others are {causes}:{self._lines(diverged)}"

    def failure(self) -> CheckpointError | None:
        """The error once all have been tried, or None if there was none to try."""
        folder = self._catalog.location
        if self._diverged and self._finite_only:
            return CheckpointError(
                f"No sound checkpoint in {folder} has finite weights. Start over in a new folder, and save before the "
                f"first step. Nothing was changed.{self._lines(self._diverged)}"
            )
        if self._faults:
            return CorruptError(
                f"Every checkpoint in {folder} is damaged. Restore one from a copy, or start over in a new "
                f"folder.{self._lines([])}"
            )
        return None

    def _lines(self, diverged: list[Checkpoint]) -> str:
        lines = [*self._faults.values(), *(f"{c.name} has weights that are not finite." for c in diverged)]
        return "".join(f"\n  {line}" for line in lines)


def open_newest(folder: Location, resources: ExitStack, *, verify: bool) -> Snapshot | None:
    """None if no checkpoint has been committed. Once verified, the snapshot outlasts the pruning of its files."""
    catalog = Catalog(folder)
    while True:
        search = Search(catalog, catalog.newest_first())
        for checkpoint in search:
            try:
                with ExitStack() as attempt:
                    snapshot = open_checkpoint(catalog.child(checkpoint.name), attempt)
                    if verify:
                        snapshot.verify()
                    if notice := search.notice(checkpoint):
                        warn(notice)
                    resources.enter_context(attempt.pop_all())
                    return snapshot
            except (CorruptError, OSError) as error:
                if catalog.has_lost(checkpoint.name):
                    break  # Pruned, so there is a newer one.
                if not isinstance(error, CorruptError):
                    raise
                search.found_damaged(checkpoint, error)
        else:
            if failure := search.failure():
                raise failure
            return None
