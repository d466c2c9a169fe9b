"""A save may follow a `break` in mid-epoch. What its resume would repeat can be read only during the steps."""

from __future__ import annotations

from collections.abc import Callable

from .._loader import ResumableLoader, is_inside_an_epoch
from .._place.repeated import Restart
from .._place.skipped import Use
from .._state import AnyState, engine_of


class Foresight:
    """`restart` gives the `Restart` of the call under way."""

    def __init__(self, state: AnyState, restart: Callable[[], Restart]) -> None:
        self._state, self._restart = state, restart
        values = engine_of(state).registry.values.values()
        self._loaders = [value for value in values if isinstance(value, ResumableLoader)]
        self._epoch, self._served = state.epoch, 0
        self._may_repeat: bool | None = None  # Under any condition. None before the first step.
        self._uses: list[Use] = []

    def stepped(self) -> None:
        """The conditions at the top of an epoch are read at its first step."""
        served = sum(loader.position for loader in self._loaders)
        is_a_new_epoch = self._may_repeat is None or self._state.epoch != self._epoch or served < self._served
        self._epoch, self._served = self._state.epoch, served
        if is_a_new_epoch and self._may_repeat is not False:
            restart = self._restart()
            self._may_repeat = self._may_repeat or restart.may_repeat()
            self._uses = restart.repeated_uses() if self._may_repeat else []

    def repeated_uses(self) -> list[Use]:
        """None once the epoch of the last step has ended."""
        is_inside = not self._loaders or any(map(is_inside_an_epoch, self._loaders))
        return self._uses if is_inside and self._state.epoch == self._epoch else []
