"""The `Run` behind a loop, which saves only when the loop says that it stands between two iterations."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from .._run.run import Run, _Call
from .._storage import Location


class LoopRun(Run):
    may_save = False
    has_news = False  # Whether an iteration has ended since the last save or load.
    capturing: Callable[[], AbstractContextManager[None]]

    must_wait: Callable[[], bool] | None = None  # Asked when a save is due.

    @property
    def location(self) -> Location:
        return self._folder.location

    def counts_quietly(self) -> bool:
        """Count a step if that is all there is to do, as it is at nearly every one. Otherwise `step` is due."""
        values, engine = self._engine.registry.values, self._engine
        step = values["step"] + 1
        is_due = (self._every_steps is not None and step % self._every_steps == 0) or (
            self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds
        )
        is_wanted = self._owed or self._signals.pending or engine.saver.background.has_failed
        if is_due or is_wanted or self._verify or engine.group.size > 1:
            return False
        self._checkpointer.begin_training()
        values["step"] = step
        return True

    def rollback(self, **options: Any) -> NoReturn:
        raise RuntimeError(
            "A loop cannot be moved back while it runs. End the script and start it again: it resumes from the newest "
            "checkpoint whose weights are finite."
        )

    def _watch_variables(self) -> None:
        """They are part of the state."""
        self._engine.registry.tracker.leave_script_to_run(restores=True)

    def _meet(self, call: _Call) -> str | None:
        """A save that is asked for inside an iteration is made at its end."""
        if self.may_save:
            return super()._meet(call)
        self._owed |= call is _Call.SAVE
        return None

    def _save(self, call: _Call) -> str | None:
        (must_wait,) = self._engine.group.highest(self.must_wait is not None and self.must_wait())
        self._owed = bool(must_wait)
        if must_wait:
            return None
        with self.capturing():
            return super()._save(call)

    def _mark_saved(self) -> None:
        super()._mark_saved()
        self.has_news = False

    def _has_unsaved_steps(self) -> bool:
        return self.has_news

    def _owe_last_save(self) -> None:
        self._owed = True
