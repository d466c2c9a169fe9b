"""What belongs to one job and not to the run: the times that hooks take, what signals set, and the stop that follows.

Restored, the start of a time limit or a signal's flag would stop the next job at once. So those are not saved.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from ..._graph import is_clock, is_leaf
from ..._report import Change
from .clocks import Moment, is_only_a_seed, is_seed, is_time_taken
from .signals import signal_flags
from .state import PluginState

_Key = tuple[int, str]  # An object's id, and the name of one of its attributes.
_LOST_FLAG = "was set, and stays as this process has it, since a signal handler assigns it"
_LOST_SEED = "is a seed, and stays as this process has it, since it is also held against a clock"


@dataclass
class _Turn:
    name: str
    owner: Any
    hook: object
    judges: bool
    was_stopping: bool
    before: dict[str, Any]
    since: Moment = field(default_factory=Moment.now)

    def changed(self) -> list[str]:
        return [name for name, value in vars(self.owner).items() if self.before.get(name, self) is not value]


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
        self._times: dict[_Key, tuple[Any, object]] = {}  # The owner, and the time that a hook has put there.
        self._set_at_start: set[_Key] = set()  # The clocks that the next job will have too.
        self._flags: dict[_Key, _Flag] = {}
        self._stopper: _Turn | None = None
        self._time_is_up: list[str] = []  # The stopper's flags that say so.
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

    def begin_step(self) -> None:
        for flag in self._flags.values():
            flag.steps = flag.steps + 1 if flag.is_set else 0

    @contextmanager
    def turn(self, name: str, owner: Any, hook: object, *, judges: bool = False) -> Iterator[None]:
        """The user's code runs in the block. `judges`: it is given the results of an evaluation, or of a log."""
        if not (was_stopping := self._is_stopping()):
            self._stopper, self._time_is_up = None, []
        self._turns.append(turn := _Turn(name, owner, hook, judges, was_stopping, dict(vars(owner))))
        try:
            yield
        finally:
            self._turns.pop()
        self._review(turn)

    def _review(self, turn: _Turn) -> None:
        attributes, changed = vars(turn.owner), turn.changed()
        for name in changed:
            key = id(turn.owner), name
            if is_time_taken(name, attributes[name], turn.hook, turn.since) and not is_only_a_seed(turn.owner, name):
                self._times[key] = turn.owner, attributes[name]
            if key in self._flags:
                self._flags[key].is_set_by_hook = self._flags[key].is_set
        if self._stopper is None and not turn.was_stopping and self._is_stopping():
            self._stopper = turn
            if not turn.judges and self._keeps_time(turn.owner):
                self._time_is_up = [name for name in changed if attributes[name] is True]

    def _keeps_time(self, owner: object) -> bool:
        return any(at == id(owner) for at, _ in (*self._times, *self._set_at_start))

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
        for (at, name), (owner, taken) in self._times.items():
            if vars(owner).get(name) is taken and ((at, name) in self._set_at_start or owner is limited):
                yield owner, name

    def _own_attributes(self) -> Iterator[tuple[Any, str]]:
        yield from self._own_times()
        limited = self._limited()
        yield from ((limited, name) for name in self._time_is_up if limited is not None)
        yield from ((flag.owner, flag.name) for flag in self._flags.values())

    def remarks(self) -> list[dict[str, Any]]:
        """What a resume from here has to say, as plain data for `remarks_on_resume`."""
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


def remarks_on_resume(remarks: Iterable[Mapping[str, Any]], here: Collection[str]) -> tuple[list[Change], list[Change]]:
    """Those that spoil `exact`, and the others. A stop by a callback that is no longer `here` needs no word."""
    changes = {Change(**remark["change"]): remark["spoils"] for remark in remarks}
    told = [change for change in changes if change.kind != "stopped" or change.entry in here]
    return [change for change in told if changes[change]], [change for change in told if not changes[change]]
