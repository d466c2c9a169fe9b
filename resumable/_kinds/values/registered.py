"""Objects of the classes that `resumable.register` has taught the library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .objects import StatefulEntry

T = TypeVar("T")


class _Accessors(NamedTuple):
    get_state: Callable[[Any], object]
    set_state: Callable[[Any, Any], object]


_REGISTERED: dict[type, _Accessors] = {}


def accessors_of(cls: type) -> _Accessors | None:
    return next((_REGISTERED[base] for base in cls.__mro__ if base in _REGISTERED), None)


def register(cls: type[T], *, get_state: Callable[[T], object], set_state: Callable[[T, Any], object]) -> None:
    """Say how to save a class whose state is not in its attributes, such as a simulator written in C.

    Objects of the class and of its subclasses are then saved through these functions, and not looked into. Register
    the class in every process that saves or loads such an object. A later call for the same class replaces this one.

    Args:
        cls: The class.
        get_state: Returns an object's state as plain data and tensors, and changes nothing. If that is a dict, its
            values may also be random generators.
        set_state: Gives an object such a state, in place. If it raises, the load is undone.

    Examples:
        >>> import resumable
        >>> class Replay:
        ...     items: list[int]
        >>> resumable.register(Replay, get_state=vars, set_state=lambda replay, data: vars(replay).update(data))
    """
    if not isinstance(cls, type) or cls.__module__ == "builtins":
        raise TypeError(f"register takes a class of yours or of another package, not {cls!r}.")
    if not callable(get_state) or not callable(set_state):
        raise TypeError("register needs two functions: get_state(obj) and set_state(obj, data).")
    _REGISTERED[cls] = _Accessors(get_state, set_state)


def registered_classes() -> list[type]:
    return list(_REGISTERED)


class RegisteredEntry(StatefulEntry):
    @staticmethod
    def accepts(value: object) -> bool:
        return not _REGISTERED.keys().isdisjoint(type(value).__mro__)

    @property
    def _accessors(self) -> _Accessors:
        return next(_REGISTERED[cls] for cls in type(self.value).__mro__ if cls in _REGISTERED)

    def _get_state(self) -> object:
        return self._accessors.get_state(self.value)

    def _set_state(self, state: object) -> None:
        self._accessors.set_state(self.value, state)
