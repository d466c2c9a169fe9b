"""The user's callbacks: their state as entries, and what they do to the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, cast

from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from ... import Change
from ..._generators import is_generator
from ..interface import clean_parameters, fingerprints
from .setups import model_of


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
    """`callbacks` has those that declare a state. `generators` has those that the others and the trainer hold."""
    declared: dict[str, Any] = {}
    others: dict[str, object] = {"trainer": trainer}
    for name, callback in _named(trainer):
        if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
            declared[name] = callback
        elif isinstance(callback, ExportableState):
            declared[name] = Exported(callback)
        else:
            others[name] = callback
    generators = {
        f"{name}.{attribute}": value
        for name, holder in others.items()
        for attribute, value in vars(holder).items()
        if is_generator(value)
    }
    return {"callbacks": declared, "generators": generators or None}


def _named(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """By class name, with a number from the second of a class on."""
    counts: Counter[str] = Counter()
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name}~{counts[name]}", callback


def follow_saves(trainer: Trainer) -> bool:
    """Whether any has an `on_save` of its own."""
    hooks = (getattr(callback.on_save, "__func__", None) for callback in trainer.callback_handler.callbacks)
    return any(hook is not TrainerCallback.on_save for hook in hooks)


def trained_values(trainer: Trainer) -> dict[str, object]:
    """By name, what a callback could change when a resumed loop calls it again: trainable weights, and rates."""
    weights = {f"model/{name}": value for name, value in clean_parameters(model_of(trainer)) if value.requires_grad}
    groups = trainer.optimizer.param_groups if trainer.optimizer else []
    rates = {"optimizer/lr": [float(group.get("lr") or 0) for group in groups]}
    return {**fingerprints(weights), **rates, "optimizer/": trainer.optimizer, "scheduler/": trainer.lr_scheduler}


def changes_since(before: dict[str, object], trainer: Trainer) -> list[Change]:
    """`before` is what `trained_values` gave just after the load."""
    now = trained_values(trainer)
    detail = "changed, frozen or unfrozen after the load, by a subclass, on_train_begin or on_epoch_begin"
    changed = (key.split("/", 1) for key in before | now if before.get(key) != now.get(key))
    return [Change("trainer", entry, name, detail) for entry, name in changed]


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
