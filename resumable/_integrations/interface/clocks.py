"""Telling a time that a hook has just taken from a number that only looks like one."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from typing import NamedTuple

from ..._graph import is_clock, is_users
from .assignments import assignments, methods, readings

_CLOCK_FUNCTIONS = {"time", "monotonic", "perf_counter", "now", "utcnow"}
_SEEDING = re.compile(r"seed|^Random(State)?$|^default_rng$", re.IGNORECASE)


class Moment(NamedTuple):
    wall: float
    monotonic: float
    counter: float

    @classmethod
    def now(cls) -> Moment:
        return cls(time.time(), time.monotonic(), time.perf_counter())

    def has_passed(self, seconds: float) -> bool:
        """Whether one of the clocks has shown this since."""
        return any(start <= seconds <= end for start, end in zip(self, Moment.now(), strict=True))


def is_time_taken(holder: object, name: str, value: object, hook: object, since: Moment) -> bool:
    """Whether the hook, which began at `since`, has put the time or a deadline into this attribute."""
    if isinstance(value, float):
        return since.has_passed(value) or _is_from_a_clock(holder, name, hook)
    if isinstance(value, datetime):
        return since.wall - 1 <= value.timestamp() <= time.time() + 1 or _is_from_a_clock(holder, name, hook)
    if type(value) is not int or abs(value) >= 1 << 63:
        return False
    return since.has_passed(value / 1e9) or (is_clock(name, value) and _is_from_a_clock(holder, name, hook))


def is_seed(owner: object, name: str) -> bool:
    """Whether the attribute is named so, or its class seeds a generator with it."""
    return any(map(_SEEDING.search, {name}.union(*readings(owner, name))))


def is_only_a_seed(owner: object, name: str) -> bool:
    """Whether it is one, and is never held against a clock."""
    return is_seed(owner, name) and not any(names & _CLOCK_FUNCTIONS for names in readings(owner, name))


def _is_from_a_clock(holder: object, name: str, hook: object) -> bool:
    """In the hook, or in a method of the holder, which the hook may have called."""
    cls: type = type(holder)
    return name in _set_from_clocks([hook]) or name in _set_from_clocks_by(cls)


@cache
def _set_from_clocks_by(cls: type) -> set[str]:
    return _set_from_clocks(methods(filter(is_users, cls.__mro__)))


def _set_from_clocks(functions: Iterable[object]) -> set[str]:
    """A sum of durations is not, since it builds on its own value."""
    timed = (each for function in functions for each in assignments(function) if each.mentions & _CLOCK_FUNCTIONS)
    return {each.attribute for each in timed if each.attribute not in each.mentions}
