"""What the user's hooks do beside training: the times that they take, their stops, and what an epoch's start makes.

`on_validation_end` and `on_validation_epoch_end` count as an evaluation's hooks. A `should_stop` that waits for
`min_epochs` comes back only if it is early stopping.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from resumable import Change

from ..interface import EpochStart, Job, PluginState
from . import objects, private
from .files import folder_of
from .hooks import EPOCH_END, EPOCH_START, VALIDATION_END, Turn, is_users, listeners, replaced
from .loop import BETWEEN_EPOCHS, Loop, Place

_GIVEN_METRICS = ("on_validation_epoch_end", VALIDATION_END)


class Watch:
    """`attributes` gives what training has changed so far in the module, the datamodule and the callbacks."""

    def __init__(self, loop: Loop, state: PluginState, attributes: Callable[[], Any]) -> None:
        self._loop, self._trainer, self._state = loop, loop.trainer, state
        trainer = loop.trainer
        self.job = Job(state, self._owners, lambda: trainer.should_stop, lambda: trainer.global_step, trainer)
        loop.is_pausing = self.job.is_pausing
        self.epoch_start = EpochStart(state, self._owners, attributes)
        self.epoch_start.is_due = lambda listener: _is_due(listener, loop.place())
        self._takers: dict[Turn, tuple[str, Any] | None] = {}

    def _owners(self) -> dict[str, Any]:
        return {"model": self._trainer.lightning_module, **objects.users_objects(self._trainer)}

    def begin(self) -> None:
        """The hooks that start a fit have run."""
        self.epoch_start.filled.note()
        self.job.begin()

    def _taker(self, turn: Turn) -> tuple[str, Any] | None:
        """The name and the object whose turn it is, unless the hook is Lightning's own."""
        if turn not in self._takers:
            listener = listeners(self._trainer, turn.hook).get(turn.listener)
            named = (each for each in self._owners().items() if each[1] is listener and is_users(listener, turn.hook))
            self._takers[turn] = next(named, None)
        return self._takers[turn]

    @contextmanager
    def around(self, turn: Turn) -> Iterator[None]:
        if (taker := self._taker(turn)) is None:
            yield
            return
        name, listener = taker
        hook = getattr(listener, turn.hook)
        with ExitStack() as turns:
            turns.enter_context(self.job.turn(name, listener, turn.hook, judges=turn.hook in _GIVEN_METRICS))
            if turn.hook == EPOCH_START:
                turns.enter_context(self.epoch_start.turn(turn.listener, hook, self._trainer.current_epoch))
            yield

    def saved(self, place: Place) -> dict[str, Any]:
        """This rank's. A stop that is pending is restored, so the run does not go on beyond it."""
        remarks = self.job.remarks(may_exit=self.job.running, stop_counts=not place["stop_is_pending"])
        return {"remarks": remarks, "epoch_start": self.epoch_start.saved(place["epoch"])}

    def remarks(self, ranks: Sequence[Mapping[str, Any]]) -> tuple[list[Change], list[Change]]:
        """What the saved ranks have to say that spoils `exact`, and what does not."""
        remarks = (it for own in ranks for it in own.get("remarks", ()))
        differences, others = self.job.resume(remarks, folder_of(self._trainer.ckpt_path))
        doubts = (doubt for own in ranks for doubt in own.get("epoch_start", {}).get("doubts", ()))
        return [*differences, *(Change(**doubt) for doubt in doubts)], others

    def start_epoch_again(self, own: Mapping[str, Any], ranks: Sequence[Mapping[str, Any]]) -> list[Change]:
        """Call the hooks that made what no checkpoint holds, on every rank if one needs it. Returns what differs."""
        self.epoch_start.expect(own.get("epoch_start", {}))
        calls = (call for each in ranks for call in each.get("epoch_start", {}).get("calls", {}).items())
        epochs, failures = {name: call["epoch"] for name, call in calls}, []
        for name in filter(epochs.__contains__, listeners(self._trainer, EPOCH_START)):
            try:
                with replaced(private.EPOCH_PROGRESS(self._loop.fit).current, "completed", epochs[name]):
                    self._loop.turns.call(EPOCH_START, [name])
            except Exception as error:  # Lightning alone would not have called it here.
                self._loop.turns.running = None
                failures.append(Change("hook", "trainer", name, f"its {EPOCH_START} ran again, and raised {error!r}"))
        self.epoch_start.rejoin()
        return [*failures, *self.epoch_start.differences]


def _is_due(listener: str, place: Place) -> bool:
    if place["stage"] == EPOCH_START:
        return listener in place["still_to_run"]
    return place["stage"] == BETWEEN_EPOCHS or (place["stage"] == EPOCH_END and not place["still_to_run"])
