"""Telling by its value that a hook has just taken a time, and taking that time again in another job."""

from __future__ import annotations

import inspect
import math
import re
import time
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

Moment = tuple[float, ...]  # What each clock showed.
_WALL = 0
_MONTH = 30 * 24 * 3600
_BRIEF = 0.1  # In a longer hook, too many numbers are whole seconds away from one of its moments.
_TIMING = re.compile(r"time|monotonic|perf_counter|clock|now|deadline", re.IGNORECASE)
_SEEDING = re.compile(r"seed|^Random(State)?$|^default_rng$", re.IGNORECASE)


def now() -> Moment:
    return time.time(), time.monotonic(), time.perf_counter()


class Time(NamedTuple):
    """Part of the stored format."""

    clock: int
    ahead: float = 0.0  # The seconds that were added to the reading, as for a deadline.
    ticks: int = 1  # In a second.

    def again(self, like: Any) -> Any:
        seconds = now()[self.clock] + self.ahead
        if isinstance(like, datetime):
            return datetime.fromtimestamp(seconds, like.tzinfo)
        return type(like)(seconds * self.ticks) if type(like) in (int, float) else like


def is_unset(value: object) -> bool:
    """Whether it stands for a time that has yet to be taken."""
    return not isinstance(value, datetime) and (not isinstance(value, (int, float)) or value in (0, -1, math.inf))


def time_taken(value: object, since: Moment, *, is_first: bool, is_timed: Callable[[], bool]) -> Time | None:
    """Of a value that was assigned after `since`.

    Args:
        is_first: It replaces no number, so it is no running sum.
        is_timed: Whether the code uses it with a clock. That is asked if another number could look the same by chance.
    """
    if is_date := isinstance(value, datetime):
        value = value.timestamp() if abs(value.year - time.gmtime().tm_year) <= 1 else None
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not 0 < value < 1 << 63:
        return None
    has_all_digits = bool(value % 1) and float(np.float32(value)) != value  # Unlike a count, or a tensor's item.
    if (found := _match(value, since, is_first=is_first, has_all_digits=has_all_digits)) is None:
        return None
    is_evident = is_date or (found.clock == _WALL and has_all_digits) or (is_first and not found.ahead)
    return found if is_evident or is_timed() else None


def _match(value: float, since: Moment, *, is_first: bool, has_all_digits: bool) -> Time | None:
    for clock, (start, end) in enumerate(zip(since, now(), strict=True)):
        least, most = value - end - 1e-6, value - start + 1e-6  # What may have been added. A datetime is rounded.
        if isinstance(value, int) and start <= value / 1e9 <= end:
            return Time(clock, ticks=10**9)
        if least <= 0 <= most if has_all_digits else clock == _WALL and int(start) <= value <= end:
            return Time(clock)
        is_whole = has_all_digits and most - least < _BRIEF and math.floor(most) >= least
        # A monotonic clock counts from the machine's start, so any number may lie ahead of it.
        if abs(most) < _MONTH and ((is_first or is_whole) if clock == _WALL else is_first and is_whole and most > 0):
            return Time(clock, most)
    return None


@lru_cache(maxsize=1024)
def is_timed(cls: type, attribute: str) -> bool:
    """Whether this attribute is named after a clock, or is used in a method that names one."""
    return any(map(_TIMING.search, chain([attribute], *_methods_with(cls, attribute))))


def may_seed(holder: object, attribute: str) -> bool:
    """Whether a method that reads no clock names both this attribute and a way to seed. It decides only the verdict."""
    methods = _methods_with(type(holder), attribute)
    return any("time" not in names and any(map(_SEEDING.search, names)) for names in methods)


def _methods_with(cls: type, attribute: str) -> list[tuple[str, ...]]:
    """All the names that each uses."""
    members = (member for base in cls.__mro__ for member in vars(base).values())
    functions = (member.fget if isinstance(member, property) else member for member in members)
    codes = (getattr(inspect.unwrap(it), "__code__", None) for it in functions if inspect.isfunction(it))
    return [code.co_names for code in codes if code and attribute in code.co_names]
