"""One call of `train`: what the plug-in does at each of the Trainer's steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments
from transformers.trainer_utils import has_length
from transformers.utils import logging

from ..._engine import Engine
from ..._errors import CorruptError, MismatchError, UnsupportedError, warn
from ..._format.snapshot import Snapshot
from ..._plan.options import Options
from ..._report import Change, LoadReport
from ..._run.checkpointer import Applied
from . import callbacks, resume
from .adapters import model_entry
from .clipping import ClippingOrder
from .data import Batches, start_evaluation_workers, without_own_seed
from .folders import Folder, Writing, checked, choose
from .position import Position, Tracker
from .private import LOGGED_STEP, RUNNING_LOSS, TOTAL_LOSS, HookedTrainer, skips_in_its_own_way
from .seal import write_seal
from .setups import model_of, settings
from .shared import engine_on_all_ranks, gathered, spoiled

_LOGGER = logging.get_logger("transformers.trainer")


class Session:
    """The `Hooks` of one trainer. Every rank has one, and all make the same calls."""

    def __init__(self, trainer: HookedTrainer, options: Options, asked: str | PathLike[str] | bool | None) -> None:
        self.trainer, self.options, self.engine = trainer, options, engine_on_all_ranks()
        self.tracker = Tracker(self.rejoin, self._keep_generators)
        self.folder: Folder | None = None  # The one to resume from.
        self._damaged: set[int] = set()
        self._applied = Applied()
        self._start = resume.Start()
        self._batches: Batches | None = None
        self._as_loaded: Callable[[], object] | None = None
        self._generators_at_stop: Callable[[], object] | None = None
        self._trained_as_loaded: dict[str, object] = {}
        self._has_evaluated = self._evaluated_at_stop = self._has_logged = False
        if asked is not None and asked is not False:
            self._choose(asked)

    def __enter__(self) -> Session:
        self.trainer.resumable_hooks = self
        self.trainer.callback_handler.callbacks.insert(0, self.tracker)
        self._collator = self.trainer.data_collator
        self.trainer.data_collator = without_own_seed(self._collator)
        handler: Any = self.trainer.callback_handler
        self._on_save = handler.on_save
        handler.on_save = _without_draws()(handler.on_save)  # A run that resumes from that save does not call it.
        return self

    def __exit__(self, *exception: object) -> None:
        self._log_report()
        self.trainer.remove_callback(self.tracker)
        self.trainer.callback_handler.on_save = self._on_save  # type: ignore[method-assign]
        self.trainer.data_collator = self._collator
        self.tracker.has_gradients = False  # There is no step's end left to put a save off to.

    @property
    def source(self) -> str | None:
        return str(self.folder.path) if self.folder else None

    def _choose(self, asked: str | PathLike[str] | bool) -> None:
        group, output = self.engine.group, Path(str(self.trainer.args.output_dir))
        path = None if isinstance(asked, bool) else Path(asked)
        self.folder, faults = group.on_first_rank(partial(choose, path, output, missing_ok=self.options.missing_ok))
        self._damaged = set(faults)
        if faults:
            head = f"Resuming from {self.source}, since what is newer is damaged" if self.folder else "Starting anew"
            group.agree(partial(warn, "\n  ".join([f"{head}:", *faults.values()])))
        self._applied = Applied.of(self.folder.notes if self.folder else {}).including(self.options)
        if self.folder is None:
            self.trainer.resume_report = LoadReport(found=False, exact=False)
            self._log_report()

    def _log_report(self) -> None:
        report = self.trainer.resume_report
        if report is not None and not self._has_logged and self.engine.group.rank == 0:
            self._has_logged = True
            # At any lower level the default verbosity would hide it.
            _LOGGER.warning("%s: %s", self.source or self.trainer.args.output_dir, report)

    def start(self, counted: tuple[int, int], steps_per_epoch: int) -> tuple[int, int]:
        if self.folder:
            self._start = resume.find_start(
                self.trainer, self.folder, self.options, Position(*counted), steps_per_epoch
            )
        return self._start.position.for_trainer(self.trainer.args.gradient_accumulation_steps)

    def prepared(self, dataloader: Any) -> Any:
        """The model, optimizer and scheduler are ready. Register them, load, and return the data to train on."""
        trainer, position = self.trainer, self._start.position
        self.tracker.begin(position, len(dataloader) if has_length(dataloader) else None)
        doubts, users = self._wrap(dataloader), callbacks.callback_entries(trainer)
        entries = {
            "model": model_entry(trainer),
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "loader": None if self._batches is None else self._batches.loader,
            **users,
            "running_loss": {"sum": 0.0, "since": trainer.state.global_step},
        }
        self.engine = _engine_with(engine_on_all_ranks(), entries)  # Anew, as the Trainer may try another batch size.
        notes = self.folder.notes if self.folder else {}
        self._clipping = ClippingOrder(model_of(trainer), notes.get("clipping_order", ()))
        if self.folder:
            trainer.resume_report = resume.load(trainer, self.engine, self.folder, self.options, self._start, doubts)
            self._as_loaded, self._trained_as_loaded = _way_back(users), callbacks.trained_values(trainer)
            data_restored = notes.get("has_loader") and not self._start.counted
            if self._batches is not None and not (data_restored or self._start.finished):
                self._batches.seek(position)
            self._has_evaluated = notes.get("has_evaluated", False)
            if self._has_evaluated:
                start_evaluation_workers(trainer)
            callbacks.make_room_for_new_callbacks(trainer)
        return dataloader if self._batches is None else self._batches

    def _wrap(self, dataloader: Any) -> list[Change]:
        """Take charge of the data if that can be done, and else return why a resume will not be exact."""
        cause = "the subclass has its own get_resumed_dataloader"
        if not skips_in_its_own_way(self.trainer):
            try:
                self._batches = Batches(dataloader)
                return []
            except (UnsupportedError, TypeError) as error:  # The second for what is no DataLoader at all.
                cause = str(error)
        return [
            Change("loader", "loader", "", f"is left to the Trainer, so order and augmentation may differ: {cause}")
        ]

    def resumed_data(self, stock: Callable[[], Any]) -> Iterable[Any]:
        if self._start.finished or self._start.position.spent:
            return []
        return stock() if self._batches is None else self._batches

    def rejoin(self) -> None:
        """The loop is where it was saved. Undo what it has drawn and counted on its way there."""
        if self._as_loaded is None:
            return
        self._as_loaded()
        self._as_loaded = None
        trainer, running = self.trainer, self.engine.registry.values["running_loss"]
        RUNNING_LOSS(trainer).fill_(running["sum"])
        LOGGED_STEP.set(trainer, running["since"])
        TOTAL_LOSS.set(trainer, -running["sum"])  # `train_loss` stays the mean of this call's own steps.
        if self._start.finished:
            trainer.control.should_training_stop = True
        self._complete_report()
        self._log_report()

    def _complete_report(self) -> None:
        """Add what shows only after the load: data that does not repeat, and changes that callbacks have made again.

        Those changes are not undone, since a callback is also how a user changes a resumed run on purpose.
        """
        report, group = self.trainer.resume_report, self.engine.group
        assert report is not None  # There has been a load.
        surprises = [] if self._batches is None else self._batches.surprises()
        own = surprises, callbacks.changes_since(self._trained_as_loaded, self.trainer)
        by_data, by_callbacks = (list(dict.fromkeys(chain(*kind))) for kind in zip(*group.all_gather(own), strict=True))
        if by_data:  # The loader has warned of these itself.
            report = LoadReport(True, False, [*report.changes, *by_data])
        self.trainer.resume_report = spoiled(report, by_callbacks, self.source)

    def in_clipping_order(self, model: nn.Module) -> nn.Module:
        return self._clipping.applied_to(model)

    def evaluate(self, stock: Callable[[], dict[str, float]]) -> dict[str, float]:
        state, position = self.trainer.state, self.tracker.position
        if self.folder and not self.tracker.has_begun:
            return {}  # `eval_on_start`, and the run has started before.
        by_steps = self.trainer.args.eval_strategy == "steps"
        off_schedule = by_steps and state.global_step >= state.max_steps and state.global_step % state.eval_steps
        if off_schedule or (position.ended and not position.spent):
            self._keep_generators()
            self._evaluated_at_stop = True
        else:
            self._has_evaluated = True
        return stock()

    def _keep_generators(self) -> None:
        """What is drawn from now on, a run that did not stop here would not draw. So it stays out of a checkpoint."""
        self._generators_at_stop = self._generators_at_stop or _way_back({})

    def save(self, run: str, stock: Callable[[], None], push: Callable[[str], None]) -> None:
        trainer, args, group = self.trainer, self.trainer.args, self.engine.group
        writing = Writing(Path(run), trainer.state.global_step)
        if self.tracker.has_gradients:  # The step is all but done, and its end can be resumed exactly.
            trainer.control.should_save = True
            return group.on_first_rank(writing.withdraw)
        if self._generators_at_stop:
            self._generators_at_stop()
        running = {"sum": RUNNING_LOSS(trainer).item(), "since": LOGGED_STEP(trainer)}
        self.engine.registry.set("running_loss", running)
        notes = self._notes() | {"branch": group.on_first_rank(writing.begin)}
        with writing.undone_on_error(owner=group.rank == 0):
            with _without_rotation_and_push(args):
                stock()
            state = gathered(self._capture, group)

            def seal() -> None:
                assert state is not None  # The first rank has it.
                if (arguments := writing.path / "training_args.bin").exists():
                    torch.save(args, arguments)  # With the two that were turned off.
                write_seal(writing.path, writing.files(), state, model_of(trainer), notes)

            group.on_first_rank(seal)
        self._damaged.discard(writing.step)
        best = trainer.state.best_model_checkpoint
        group.on_first_rank(partial(writing.finish, args.save_total_limit, best, self._damaged))
        if args.push_to_hub:
            push(str(writing.path))
        return None

    def _capture(self) -> Snapshot:
        snapshot = self.engine.capture(grads=False)
        if self.trainer.args.save_only_model:
            for name in ("optimizer", "scheduler", "scaler"):
                snapshot.entries.pop(name, None)
        return snapshot

    def _notes(self) -> dict[str, Any]:
        args, control, length = self.trainer.args, self.trainer.control, self.tracker.length
        steers = args.metric_for_best_model is not None  # The best model, early stopping and plateau schedules.
        evaluation = {
            "was due at the saved step, and is left out": control.should_evaluate and not control.should_save,
            "ran once more because the run stopped, and that result has counted": self._evaluated_at_stop and steers,
            "has persistent workers, whose random draws start again": (
                self._has_evaluated and steers and args.dataloader_persistent_workers
            ),
        }
        return {
            "position": asdict(self.tracker.now(control)),
            "in_step": self.tracker.in_step,
            "steps_per_epoch": None if length is None else math.ceil(length / args.gradient_accumulation_steps),
            "settings": settings(self.trainer),
            "clipping_order": self._clipping.names(),
            "has_loader": self._batches is not None,
            "has_evaluated": self._has_evaluated,
            "evaluation": [detail for detail, applies in evaluation.items() if applies],
            **self._applied.as_notes(),
        }

    def load_best(self) -> None:
        state, group = self.trainer.state, self.engine.group
        try:
            folder = group.on_first_rank(partial(checked, Path(str(state.best_model_checkpoint))))
            resume.load_weights(self.trainer, self.engine, folder, self.options)
        except (CorruptError, MismatchError, FileNotFoundError) as error:
            state.best_model_checkpoint = None  # Or save_total_limit=1 would delete the last one for it.
            warn(f"The model keeps its last weights, since the best ones cannot be loaded. {error}")


def _engine_with(engine: Engine, entries: dict[str, Any]) -> Engine:
    for name, value in {"step": 0, **entries}.items():  # Every engine has a step. The Trainer counts its own.
        if value is not None:
            engine.registry.set(name, value)
    return engine


def _way_back(entries: dict[str, Any]) -> Callable[[], object]:
    """A function that puts these entries, and the global generators, back as they are now."""
    engine = _engine_with(Engine(), entries)
    return partial(engine.load_state_dict, engine.state_dict(), Options())


@contextmanager
def _without_draws() -> Iterator[None]:
    """Put back the global generators, those of devices too."""
    way_back = _way_back({})
    yield
    way_back()


@contextmanager
def _without_rotation_and_push(args: TrainingArguments) -> Iterator[None]:
    """The Trainer's save ends with both, and they must wait until the folder is sealed."""
    limit, push = args.save_total_limit, args.push_to_hub
    args.save_total_limit, args.push_to_hub = None, False
    try:
        yield
    finally:
        args.save_total_limit, args.push_to_hub = limit, push
