"""`keep_best` under `loop`, where it names a variable.

Ranks learn which loops train from one step of each, so a score from before a job's first step is saved one step late.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from .._code.flow import ForLoop, flow_of, place_of
from .._code.interpreter import get_locals
from .._state import AnyState
from .passes import Pass


class BestVariable:
    """Logs each new value of the variable, by which `Run` then ranks the checkpoint that follows."""

    def __init__(self, name: str, mode: str | None, count: int, state: AnyState) -> None:
        self._name, self._sign, self._count, self._state = name, -1 if mode == "max" else 1, count, state
        self._seen: object = None

    def require_variable(self, exists: Callable[[str], bool]) -> None:
        if not exists(self._name):
            raise ValueError(
                f"keep_best={self._name!r} names a variable, and the loop assigns none of that name. Put the value "
                f"into one, as in {self._name if self._name.isidentifier() else 'val_loss'} = evaluate(model)."
            )

    def is_set_in(self, frame: FrameType, loop: ForLoop | None) -> bool:
        """An inner loop that only adds to the variable leaves partial sums in it, which must not compete."""
        flow = flow_of(frame.f_code)
        accesses = [
            (flow.instructions[place].line, assigns)
            for place in (loop.body if loop else ())
            for name, assigns in flow.instructions[place].accesses
            if name == self._name
        ]
        return any(assigns and (line, False) not in accesses for line, assigns in accesses)

    def is_settled(self, outer: Pass, inner: Pass) -> bool:
        """Whether the iteration has given the variable its last value by the time that this inner loop starts."""
        if outer.loop is None or not outer.habits.sets_best:
            return False
        flow = flow_of(outer.frame.f_code)
        ahead = flow.reachable(place_of(outer.frame), ends=[outer.loop.head]) & outer.loop.body
        is_assigned_later = any((self._name, True) in flow.instructions[place].accesses for place in ahead)
        may_be_added_to = inner.frame is outer.frame and inner.loop and flow.is_read_in(self._name, inner.loop)
        return flow.is_assigned_in(self._name, outer.loop) and not is_assigned_later and not may_be_added_to

    def pass_over(self, frames: Sequence[FrameType]) -> None:
        """The value that it has now is not a new one."""
        self._seen = self._value(frames)

    def has_improved(self, frames: Sequence[FrameType]) -> bool:
        value = self._value(frames)
        if value is self._seen or value is None:
            return False
        self._seen = value
        try:
            number = float(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError):
            kind = type(value).__name__
            raise TypeError(
                f"keep_best={self._name!r} needs a number in that variable, and it holds a {kind}."
            ) from None
        as_good = (old for old in self._state.metrics.get(self._name, ()) if self._sign * old <= self._sign * number)
        is_among_best = math.isfinite(number) and sum(map(math.isfinite, as_good)) < self._count
        if is_among_best:
            self._state.log(**{self._name: number})
        return is_among_best

    def _value(self, frames: Sequence[FrameType]) -> Any:
        for frame in frames:
            if self._name in flow_of(frame.f_code).local_names:
                return get_locals(frame).get(self._name)
        return next((frame.f_globals[self._name] for frame in frames if self._name in frame.f_globals), None)
