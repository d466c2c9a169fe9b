"""The Trainer's events, given to one callback at a time, so that what each does can be told from the others'.

A save by `enable_jit_checkpoint` gets `on_save` only if a save was due anyway. At the end of a step or epoch it waits
for the other hooks, and is also made before an evaluation that is due. At a step's start it is made at once, unless the
last step was saved, and again at the step's end.
"""

from __future__ import annotations

import base64
import copy
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import Trainer, TrainerControl

from ... import Change
from ..interface import EpochStart, Job, PluginState, is_bulky
from . import callbacks
from .folders import Folder
from .position import Tracker
from .setups import model_of

_GIVEN_METRICS = ("on_evaluate", "on_log")


class Events:
    """Those of one loop. `is_finished` says whether the run was over before the loop began."""

    def __init__(self, trainer: Trainer, state: PluginState, tracker: Tracker, is_finished: Callable[[], bool]) -> None:
        self._trainer, self._state, self._tracker = trainer, state, tracker
        self._control = trainer.control  # A callback may return another.
        self._between = ExitStack()  # The trainer's own turn.
        self._is_in_event = False
        self.is_just_in_time = False  # Whether the callback of `enable_jit_checkpoint` has the event.
        self.saver: str | None = None  # The user's callback that has asked for this step's save, if one has.
        self.job = Job(
            state,
            self._owners,
            lambda: self._control.should_training_stop and not is_finished(),
            lambda: trainer.state.global_step,
        )
        self.epoch_start = EpochStart(state, lambda: {"model": model_of(trainer), **self._owners()}, self._attributes)
        self.epoch_start.is_due = lambda _: tracker.position.spent and tracker.position.ended

    def _owners(self) -> dict[str, Any]:
        return {"trainer": self._trainer, **callbacks.users(self._trainer)}

    def _attributes(self) -> dict[str, Any]:
        """The scalars and generators that training has changed in callbacks. The rest may be as large as the model."""
        users = callbacks.users(self._trainer).items()
        bulky = (f"{entry}/{name}" for entry, it in users for name, value in vars(it).items() if is_bulky(value))
        return self._state.changed_attributes(["model", "optimizer", "scheduler", "trainer", "running_loss", *bulky])

    def call(self, _: object, event: str, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> Any:
        """Stands in for the handler's `call_event`."""
        handler = self._trainer.callback_handler
        alone, self._control = copy.copy(handler), control
        if event == "on_step_begin":
            self.job.begin_step()
            self.saver = None
        with self._outside_trainers_turn():
            for callback in handler.callbacks:
                alone.callbacks = [callback]
                was_due = control.should_save
                with self._turn(callback, event):
                    self._control = control = type(handler).call_event(alone, event, args, state, control, **kwargs)
                if control.should_save and not was_due:
                    self.saver = next((n for n, it in callbacks.users(self._trainer).items() if it is callback), None)
        return control

    @property
    def saves_only_to_stop(self) -> bool:
        return self.saver is not None and self.saver == self.job.stopper

    @contextmanager
    def _outside_trainers_turn(self) -> Iterator[None]:
        """That lasts from one event to the next. A callback may cause an event of its own, as by logging."""
        was_in_event, self._is_in_event = self._is_in_event, True
        self._between.close()
        try:
            yield
        finally:
            self._is_in_event = was_in_event
        if not was_in_event:
            self._between.enter_context(self.job.turn("trainer", self._trainer, "between events"))

    @contextmanager
    def _turn(self, callback: Any, event: str) -> Iterator[None]:
        with ExitStack() as turns:
            if hasattr(callback, "jit_manager"):
                turns.enter_context(self._just_in_time_turn(callback.jit_manager, event))
            if callbacks.has_own(callback, event):
                name, hook = callbacks.name_of(self._trainer, callback), getattr(callback, event)
                turns.enter_context(self.job.turn(name, callback, event, judges=event in _GIVEN_METRICS))
                if event == "on_epoch_begin":
                    turns.enter_context(self.epoch_start.turn(name, hook, self._tracker.position.epoch))
            yield

    @contextmanager
    def _just_in_time_turn(self, manager: Any, event: str) -> Iterator[None]:
        """That callback calls off the save that is due, and `on_save` with it, which a run that goes on would get.

        What it saves at the start of a step is not exact. So its request stands until the step's end.
        """
        was_due, was_stopping, self.is_just_in_time = (
            self._control.should_save,
            self._control.should_training_stop,
            True,
        )
        try:
            yield
        finally:
            self.is_just_in_time = False
        self._control.should_save |= was_due
        if event == "on_step_begin" and self._control.should_training_stop and not was_stopping:
            self._control.should_training_stop, manager.is_checkpoint_requested = False, True

    def notes(self) -> dict[str, Any]:
        """Of all ranks, as JSON."""
        ranks, epoch = self._state.ranks, self._tracker.position.epoch
        hooks = callbacks.after_a_save(self._trainer) if self._trainer.control.should_save else []
        may_exit = [hook.rpartition("/")[0] for hook in hooks if not self._state.ignores(hook)]
        own = ranks.agree(lambda: (self.job.remarks(may_exit=may_exit), _as_text(self.epoch_start.saved(epoch))))
        remarks, starts = zip(*ranks.all_gather(own), strict=True)
        return {"remarks": [remark for some in remarks for remark in some], "epoch_starts": list(starts)}

    def resume(self, folder: Folder, *, is_in_epoch: bool) -> tuple[list[Change], list[Change]]:
        """Returns what the notes have to say that spoils `exact`, and what does not."""
        notes = folder.notes
        starts, rank = [_from_text(text) for text in notes.get("epoch_starts", [""])], self._state.ranks.rank
        own = starts[rank if rank < len(starts) else 0]
        self.epoch_start.expect(own if is_in_epoch else own | {"calls": {}})
        differences, reservations = self.job.resume(notes.get("remarks", ()), str(folder.path))
        differences += dict.fromkeys(Change(**doubt) for start in starts for doubt in start.get("doubts", ()))
        return differences, reservations


def _as_text(saved: dict[str, Any]) -> str:
    """Notes are JSON, and a random state has tensors."""
    if not saved:
        return ""
    torch.save(saved, buffer := io.BytesIO())
    return base64.b64encode(buffer.getvalue()).decode()


def _from_text(text: str) -> dict[str, Any]:
    return torch.load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True) if text else {}
