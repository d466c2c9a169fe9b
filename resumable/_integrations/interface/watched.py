"""What has happened to the plain values of the user's objects in one job: which have changed, when, and how.

A request to stop is a bool or string that has just turned and brings the stop about. Another flag of the stopper that
has turned is left too. That is exact if it only causes or records the stop, or if its whole name is about a stop, as
`timed_out` is and `stop_mixup` is not. What a signal has set is exact if that signal stopped the run. A flag that turns
just before a save is left and named if its callback's `on_save` never returns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ..._graph import is_clock
from . import clocks
from .budgets import Budgets
from .clocks import Moment, Time
from .decision import Decision
from .state import PluginState
from .values import Path, Sighting, amount_of, holder_of, is_request, plain_values, stored_name, value_in

_MODE = ("training",)  # A module's, which validation turns.


class Watched:
    def __init__(self, state: PluginState, owners: Callable[[], Mapping[str, Any]]) -> None:
        self._state, self._owners = state, owners
        self.steps = 0  # Those that this job has begun.
        self.has_begun = False  # Whether the hooks that start a training have run.
        self._first: dict[str, dict[Path, Sighting]] = {}  # By owner, at the first look.
        self.seen: dict[str, dict[Path, Sighting]] = {}  # By owner, at the last look.
        self.changed: set[Path] = set()  # By training, in this job or an earlier one.
        self.flips: dict[Path, int | None] = {}  # The step in which a flag has turned. None if in several.
        self.earlier: dict[Path, float] = {}  # What a number was before this job's steps last changed it.
        self.times: dict[Path, Time] = {}
        self.signalled: dict[Path, tuple[Sighting, int]] = {}  # What a handler has left there, and in which step.

    def look(self, name: str, owner: Any, *, notes: bool, since: Moment | None = None) -> None:
        """`notes`: what has changed since the last look is training's doing. `since`: when its hook began."""
        before, now = self.seen.get(name, {}), plain_values(name, owner)
        self.seen[name] = now
        self._first.setdefault(name, now)
        for path, seen in now.items():
            if seen.is_like(before.get(path)):
                continue
            was = value_in(before, owner, path)
            is_first = clocks.is_unset(was) or not self.has_begun
            is_timed = partial(_is_timed, owner, path)
            time = since and clocks.time_taken(seen.value, since, is_first=is_first, is_timed=is_timed)
            if time and "seed" not in path[-1]:
                self.times[path] = time
            else:
                self.times.pop(path, None)
            if notes:
                self.changed.add(path)
                if (amount := _amount(before.get(path), was)) is not None:
                    self.earlier[path] = amount
                has_turned = type(seen.value) is bool and seen.value != (was is True)
                if has_turned or (type(seen.value) is str and is_request(path)):
                    self.flips[path] = None if path in self.flips else self.steps

    def own(self, paths: Iterable[Path], name: str | None = None) -> list[Path]:
        """Those that are there, and that the trainer does not look after."""
        owners, claims, found = self._owners(), self._state.claims, []
        for path in sorted(paths):
            if name in (None, path[0]) and path[0] in owners and path in self.seen[path[0]]:
                owner = owners[path[0]]
                holder = holder_of(owner, path)
                is_claimed = path[1] in claims.hidden(owner) or path[-1] in claims.hidden(holder)
                if not is_claimed and not claims.is_closed(holder) and path[1:] != _MODE:
                    found.append(path)
        return found

    def set_by_signals(self) -> list[Path]:
        set_so = self.signalled.items()
        return self.own(path for path, (seen, _) in set_so if seen.is_like(self.seen.get(path[0], {}).get(path)))

    def follows(self, path: Path) -> bool:
        """Whether no whole step has been taken since the signal."""
        return self.steps - self.signalled[path][1] <= 1

    def flags(self, name: str, step: int) -> list[Path]:
        """The bools that have turned in this step, and in no other. And requests to stop, which may have waited."""
        once = ((path, when) for path, when in self.flips.items() if when is not None and path not in self.signalled)
        return self.own((path for path, when in once if when == step or is_request(path)), name)

    def requests(self, decision: Decision) -> list[Path]:
        """The flags and reasons that its stop reads, whenever they were set. A signal's are told by their handler."""
        read = {it for path in filter(decision.is_a_request, decision.reads) for it in (path, *decision.routes(path))}
        flags = [path for path in self.own(read - self.signalled.keys()) if self.seen[path[0]][path].is_a_flag]
        return [path for path in flags if stored_name(path) in self._state.changed_names()]

    def keeps_time(self, name: str) -> bool:
        as_built = ((path, seen.value) for path, seen in self.seen[name].items() if path not in self.changed)
        return bool(self.own([*self.times, *(path for path, value in as_built if _is_clock(path, value))], name))

    def is_time(self, path: Path, value: object) -> bool:
        return path in self.times or _is_clock(path, value)

    def budgets(self, decision: Decision) -> tuple[Budgets, dict[Path, float | None]]:
        """With what each count was before its last change."""

        def watched(path: Path, home: Path) -> Path:
            return path if path in self.seen[decision.name] else home

        def has_counted(path: Path, home: Path) -> bool:
            """One that is not watched may have."""
            return (path := watched(path, home)) in self.earlier or path not in self.seen[path[0]]

        marks = self.own(decision.marks(), decision.name)
        budgets = Budgets(decision, self._owners(), self._state, marks, self.is_time, has_counted)
        return budgets, {path: self.earlier.get(watched(path, home)) for path, home in budgets.counts.items()}

    def raised(self) -> set[Path]:
        """The flags that training has turned, and the numbers that it has set in place of none. No signal has."""
        owners, found = self._owners(), set()
        for path in self.own(self.changed - self.signalled.keys() - self.times.keys()):
            now, was = self.seen[path[0]][path], value_in(self._first[path[0]], owners[path[0]], path)
            if now.is_a_flag:
                is_raised = (now.value or None) != (was or None)
            else:
                is_set = now.value is not None if was is None else not clocks.is_unset(now.value)
                is_raised = now.length is None and clocks.is_unset(was) and is_set
            if is_raised and not self._state.ignores(stored_name(path)):
                found.add(path)
        return found

    def unlike_built(self) -> set[Path]:
        """Those that were otherwise at the last look than at the first."""
        sightings = (it for values in self.seen.values() for it in values.items())
        return {path for path, seen in sightings if not seen.is_like(self._first[path[0]].get(path))}


def _amount(seen: Sighting | None, value: object) -> float | None:
    """A container may have changed in place since it was seen."""
    return amount_of(value) if seen is None or seen.length is None else seen.length


def _is_clock(path: Path, value: object) -> bool:
    return "seed" not in path[-1] and is_clock(path[-1], value)


def _is_timed(owner: Any, path: Path) -> bool:
    classes: tuple[type, ...] = type(owner), type(holder_of(owner, path))
    return any(clocks.is_timed(cls, attribute) for cls in classes for attribute in path[1:])
