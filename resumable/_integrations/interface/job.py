"""What belongs to one job and not to the run: its times, what its signals have set, and what has made it stop.

Restored, those would stop the next job too. They are told by watching the plain values of the user's objects. A
checkpoint names them, and its resume puts back the new process's own after the load.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from ..._errors import warn
from ..._graph import is_clock
from ..._report import Change, abridge
from . import clocks
from .budgets import Budgets
from .clocks import Moment, Time
from .decision import Decision
from .remarks import Remark, leaving, stopper_of, telling, without_raised_budgets
from .signals import release_handlers, watch_handlers
from .state import PluginState
from .values import (
    Kept,
    Path,
    Sighting,
    amount_of,
    holder_of,
    is_request,
    plain_values,
    stored_name,
    value_in,
)
from .ways import Ways

_MODE = ("training",)  # A module's, which validation turns.
_LEFT = "stays as this process has it"


@dataclass
class _Turn:
    name: str
    hook: str
    judges: bool
    was_stopping: bool
    since: Moment = field(default_factory=clocks.now)
    step: int = 0  # That in which it has asked for a stop, if it has.


class Job:
    """Of one trainer.

    Args:
        owners: Gives the callbacks and the like by name.
        is_stopping: Whether a stop has been asked for.
        step_of_run: Gives the trainer's `global_step`.
    """

    def __init__(
        self,
        state: PluginState,
        owners: Callable[[], Mapping[str, Any]],
        is_stopping: Callable[[], bool],
        step_of_run: Callable[[], int],
    ) -> None:
        self._state, self._owners, self._is_stopping, self._step_of_run = state, owners, is_stopping, step_of_run
        self._turns: list[_Turn] = []  # Those under way, the outermost first.
        self._stopper: _Turn | None = None
        self._steps = 0  # Those that this job has begun.
        self._first_step = 0  # Its number in the run.
        self._has_begun = self._is_resumed = self._has_had_signal = False
        self.has_saved = False  # The plug-in sets it, since it may ask for `remarks` that no save will use.
        self._seen: dict[str, dict[Path, Sighting]] = {}  # By owner, at the last look.
        self._changed: set[Path] = set()  # By training, in this job or an earlier one.
        self._flips: dict[Path, int | None] = {}  # The step in which a flag has turned. None if in several.
        self._earlier: dict[Path, float] = {}  # What a number was before this job's steps last changed it.
        self._times: dict[Path, Time] = {}
        self._signalled: dict[Path, tuple[Sighting, int]] = {}  # What a handler has left there, and in which step.
        self._before_handlers: list[dict[Path, Sighting]] = []  # For each that is under way.
        self._left: dict[Path, Time | None] = {}  # By the checkpoint that is being resumed.
        self._with_new_budget: set[str] = set()  # The owners for which that checkpoint has left one.
        self._kept: dict[Path, Kept] = {}  # Those, and what a signal sets meanwhile, as this process has them.

    def resume(self, remarks: Iterable[Remark]) -> tuple[list[Change], list[Change]]:
        """Take all ranks' `remarks`. Returns the changes that spoil `exact`, and the others."""
        remarks, owners = list(remarks), self._owners()
        remarks = [it for it in remarks if "path" not in it or self._can_leave(*it["path"][:2])]
        remarks = without_raised_budgets(remarks, owners)
        left = (it for it in remarks if "path" in it)
        self._left = {tuple(it["path"]): Time(*it["time"]) if "time" in it else None for it in left}
        self._is_resumed, self._with_new_budget = True, {stopper_of(it) for it in remarks if "limits" in it}
        changes = {Change(**it["change"]): it["spoils"] for it in remarks if "change" in it}
        told = [it for it in changes if it.kind != "stopped" or it.entry in owners]  # One that is gone needs no word.
        told = [it for it in told if not it.name or not self._state.ignores(f"{it.entry}/{it.name}")]
        return [change for change in told if changes[change]], [change for change in told if not changes[change]]

    def _can_leave(self, name: str, attribute: str) -> bool:
        """What an owner has put into its own state dict is meant to come back."""
        owner, state = self._owners().get(name), None
        if owner is not None and not isinstance(owner, nn.Module):
            with suppress(Exception):  # It may have none, or none before training has begun.
                state = owner.state_dict()
        keys = {str(key).strip("_") for key in state} if isinstance(state, Mapping) else ()
        return owner is not None and attribute.strip("_") not in keys

    @contextmanager
    def loading_early(self) -> Iterator[None]:
        """The block restores attributes ahead of the hooks that start a training."""
        self._keep()
        yield
        self._put_back()

    def begin(self) -> None:
        """The hooks that start a training have run."""
        self._keep()
        self._has_begun = True

    def _keep(self) -> None:
        watch_handlers(self._in_handler)
        self._kept = self._as_they_are([*self._left, *self._signalled])
        for name, owner in self._owners().items():
            self._look(name, owner, notes=False)

    def _as_they_are(self, paths: Iterable[Path]) -> dict[Path, Kept]:
        owners = self._owners()
        return {path: Kept(owners[path[0]], path) for path in paths if path[0] in owners}

    def _put_back(self) -> None:
        for kept in self._kept.values():
            kept.put_back()
        times = dict(self._times)
        for name, owner in self._owners().items():
            self._look(name, owner, notes=True)
        self._times = times

    def rejoin(self) -> None:
        """All is loaded. A time that this process has not taken by itself is taken now, as the saved one was."""
        owners, renewed = self._owners(), {}
        for path, kept in list(self._kept.items()):
            if (time := self._left.get(path)) is not None and clocks.is_unset(kept.value) and path[0] in owners:
                self._kept.pop(path).put(time.again(Kept(owners[path[0]], path).value))
                renewed[path] = time
        self._put_back()
        self._times |= renewed
        self._changed -= self._left.keys()
        self._flips = {path: None for path in self._flips if path not in self._left}
        self._left, self._kept, self._earlier = {}, {}, {}

    def begin_step(self) -> None:
        self._steps += 1
        self._first_step = self._first_step or self._step_of_run() + 1
        watch_handlers(self._in_handler)

    def close(self) -> None:
        release_handlers(self._in_handler)
        stopper = self._stopper if self._stopper and self._stopper.name in self._owners() else None
        is_stuck = stopper and self._is_resumed and (not self.has_saved or self._is_at_once(stopper))
        if stopper and is_stuck and not stopper.judges and not self._is_explained(stopper):
            self._warn_of_standstill(stopper.name)

    @contextmanager
    def _in_handler(self) -> Iterator[None]:
        """It may interrupt any other method, so it leaves their records alone."""
        self._has_had_signal = True
        self._before_handlers.append(self._all_values())
        try:
            yield
        finally:
            self._note_handler(self._before_handlers.pop())

    def _note_handler(self, before: Mapping[Path, Sighting]) -> None:
        changed = {path: seen for path, seen in self._all_values().items() if not seen.is_like(before.get(path))}
        self._signalled = self._signalled | {path: (seen, self._steps) for path, seen in changed.items()}
        self._kept = self._kept | self._as_they_are(changed)

    def _all_values(self) -> dict[Path, Sighting]:
        return {path: seen for item in self._owners().items() for path, seen in plain_values(*item).items()}

    @contextmanager
    def turn(self, name: str, owner: Any, hook: str, *, judges: bool = False) -> Iterator[None]:
        """The user's code runs in the block. `judges`: it is given the results of an evaluation, or of a log."""
        if not (was_stopping := self._is_stopping()):
            self._stopper = None
        if not self._has_begun:  # A hook that keeps the earlier handler finds the same one as in the first job.
            release_handlers(self._in_handler)
        if name not in self._seen:
            self._look(name, owner, notes=False)
        self._turns.append(turn := _Turn(name, hook, judges, was_stopping))
        try:
            yield
        finally:
            self._turns.pop()
        if self._is_resumed and not self._steps:  # The load would undo what a signal sets now.
            watch_handlers(self._in_handler)
        self._review(turn, owner)

    def _review(self, turn: _Turn, owner: Any) -> None:
        self._look(turn.name, owner, notes=self._has_begun, since=turn.since)
        if self._stopper is None and not turn.was_stopping and self._is_stopping():
            self._stopper, turn.step = turn, self._steps

    def _look(self, name: str, owner: Any, *, notes: bool, since: Moment | None = None) -> None:
        """`notes`: what has changed since the last look is training's doing. `since`: when its hook began."""
        before, now = self._seen.get(name, {}), plain_values(name, owner)
        self._seen[name] = now
        for path, seen in now.items():
            if seen.is_like(before.get(path)):
                continue
            was = value_in(before, owner, path)
            is_first = clocks.is_unset(was) or not self._has_begun
            is_timed = partial(_is_timed, owner, path)
            time = since and clocks.time_taken(seen.value, since, is_first=is_first, is_timed=is_timed)
            if time and "seed" not in path[-1]:
                self._times[path] = time
            else:
                self._times.pop(path, None)
            if notes:
                self._changed.add(path)
                if (amount := _amount(before.get(path), was)) is not None:
                    self._earlier[path] = amount
                has_turned = type(seen.value) is bool and seen.value != (was is True)
                if has_turned or (type(seen.value) is str and is_request(path)):
                    self._flips[path] = None if path in self._flips else self._steps

    def _warn_of_standstill(self, stopper: str) -> None:
        times = {stored_name(path) for path in self._times}
        names = [name for name in self._state.changed_names() if name.startswith(f"{stopper}/") and name not in times]
        if names:
            warn(
                f"{stopper} has stopped this job early, and a resume had brought back {abridge(names)}. If that "
                f'belongs to one job, as a budget or a request to stop does, pass ignore=["{names[0]}"].'
            )

    def _own(self, paths: Iterable[Path], name: str | None = None) -> list[Path]:
        """Those that are there, and that the trainer does not look after."""
        owners, claims, found = self._owners(), self._state.claims, []
        for path in sorted(paths):
            if name in (None, path[0]) and path[0] in owners and path in self._seen[path[0]]:
                owner = owners[path[0]]
                holder = holder_of(owner, path)
                is_claimed = path[1] in claims.hidden(owner) or path[-1] in claims.hidden(holder)
                if not is_claimed and not claims.is_closed(holder) and path[1:] != _MODE:
                    found.append(path)
        return found

    def _set_by_signals(self) -> list[Path]:
        set_so = self._signalled.items()
        return self._own(path for path, (seen, _) in set_so if seen.is_like(self._seen.get(path[0], {}).get(path)))

    def _flags(self, name: str, step: int) -> list[Path]:
        """The bools that have turned in this step, and in no other. And requests to stop, which may have waited."""
        once = ((path, when) for path, when in self._flips.items() if when is not None and path not in self._signalled)
        return self._own((path for path, when in once if when == step or is_request(path)), name)

    def _requests(self, decision: Decision) -> list[Path]:
        """The flags and reasons that its stop reads, whenever they were set. A signal's are told by their handler."""
        read = {it for path in filter(decision.is_a_request, decision.reads) for it in (path, *decision.routes(path))}
        flags = [path for path in self._own(read - self._signalled.keys()) if self._seen[path[0]][path].is_a_flag]
        return [path for path in flags if stored_name(path) in self._state.changed_names()]

    def _keeps_time(self, name: str) -> bool:
        as_built = ((path, seen.value) for path, seen in self._seen[name].items() if path not in self._changed)
        return bool(self._own([*self._times, *(path for path, value in as_built if _is_clock(path, value))], name))

    def _is_explained(self, stopper: _Turn) -> bool:
        """Whether something else than restored counters accounts for its stop."""
        name = stopper.name
        is_ignored = (self._state.ignores(stored_name(path)) for path in self._changed if path[0] == name)
        was_asked = self._flags(name, stopper.step) or self._requests(Decision(name, self._owners()))
        if self._has_had_signal or was_asked or any(is_ignored) or name in self._with_new_budget:
            return True
        return not self._is_at_once(stopper) and (stopper.judges or self._keeps_time(name))

    def _is_at_once(self, stopper: _Turn) -> bool:
        """In a resumed job's first step, unless the code has given it the number of that step, as in `stop_at=3`."""
        if not self._is_resumed or stopper.step > 1:
            return False
        attributes = vars(self._owners()[stopper.name]).items()
        as_built = (value for name, value in attributes if (stopper.name, name) not in self._changed)
        items = (it for value in as_built for it in (value if type(value) in (list, tuple, set) else [value]))
        return not any(type(item) is int and item == self._first_step for item in items)

    def remarks(self, *, may_exit: Collection[str], stop_counts: bool = True) -> list[Remark]:
        """What a resume from here has to know. `may_exit` names those who could end the job straight after the save."""
        owners = self._owners()
        for before in self._before_handlers:  # A save may come in the middle of a handler, or of a turn.
            self._note_handler(before)
        for turn in reversed(self._turns):
            if turn.name in owners:
                self._review(turn, owners[turn.name])
        for name, owner in owners.items():
            self._look(name, owner, notes=self._has_begun)
        stopper = self._stopper if stop_counts and self._is_stopping() else None
        stopper = stopper if stopper and stopper.name in owners else None
        found = [*self._of_times(stopper), *self._of_signals(stopper, may_exit)]
        found += self._of_stop(stopper) if stopper else ()
        detail = f"was set just before the save, as a request to stop would be, and {_LEFT}"
        others = (name for name in may_exit if not stopper or name != stopper.name)
        flags = (path for name in others for path in self._flags(name, self._steps))
        return [*found, *(leaving("unsaved", path, detail, spoils=True) for path in flags)]

    @property
    def running(self) -> list[str]:
        """Those whose hooks are under way."""
        return [turn.name for turn in self._turns]

    def _of_times(self, stopper: _Turn | None) -> Iterator[Remark]:
        for path in self._own(self._times):
            time, holder = self._times[path], holder_of(self._owners()[path[0]], path)
            if self._state.ignores(stored_name(path)):
                continue
            has_run_out = stopper is not None and stopper.name == path[0] and time.ahead
            remark: Remark = {"path": list(path)} if has_run_out else {"path": list(path), "time": list(time)}
            if clocks.may_seed(holder, path[-1]):
                detail = 'is a time, so it is taken anew, and may be a seed; one with "seed" in its name comes back'
                remark |= leaving("unsaved", path, detail, spoils=True)
            yield remark

    def _follows(self, path: Path) -> bool:
        """Whether no whole step has been taken since the signal."""
        return self._steps - self._signalled[path][1] <= 1

    def _of_signals(self, stopper: _Turn | None, may_exit: Collection[str]) -> Iterator[Remark]:
        for path in self._set_by_signals():
            is_ending = stopper is not None or path[0] in may_exit
            if (is_ending and self._follows(path)) or (stopper is not None and path[0] == stopper.name):
                yield {"path": list(path)}
            else:
                yield leaving("unsaved", path, f"was set by a signal handler, and {_LEFT}", spoils=True)

    def _is_time(self, path: Path, value: object) -> bool:
        return path in self._times or _is_clock(path, value)

    def _budgets(self, decision: Decision) -> tuple[Budgets, dict[Path, float | None]]:
        """With what each count was before its last change."""

        def watched(path: Path, home: Path) -> Path:
            return path if path in self._seen[decision.name] else home

        def has_counted(path: Path, home: Path) -> bool:
            """One that is not watched may have."""
            return (path := watched(path, home)) in self._earlier or path not in self._seen[path[0]]

        marks = self._own(decision.marks(), decision.name)
        budgets = Budgets(decision, self._owners(), self._state, marks, self._is_time, has_counted)
        return budgets, {path: self._earlier.get(watched(path, home)) for path, home in budgets.counts.items()}

    def _of_stop(self, stopper: _Turn) -> Iterator[Remark]:
        name = stopper.name
        decision = Decision(name, self._owners(), step := self._step_of_run())
        budgets, earlier = self._budgets(decision)
        earlier |= {path: step - 1 for path in decision.reads if path[-1] == "global_step"}
        ways = Ways(decision, stopper.hook, earlier)
        obeyed = self._requests(decision)
        flags = list(dict.fromkeys([*self._flags(name, stopper.step), *obeyed]))
        has_a_time_limit = any(self._is_time(path, decision.value_of(path)) for path in decision.reads)
        may_judge = stopper.judges and decision.may_judge_in(stopper.hook) and not has_a_time_limit
        is_early_stopping = (ways.follow_results() or may_judge) and not self._has_had_signal
        detail = f"had stopped the last job, so it {_LEFT}; if it counts for the whole run, put it in a state_dict"
        for it in () if self._has_had_signal else budgets.spent(ways, earlier):
            limits = [[path, limit] for path, limit in it.limits.items()]
            yield leaving("stopped", it.path, detail, spoils=it.steers_more) | {"limits": limits, "by": name}
        is_signalled, detail = any(map(self._follows, self._set_by_signals())), f"was set at the stop, and {_LEFT}"
        obeyed_at_once = [it for it in obeyed if self._flips.get(it) == stopper.step]
        requests = [it for it in flags if it in obeyed_at_once or decision.is_only_about_the_stop(it)]
        for path in flags:
            if path not in requests:
                cure = f'if it is about the stop, pass ignore=["{stored_name(path)}"]; if not, put it in a state_dict'
                yield leaving("unsaved", path, f"{detail}; {cure}", spoils=True)
            else:
                yield {"path": list(path)} if is_signalled else leaving("stopped", path, detail, spoils=False)
        if is_signalled:
            return
        if is_early_stopping:
            yield telling("stopped", name, "", "may have ended the run for its metrics, and now it trains on", True)
        elif not requests:
            yield telling("stopped", name, "", "its stop counts as a pause, and the run goes on", False)


def _amount(seen: Sighting | None, value: object) -> float | None:
    """A container may have changed in place since it was seen."""
    return amount_of(value) if seen is None or seen.length is None else seen.length


def _is_clock(path: Path, value: object) -> bool:
    return "seed" not in path[-1] and is_clock(path[-1], value)


def _is_timed(owner: Any, path: Path) -> bool:
    classes: tuple[type, ...] = type(owner), type(holder_of(owner, path))
    return any(clocks.is_timed(cls, attribute) for cls in classes for attribute in path[1:])
