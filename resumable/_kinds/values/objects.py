"""Objects that save themselves: through `state_dict` and `load_state_dict`, or functions given to `register`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from ..._errors import UnsupportedError, UserCodeError, user_code
from ..._format.codec import Encoder
from ..._format.snapshot import SavedObject, SavedValue
from ..._format.tree import detached_copy, identical, leaves, map_leaves
from ..._generators import get_spawning, get_state, is_generator, preserved, set_spawning, set_state
from ..._graph import Claims, back_up, reach
from ..._graph.classes import REGISTERED, Accessors
from ..._plan.plan import Plan, Step
from ..attributes import claim_attributes
from ..base import AfterWeights, IndependentEntry, Live, is_stateful
from ..rebuild import Rebuild
from .copies import Copies

_GENERATOR = "generator state"  # The key of a dict that stands for a random generator.
_NOT_ITS_PARTS = (torch.nn.Module, torch.optim.Optimizer)


def _with_generators_as_data(state: object) -> object:
    """A generator among the values of a state, as `vars` gives a replay buffer's, is stored as its own state."""
    if type(state) is not dict or not any(map(is_generator, state.values())):
        return state
    generators = {key: value for key, value in state.items() if is_generator(value)}
    return state | {key: {_GENERATOR: (get_state(value), get_spawning(value))} for key, value in generators.items()}


def _stored_generators(state: object) -> dict[Any, Any]:
    items = state.items() if type(state) is dict else ()
    return {key: value[_GENERATOR] for key, value in items if type(value) is dict and _GENERATOR in value}


class StatefulEntry(IndependentEntry):
    kind = "object"

    accepts = staticmethod(is_stateful)

    def capture(self, live: Live) -> SavedObject | None:
        if not self.is_optional:
            return SavedObject(_with_generators_as_data(self._get_state()), type(self.value).__name__)
        try:
            with preserved(), user_code():
                state = _with_generators_as_data(self._get_state())
            Encoder().encode(state, self.name)
        except (UserCodeError, UnsupportedError):
            return None
        return (
            None
            if state is None or (type(state) is dict and not state)
            else SavedObject(state, type(self.value).__name__)
        )

    def claim(self, claims: Claims, captured: SavedObject | None) -> None:
        if captured is not None:
            claim_attributes(claims, self.value, captured.state)

    def plan(self, plan: Plan, load: AfterWeights, saved: SavedObject | SavedValue) -> None:
        state = saved.content
        current = self._present_state()
        if isinstance(self.value, torch.amp.GradScaler) and bool(state) != bool(current):
            detail = (
                "was enabled when saved; its scale is dropped" if state else "was disabled when saved; starts fresh"
            )
            return plan.note("unused" if state else "missing", self.name, "", detail, warn=True)
        copies = Copies(plan, load, self.name)
        rebuild = Rebuild(plan, self.name, copies.follow(state, current), current, guides=copies.guides)
        return plan.steps.append(Step(self.name, lambda: self._load_unless_loaded(rebuild()), backup=self._back_up))

    def _get_state(self) -> Any:
        return self.value.state_dict()

    def _set_state(self, state: object) -> None:
        self.value.load_state_dict(state)

    @property
    def can_be_asked(self) -> bool:
        """Asking a loader for its state starts it, after which it may forget or shift the position that it is given."""
        parts = (part for _, part in reach({"": self.value}, closed_classes=_NOT_ITS_PARTS))
        stateful = (part for part in parts if hasattr(type(part), "load_state_dict") or part is self.value)
        return not any(hasattr(type(part), "__iter__") and not isinstance(part, _NOT_ITS_PARTS) for part in stateful)

    def _present_state(self) -> object:
        """A guide to the devices and classes of the saved state. The object is left as it was."""
        if not self.can_be_asked:
            return dict(getattr(self.value, "__dict__", {}))
        undo = back_up([self.value])
        try:
            with preserved(), user_code():
                return map_leaves(_with_generators_as_data(self._get_state()), lambda leaf: leaf)
        except UserCodeError:  # Some have nothing to show before their first update.
            return None
        finally:
            undo()

    def _load_unless_loaded(self, state: Any) -> None:
        """An object inside an entry may have been loaded by its holder, or by a trainer, and expect no second call."""
        if not (self.is_optional and self.can_be_asked and identical(self._present_state(), state)):
            self._load(state)

    def _load(self, state: Any) -> None:
        with user_code():
            for key, (position, spawning) in _stored_generators(state).items():
                generator = self._get_state().get(key)
                if not is_generator(generator):
                    raise TypeError(f"{key} was saved as a random generator, and is none here; make it before the load")
                set_state(generator, position)
                if spawning is not None:
                    set_spawning(generator, spawning)
                state = state | {key: generator}
            self._set_state(state)

    def _back_up(self) -> Callable[[], None]:
        """Returns what puts the present state back, even if the object's own loading always raises."""
        state = self._present_state()
        undo = back_up([self.value], (leaf for _, leaf in leaves(state)))
        if not self.can_be_asked:
            return undo
        copied = detached_copy(state)

        def restore() -> None:
            with suppress(UserCodeError):
                self._load(detached_copy(copied))
            undo()
            if not identical(self._present_state(), copied):
                raise RuntimeError("its earlier state could not be put back")

        return restore


T = TypeVar("T")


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
    REGISTERED[cls] = Accessors(get_state, set_state)


def registered_classes() -> list[type]:
    return list(REGISTERED)


class RegisteredEntry(StatefulEntry):
    @staticmethod
    def accepts(value: object) -> bool:
        return not REGISTERED.keys().isdisjoint(type(value).__mro__)

    @property
    def _accessors(self) -> Accessors:
        return next(REGISTERED[cls] for cls in type(self.value).__mro__ if cls in REGISTERED)

    def _get_state(self) -> object:
        return self._accessors.get_state(self.value)

    def _set_state(self, state: object) -> None:
        self._accessors.set_state(self.value, state)
