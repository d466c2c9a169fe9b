"""What belongs to one job and not to the run: the times that hooks take, what signals set, and the stop that follows.

Restored, the start of a time limit or a signal's flag would stop the next job at once. So those are not saved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from ..._errors import warn
from ..._graph import is_clock, is_leaf
from ..._graph.classes import users_classes
from ..._report import Change, abridge
from .clocks import Moment, is_only_a_seed, is_seed, is_time_taken
from .signals import signal_flags
from .state import PluginState

_Key = tuple[int, str]  # An object's id, and the name of one of its attributes.
_LOST_FLAG = "was set, and stays as this process has it, since a signal handler assigns it"
_LOST_SEED = "is a seed, and stays as this process has it, since it is also held against a clock"
_SMALL = 16  # The most items of a dict that is looked into for times.


def _fields(holder: Any) -> dict[Any, Any]:
    return holder if type(holder) is dict else vars(holder)


def _holders(owner: Any) -> Iterator[Any]:
    """Where it may keep a time: in itself, in a helper such as a stopwatch, or in a dict."""
    yield owner
    for value in vars(owner).values():
        if len(value) <= _SMALL if type(value) is dict else users_classes(value) and hasattr(value, "__dict__"):
            yield value


class _Time(NamedTuple):
    owner: Any
    holder: Any
    value: object


@dataclass
class _Turn:
    name: str
    owner: Any
    hook: object
    judges: bool
    was_stopping: bool
    before: list[tuple[Any, dict[Any, Any]]]  # Each holder, with the fields that it had.
    since: Moment = field(default_factory=Moment.now)

    def changed(self) -> Iterator[tuple[Any, str, Any]]:
        """The holder, the name and the new value of each."""
        for holder, before in self.before:
            for name, value in list(_fields(holder).items()):
                if before.get(name, self) is not value and isinstance(name, str):
                    yield holder, name, value


@dataclass
class _Flag:
    """An attribute that a signal handler assigns."""

    owner: Any
    name: str
    unset: Any
    steps: int = 0  # Those that have begun with it set.
    is_set_by_hook: bool = False

    @property
    def is_set(self) -> bool:
        value = getattr(self.owner, self.name, self.unset)
        return value is not self.unset and not (is_leaf(value) and is_leaf(self.unset) and value == self.unset)

    @property
    def may_steer(self) -> bool:
        """Whether it has done more than to stop the run at the end of the step."""
        return self.steps > 1 or self.is_set_by_hook


class Job:
    """`owners` gives the callbacks and the like by name, and `is_stopping` says whether a stop has been asked for."""

    def __init__(self, state: PluginState, owners: Callable[[], Mapping[str, Any]], is_stopping: Callable[[], bool]):
        self._state, self._owners, self._is_stopping = state, owners, is_stopping
        self._turns: list[_Turn] = []  # Those under way, the outermost first.
        self._times: dict[_Key, _Time] = {}  # Those that hooks have taken.
        self._set_at_start: set[_Key] = set()  # The clocks that the next job will have too.
        self._flags: dict[_Key, _Flag] = {}
        self._stopper: _Turn | None = None
        self._time_is_up: list[str] = []  # The stopper's flags that say so.
        self._steps = 0  # Those that this job has begun.
        self._stopped_last_job: set[str] = set()
        self._brought_back: list[str] = []  # The attributes that a resume has given those.
        state.leave_out(self._own_attributes)

    def begin(self) -> None:
        """The hooks that start a training have run."""
        attributes = ((owner, *item) for owner in self._owners().values() for item in vars(owner).items())
        clocks = ((at, name) for at, name, it in attributes if is_clock(name, it))
        self._set_at_start = {*self._times, *((id(at), name) for at, name in clocks if not is_only_a_seed(at, name))}
        self._find_flags()

    def _find_flags(self) -> None:
        for owner, name in signal_flags():
            if self._state.walks(owner):
                self._flags.setdefault((id(owner), name), _Flag(owner, name, getattr(owner, name)))

    def resume(self, remarks: Iterable[Mapping[str, Any]]) -> tuple[list[Change], list[Change]]:
        """The saved `remarks` that spoil `exact`, and the others. A stop by a callback that is gone needs no word."""
        changes = {Change(**remark["change"]): remark["spoils"] for remark in remarks}
        told = [change for change in changes if change.kind != "stopped" or change.entry in self._owners()]
        self._stopped_last_job = {change.entry for change in told if change.kind == "stopped" and not changes[change]}
        return [change for change in told if changes[change]], [change for change in told if not changes[change]]

    def begin_step(self) -> None:
        self._steps += 1
        if self._steps == 1 and self._stopped_last_job:
            self._brought_back = self._state.changed_names()
        for flag in self._flags.values():
            flag.steps = flag.steps + 1 if flag.is_set else 0

    @contextmanager
    def turn(self, name: str, owner: Any, hook: object, *, judges: bool = False) -> Iterator[None]:
        """The user's code runs in the block. `judges`: it is given the results of an evaluation, or of a log."""
        if not (was_stopping := self._is_stopping()):
            self._stopper, self._time_is_up = None, []
        before = [(holder, dict(_fields(holder))) for holder in _holders(owner)]
        self._turns.append(turn := _Turn(name, owner, hook, judges, was_stopping, before))
        try:
            yield
        finally:
            self._turns.pop()
        self._review(turn)

    def _review(self, turn: _Turn) -> None:
        changed = list(turn.changed())
        for holder, name, value in changed:
            key = id(holder), name
            is_time = is_time_taken(holder, name, value, turn.hook, turn.since) and not is_only_a_seed(holder, name)
            if is_time and (holder is turn.owner or self._state.walks(holder)):  # A new one is stored as a whole.
                self._times[key] = _Time(turn.owner, holder, value)
            if key in self._flags:
                self._flags[key].is_set_by_hook = self._flags[key].is_set
        if self._stopper is None and not turn.was_stopping and self._is_stopping():
            self._stopper = turn
            if not turn.judges and self._keeps_time(turn.owner):
                self._time_is_up = [name for holder, name, value in changed if holder is turn.owner and value is True]
            if self._steps == 1 and turn.name in self._stopped_last_job:
                self._warn_of_standstill(turn.name)

    def _warn_of_standstill(self, stopper: str) -> None:
        """No rule finds all that belongs to one job. What is missed would stop each later job too."""
        if names := [name for name in self._brought_back if name.startswith(f"{stopper}/")]:
            warn(
                f"{stopper} had stopped the last job, and stops this one in its first step. The resume has brought "
                f"back {abridge(names)}. If that belongs to one job, as a time or a request to stop does, leave it "
                f'out, as with ignore=["{names[0]}"].'
            )

    def _keeps_time(self, owner: object) -> bool:
        has_taken_one = any(time.owner is owner for time in self._times.values())
        return has_taken_one or any(at == id(owner) for at, _ in self._set_at_start)

    def _catch_up(self) -> _Turn | None:
        """A save may come in the middle of a turn. Returns the turn that is stopping the run, if one is."""
        for turn in reversed(self._turns):
            self._review(turn)
        self._find_flags()
        return self._stopper if self._is_stopping() else None

    def _limited(self) -> Any:
        """The owner that is stopping the run, if that may be for a limit of this job."""
        stopper = self._catch_up()
        return stopper.owner if stopper and not stopper.judges else None

    def _own_times(self) -> Iterator[tuple[Any, str]]:
        """A time that is first taken in mid-run is saved, unless it may be the start of a limit that has run out."""
        limited = self._limited()
        for (at, name), (owner, holder, taken) in self._times.items():
            if _fields(holder).get(name) is taken and ((at, name) in self._set_at_start or owner is limited):
                yield holder, name

    def _own_attributes(self) -> Iterator[tuple[Any, str]]:
        yield from self._own_times()
        limited = self._limited()
        yield from ((limited, name) for name in self._time_is_up if limited is not None)
        yield from ((flag.owner, flag.name) for flag in self._flags.values())

    def remarks(self) -> list[dict[str, Any]]:
        """What a resume from here has to say, as plain data for `resume`."""
        stopper, names = self._catch_up(), {id(owner): name for name, owner in self._owners().items()}
        flags = [flag for flag in self._flags.values() if flag.is_set]

        def is_cause(flag: _Flag) -> bool:
            may_be_read = stopper is not None and (flag.owner is stopper.owner or id(flag.owner) not in names)
            return may_be_read and (len(flags) == 1 or not flag.may_steer)

        lost = [(flag.owner, flag.name, _LOST_FLAG) for flag in flags if not is_cause(flag)]
        lost += [(owner, name, _LOST_SEED) for owner, name in self._own_times() if is_seed(owner, name)]
        found = []
        for owner, name, detail in lost:
            entry = names.get(id(owner), type(owner).__name__)
            if not self._state.ignores(f"{entry}/{name}"):
                found.append(_remark(Change("unsaved", entry, name, detail), spoils=True))
        if stopper is not None and not any(is_cause(flag) and not flag.may_steer for flag in flags):
            if has_judged := stopper.judges and not self._keeps_time(stopper.owner):
                detail = "had ended this run on seeing its metrics, and now it trains on"
            else:
                detail = "its stop counts as a pause, and the run goes on"
            found.append(_remark(Change("stopped", stopper.name, "", detail), spoils=has_judged))
        return found


def _remark(change: Change, *, spoils: bool) -> dict[str, Any]:
    return {"change": asdict(change), "spoils": spoils}
