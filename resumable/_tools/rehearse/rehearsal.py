"""The course of a rehearsal: an unbroken run, a resumed one, and where their difference is unexplained, a second."""

from __future__ import annotations

import glob
import os
import re
import shlex
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from ..._report import abridge
from . import starts
from .boundary import label_leftovers
from .copies import put_back, shelf_for, take_back_deletions
from .journal import Plan, is_part_of
from .judge import Judge
from .obstacles import about_files, unknown, unusable
from .processes import caches, deferred_signals
from .recorder import copy_folder
from .servers import commands_in, refused_programs, with_addresses
from .starts import Progress, Start
from .verdict import Verdict

FOLDER = "{dir}"
TIME_LIMIT = 600.0  # Seconds, for each start.
_PATIENCE = 3  # A start for a second stop may take so many times as long as the rehearsal has by then.

Words = str | Sequence[str | os.PathLike[str]]


class WrongCall(ValueError):
    pass


def rehearse(
    command: Words,
    *,
    resume: Words = (),
    after: int | None = None,
    steps: int | None = None,
    allow: Words = (),
    time_limit: float = TIME_LIMIT,
    progress: TextIO | None = None,
) -> Verdict:
    """Whatever the script does ends in a verdict."""
    words, added = _split(command, "The command"), _split(resume, "resume")
    if not words:
        raise WrongCall("The command is empty. Give one that trains, as in: python train.py --out {dir}")
    for name, value, least in (("after", after, 0), ("steps", steps, 1)):
        if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < least):
            raise WrongCall(f"{name} counts optimizer steps, and must be {least} or more; got {value!r}.")
    if not time_limit > 0:
        raise WrongCall(f"The time limit must be a positive number of seconds; got {time_limit!r}.")
    with deferred_signals() as signals:
        scratch = Path(tempfile.mkdtemp(prefix="rehearse-")).resolve()
        try:
            plan = Plan(str(scratch), "", os.getpid(), 1 if after is None else after, steps, caches=caches())
            plan = replace(plan, may_move=after is None and steps is None, project=os.getcwd())
            plan = replace(
                plan, allowed=with_addresses(_split(allow, "allow")), shelf=str(shelf_for(scratch, Path.cwd()))
            )
            plan.marks.mkdir()
            try:
                verdict = _Rehearsal(words, added, time_limit, Progress(progress), signals).verdict(plan)
            except BaseException:
                for note in _tidy_up(plan):
                    Progress(progress or sys.stderr).say(note)
                raise
            return replace(verdict, notes=[*verdict.notes, *_tidy_up(plan)])
        finally:
            if not any(scratch.glob(f".{scratch.name}/*")):  # A shelf that is left has files of the user's.
                _remove(scratch)


def _tidy_up(plan: Plan) -> list[str]:
    label_leftovers(plan)
    try:
        return put_back(plan)
    except OSError as error:
        return [f"Could not hand back all your files: {error}. The rest are in {plan.shelf}, each beside its path."]


class _Rehearsal:
    def __init__(
        self, command: list[str], resume: list[str], seconds: float, progress: Progress, signals: list[int]
    ) -> None:
        self._command, self._resume = command, resume
        self._seconds, self._progress, self._signals = seconds, progress, signals
        self._count = 0  # Of the starts.
        self._notes: list[str] = []  # For any verdict.
        self._began = time.monotonic()

    def verdict(self, plan: Plan) -> Verdict:
        self._progress.say(f"Running the script to a checkpoint. Each start has a time limit of {self._seconds:g} s.")
        named = [path for word in self._resume if (path := _path_in(word))]
        try:
            verdict = self._attempt(replace(plan, needs=named), may_retry=True)
        except _CannotStart as error:
            return unknown(str(error))
        return replace(verdict, notes=[*verdict.notes, *dict.fromkeys(self._notes)])

    def _attempt(self, plan: Plan, *, may_retry: bool) -> Verdict:
        _remove(plan.out)
        plan.out.mkdir()
        first = self._run(self._command, plan)
        if verdict := unusable(first, self._seconds):
            return verdict
        stop, later = first.stop or 0, first.view(0, "later")
        kept = first.plan.kept(stop)
        # If the script has ended, one more step would show that the resumed run does not end there.
        steps = first.last_step - stop + first.has_finished
        plan = replace(plan, stop=stop, steps=steps, reference=first.plan.name, later=later.step if later else None)
        self._progress.say(f"Resuming from step {stop:,}, to compare as far as step {first.last_step:,}.")
        resumed = self._resumed(plan, kept)
        judge = Judge(first, resumed, self._resume, self._seconds)
        if may_retry and not judge.agrees and (needs := _likelier_checkpoints(first, resumed)):
            self._progress.say(f"The script did not resume from that checkpoint. Starting over, to {needs[0]}.")
            return self._attempt(replace(first.plan, needs=needs), may_retry=False)
        if judge.wants_control:
            self._progress.say("Resuming once more, to see whether the script repeats itself.")
            steps = resumed.last_step - stop
            return judge.verdict(
                self._resumed(replace(plan, steps=steps, reference=resumed.plan.name, later=None), kept)
            )
        verdict = judge.verdict()
        if plan.may_move and verdict.verdict == "exact" and later is not None and judge.untried:
            return self._with_later_stop(verdict, first, later.step, abridge(judge.untried, 3))
        return verdict

    def _with_later_stop(self, exact: Verdict, first: Start, changed_by: int, names: str) -> Verdict:
        """The first stop came too early to show whether these are restored."""
        latest = first.last_usable_checkpoint()
        after = latest if first.has_finished else changed_by
        note = f"Not tried: {names}, which had not changed by the stop. A later one, with --after, would show more."
        if latest > (first.stop or 0) and not first.timed_out:
            # A script that saves only its best may never save again.
            self._seconds = min(self._seconds, _PATIENCE * round(time.monotonic() - self._began + 1))
            self._progress.say(f"{names} had not changed by that checkpoint. Starting over, to step {after:,}.")
            second = self._attempt(replace(first.plan, after=after, may_move=False), may_retry=True)
            if second.verdict == "differs" or second.step is not None:
                return second
            if second.verdict == "exact":
                note = f"A second resume, after step {second.stop:,}, is exact too."
        return replace(exact, notes=[*exact.notes, note])

    def _resumed(self, plan: Plan, kept: Path) -> Start:
        """At the same path, since checkpoints and their indexes may hold it."""
        _remove(plan.out)
        copy_folder(kept, plan.out)
        return self._run([*self._command, *(_with_newest_match(word, plan.out) for word in self._resume)], plan)

    def _run(self, command: list[str], plan: Plan) -> Start:
        self._count += 1
        words = [word.replace(FOLDER, str(plan.out)) for word in command]
        plan = replace(plan, name=f"start-{self._count}")
        if shutil.which(words[0]) is None:
            raise _CannotStart(f"{words[0]} is no program that can be run. Begin the command with python or torchrun.")
        for program in refused_programs(commands_in(words), plan.allowed):
            raise _CannotStart(
                f"{program} could change a checkpoint on a server, unseen, and was not started. "
                f"Rehearse where the script runs, and have it save to {FOLDER}."
            )
        start = starts.run(words, plan, self._seconds, self._progress, lambda: bool(self._signals))
        if self._count == 1 and "refused" in start.events and "training" not in start.events:
            take_back_deletions(plan)  # It was stopped halfway through preparing its data.
        self._notes += about_files(start)
        return start


class _CannotStart(Exception):
    pass


def _likelier_checkpoints(first: Start, resumed: Start) -> list[str]:
    """A script may write files that it never resumes from, such as its best weights. These are globs of the others."""
    read = [event["path"] for event in resumed.events.get("read", ())]
    if any(is_part_of(path, glob.escape(written)) for path in read for written in first.at_stop):
        return []
    others = [found for found in first.written if not any(is_part_of(path, found) for path in first.at_stop)]
    others = [found for found in others if not re.search(r"\.(tmp|part)", found)]
    return [found for found in others if any(is_part_of(path, found) for path in read)] or others


def _split(words: Words, what: str) -> list[str]:
    try:
        return shlex.split(words) if isinstance(words, str) else [str(word) for word in words]
    except ValueError as error:
        raise WrongCall(f"{what} cannot be split into words: {error}.") from None


def _path_in(word: str) -> str:
    """What follows `{dir}/`, if anything."""
    path = os.path.normpath(word.partition(f"{FOLDER}/")[2]) if f"{FOLDER}/" in word and " " not in word else "."
    return "" if path == "." else path


def _with_newest_match(word: str, folder: Path) -> str:
    """For checkpoints that are named after their step or their time."""
    if "*" not in (pattern := _path_in(word)):
        return word
    newest = max(folder.glob(pattern), key=lambda path: path.lstat().st_mtime_ns, default=None)
    return word if newest is None else f"{word.partition(FOLDER)[0]}{newest}"


def _remove(folder: Path) -> None:
    def allow_and_retry(function: Any, path: str, error: object) -> None:
        for entry in (os.path.dirname(path), path):
            if os.path.lexists(entry) and not os.path.islink(entry) and Path(entry).is_relative_to(folder):
                os.chmod(entry, stat.S_IRWXU)
        shutil.rmtree(path, ignore_errors=True) if os.path.isdir(path) else Path(path).unlink(missing_ok=True)

    if folder.exists():
        shutil.rmtree(folder, onerror=allow_and_retry)
