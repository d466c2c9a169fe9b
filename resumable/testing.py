"""Prove in your own tests that your training resumes exactly. Needs no test framework."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ._state import AnyState
from ._tools.rehearse.in_process import find_fault

__all__ = ["assert_command_resumes", "assert_resumes"]

State = TypeVar("State", bound=AnyState)

# With these, pytest and unittest leave this module's frames out of a failure.
__tracebackhide__ = __unittest = True


def assert_resumes(
    build: Callable[[], State],
    step: Callable[[State], object],
    *,
    steps: int = 6,
    stops: Iterable[int] = (2, 4),
) -> None:
    """Compare an unbroken run with one that is saved, built anew and loaded at each stop.

    Args:
        build: Returns a new state, with new objects, as the start of your script does.
        step: Trains once.
        steps: How often `step` is called in each run.
        stops: After which numbers of steps the second run is interrupted.

    Raises:
        AssertionError: Naming the likely cause, and then the step and the entries that differ. Also if the steps
            change nothing, and if a load is not exact or leaves a generator behind, even where no step shows that.
    """
    if fault := find_fault(build, step, steps, sorted(set(stops))):
        raise AssertionError(fault)


def assert_command_resumes(
    command: str | Sequence[str | os.PathLike[str]],
    *,
    resume: str | Sequence[str | os.PathLike[str]] = (),
    after: int | None = None,
    steps: int | None = None,
    allow: str | Sequence[str] = (),
) -> None:
    """Rehearse a training script's resume, as `resumable rehearse` does. The script need not use this library.

    Args:
        command: Its words, or one string that is split as a shell would. `{dir}` stands for a scratch folder.
        resume: The words to add to the command to make it resume, if it does not do so by itself.
        after: Resume from the first checkpoint from this optimizer step on.
        steps: How many optimizer steps to compare. By default, past another checkpoint and an epoch's end.
        allow: The hosts and programs that the script may send to, or `"unwatched"`, as for `--allow`.

    Raises:
        AssertionError: The resume is not exact, with the likeliest cause first, or that could not be told.
    """
    from ._tools.rehearse.rehearsal import rehearse

    verdict = rehearse(command, resume=resume, after=after, steps=steps, allow=allow)
    if verdict.verdict != "exact":
        raise AssertionError(verdict.as_failure())
