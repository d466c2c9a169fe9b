"""One call of `train`: what the plug-in does at each of the Trainer's steps. Every rank makes the same calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from transformers import TrainerControl
from transformers.trainer_utils import has_length
from transformers.utils import logging

from ... import Change, CorruptError, LoadReport, MismatchError, UnsupportedError
from ..interface import PluginState, warn
from . import callbacks
from .data import Batches, start_evaluation_workers, without_own_seed
from .events import Events
from .folders import Folder, branch_from, choose
from .position import RunningLoss, Tracker
from .private import BATCH_SIZE, OUTPUT_DIR, SAVE, HookedTrainer, StepCount, overriding, skips_in_its_own_way
from .resume import Extent, Resume, Start, find_start, opened
from .save import Saves
from .setups import ClippingOrder, batching, is_split, model_entry, model_of, settings

_LOGGER = logging.get_logger("transformers.trainer")
Method = Callable[..., Any]  # What a hook stands in for.


class Session:
    """The `Hooks` of one trainer. The methods are in the order in which the Trainer reaches them."""

    def __init__(
        self,
        trainer: HookedTrainer,
        options: Mapping[str, Any],
        ignore: Collection[str],
        asked: str | PathLike[str] | bool | None,
    ) -> None:
        self._trainer, self._options, self._ignore = trainer, options, ignore
        self._tracker = Tracker(self._rejoin, self._note_stop)
        self._folder: Folder | None = None  # The one to resume from.
        self._damaged: set[int] = set()  # The steps of the folders that were passed over.
        self._reached: set[str] = set()  # The stock loads that a subclass's own have passed on to.
        self._built_batch_size = BATCH_SIZE(trainer)
        self._is_training = self._has_logged = False
        self._reset()
        if asked is not None and asked is not False:
            self._choose(None if asked is True else Path(asked))

    def _reset(self) -> None:
        """With `auto_find_batch_size` the loop may begin several times."""
        self._state = PluginState(self._options, self._ignore)
        self._events = Events(self._trainer, self._state, self._tracker, lambda: bool(self._start.finished))
        self._saves = Saves(self._trainer, self._state, self._events, self._damaged)
        self._loss, self._clipping = RunningLoss(self._trainer), ClippingOrder(model_of(self._trainer))
        self._extent, self._start = Extent(), Start()
        self._batches: Batches | None = None
        self._unwrapped: str | None = None  # Why the data is left to the Trainer, if it is.
        self._resume: Resume | None = None  # Until the loop has rejoined the saved run.
        self._set_at_begin: dict[str, bool] = {}  # What `on_train_begin` has frozen or unfrozen.
        self._own_load: Callable[[], None] = lambda: None
        self._awaits_loader = self._has_begun = self._has_rejoined = False
        self._has_evaluated = self._evaluated_at_stop = False
        self._callbacks = set(callbacks.names(self._trainer))

    @property
    def source(self) -> str | None:
        return str(self._folder.path) if self._folder else None

    def _choose(self, asked: Path | None) -> None:
        ranks, output = self._state.ranks, Path(str(self._trainer.args.output_dir))
        self._folder, faults = choose(asked, output, ranks, missing_ok=self._state.options.missing_ok)
        self._damaged.update(faults)
        if faults:
            head = f"Resuming from {self.source}, since what is newer is damaged" if self._folder else "Starting anew"
            ranks.agree(partial(warn, "\n  ".join([f"{head}:", *faults.values()])))
        if self._folder is None:
            self._trainer.resume_report = LoadReport(found=False, exact=False)
            self._log_report()

    def _log_report(self) -> None:
        report = self._trainer.resume_report
        if report is not None and not self._has_logged and self._state.ranks.rank == 0:
            self._has_logged = True
            # At any lower level the default verbosity would hide it.
            _LOGGER.warning("%s: %s", self.source or self._trainer.args.output_dir, report)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Afterwards the hooks stay, so that a save which the user asks for is sealed too."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        hooks: dict[str, Method] = {
            "_inner_training_loop": self._loop,
            "get_train_dataloader": self._wrap_loader,
            "set_initial_training_values": self._note_extent,
            "_load_callback_state": self._steer,
            "_load_optimizer_and_scheduler": self._put_off_load,
            "_load_rng_state": self._load_rng_state,
            "_evaluate": self._evaluate,
            "_load_best_model": self._load_best_if_valid,
        }
        trainer.resumable_hooks, self._is_training = self, True
        handler.callbacks.insert(0, self._tracker)
        try:
            with (
                overriding(trainer, **hooks),
                overriding(handler, on_train_begin=self._begin),
                without_own_seed(trainer.data_collator),
            ):
                yield
        finally:
            self._log_report()
            trainer.remove_callback(self._tracker)
            self._is_training = self._tracker.has_gradients = False  # No step's end is left to put a save off to.

    def takes_over(self, what: str, checkpoint: object) -> bool:
        """Whether a stock load is left out. A subclass may also use one for another folder, or at another time."""
        is_source = isinstance(checkpoint, (str, PathLike)) and self._folder and Path(checkpoint) == self._folder.path
        if not self._is_training or not is_source or (self._tracker.has_begun and what != "rng"):
            return False
        if what == "optimizer" and self._is_subclass_layout():
            return False
        self._reached.add(what)
        if what == "optimizer" and self._resume and not self._resume.is_loaded:
            self._load(self._resume)
        return True

    def _is_subclass_layout(self) -> bool:
        """Whether the folder is a stock one whose weights a subclass has loaded. Only that knows their names."""
        return self._folder is not None and self._folder.seal is None and "model" not in self._reached

    def _loop(self, method: Method, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._reset()
        self._awaits_loader, self._trial = True, kwargs.get("trial")
        self._tracker.has_begun = False
        if self._folder:
            self._state.continue_from(self._folder.notes)
            # Early releases take the checkpoint's batch size, whatever the code says.
            if batch_size != self._built_batch_size and not trainer.args.auto_find_batch_size:
                batch_size = trainer.args.train_batch_size
                BATCH_SIZE.set(trainer, batch_size)
        handler, events, saves = trainer.callback_handler, self._events, self._saves
        with (
            overriding(trainer, training_step=self._loss.training_step, _maybe_log_save_evaluate=self._wind_up),
            overriding(handler, call_event=events.call, on_save=saves.on_save, on_train_end=saves.on_train_end),
            saves.ending,
            closing(events.job),
            overriding(trainer.accelerator, clip_grad_norm_=self._clip),
        ):
            return method(batch_size, *args, **kwargs)

    def _wrap_loader(self, method: Method) -> Any:
        """Take charge of the loop's data if that can be done."""
        is_for_loop, self._awaits_loader = self._awaits_loader, False
        dataloader = method()
        if not is_for_loop:
            return dataloader
        if skips_in_its_own_way(self._trainer):
            self._unwrapped = "the subclass has its own get_resumed_dataloader"
            return dataloader
        try:
            self._batches = Batches(dataloader)
        except (UnsupportedError, TypeError) as error:  # The second for what is no DataLoader at all.
            self._unwrapped = str(error)
            return dataloader
        return self._batches

    def _note_extent(self, method: Method, args: Any, dataloader: Any, *others: Any, **kwargs: Any) -> Any:
        values = method(args, dataloader, *others, **kwargs)
        self._extent = Extent(values[0], values[1], values[-1], len(dataloader) if has_length(dataloader) else None)
        # A subclass's own loop may have asked for the loader twice.
        if self._batches is not None and dataloader is not self._batches:
            self._batches, self._unwrapped = None, "the subclass's loop does not train on its first loader"
        return values

    def _steer(self, method: Method) -> None:
        """The Trainer has just read its `state`, and is about to work out where to start."""
        method()
        trainer, folder = self._trainer, self._folder
        assert folder is not None  # Or it would have read none.
        self._start = find_start(trainer, self._state, folder, self._extent)
        position, count = self._start.position, StepCount(trainer.state.global_step)
        count.start = position.epoch, position.steps(trainer.args.gradient_accumulation_steps)
        trainer.state.global_step, trainer.state.train_batch_size = count, BATCH_SIZE(trainer)
        self._resume = Resume(trainer, self._state, folder, self._start, self._events)

    def _put_off_load(self, method: Method, checkpoint: str | None, *args: Any, **kwargs: Any) -> None:
        """Until `on_train_begin`, since early releases read their `state` and replace callbacks after this call."""
        if checkpoint is None or self._has_begun:
            method(checkpoint, *args, **kwargs)
        else:
            self._own_load = partial(method, checkpoint, *args, **kwargs)

    def _begin(self, method: Method, *args: Any, **kwargs: Any) -> TrainerControl:
        """All is built, and no callback has seen it yet. Register it, and load."""
        trainer, state, start = self._trainer, self._state, self._start
        notes = self._folder.notes if self._folder else {}
        self._has_begun = True
        if isinstance(trainer.state.global_step, StepCount):
            trainer.state.global_step = trainer.state.global_step.plain()
        run = Path(OUTPUT_DIR(trainer)(self._trial))
        self._branch = state.ranks.on_first_rank(lambda: branch_from(run, trainer.state.global_step, self._damaged))
        self._tracker.begin(start.position, self._extent.length)
        self._clipping = ClippingOrder(model_of(trainer), notes.get("clipping_order", ()))
        if self._batches is not None:
            accumulation = trainer.args.gradient_accumulation_steps
            position = replace(start.position, spent=start.position.spent or bool(start.finished))
            self._batches.take_over(position, position.steps(accumulation) * accumulation, self._undo_repeats)
            trainer.callback_handler.train_dataloader = self._batches.dataloader
            self._batches.data.describe_loop(accumulation=accumulation)
        self._settings = settings(trainer)
        callbacks.claim(trainer, state, has_loader=self._batches is not None)
        state.hold(
            {
                "model": model_entry(trainer),
                "loader": None if self._batches is None else self._batches.data.loader,
                "running_loss": self._loss.saved(),
                "parameters": callbacks.loose_parameters(trainer, state),
                **_optimization(trainer),
                "callbacks": callbacks.with_state_dicts(trainer),
            }
        )
        state.watch(callbacks.watched(trainer))
        if self._resume:
            self._own_load()
            if not self._resume.is_loaded:
                self._load(self._resume)
            for name, value in _optimization(trainer).items():  # A subclass's load may have replaced them.
                if value is not state[name]:
                    state[name] = value
            trainer.callback_handler.optimizer = trainer.optimizer
            trainer.callback_handler.lr_scheduler = trainer.lr_scheduler
        self._set_at_begin = dict(notes.get("requires_grad_at_begin", {}))
        self._events.epoch_start.filled.take_baseline()
        with callbacks.freezing_once(trainer, self._set_at_begin):
            control = method(*args, **kwargs)
        self._events.epoch_start.filled.note()
        self._events.job.begin()
        state.settle()
        self._callbacks = set(callbacks.names(trainer))
        if start.position.epoch >= self._extent.epochs:  # The loop will run no epoch.
            self._rejoin()
        return control

    def _load(self, resume: Resume) -> None:
        assert self._folder is not None  # There is a resume.
        notes, differences, left = self._folder.notes, [], []
        if self._unwrapped:
            detail = f"is left to the Trainer, so order and augmentation may differ: {self._unwrapped}"
            differences.append(Change("loader", "loader", "", detail))
        if self._is_subclass_layout():
            left += ["model", "optimizer", "scheduler", "parameters"]
        elif "optimizer" not in self._reached:
            left += ["optimizer", "scheduler"]
            detail = "left to the subclass's _load_optimizer_and_scheduler, which does not call the Trainer's"
            differences += [Change("trainer", name, "", detail) for name in left]
        resume.load(differences, left)
        self._has_evaluated = notes.get("has_evaluated", False)
        if self._has_evaluated:
            start_evaluation_workers(self._trainer)

    def _undo_repeats(self) -> None:
        """The loop is where it was saved. Undo what it has drawn and counted on its way there."""
        if self._resume and not self._has_rejoined:
            self._has_rejoined = True
            self._resume.rejoin(None if self._batches is None else self._batches.data)
            self._loss.restore(self._state["running_loss"])

    def _rejoin(self) -> None:
        """As `_undo_repeats`, at a point where the first batch, if the epoch has one left, has been read."""
        if self._resume is None:
            return
        self._undo_repeats()
        resume, self._resume = self._resume, None
        if self._start.finished:
            self._trainer.control.should_training_stop = True
        resume.complete_report([] if self._batches is None else self._batches.data.surprises("loader"))
        self._log_report()

    def _load_rng_state(self, method: Method, *args: Any, **kwargs: Any) -> None:
        self._rejoin()
        method(*args, **kwargs)

    def _clip(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        return self._clipping.clip(method, *args, **kwargs)

    def _wind_up(self, method: Method, *args: Any, **kwargs: Any) -> None:
        """The end of a step or an epoch. A save that the Trainer has not asked for gets no `on_save`."""
        self._loss.log_save_evaluate(method, *args, **kwargs)
        if self._saves.is_owed:
            SAVE(self._trainer)(self._trainer.model, self._trial)
        state, is_leaving = self._trainer.state, self._trainer.control.should_training_stop
        if is_leaving and self._tracker.position.ended and state.global_step < state.max_steps:
            self._saves.spare_last()

    def _evaluate(self, method: Method, *args: Any, **kwargs: Any) -> dict[str, float]:
        state, position = self._trainer.state, self._tracker.position
        if self._folder and not self._tracker.has_begun:
            return {}  # `eval_on_start`, and the run has started before.
        by_steps = self._trainer.args.eval_strategy == "steps"
        off_schedule = by_steps and state.global_step >= state.max_steps and state.global_step % state.eval_steps
        if off_schedule or (position.ended and not position.spent):
            self._note_stop()
            self._evaluated_at_stop = True
        else:
            self._has_evaluated = True
        return method(*args, **kwargs)

    def _note_stop(self) -> None:
        self._state["running_loss"] = self._loss.saved()
        self._saves.note_stop()

    def save(self, run: str, stock: Callable[[], None]) -> None:
        """A step that is all but done is saved at its end, and also now if an evaluation would delay that.

        One that has only begun does not replace the exact checkpoint that was saved just before it.
        """
        trainer, tracker = self._trainer, self._tracker
        hooks_are_left = self._events.is_just_in_time and not tracker.in_step
        is_saved = self._events.is_just_in_time and tracker.in_step and self._saves.latest == trainer.state.global_step
        if not self._has_begun:
            stock()
        elif tracker.has_gradients or is_saved or (hooks_are_left and not trainer.control.should_evaluate):
            self._saves.put_off(Path(run))
        else:
            self._state["running_loss"] = self._loss.saved()
            self._saves.save(Path(run), stock, self._notes)
            self._saves.is_owed = hooks_are_left

    def _notes(self) -> dict[str, Any]:
        trainer, args, control = self._trainer, self._trainer.args, self._trainer.control
        steers = args.metric_for_best_model is not None  # The best model, early stopping and plateau schedules.
        evaluation = {
            "was due at the saved step, and is left out": control.should_evaluate and not control.should_save,
            "ran once more because the run stopped, and that result has counted": self._evaluated_at_stop and steers,
            "has persistent workers, whose random draws start again": (
                self._has_evaluated and steers and args.dataloader_persistent_workers
            ),
        }
        return {
            "branch": self._branch,
            "position": asdict(self._tracker.now(control)),
            "in_step": self._tracker.in_step,
            "steps_per_epoch": None if self._extent.length is None else self._extent.steps_per_epoch,
            "settings": self._settings | batching(trainer),
            "callbacks": sorted(self._callbacks.symmetric_difference(callbacks.names(trainer))),
            "sharded": is_split(model_of(trainer)),
            "clipping_order": self._clipping.names(),
            "requires_grad_at_begin": self._set_at_begin,
            "has_loader": self._batches is not None,
            "has_evaluated": self._has_evaluated,
            "evaluation": [detail for detail, applies in evaluation.items() if applies],
            **self._events.notes(),
            **self._state.notes,
        }

    def _load_best_if_valid(self, method: Method) -> None:
        try:
            self._best().verify(self._state.ranks, weights_only=True)
            method()
        except (CorruptError, MismatchError, FileNotFoundError) as error:
            self._saves.spare_last()
            warn(f"The model keeps its last weights, since the best ones cannot be loaded. {error}")

    def _best(self) -> Folder:
        return self._state.ranks.on_first_rank(lambda: Folder.at(Path(str(self._trainer.state.best_model_checkpoint))))

    def load_best(self) -> None:
        best = self._best()
        if not self._is_training:  # Or else it has just been checked.
            best.verify(self._state.ranks, weights_only=True)
        state = PluginState(self._options, self._ignore)
        state.hold({"model": self._trainer.model_wrapped})
        state.continue_from(best.notes)
        state.restore(partial(opened, best, self._trainer, weights_only=True), weights_only=True)


def _optimization(trainer: HookedTrainer) -> dict[str, Any]:
    return {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
