"""The state of the user's callbacks, as entries."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, cast

from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_callback import ExportableState


class Exported:
    """The attributes that a callback exports. Its arguments stay as the code has set them."""

    def __init__(self, callback: ExportableState) -> None:
        self.callback = callback

    def state_dict(self) -> dict[str, Any]:
        return dict(self.callback.state().get("attributes", {}))

    def load_state_dict(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(self.callback, name, value)


def callback_entries(trainer: Trainer) -> dict[str, Any]:
    """By class name, with a number from the second of a class on."""
    entries: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        counts[name] += 1
        key = name if counts[name] == 1 else f"{name}~{counts[name]}"
        if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
            entries[key] = callback
        elif isinstance(callback, ExportableState):
            entries[key] = Exported(callback)
    return entries


def restore_from_trainer_state(trainer: Trainer) -> None:
    """For a stock checkpoint, which has the exported attributes in its JSON."""
    for callback in _exporting(trainer):
        Exported(callback).load_state_dict(_saved_attributes(trainer, callback))


def _saved_attributes(trainer: Trainer, callback: object) -> dict[str, Any]:
    saved = _exported_states(trainer).get(type(callback).__name__)
    return saved.get("attributes", {}) if isinstance(saved, dict) else {}  # A list mixes several callbacks' states.


def make_room_for_new_callbacks(trainer: Trainer) -> None:
    """The Trainer's save raises KeyError for an exporting callback that the resumed checkpoint did not have."""
    for callback in _exporting(trainer):
        _exported_states(trainer).setdefault(type(callback).__name__, callback.state())


def _exported_states(trainer: Trainer) -> dict[str, Any]:
    return cast("dict[str, Any]", trainer.state.stateful_callbacks)  # Declared as the list that it is made from.


def _exporting(trainer: Trainer) -> Iterator[Any]:
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    return (callback for callback in callbacks if isinstance(callback, ExportableState))


def out_of_patience(trainer: Trainer) -> bool:
    """Whether early stopping, with the patience that the code gives it, had ended the run that is being resumed."""
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, EarlyStoppingCallback):
            waited = _saved_attributes(trainer, callback).get("early_stopping_patience_counter", 0)
            if waited >= max(1, callback.early_stopping_patience):
                return True
    return False
