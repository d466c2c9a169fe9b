"""A resume: where the loop begins, what the engine loads, and what the report adds to the engine's."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from transformers import Trainer
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from ..._engine import Engine
from ..._plan.options import Options
from ..._report import Change, LoadReport
from ..._run.checkpointer import Applied
from . import callbacks
from .folders import Folder
from .position import Position
from .private import bypassed_loaders
from .setups import BATCHING, changed_settings, model_of, settings
from .shared import spoiled

_BY_COUNT = "goes on where the number of steps points"


@dataclass(frozen=True)
class Start:
    """Where the loop begins."""

    position: Position = field(default_factory=Position)
    counted: str | None = None  # Why the position is the Trainer's reckoning rather than the saved one, if it is.
    finished: str | None = None  # Why no steps are left, if none are.


def find_start(trainer: Trainer, folder: Folder, asked: Options, counted: Position, steps_per_epoch: int) -> Start:
    """`counted` is the Trainer's own reckoning. The Trainer has read its `state` from the folder."""
    state, reason = trainer.state, _why_counted(trainer, folder, asked, steps_per_epoch)
    finished = None
    if state.global_step >= state.max_steps:
        finished = f"{state.global_step} of {state.max_steps} steps are done; raise max_steps or num_train_epochs"
    elif callbacks.out_of_patience(trainer):
        finished = "early stopping has ended the run; raise its patience"
    saved = None if reason else Position(**folder.notes["position"])
    if finished and (saved is None or saved.ended or not saved.batches):
        return Start(Position(state.num_train_epochs), reason, finished)
    return Start(counted if saved is None else saved.resumed(), reason, finished)


def _why_counted(trainer: Trainer, folder: Folder, asked: Options, steps_per_epoch: int) -> str | None:
    if trainer.args.ignore_data_skip:
        return "ignore_data_skip starts the epoch again"
    if folder.seal is None:
        return f"not in the checkpoint; {_BY_COUNT}, and random augmentation will differ"
    if any(fnmatchcase("loader", glob) for glob in _options_for(folder, asked).skip):
        return f"skipped; {_BY_COUNT}"
    if folder.notes["in_step"]:
        return f"saved in the middle of a step, which is taken again with other random draws; {_BY_COUNT}"
    saved, live = folder.notes["settings"], settings(trainer)
    if any(saved[name] != live[name] for name in BATCHING):
        return f"batches are made up differently; {_BY_COUNT}, so samples may be repeated or missed"
    if folder.notes["steps_per_epoch"] not in (None, steps_per_epoch):
        return f"{folder.notes['steps_per_epoch']} steps in an epoch saved, {steps_per_epoch} here; {_BY_COUNT}"
    return None


def _options_for(folder: Folder, asked: Options) -> Options:
    return Applied.of(folder.notes).remainder(asked)


def load(
    trainer: Trainer, engine: Engine, folder: Folder, asked: Options, start: Start, doubts: list[Change]
) -> LoadReport:
    """Restore the entries and return the report. `doubts` are the caller's own reasons why it cannot be exact."""
    options = _options_for(folder, asked)
    unwanted = ["loader"] if start.counted else []
    if folder.seal is None:
        unwanted += ["step", "running_loss", "callbacks", "generators"]
    skip = [name for name in unwanted if name in engine.registry.values]
    with engine.group.agree(lambda: folder.open(model_of(trainer))) as snapshot:
        report = engine.restore(snapshot, replace(options, skip=(*options.skip, *skip)))
    if folder.seal is None:
        callbacks.restore_from_trainer_state(trainer)
    changes = [change for change in report.changes if change.entry.partition("/")[0] not in skip]
    if start.finished:
        changes.append(Change("finished", "", "training", f"{start.finished} to go on"))
    report = LoadReport(True, all(engine.group.all_gather(report.exact)), changes)
    return spoiled(report, [*_differences(trainer, folder, start), *doubts], folder.path)


def _differences(trainer: Trainer, folder: Folder, start: Start) -> list[Change]:
    found = changed_settings(folder.notes.get("settings", {}), settings(trainer))
    if folder.seal is None:
        detail = "from the stock Trainer, so it has no checksums, and no names for the optimizer's state"
        found.append(Change("trainer", "", "checkpoint", detail))
    if start.counted:
        found.append(Change("loader", "loader", "", start.counted))
    found += [
        Change("trainer", "", name, "is not called; what it loads starts fresh") for name in bypassed_loaders(trainer)
    ]
    if isinstance(getattr(trainer.optimizer, "optimizer", None), LayerWiseDummyOptimizer):
        found.append(Change("trainer", "optimizer", "", "is layer-wise, so its state is not saved and starts fresh"))
    if not start.finished:
        found += [Change("trainer", "", "evaluation", detail) for detail in folder.notes.get("evaluation", ())]
    return found


def load_weights(trainer: Trainer, engine: Engine, folder: Folder, asked: Options) -> LoadReport:
    with engine.group.agree(lambda: folder.open(model_of(trainer))) as snapshot:
        return engine.restore(snapshot, replace(_options_for(folder, asked), weights_only=True))
