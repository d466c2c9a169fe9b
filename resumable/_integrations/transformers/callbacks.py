"""The user's side of a trainer: its callbacks and its own attributes, and what they do to the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, cast

from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_callback import ExportableState

from ... import Change
from ..interface import PluginState, clean_parameters, fingerprints
from .position import Tracker
from .private import bookkeeping, saves_more_afterwards
from .setups import model_of


def _named(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """By class name, with a number from the second of a class on."""
    counts: Counter[str] = Counter()
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name}~{counts[name]}", callback


def _has_state_dict(callback: object) -> bool:
    return hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")


def _only_reports(callback: object) -> bool:
    """As those of transformers do that export no state: progress bars, loggers, and the flow."""
    is_stock = type(callback).__module__.startswith("transformers.") and not isinstance(callback, ExportableState)
    return is_stock or isinstance(callback, Tracker)


def with_state_dicts(trainer: Trainer) -> dict[str, Any]:
    return {name: callback for name, callback in _named(trainer) if _has_state_dict(callback)}


def claim(trainer: Trainer, state: PluginState, *, has_loader: bool) -> None:
    """Keep the walk out of what the Trainer restores itself, what only reports, and what the loader looks after."""
    handler = trainer.callback_handler
    reporters = filter(_only_reports, handler.callbacks)
    the_loops = trainer.control, trainer.accelerator, handler, handler.train_dataloader, *reporters
    the_loaders = (trainer.train_dataset, trainer.data_collator) if has_loader else ()
    for value in (*the_loops, *the_loaders):
        if value is not None:
            state.claims.close(value)
    state.claims.hide(trainer, *bookkeeping())
    state.claims.hide(trainer.state, *(field.name for field in fields(trainer.state)))


def watched(trainer: Trainer) -> dict[str, Any]:
    """What is walked without being an entry. So a callback that has no state may come and go."""
    others = {name: it for name, it in _named(trainer) if not _has_state_dict(it) and not _only_reports(it)}
    return {"trainer": trainer} | {f"callbacks/{name}": callback for name, callback in others.items()}


def loose_parameters(trainer: Trainer, state: PluginState) -> dict[str, Any] | None:
    """By name, what the optimizer trains outside the model, such as the parameters of a loss."""
    of_model = set(map(id, model_of(trainer).parameters()))
    groups = trainer.optimizer.param_groups if trainer.optimizer else []
    loose = [parameter for group in groups for parameter in group["params"] if id(parameter) not in of_model]
    if not loose:
        return None
    holders = {"trainer": trainer, **dict(_named(trainer))}
    found = {id(value): name.replace("/", ".") for name, value in state.reach(holders)}
    return {found.get(id(parameter), str(place)): parameter for place, parameter in enumerate(loose)}


def users(trainer: Trainer) -> dict[str, Any]:
    """The callbacks that may bear on the run, by the names that reports give them."""
    return {f"callbacks/{name}": callback for name, callback in _named(trainer) if not _only_reports(callback)}


def name_of(trainer: Trainer, callback: object) -> str:
    return next(f"callbacks/{name}" for name, each in _named(trainer) if each is callback)


def has_own(callback: object, event: str) -> bool:
    """Whether its hook for this event is other code than transformers'."""
    is_stock = str(getattr(getattr(callback, event), "__module__", "")).startswith("transformers.")
    return not is_stock and not _only_reports(callback)


def after_a_save(trainer: Trainer) -> list[str]:
    """The names of the user's hooks that run once the folder is sealed."""
    hooks = [f"{name}/on_save" for name, callback in users(trainer).items() if has_own(callback, "on_save")]
    return ["trainer/_save_checkpoint", *hooks] if saves_more_afterwards(trainer) else hooks


def names(trainer: Trainer) -> list[str]:
    return [name for name, callback in _named(trainer) if not _only_reports(callback)]


@contextmanager
def freezing_once(trainer: Trainer, known: dict[str, bool]) -> Iterator[None]:
    """Keep `on_train_begin` from freezing again what the run has unfrozen since it began, and the reverse.

    `known` has the `requires_grad` that the hook has given parameters at earlier starts. It gains what the hook sets
    for the first time, which stays set.
    """
    before = {name: parameter.requires_grad for name, parameter in clean_parameters(model_of(trainer))}
    yield
    for name, parameter in clean_parameters(model_of(trainer)):
        trains = parameter.requires_grad
        if trains != before.get(name, trains):
            if known.get(name) == trains:
                parameter.requires_grad_(before[name])
            known[name] = trains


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


class Exported:
    """The attributes that a callback exports. Its arguments stay as the code has set them."""

    def __init__(self, callback: ExportableState) -> None:
        self.callback = callback

    def state_dict(self) -> dict[str, Any]:
        return dict(self.callback.state().get("attributes", {}))

    def load_state_dict(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            setattr(self.callback, name, value)


def entries_of_version_1(trainer: Trainer, saved: Collection[str]) -> dict[str, Any]:
    """Format version 1 has no walk. It has entries for exported attributes, and for generators that are attributes."""
    holders = {"trainer": trainer, **dict(_named(trainer))}
    exporting = {name: it for name, it in _named(trainer) if isinstance(it, ExportableState)}
    live = {f"callbacks/{name}": Exported(it) for name, it in exporting.items() if not _has_state_dict(it)}
    live |= {f"generators/{name}.{key}": value for name, it in holders.items() for key, value in vars(it).items()}
    return {name: live[name] for name in saved if name in live}


def restore_from_trainer_state(trainer: Trainer) -> None:
    """For a stock checkpoint, which has the exported attributes in its JSON."""
    for callback in _exporting(trainer):
        Exported(callback).load_state_dict(_saved_attributes(trainer, callback))


def _saved_attributes(trainer: Trainer, callback: object) -> dict[str, Any]:
    saved = _exported_states(trainer).get(type(callback).__name__)
    return saved.get("attributes", {}) if isinstance(saved, dict) else {}  # A list mixes several callbacks' states.


def make_room_for_new_callbacks(trainer: Trainer) -> list[Change]:
    """The Trainer's save raises KeyError for an exporting callback that the resumed checkpoint did not have."""
    saved = _exported_states(trainer)
    new = {type(it).__name__: it.state() for it in _exporting(trainer) if type(it).__name__ not in saved}
    saved.update(new)
    return [Change("missing", f"callbacks/{name}", "", "not in the checkpoint; starts fresh") for name in new]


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
