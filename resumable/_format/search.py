"""The one search for the newest valid checkpoint among several, for a run's folder and for a trainer's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Protocol, TypeVar

from .._errors import CheckpointError, CorruptError, warn
from .._storage import Location
from .catalog import Catalog, Checkpoint, open_checkpoint
from .snapshot import Snapshot


class Candidate(Protocol):
    """A checkpoint that may be resumed from. Its `str` is its name in the folder."""

    @property
    def finite(self) -> bool: ...


C = TypeVar("C", bound=Candidate)
R = TypeVar("R")


def newest_valid(
    folder: object,
    newest_first: Callable[[], Iterable[C]],
    use: Callable[[C, str | None], R],
    *,
    was_pruned: Callable[[C], bool] = lambda candidate: False,
    finite_only: bool = False,
) -> R | None:
    """What `use` returns for the newest checkpoint that is valid, and finite if any is. None if there is none at all.

    Args:
        folder: For messages.
        newest_first: Lists the checkpoints.
        use: Opens or loads one, or raises `CorruptError`. If newer ones were passed over it also gets a warning, to
            issue once it knows that this one is valid.
        was_pruned: Whether one that could not be read has been deleted by a trainer, who has then written a newer one.
        finite_only: Whether to fail rather than take weights that are not finite.
    """
    damaged: list[CorruptError] = []
    diverged: list[C] = []

    def in_order() -> Iterator[C]:
        for candidate in newest_first():
            if candidate.finite:
                yield candidate
            else:
                diverged.append(candidate)
        while diverged and not finite_only:
            yield diverged.pop(0)

    for candidate in in_order():
        passed_over = diverged if candidate.finite and not finite_only else []
        causes = " or ".join(["damaged"] * bool(damaged) + ["not finite"] * bool(passed_over))
        warning = f"Resuming from {candidate} in {folder}, since others are {causes}:{_lines(damaged, passed_over)}"
        try:
            return use(candidate, warning if causes else None)
        except (CorruptError, OSError) as error:
            if was_pruned(candidate):
                return newest_valid(folder, newest_first, use, was_pruned=was_pruned, finite_only=finite_only)
            if not isinstance(error, CorruptError):
                raise
            damaged.append(error)
    if diverged:
        raise CheckpointError(
            f"No valid checkpoint in {folder} has finite weights. Start over in a new folder, and save before the "
            f"first step. Nothing was changed.{_lines(damaged, diverged)}"
        )
    if damaged:
        raise CorruptError(
            f"Every checkpoint in {folder} is damaged. Restore one from a copy, or start over in a new "
            f"folder.{_lines(damaged, [])}"
        )
    return None


def _lines(damaged: list[CorruptError], diverged: Iterable[Candidate]) -> str:
    lines = [*damaged, *(f"{candidate} has weights that are not finite." for candidate in diverged)]
    return "".join(f"\n  {line}" for line in lines)


def open_newest(folder: Location, resources: ExitStack, *, verify: bool) -> Snapshot | None:
    """None if no checkpoint has been committed. Once verified, the snapshot outlasts the pruning of its files."""
    catalog = Catalog(folder)

    def open_one(checkpoint: Checkpoint, warning: str | None) -> Snapshot:
        with ExitStack() as attempt:
            snapshot = open_checkpoint(catalog.child(checkpoint.name), attempt)
            if verify:
                snapshot.verify()
            if warning:
                warn(warning)
            resources.enter_context(attempt.pop_all())
        return snapshot

    return newest_valid(folder, catalog.newest_first, open_one, was_pruned=lambda c: catalog.has_lost(c.name))
