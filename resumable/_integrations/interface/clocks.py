"""Telling a time that a hook has just taken from a number that only looks like one."""

from __future__ import annotations

import re
import time
from datetime import datetime
from typing import NamedTuple

from ..._graph import is_clock
from .assignments import assignments, readings

_CLOCK_FUNCTIONS = {"time", "monotonic", "perf_counter", "now", "utcnow"}
_SEEDING = re.compile(r"seed|^Random(State)?$|^default_rng$", re.IGNORECASE)


class Moment(NamedTuple):
    wall: float
    monotonic: float
    counter: float

    @classmethod
    def now(cls) -> Moment:
        return cls(time.time(), time.monotonic(), time.perf_counter())


def is_time_taken(name: str, value: object, hook: object, since: Moment) -> bool:
    """Whether the hook, which began at `since`, has put the time or a deadline into this attribute."""
    if isinstance(value, float):
        is_reading = any(start <= value <= end for start, end in zip(since, Moment.now(), strict=True))
        return is_reading or _is_from_a_clock(name, hook)
    if isinstance(value, datetime):
        return since.wall - 1 <= value.timestamp() <= time.time() + 1 or _is_from_a_clock(name, hook)
    return type(value) is int and is_clock(name, value) and _is_from_a_clock(name, hook)


def is_seed(owner: object, name: str) -> bool:
    """Whether the attribute is named so, or its class seeds a generator with it."""
    return any(map(_SEEDING.search, {name}.union(*readings(owner, name))))


def is_only_a_seed(owner: object, name: str) -> bool:
    """Whether it is one, and is never held against a clock."""
    return is_seed(owner, name) and not any(names & _CLOCK_FUNCTIONS for names in readings(owner, name))


def _is_from_a_clock(name: str, hook: object) -> bool:
    """A sum of durations is not, since it builds on its own value."""
    statements = (each.mentions for each in assignments(hook) if each.attribute == name)
    return any(names & _CLOCK_FUNCTIONS and name not in names for names in statements)
