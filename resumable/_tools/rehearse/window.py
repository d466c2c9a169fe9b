"""How far the unbroken run goes on after the stop: past another checkpoint, and past an epoch's end.

By default the stop is the first checkpoint, or its like in the second epoch if it falls within the first. If something
first changes among the compared steps, a later checkpoint is tried too. That may be a best loss, a variable that gets
another function, a layer's mode or setting, or a switch of torch. `Run` and `loop` are made to save early if they save
by the clock.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..._compat.loaders import SERVED_COUNT, SERVED_DATASET
from . import views

MARGIN = 3  # Steps to go on for, after the last thing that the comparison must cross.
_PATIENCE = 100  # Steps to wait at the least, for an epoch's end or a checkpoint that may never come.


@dataclass
class _Pass:
    began: int  # After how many steps.
    drawn: int  # After how many steps its latest batch was drawn.
    length: int | None = None


class Passes:
    """Follows the passes over loaders. One feeds the training if steps fall between its batches."""

    def __init__(self) -> None:
        self._running: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self.latest: Callable[[], Any] = lambda: None  # The iterator that served the latest batch.
        self.position: list[int] | None = None  # Of that batch in its pass, as a `Step` has it.
        self.began = 0  # After how many steps that pass began.
        self.epoch_began: int | None = None  # When the latest pass that feeds the training did.
        self.has_length = False  # Whether that pass is sure to end.

    def served(self, iterator: Any, count: int) -> None:
        served = SERVED_COUNT(iterator)
        if served == 1 or iterator not in self._running:
            self._running[iterator] = _Pass(count, count)
            with suppress(TypeError, NotImplementedError):
                self._running[iterator].length = len(iterator)
        current, self.latest = self._running[iterator], weakref.ref(iterator)
        self.began = current.began
        self.position = [served] if current.length is None else [served, current.length - served]
        if current.drawn != count:
            current.drawn, self.epoch_began = count, max(current.began, self.epoch_began or 0)
            self.has_length = hasattr(SERVED_DATASET(iterator), "__len__")


class Window:
    """The steps after one stop. `last` is the number of the last, once that is known."""

    def __init__(self, stop: int, steps: int | None, passes: Passes, loaders: Iterable[Any], *, may_move: bool) -> None:
        self.stop, self.last = stop, None if steps is None else stop + steps
        self.awaited = weakref.WeakSet(loaders)  # Those with persistent workers, until their next pass.
        self._passes, self._may_move = passes, may_move
        self._checkpoints: list[int] = []  # The steps of the first two.
        self._epoch = views.epoch_count()
        self._epoch_ended: int | None = None  # By which step.

    @property
    def may_move(self) -> bool:
        """Whether a checkpoint in mid-epoch would now be the better stop."""
        return self._may_move and self._epoch_ended is not None

    def advance(self, count: int, checkpoints: Iterable[int]) -> None:
        self._checkpoints = sorted({*self._checkpoints, *(step for step in checkpoints if step > self.stop)})[:2]
        if self.last is not None:
            return
        if self._epoch_ended is None and self._is_another_epoch():
            self._epoch_ended = count
        if self._epoch_ended is not None and count > self._epoch_ended + 2 * self.stop:
            self._may_move = False
        if not self._may_move and self._has_crossed_all(count):
            self.last = count + MARGIN

    def _is_another_epoch(self) -> bool:
        has_new_pass = (self._passes.epoch_began or 0) > self.stop
        return has_new_pass or (self._epoch is not None and views.epoch_count() != self._epoch)

    def _has_crossed_all(self, count: int) -> bool:
        # A script that saves only its best may never save again, and a loader may have been for a single pass.
        is_overdue = count - self.stop >= max(_PATIENCE, 3 * self.stop)
        if (self.awaited or not self._checkpoints) and not is_overdue:
            return False
        has_epochs = self._epoch is not None or self._passes.has_length
        is_long_enough = is_overdue or (len(self._checkpoints) == 2 and count - self.stop >= _PATIENCE)
        return self._epoch_ended is not None or (not has_epochs and is_long_enough)
