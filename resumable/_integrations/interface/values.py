"""The plain values of a callback or the like, where a time or a request to stop may be kept."""

from __future__ import annotations

import copy
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from datetime import datetime
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ..._graph.classes import users_classes
from ..._graph.undo import refill

Path = tuple[str, ...]  # The owner's name, an attribute, and perhaps a key or an attribute of what that holds.
ABSENT: Any = object()
_NUMBERS = frozenset({int, float, np.int32, np.int64, np.float32, np.float64})
_SCALARS = _NUMBERS | {bool, str, datetime, type(None)}
_DICTS = frozenset({dict, Counter, defaultdict, OrderedDict})
_CONTAINERS = frozenset({list, set, deque})
_SMALL = 16  # The most items of a dict that is looked into.
_REQUEST = re.compile(
    r"_*((should|is|has|was|do|request)_)?(stop(ped|ping)?|(preempt|interrupt|abort)(ed|ion)?|terminated?|exit|shutdown)"
    r"(_(requested|training|reason|flag|now))?_*",
    re.IGNORECASE,
)
_ABOUT_A_STOP = re.compile(
    r"(?<![a-z])(stop(?!_?grad)|ask|quit|sig(nal|term|usr|int)|request|interrupt|preempt|requeue|terminat|kill|abort"
    r"|exit|halt|cancel|shut_?down|running$|expire|timed?_?(out|up)|is_up$|time_?limit|deadline|saved?$|logged$)[a-z]*",
    re.IGNORECASE,
)
_SAY_NO_MORE = {
    *("", "is", "has", "was", "should", "must", "do", "got", "to", "be", "been", "already", "now", "flag", "reason"),
    *("received", "caught", "seen", "pending", "keep", "early", "file", "job", "run", "train", "training"),
    "checkpoint",
}


class Sighting(NamedTuple):
    """A value, with what shows that a container has changed in place."""

    value: Any
    length: int | None = None

    @property
    def is_a_flag(self) -> bool:
        return is_a_flag(self.value)

    def is_like(self, other: Sighting | None) -> bool:
        if other is None or type(self.value) is not type(other.value) or self.length != other.length:
            return False
        return self.value is other.value or (self.length is None and self.value == other.value)


def is_a_flag(value: object) -> bool:
    """A text or the member of an enum may give the reason for a stop."""
    return type(value) in (bool, str) or issubclass(type(value), Enum)


def value_in(seen: Mapping[Path, Sighting], owner: Any, path: Path) -> Any:
    """Until an attribute is first assigned, it has its class's value."""
    return seen[path].value if path in seen else getattr(type(holder_of(owner, path)), path[-1], None)


def plain_values(name: str, owner: Any) -> dict[Path, Sighting]:
    """Those in its attributes, its class, its small dicts and its helpers of the user's own classes."""
    holders: list[tuple[Path, Any]] = [((name,), vars(owner)), ((name, "__class__"), vars(type(owner)))]
    for attribute, value in list(vars(owner).items()):
        if type(value) in _DICTS and len(value) <= _SMALL:
            holders.append(((name, attribute), value))
        elif type(value) not in _SCALARS and is_helper(value):
            holders.append(((name, attribute), vars(value)))
    return {
        (*path, key): Sighting(value, len(value) if type(value) in _CONTAINERS else None)
        for path, fields in holders
        for key, value in list(fields.items())
        if type(key) is str and (type(value) in _SCALARS or type(value) in _CONTAINERS or is_a_flag(value))
    }


def is_helper(value: object) -> bool:
    is_own = bool(users_classes(value)) or type(value) is SimpleNamespace
    return is_own and hasattr(value, "__dict__") and not isinstance(value, (nn.Module, type, Enum))


def is_number(value: object) -> bool:
    return type(value) in _NUMBERS or (type(value) is Tensor and value.numel() == 1 and not value.is_complex())


def amount_of(value: Any) -> float | None:
    """A number itself, or a container's length."""
    return len(value) if type(value) in _CONTAINERS else float(value) if is_number(value) else None


def is_request(path: Path) -> bool:
    """Whether its name says "stop" and nothing else, as `should_stop` and `stop_reason` do."""
    return _REQUEST.fullmatch(path[-1]) is not None


def is_about_a_stop(path: Path) -> bool:
    """By its name. Nothing that can be watched tells such a flag from a phase that begins in the same step."""
    rest, count = _ABOUT_A_STOP.subn("", path[-1])
    return count > 0 and _SAY_NO_MORE.issuperset(re.split(r"[_\d]", rest.lower()))


def mentions_a_stop(name: str) -> bool:
    return _ABOUT_A_STOP.search(name) is not None


def is_named_as_a_request(path: Path) -> bool:
    return is_about_a_stop(path) or path[-1] == "reason"


def label(path: Path) -> str:
    """The name within its owner, as reports print it."""
    return ".".join(path[1:])


def stored_name(path: Path) -> str:
    """As a checkpoint and `ignore` have it."""
    return f"{path[0]}/{label(path)}"


def holder_of(owner: Any, path: Path) -> Any:
    """None if there is none."""
    return owner if len(path) == 2 else getattr(owner, path[1], None)


class Kept:
    """A value as it is now, or its absence, to be put back after a load."""

    def __init__(self, owner: Any, path: Path) -> None:
        self._owner, self._path = owner, path
        self._had_holder = holder_of(owner, path) is not None
        self.value = self._fields().get(path[-1], ABSENT)
        self._items = copy.copy(self.value) if type(self.value) in _CONTAINERS else None
        self._elements = self.value.detach().clone() if isinstance(self.value, Tensor) else None

    def _fields(self) -> Any:
        holder = holder_of(self._owner, self._path)
        return holder if type(holder) in _DICTS else getattr(holder, "__dict__", {})

    def put_back(self) -> None:
        """A helper that only the load has made keeps all that it holds, since it may not do without."""
        if self._items is not None:
            refill(self.value, self._items)
        if self._elements is not None:
            self.value.data = self._elements.clone()
        if self._had_holder:
            self.put(self.value)

    def put(self, value: Any) -> None:
        holder, fields, key = holder_of(self._owner, self._path), self._fields(), self._path[-1]
        if fields.get(key, ABSENT) is value:
            return
        if isinstance(holder, type):
            delattr(holder, key) if value is ABSENT else setattr(holder, key, value)
        elif value is ABSENT:
            del fields[key]
        else:
            fields[key] = value
