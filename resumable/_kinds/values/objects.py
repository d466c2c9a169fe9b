"""Anything with `state_dict` and `load_state_dict`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from ..._errors import UserCodeError, user_code
from ..._format.snapshot import SavedObject, SavedValue
from ..._format.tree import detached_copy, identical, leaves, map_leaves
from ..._generators import get_spawning, get_state, is_generator, preserved, set_spawning, set_state
from ..._plan.plan import Plan, Step
from ..backup import WayBack, back_up
from ..base import AfterWeights, IndependentEntry, Live, is_stateful
from ..rebuild import Rebuild
from .copies import Copies

_MAX_DEPTH = 3
_GENERATOR = "generator state"  # The key of a dict that stands for a random generator.


def _stateful_parts(value: object, depth: int = 0) -> Iterator[object]:
    """The object, and those with a state of their own that it holds, as a data module does its loaders."""
    yield value
    for _, item in leaves(getattr(value, "__dict__", {})) if depth < _MAX_DEPTH else ():
        if is_stateful(item) and not isinstance(item, (torch.nn.Module, torch.optim.Optimizer)):
            yield from _stateful_parts(item, depth + 1)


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

    def capture(self, live: Live) -> SavedObject:
        return SavedObject(_with_generators_as_data(self._get_state()), type(self.value).__name__)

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
        return plan.steps.append(Step(self.name, lambda: self._load(rebuild()), backup=self._back_up))

    def _get_state(self) -> Any:
        return self.value.state_dict()

    def _set_state(self, state: object) -> None:
        self.value.load_state_dict(state)

    @property
    def can_be_asked(self) -> bool:
        """Asking a loader for its state starts it, after which it may forget or shift the position that it is given."""
        return not any(hasattr(type(item), "__iter__") for item in _stateful_parts(self.value))

    def _present_state(self) -> object:
        """A guide to the devices and classes of the saved state. The object is left as it was."""
        if not self.can_be_asked:
            return dict(getattr(self.value, "__dict__", {}))
        way_back = back_up(_stateful_parts(self.value))
        try:
            with preserved(), user_code():
                return map_leaves(_with_generators_as_data(self._get_state()), lambda leaf: leaf)
        except UserCodeError:  # Some have nothing to show before their first update.
            return None
        finally:
            way_back()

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

    def _back_up(self) -> WayBack:
        """The way back to the present state, even if the object's own loading always raises."""
        state = self._present_state()
        way_back = back_up(_stateful_parts(self.value), (leaf for _, leaf in leaves(state)))
        if not self.can_be_asked:
            return way_back
        copied = detached_copy(state)

        def restore() -> None:
            with suppress(UserCodeError):
                self._load(detached_copy(copied))
            way_back()
            if not identical(self._present_state(), copied):
                raise RuntimeError("its earlier state could not be put back")

        return restore
