"""A resume: where the loop begins, what is loaded, and what the report adds to the load's."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from ... import Change, LoadReport
from ..interface import (
    Opened,
    PluginLoader,
    PluginState,
    has_adapters,
    random_state,
    set_random_state,
    trusting,
    unwrapped,
)
from . import callbacks
from .events import Events
from .folders import Folder
from .position import Position
from .private import HookedTrainer, rollouts
from .setups import SPLIT, batching, changed_settings, is_split, model_of, settings

_BY_COUNT = "goes on where the number of steps points"
_LOADED_FIRST = ("model", "optimizer", "scheduler", "scaler", "trainer", "running_loss", "step", "rng")


@dataclass(frozen=True)
class Extent:
    """How long the Trainer has reckoned the run to be."""

    epochs: int = 0
    steps_per_epoch: int = 1
    max_steps: int = 0
    length: int | None = None  # An epoch's number of batches, or None for a stream.


@dataclass(frozen=True)
class Start:
    """Where the loop begins."""

    position: Position = field(default_factory=Position)
    counted: str | None = None  # Why the position is reckoned from the step rather than saved, if it is.
    finished: str | None = None  # Why no steps are left, if none are.


def find_start(trainer: HookedTrainer, state: PluginState, folder: Folder, extent: Extent) -> Start:
    """The Trainer has read its `state` from the folder."""
    step, accumulation = trainer.state.global_step, trainer.args.gradient_accumulation_steps
    reason, finished = _why_counted(trainer, state, folder, extent), None
    if step >= extent.max_steps:
        finished = f"{step} of {extent.max_steps} steps are done; raise max_steps or num_train_epochs"
    elif callbacks.out_of_patience(trainer):
        finished = "early stopping has ended the run; raise its patience"
    saved = None if reason else Position(**folder.notes["position"])
    if finished and (saved is None or saved.ended or not saved.batches):
        return Start(Position(extent.epochs), reason, finished)
    if saved is None:
        epoch, steps = divmod(step, extent.steps_per_epoch)
        return Start(Position(epoch, 0 if trainer.args.ignore_data_skip else steps * accumulation), reason)
    before, position = folder.notes["settings"], saved.resumed()
    if _is_split_anew(folder, trainer):
        batches = position.steps(before["gradient_accumulation_steps"]) * accumulation
        position = replace(position, batches=min(batches, extent.length or batches))
    return Start(position, None, finished)


def _is_split_anew(folder: Folder, trainer: HookedTrainer) -> bool:
    return any(folder.notes["settings"][name] != value for name, value in batching(trainer).items())


def _why_counted(trainer: HookedTrainer, state: PluginState, folder: Folder, extent: Extent) -> str | None:
    if trainer.args.ignore_data_skip:
        return "ignore_data_skip starts the epoch again"
    if folder.seal is None:
        return f"not in the checkpoint; {_BY_COUNT}, and random augmentation will differ"
    if any(fnmatchcase("loader", glob) for glob in state.options.skip):
        return f"skipped; {_BY_COUNT}"
    if folder.notes["in_step"]:
        return f"saved in the middle of a step, which is taken again with other random draws; {_BY_COUNT}"
    saved, live = (math.prod(some[name] for name in SPLIT) for some in (folder.notes["settings"], batching(trainer)))
    if saved != live:
        return f"the global batch was {saved} and is {live}; {_BY_COUNT}, so samples may be repeated or missed"
    if rollouts(trainer) and _is_split_anew(folder, trainer):
        return f"its batches are whole generations, which are split anew; {_BY_COUNT}"
    if folder.notes["steps_per_epoch"] not in (None, extent.steps_per_epoch):
        return f"{folder.notes['steps_per_epoch']} steps in an epoch saved, {extent.steps_per_epoch} here; {_BY_COUNT}"
    return None


def opened(folder: Folder, trainer: HookedTrainer, *, weights_only: bool = False) -> Opened:
    """Layers that `modules_to_save` has replaced are not checked: they are unused, and a new head is random."""
    model, resharded = model_of(trainer), _is_resharded(folder, trainer)
    checkpoint = folder.open(model, weights_only=weights_only)
    return trusting(checkpoint, model, lambda name: resharded or ".original_module." in name)


def _is_resharded(folder: Folder, trainer: HookedTrainer) -> bool:
    """Then a frozen base cannot be checked, since each rank has stored the fingerprints of its own parts."""
    if folder.seal is None:
        return False
    saved = folder.notes["settings"]["world_size"] if folder.notes.get("sharded") else None
    return saved != (trainer.args.world_size if is_split(model_of(trainer)) else None)


def _is_argument(change: Change) -> bool:
    """Most have no bearing on the run, and those that have are among the `settings`."""
    return change.kind == "code" and change.entry == "trainer" and change.name.startswith("args.")


class Resume:
    """A load in two stages.

    The entries are loaded before `on_train_begin`, as under the stock Trainer. Attributes, the data and the random
    state follow once the loop is back at the saved step. That undoes what the repeated hooks have drawn and counted.
    """

    def __init__(
        self, trainer: HookedTrainer, state: PluginState, folder: Folder, start: Start, events: Events
    ) -> None:
        self._trainer, self._state, self._folder, self._start, self._events = trainer, state, folder, start, events
        self._skipped: list[str] = []
        self._version_1: dict[str, Any] = {}
        self.is_loaded = False

    def _open(self) -> Opened:
        return opened(self._folder, self._trainer).without(self._version_1)

    def load(self, differences: list[Change], left_to_subclass: list[str]) -> None:
        """`differences` are the caller's own reasons why the resume cannot be exact."""
        trainer, state, start, folder = self._trainer, self._state, self._start, self._folder
        unwanted = [*left_to_subclass, *(["loader"] if start.counted else [])]
        if folder.seal is None:
            unwanted += ["step", "running_loss", "callbacks"]
        self._skipped = [name for name in unwanted if name in state]
        stage: dict[str, Any] = {}
        if folder.seal is not None:
            if "callbacks" not in folder.notes:
                self._version_1 = callbacks.entries_of_version_1(trainer, opened(folder, trainer).names())
            state.restore(self._open, skip=self._skipped, dry_run=True)  # Neither stage starts unless both fit.
            stage = {"is_first_stage": True, "other_stage": ("loader",)}
        before = random_state()
        is_in_epoch = bool(start.position.batches)
        remarks, reservations = self._events.resume(folder, is_in_epoch=is_in_epoch and not start.finished)
        if start.finished:  # No step is left that could differ.
            remarks, reservations = [], []
        differences = [*self._differences(), *differences, *remarks, *callbacks.make_room_for_new_callbacks(trainer)]
        # Whoever splits the same global batch anew knows that they did, and needs no warning.
        split = [it for it in differences if it.entry == "args" and it.name in SPLIT and not start.counted]
        differences = [it for it in differences if it not in split]
        with self._events.job.loading_early():
            report = state.restore(self._open, differences=differences, skip=self._skipped, **stage)
        self._random = random_state()
        set_random_state(before)  # A loader that is left to the Trainer may shuffle from these, as it did at first.
        if folder.seal is None:
            callbacks.restore_from_trainer_state(trainer)
        self._restore_version_1()
        finished = [Change("finished", "", "training", f"{start.finished} to go on")] if start.finished else []
        changes = [*report.changes, *split, *finished, *reservations]
        trainer.resume_report = LoadReport(True, report.exact and not split, changes)
        self._trained = callbacks.trained_values(trainer)
        self.is_loaded = True

    def _restore_version_1(self) -> None:
        if self._version_1:
            state = PluginState({"prefer": self._state.options.prefer})
            state.hold(self._version_1)
            state.restore(lambda: opened(self._folder, self._trainer), only=tuple(self._version_1))

    def _differences(self) -> list[Change]:
        trainer, folder, start = self._trainer, self._folder, self._start
        found = changed_settings(folder.notes.get("settings", {}), settings(trainer))
        if folder.seal is None:
            detail = "from the stock Trainer, so it has no checksums, and no names for the optimizer's state"
            found.append(Change("trainer", "", "checkpoint", detail))
        if start.counted:
            found.append(Change("loader", "loader", "", start.counted))
        if _is_resharded(folder, trainer) and has_adapters(unwrapped(model_of(trainer))):
            found.append(Change("base", "model", "", "the frozen base is sharded in another way, so it is not checked"))
        if isinstance(getattr(trainer.optimizer, "optimizer", None), LayerWiseDummyOptimizer):
            found.append(
                Change("trainer", "optimizer", "", "is layer-wise, so its state is not saved and starts fresh")
            )
        if getattr(trainer.args, "use_vllm", False) and not start.finished:
            found.append(
                Change("trainer", "", "vLLM", "its random state is not saved, so it samples other completions")
            )
        detail = "had not returned when this checkpoint was left or copied, so what it changes is missing"
        for name in callbacks.after_a_save(trainer):
            if name in folder.notes.get("unfinished", ()) and not self._state.ignores(name):
                entry, _, hook = name.rpartition("/")
                found.append(Change("hook", entry, hook, f'{detail}; if that is nothing, pass ignore=["{name}"]'))
        if not start.finished:
            found += [Change("trainer", "", "evaluation", detail) for detail in folder.notes.get("evaluation", ())]
            detail = "was added or removed during training, and is as the code has it again"
            found += [Change("trainer", f"callbacks/{name}", "", detail) for name in folder.notes.get("callbacks", ())]
        return found

    def rejoin(self, data: PluginLoader | None) -> None:
        """The second stage."""
        report, state = self._trainer.resume_report, self._state
        assert report is not None  # There has been a load.
        if self._folder.seal is not None:
            self._events.epoch_start.rejoin()
            state.settle()
            missing = (change.entry for change in report.changes if change.kind == "missing")
            done = (*_LOADED_FIRST, *missing)
            fresh = rollouts(self._trainer)
            second = state.restore(self._open, skip=self._skipped, other_stage=done, keeps_new=True)
            self._events.job.rejoin()
            if self._start.counted:
                vars(self._trainer).update(fresh)  # It generates again, as it does without the plug-in.
            new = [change for change in second.changes if change not in report.changes and not _is_argument(change)]
            self._trainer.resume_report = LoadReport(True, report.exact and second.exact, [*report.changes, *new])
            self._restore_version_1()
        has_position = self._folder.notes.get("has_loader") and not self._start.counted
        if data is not None and not has_position and not self._start.finished:
            data.seek(self._start.position.epoch, self._start.position.batches)
        set_random_state(self._random)

    def complete_report(self, surprises: list[Change]) -> None:
        """Add what shows only after the load: data that does not repeat, and changes to the weights and rates.

        Those changes are not undone, since a callback is also how a user changes a resumed run on purpose.
        """
        report = self._trainer.resume_report
        assert report is not None  # There has been a load.
        by_hooks = [*callbacks.changes_since(self._trained, self._trainer), *self._events.epoch_start.differences]
        by_rank = self._state.ranks.all_gather((surprises, by_hooks))
        by_data, by_callbacks = (list(dict.fromkeys(chain(*kind))) for kind in zip(*by_rank, strict=True))
        if by_data:  # The loader has warned of these itself.
            report = LoadReport(True, False, [*report.changes, *by_data])
        self._trainer.resume_report = self._state.spoiled(report, by_callbacks, self._folder.path)
