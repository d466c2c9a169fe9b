"""What belongs to one job and not to the run: its times, what its signals have set, and what has made it stop.

Restored, those would stop the next job too. They are told by watching the plain values of the user's objects. A
checkpoint names them, and its resume puts back the new process's own after the load.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch import nn

from ..._errors import warn
from ..._report import Change, abridge
from . import clocks
from .budgets import Budgets
from .clocks import Moment, Time
from .decision import Decision
from .pending import pending_requests
from .remarks import Postscript, Remark, leaving, stopper_of, telling, without_raised_budgets
from .signals import release_handlers, watch_handlers
from .state import PluginState
from .values import Kept, Path, Sighting, holder_of, plain_values, stored_name
from .watched import Watched
from .ways import Ways

_SETTINGS = "<settings>"  # In a path, in place of an owner's name.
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
        settings: A trainer that is no owner, and whose attributes the plug-in restores, less `left_settings`.
    """

    def __init__(
        self,
        state: PluginState,
        owners: Callable[[], Mapping[str, Any]],
        is_stopping: Callable[[], bool],
        step_of_run: Callable[[], int],
        settings: object = None,
    ) -> None:
        self._state, self._owners, self._step_of_run, self._settings = state, owners, step_of_run, settings
        self._has_exited = False
        self._is_stopping = lambda: self._has_exited or is_stopping()
        self._watched, self._postscript = Watched(state, owners), Postscript(state.ranks)
        self._stored: set[Path] = set()  # The values that the last checkpoint has otherwise than they were built.
        self.left_settings: set[str] = set()  # Those that the stop of the last job had assigned.
        self._turns: list[_Turn] = []  # Those under way, the outermost first.
        self._stopper: _Turn | None = None
        self._first_step = 0  # Its number in the run.
        self._is_resumed = self._has_had_signal = False
        self._has_saved = self._has_saved_stop = False
        self._before_handlers: list[dict[Path, Sighting]] = []  # For each that is under way.
        self._left: dict[Path, Time | None] = {}  # By the checkpoint that is being resumed.
        self._with_new_budget: set[str] = set()  # The owners for which that checkpoint has left one.
        self._kept: dict[Path, Kept] = {}  # Those, and what a signal sets meanwhile, as this process has them.

    def resume(self, remarks: Iterable[Remark], folder: str) -> tuple[list[Change], list[Change]]:
        """Take all ranks' `remarks` from a checkpoint in `folder`. Returns what spoils `exact`, and what does not."""
        remarks, owners = self._postscript.completed(list(remarks), folder), self._owners()
        self.left_settings = {it["setting"] for it in remarks if "setting" in it}
        remarks = [it for it in remarks if "path" not in it or self._can_leave(*it["path"][:2])]
        remarks = without_raised_budgets(remarks, owners)
        left = (it for it in remarks if "path" in it)
        self._left = {tuple(it["path"]): Time(*it["time"]) if "time" in it else None for it in left}
        self._is_resumed, self._with_new_budget = True, {stopper_of(it) for it in remarks if "limits" in it}
        changes = {Change(**it["change"]): it["spoils"] for it in remarks if "change" in it}
        told = [it for it in changes if it.kind != "stopped" or it.entry in (*owners, "")]  # Not one that is gone.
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
        self._watched.has_begun = True

    def _keep(self) -> None:
        watch_handlers(self._in_handler)
        self._kept = self._as_they_are([*self._left, *self._watched.signalled])
        for name, owner in self._owners().items():
            self._watched.look(name, owner, notes=False)

    def _as_they_are(self, paths: Iterable[Path]) -> dict[Path, Kept]:
        owners = self._owners()
        return {path: Kept(owners[path[0]], path) for path in paths if path[0] in owners}

    def _put_back(self) -> None:
        for kept in self._kept.values():
            kept.put_back()
        times = dict(self._watched.times)
        for name, owner in self._owners().items():
            self._watched.look(name, owner, notes=True)
        self._watched.times = times

    def rejoin(self) -> None:
        """All is loaded. A time that this process has not taken by itself is taken now, as the saved one was."""
        owners, renewed = self._owners(), {}
        for path, kept in list(self._kept.items()):
            if (time := self._left.get(path)) is not None and clocks.is_unset(kept.value) and path[0] in owners:
                self._kept.pop(path).put(time.again(Kept(owners[path[0]], path).value))
                renewed[path] = time
        self._put_back()
        self._watched.times |= renewed
        self._watched.changed -= self._left.keys()
        self._watched.flips = {path: None for path in self._watched.flips if path not in self._left}
        self._left, self._kept, self._watched.earlier = {}, {}, {}
        self._stored = self._watched.unlike_built()

    def begin_step(self) -> None:
        self._watched.steps += 1
        self._first_step = self._first_step or self._step_of_run() + 1
        watch_handlers(self._in_handler)

    def note_save(self, folder: str) -> None:
        """The latest `remarks` have gone into a checkpoint in this folder."""
        self._postscript.follow(folder, self._step_of_run())
        self._has_saved, self._has_saved_stop = True, self.stopper is not None
        self._stored = self._watched.unlike_built()

    @property
    def stopper(self) -> str | None:
        """The owner that has asked for a stop."""
        stopper = self._stopper
        return stopper.name if stopper and self._is_stopping() and stopper.name in self._owners() else None

    def close(self) -> None:
        release_handlers(self._in_handler)
        if (stopper := self._stopper) is None or self.stopper is None:
            return
        if not self._has_saved_stop and self._postscript.is_possible and (late := self._of_late_stop(stopper)):
            self._postscript.write(late)
            return
        is_stuck = self._is_resumed and (not self._has_saved or self._is_at_once(stopper))
        if is_stuck and not stopper.judges and not self._is_explained(stopper):
            self._warn_of_standstill(stopper.name)

    def _of_late_stop(self, stopper: _Turn) -> list[Remark]:
        """Of one that came after the last save. Empty if that checkpoint has none of the values that it leaves."""
        flags = {path for seen in self._watched.seen.values() for path in seen if seen[path].is_a_flag}
        set_since = flags - self._stored
        remarks = [it for it in self._of_stop(stopper) if tuple(it.get("path", ())) not in set_since]
        remarks += (it for it in self._of_signals(stopper, ()) if tuple(it.get("path", ())) in self._stored)
        return remarks if any("path" in it or "setting" in it for it in remarks) else []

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
        self._watched.signalled = self._watched.signalled | {
            path: (seen, self._watched.steps) for path, seen in changed.items()
        }
        self._kept = self._kept | self._as_they_are(changed)

    def _all_values(self) -> dict[Path, Sighting]:
        holders = {**self._owners(), _SETTINGS: self._settings or SimpleNamespace()}
        return {path: seen for item in holders.items() for path, seen in plain_values(*item).items()}

    @contextmanager
    def turn(self, name: str, owner: Any, hook: str, *, judges: bool = False) -> Iterator[None]:
        """The user's code runs in the block. `judges`: it is given the results of an evaluation, or of a log."""
        if not (was_stopping := self._is_stopping()):
            self._stopper = None
        if not self._watched.has_begun:  # A hook that keeps the earlier handler finds the same one as in the first job.
            release_handlers(self._in_handler)
        if name not in self._watched.seen:
            self._watched.look(name, owner, notes=False)
        self._turns.append(turn := _Turn(name, hook, judges, was_stopping))
        try:
            yield
        except SystemExit:
            self._has_exited = True
            self._review(turn, owner)
            raise
        finally:
            self._turns.pop()
        if self._is_resumed and not self._watched.steps:  # The load would undo what a signal sets now.
            watch_handlers(self._in_handler)
        self._review(turn, owner)

    def _review(self, turn: _Turn, owner: Any) -> None:
        self._watched.look(turn.name, owner, notes=self._watched.has_begun, since=turn.since)
        if self._stopper is None and not turn.was_stopping and self._is_stopping():
            self._stopper, turn.step = turn, self._watched.steps

    def _warn_of_standstill(self, stopper: str) -> None:
        times = {stored_name(path) for path in self._watched.times}
        names = [name for name in self._state.changed_names() if name.startswith(f"{stopper}/") and name not in times]
        if names:
            warn(
                f"{stopper} has stopped this job early, and a resume had brought back {abridge(names)}. If that "
                f'belongs to one job, as a budget or a request to stop does, pass ignore=["{names[0]}"].'
            )

    def _is_explained(self, stopper: _Turn) -> bool:
        """Whether something else than restored counters accounts for its stop."""
        name = stopper.name
        is_ignored = (self._state.ignores(stored_name(path)) for path in self._watched.changed if path[0] == name)
        was_asked = self._watched.flags(name, stopper.step) or self._watched.requests(Decision(name, self._owners()))
        if self._has_had_signal or was_asked or any(is_ignored) or name in self._with_new_budget:
            return True
        return not self._is_at_once(stopper) and (stopper.judges or self._watched.keeps_time(name))

    def _is_at_once(self, stopper: _Turn) -> bool:
        """In a resumed job's first step, unless the code has given it the number of that step, as in `stop_at=3`."""
        if not self._is_resumed or stopper.step > 1:
            return False
        attributes = vars(self._owners()[stopper.name]).items()
        as_built = (value for name, value in attributes if (stopper.name, name) not in self._watched.changed)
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
            self._watched.look(name, owner, notes=self._watched.has_begun)
        stopper = self._stopper if stop_counts and self.stopper else None
        found = [self._postscript.anchor(self._step_of_run()), *self._of_times(stopper)]
        found += self._of_signals(stopper, may_exit)
        found += self._of_stop(stopper) if stopper else ()
        detail = f"was set just before the save, as a request to stop would be, and {_LEFT}"
        others = (name for name in may_exit if not stopper or name != stopper.name)
        flags = (path for name in others for path in self._watched.flags(name, self._watched.steps))
        found += pending_requests(self._watched, owners, besides=stopper.name if stopper else None)
        return [*found, *(leaving("unsaved", path, detail, spoils=True) for path in flags)]

    @property
    def running(self) -> list[str]:
        """Those whose hooks are under way."""
        return [turn.name for turn in self._turns]

    def _of_times(self, stopper: _Turn | None) -> Iterator[Remark]:
        for path in self._watched.own(self._watched.times):
            time, holder = self._watched.times[path], holder_of(self._owners()[path[0]], path)
            if self._state.ignores(stored_name(path)):
                continue
            has_run_out = stopper is not None and stopper.name == path[0] and time.ahead
            remark: Remark = {"path": list(path)} if has_run_out else {"path": list(path), "time": list(time)}
            if clocks.may_seed(holder, path[-1]):
                detail = 'is a time, so it is taken anew, and may be a seed; one with "seed" in its name comes back'
                remark |= leaving("unsaved", path, detail, spoils=True)
            yield remark

    def _signalled_settings(self) -> list[Path]:
        return [path for path in self._watched.signalled if path[0] == _SETTINGS]

    def _of_signals(self, stopper: _Turn | None, may_exit: Collection[str]) -> Iterator[Remark]:
        if stopper:
            yield from ({"setting": path[1]} for path in self._signalled_settings())
        for path in self._watched.set_by_signals():
            is_ending = stopper is not None or path[0] in may_exit
            if (is_ending and self._watched.follows(path)) or (stopper is not None and path[0] == stopper.name):
                yield {"path": list(path)}
            else:
                yield leaving("unsaved", path, f"was set by a signal handler, and {_LEFT}", spoils=True)

    def is_pausing(self) -> bool:
        """Whether the stop that has been asked for ends this job, and not the run."""
        if self._stopper is None or self.stopper is None:
            return self._has_had_signal
        decision, _, _, ways = self._read(self._stopper)
        return not self._is_early_stopping(self._stopper, decision, ways)

    def _read(self, stopper: _Turn) -> tuple[Decision, Budgets, dict[Path, float | None], Ways]:
        decision = Decision(stopper.name, self._owners(), step := self._step_of_run())
        budgets, earlier = self._watched.budgets(decision)
        earlier |= {path: step - 1 for path in decision.reads if path[-1] == "global_step"}
        return decision, budgets, earlier, Ways(decision, stopper.hook, earlier)

    def _is_early_stopping(self, stopper: _Turn, decision: Decision, ways: Ways) -> bool:
        has_a_time_limit = any(self._watched.is_time(path, decision.value_of(path)) for path in decision.reads)
        may_judge = stopper.judges and decision.may_judge_in(stopper.hook) and not has_a_time_limit
        return (ways.follow_results() or may_judge) and not self._has_had_signal

    def _of_stop(self, stopper: _Turn) -> Iterator[Remark]:
        name, (decision, budgets, earlier, ways) = stopper.name, self._read(stopper)
        obeyed = self._watched.requests(decision)
        flags = list(dict.fromkeys([*self._watched.flags(name, stopper.step), *obeyed]))
        detail = f"had stopped the last job, so it {_LEFT}; if it counts for the whole run, put it in a state_dict"
        spent = [] if self._has_had_signal else list(budgets.spent(ways, earlier))
        for it in spent:
            limits = [[path, limit] for path, limit in it.limits.items()]
            yield leaving("stopped", it.path, detail, spoils=it.steers_more) | {"limits": limits, "by": name}
        is_signalled = any(map(self._watched.follows, [*self._watched.set_by_signals(), *self._signalled_settings()]))
        detail = f"was set at the stop, and {_LEFT}"
        obeyed_at_once = [it for it in obeyed if self._watched.flips.get(it) == stopper.step]
        requests = [it for it in flags if it in obeyed_at_once or decision.is_only_about_the_stop(it)]
        for path in flags:
            if path not in requests:
                cure = f'if it is about the stop, pass ignore=["{stored_name(path)}"]; if not, put it in a state_dict'
                yield leaving("unsaved", path, f"{detail}; {cure}", spoils=True)
            else:
                yield {"path": list(path)} if is_signalled else leaving("stopped", path, detail, spoils=False)
        for path in decision.set_for_the_stop():
            if self._settings and path[-2] == "trainer":
                yield {"setting": path[-1]}
            routes = (it for it in decision.routes(path) if it not in flags)
            changed = (it for it in routes if stored_name(it) in self._state.changed_names())
            yield from (leaving("stopped", it, detail, spoils=False) for it in changed)
        if is_signalled:
            return
        if self._is_early_stopping(stopper, decision, ways):
            yield telling("stopped", name, "", "may have ended the run for its metrics, and now it trains on", True)
        elif not requests and not spent:
            yield telling("stopped", name, "", "its stop counts as a pause, and the run goes on", False)
