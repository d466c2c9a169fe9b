"""Carrying out a plan that fits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._distributed.group import Group
from .._errors import CheckpointError, MismatchError, UserCodeError, warn
from .._format.lazy import fill
from .._format.snapshot import Snapshot
from .._garbage import collection_postponed
from .._plan.plan import Plan, Step
from .._plan.problems import argument
from .._report import summarize


def carry_out(plan: Plan, snapshot: Snapshot, group: Group, mark: Callable[[bool], None] = lambda partly: None) -> None:
    """Verify, warn and apply. With several ranks, each stage ends on all before the next begins on any.

    `mark` is told when the state becomes partly loaded, and when it is whole again.
    """

    def verify() -> None:
        if not plan.options.dry_run:
            with collection_postponed():
                transfers = [transfer for step in plan.steps if step.prepare for transfer in step.prepare()]
            fill(transfers)
        snapshot.verify()

    def announce() -> None:
        if plan.warnings:
            warn(f"Resuming from {snapshot.name}, with these differences:\n{summarize(plan.warnings)}")

    if plan.options.dry_run:
        return group.agree(verify)
    undos = [step.abandon for step in plan.steps if step.abandon]
    try:
        group.agree(verify)
        group.agree(announce)
        group.agree(lambda: _apply_guarded([step for step in plan.steps if step.backup], undos, snapshot.name))
    except BaseException as error:
        try:
            for undo in reversed(undos):
                undo()
        except BaseException as failure:
            mark(True)
            raise _partly_loaded(snapshot.name, error) from failure
        raise
    mark(True)
    try:
        group.agree(lambda: [step.apply() for step in sorted(plan.steps, key=lambda s: s.last) if not step.backup])
    except Exception as error:
        raise _partly_loaded(snapshot.name, error) from error
    return mark(False)


def _apply_guarded(steps: list[Step], undos: list[Any], source: str) -> None:
    """The steps that run the user's code go first, while all can still be undone."""
    for step in steps:
        assert step.backup is not None
        undos.append(step.backup())
        try:
            step.apply()
        except UserCodeError as error:
            raise MismatchError(
                f"{source} does not fit this run. Nothing was changed.\n"
                f"  {step.entry}  its own load code raised {error}\n"
                f"      start it fresh with {argument('skip', step.entry)}"
            ) from error.__cause__


def _partly_loaded(source: str, cause: BaseException) -> CheckpointError:
    cause = cause.__cause__ or cause if isinstance(cause, UserCodeError) else cause
    return CheckpointError(
        f"Loading {source} failed midway ({type(cause).__name__}: {cause}). The state is now partly loaded, and "
        "save() will refuse until a load succeeds."
    )
