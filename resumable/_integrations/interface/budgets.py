"""The numbers that have brought about a stop. Restored, they would be spent already.

A counter, a sum, a list or the step at which the job began is a budget if nothing but the stop depends on it, if the
last test before the stop reads it and may have been met, or if it has only just passed an earlier test. A test such as
`step % 10 == 0` does not count. A limit that is still far, a time limit that has run out or a stop file that is there
rules a budget out. Where a counter is compared with a step computed from it, only that step starts anew.

Its uses are looked for in the methods of the callback, its helpers, the trainer, the layers and the data, and in
functions that name its holder. It comes back if its limit was raised or turned off, in an attribute, a global, a
closure or the environment. If a stop's source cannot be read and a job makes no progress, a warning asks for `ignore`.
"""

from __future__ import annotations

import gc
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

from ..._compat.modules import is_module
from ..._graph.classes import is_users, users_classes
from .decision import Decision, reads_anothers
from .state import PluginState
from .statements import STOP
from .values import Path, amount_of, stored_name
from .ways import Ways


class Budget(NamedTuple):
    path: Path  # As the checkpoint names it.
    limits: dict[Path, float]  # As the decision names them.
    steers_more: bool  # Than the stop.


class Budgets:
    """Those of one decision.

    Args:
        state: It knows which attributes a save stores.
        marks: What the job has taken from the run's progress, as the step at which it began.
        is_time: Whether a number is one.
        has_counted: Whether this job has changed it, by the decision's name for it and the checkpoint's.
    """

    def __init__(
        self,
        decision: Decision,
        owners: Mapping[str, Any],
        state: PluginState,
        marks: Collection[Path],
        is_time: Callable[[Path, object], bool],
        has_counted: Callable[[Path, Path], bool],
    ) -> None:
        self._decision, self._owners = decision, owners
        self.counts: dict[Path, Path] = {}  # From the decision's name for a number that moves to the checkpoint's.
        self._limits: dict[Path, float] = {}
        changed = set(state.changed_names())
        derived = {it for path in decision.reads for it in decision.computed_from(path)}
        for path in sorted(decision.reads):
            value = decision.value_of(path)
            if is_time(path, value):
                continue
            name = state.name_of(decision.value_of(path[:-1]), path[-1]) if len(path) > 1 else None
            # It may be stored under a name that is no owner's, as when a scheduler's function holds the callback.
            routes = sorted(decision.routes(path), key=lambda route: stored_name(route) != name)
            if (home := path if path in marks else routes[0] if routes and name in changed else None) is None:
                if (limit := decision.limit_at(path)) is not None and math.isfinite(limit):
                    self._limits[path] = limit
            elif amount_of(value) is not None and (path in marks or path in derived or has_counted(path, home)):
                self.counts[path] = home

    def spent(self, ways: Ways, earlier: Mapping[Path, float | None]) -> Iterator[Budget]:
        """An early stopper keeps its patience, and all else that has not run out."""
        for path, home in self.counts.items():
            tests = [test for test in ways.causes() if path in test.operands]
            own_marks = self._decision.computed_from(path) & self.counts.keys()
            if tests and all(own_marks.intersection(test.operands) for test in tests):
                continue  # As in `steps >= stop_at`, where only the mark belongs to the job.
            is_only_for_the_stop = self._decision.is_only_reader(path)
            may_be_spent = tests or (is_only_for_the_stop and not self._decision.follows_results(STOP))
            if may_be_spent and not self._is_patience(path, earlier[path]):
                own = {at: it for at, it in self._limits.items() if any(at in test.operands for test in tests)}
                steers_more = not is_only_for_the_stop or self._has_other_readers(path)
                yield Budget(home, own if tests else self._limits, steers_more)

    def _is_patience(self, path: Path, before: float | None) -> bool:
        """A whole number that has grown by more than one sums something, such as a batch's tokens."""
        now = self._decision.value_of(path)
        is_a_sum = type(now) is int and before is not None and now - before > 1
        return not is_a_sum and self._decision.follows_results(path)

    def _has_other_readers(self, path: Path) -> bool:
        """Among the owners and what they hold, such as layers and a dataset, and among the user's functions."""
        holders = [self._decision.value_of(path[:length]) for length in range(1, len(path))]
        if any(_names_one_of(function, holders) for function in _free_functions_naming(path[-1])):
            return True
        elsewhere = list(self._decision.elsewhere(path))
        if not all(other.is_only_reader(route) for other, route in elsewhere):
            return True
        judged = {id(self._owners[name]) for name in (self._decision.name, *(other.name for other, _ in elsewhere))}
        held = [it for owner in self._owners.values() for it in (owner, *vars(owner).values())]
        layers = [layer for it in held if is_module(it) for layer in it.modules()]
        others = {type(it): it for it in (*held, *layers) if users_classes(it) and id(it) not in judged}
        return any(reads_anothers(it, path[-1]) for it in others.values())


def _free_functions_naming(attribute: str) -> Iterator[FunctionType]:
    """Nothing lists a schedule's `lambda` or a closure, so this asks the garbage collector."""
    for function in [it for it in gc.get_objects() if type(it) is FunctionType]:
        code = function.__code__
        if attribute in code.co_names and code.co_varnames[:1] != ("self",) and is_users(code):
            yield function


def _names_one_of(function: FunctionType, holders: Collection[object]) -> bool:
    with suppress(ValueError):  # A cell is still empty.
        named = inspect.getclosurevars(function)
        values = (*named.globals.values(), *named.nonlocals.values(), *(function.__defaults__ or ()))
        return any(value is holder for value in values for holder in holders if holder is not None)
    return False
