"""What a stream's helpers count: the epochs of a webdataset stage, the calls of a collator."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Counts:
    """Integers only. Any other attribute of an object that is not a stream is as likely to be a cache as state."""

    def __init__(self, held: Mapping[str, Any], stream: object, can_save: Callable[[object], bool]) -> None:
        self._can_save = can_save
        helpers = {path: value for path, value in held.items() if _is_helper(value, stream)}
        built = {path: (helper, _integers(vars(type(helper))) | vars(helper)) for path, helper in helpers.items()}
        self._built = {path: pair for path, pair in built.items() if _integers(pair[1])}

    def _helpers(self) -> Iterator[tuple[str, dict[str, Any], dict[str, int]]]:
        """The path, attributes and first integers of each.

        One that has opened or loaded something since is left out, because its integers may describe that thing.
        """
        for path, (helper, built) in self._built.items():
            if all(value is built.get(name) or self._can_save(value) for name, value in vars(helper).items()):
                yield path, vars(helper), _integers(built)

    def capture(self) -> dict[str, dict[str, int]]:
        return {
            path: {name: count for name, count in _integers(live).items() if count != built.get(name, count)}
            for path, live, built in self._helpers()
        }

    def restore(self, saved: Mapping[str, dict[str, int]]) -> None:
        for path, live, built in self._helpers():
            if path in saved:
                live.update({name: first for name, first in built.items() if name in live} | saved[path])


def _is_helper(value: object, stream: object) -> bool:
    """A step of the pipeline, or an object of a class that was written beside the stream's."""
    is_step = callable(value) or hasattr(type(value), "run")
    return hasattr(value, "__dict__") and (is_step or type(value).__module__ == type(stream).__module__)


def _integers(attributes: Mapping[str, Any]) -> dict[str, int]:
    return {name: value for name, value in attributes.items() if type(value) is int and not is_own_pid(name, value)}


def is_own_pid(name: str, value: object) -> bool:
    """Code keeps this to notice that it has been forked."""
    return "pid" in name and type(value) is int and value == os.getpid()
