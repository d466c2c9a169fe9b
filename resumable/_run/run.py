"""`Run`: when to save, and when to stop."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum
from functools import partial
from os import PathLike
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from .._errors import warn
from .._loader import ResumableLoader, cursor_of
from .._place.skipped import RunBase
from .._plan.options import LoadOptions, Options, parse_globs
from .._report import LoadReport
from .._save.saver import Background, SaveOptions
from .._state import AnyState, ResumableState, engine_of
from .._storage import Location, PathOrFile, locate
from .checkpointer import Checkpointer
from .retention import Best, Milestones, Rule, plainly_rises
from .signals import Signals
from .unlisted import Unlisted
from .verifier import Verdict, Verifier, describe

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ResumeOptions(LoadOptions, total=False):
    storage_options: dict[str, Any] | None  # For `init`.


class _Call(IntEnum):
    """Where a rank is when the ranks meet. With uneven batches, one may be leaving while another still steps."""

    EXIT = 0
    SAVE = 1
    STEP = 2


class Run(RunBase):
    """A folder of checkpoints of one state. Use it in a `with` block, which catches SIGTERM and SIGUSR1.

    The folder remembers `keep_best`, `best_k` and `keep_every`. What they have kept is not deleted because a later
    `Run` leaves them out or passes others. If the state has a process group, every rank makes the same calls.

    Args:
        directory: A local folder or an fsspec URL.
        state: What to save and restore.
        keep_last: How many of the newest checkpoints to keep; None keeps all.
        keep_best: A metric given to `state.log`. The checkpoint with its best value is kept too.
        mode: Whether the best value is the smallest, as by default, or the largest. A metric whose name says that it
            rises, such as `val_accuracy`, needs it.
        every_steps: `step` saves when `state.step` is a multiple of this.
        every_seconds: `step` saves when this long has passed since the last save or the resume.
        background: Whether training goes on while a checkpoint is written, as for `state.save`.
        grads: Whether to store gradients. By default they are stored if no optimizer step has used them yet.
        storage_options: For the fsspec filesystem of `directory`.
        best_k: How many of the best checkpoints to keep.
        keep_every: Keep for good the checkpoints whose step is a multiple of this, or whose epoch is if no steps are
            counted. It causes no save of its own.
        save_on_exit: Save when the block ends normally, if steps were counted since the last save or load, or the
            metric of `keep_best` was logged. That is the default with `every_steps` or `every_seconds`. With True,
            Ctrl-C also finishes the step, saves and raises `KeyboardInterrupt`; a second Ctrl-C raises at once.
        verify: Record small fingerprints of a few steps after each checkpoint, and compare them when a resumed
            run repeats those steps. See `verified`.
        ignore: Globs over the names that reports print. What they match is neither saved nor compared.

    Raises:
        OSError: On entering the block, if the folder cannot be written.
    """

    def __init__(
        self,
        directory: str | PathLike[str],
        state: AnyState,
        *,
        keep_last: int | None = 3,
        keep_best: str | None = None,
        mode: Literal["min", "max"] | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        background: Background = True,
        grads: bool | None = None,
        storage_options: dict[str, Any] | None = None,
        best_k: int = 1,
        keep_every: int | None = None,
        save_on_exit: bool | None = None,
        verify: bool = False,
        ignore: Iterable[str] = (),
    ) -> None:
        if not isinstance(state, ResumableState):
            raise TypeError(f"Run takes a folder and then a ResumableState, not a {type(state).__name__}.")
        _require_positive("keep_last", keep_last, numbers.Integral, "to keep every checkpoint")
        _require_positive("every_steps", every_steps, numbers.Integral, "not to save by steps")
        _require_positive("every_seconds", every_seconds, numbers.Real, "not to save by time")
        rules = _rules(keep_best, mode, best_k, keep_every)
        self.state, self._engine = state, engine_of(state)
        self._engine.ignore = parse_globs("ignore", ignore) or self._engine.ignore
        self._every_steps, self._every_seconds = every_steps, every_seconds
        self._options = SaveOptions(background, grads=grads)
        self._storage_options, self._verify = storage_options, verify
        is_periodic = every_steps is not None or every_seconds is not None
        self._save_on_exit = is_periodic if save_on_exit is None else save_on_exit
        self._exit_saves_a_score = save_on_exit is not False
        self._signals = Signals(ctrl_c=bool(save_on_exit))
        self._checkpointer = Checkpointer(self._engine, locate(directory, storage_options), keep_last, rules)
        self._folder = self._checkpointer.folder
        self._checkpointer.unlisted = self._unlisted = self._watch_variables()
        self._entered = self._was_told_to_save = False
        self._owed = False  # Whether a save is due, as soon as all ranks can take part.
        self._start_verifying()
        self._mark_saved()

    def _watch_variables(self) -> Unlisted | None:
        return Unlisted(self.state)

    def __enter__(self) -> Run:
        if self._entered:
            raise RuntimeError("This Run is already open. Enter its `with` block once.")
        self._checkpointer.begin_training()
        self._checkpointer.require_writable()
        if self._unlisted:
            self._unlisted.open()
        try:
            self._entered = True
            self._signals.catch()
            return self
        except BaseException:
            self._close()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            try:
                if error is None:
                    self._finish()
                self._engine.wait()
            except BaseException as failure:
                error = failure
                raise
            finally:
                self._close()
        finally:
            self._close()  # Again, in case an interrupt cut the first call short.
            self._signals.pass_on(error)

    def _finish(self) -> None:
        self._engine.saver.wait(quietly=True)
        scores, has_loaded = self._checkpointer.scores, self._engine.loads != self._saved_loads
        last_save_failed = self._engine.saver.background.has_failed and not has_loaded
        has_news = last_save_failed or self._has_unsaved_steps() or scores.has_unsaved()
        owes_score = self._exit_saves_a_score and not has_loaded and scores.has_late_best()
        if (self._save_on_exit and has_news) or owes_score:
            self._owe_last_save()
        self._meet(_Call.EXIT)
        self._engine.wait()
        self._checkpointer.warn_if_not_pruned()

    def _owe_last_save(self) -> None:
        self._owed = True
        for entry in self._engine.registry.entries().values():
            if isinstance(entry.value, ResumableLoader):
                cursor_of(entry.value).end_loop()

    def _close(self) -> None:
        self._entered = False
        self._folder.unlock()
        self._signals.restore()
        if self._unlisted:
            self._unlisted.close()

    @property
    def checkpoints(self) -> list[str]:
        """Paths that `state.load` takes, oldest first, without those known to be damaged. Waits for the write."""
        return [self._folder.catalog.path(checkpoint.name) for checkpoint in self._checkpointer.valid()]

    @property
    def latest(self) -> str | None:
        """The checkpoint written last, or None."""
        return next(reversed(self.checkpoints), None)

    @property
    def best(self) -> str | None:
        """The best checkpoint by `keep_best`, or by the one that the folder remembers. None if none has that metric."""
        best = self._checkpointer.best()
        return None if best is None else self._folder.catalog.path(best.name)

    @property
    def verified(self) -> bool | None:
        """With `verify=True`, whether the steps that were repeated since `resume` came out as they did before.

        None until there has been a step to compare. A difference also raises one `ResumeWarning`, which names the
        step and the entries. The rounding of kernels that are not deterministic is no difference.
        """
        return None if self._verdict is Verdict.OPEN else self._verdict is Verdict.SAME

    def resume(self, *, init: PathOrFile | None = None, **options: Unpack[ResumeOptions]) -> LoadReport:
        """Load the newest valid checkpoint, with the options of `state.load`.

        Checkpoints that are damaged are passed over with a warning. So are those whose weights are not finite, unless
        all are such. A `rename` or `skip` that this run has already been through is not repeated.

        Args:
            init: In a new folder, take the weights alone from this checkpoint. The report's `found` stays False.

        Raises:
            CorruptError: Every checkpoint is damaged.
        """
        asked = Options.parse(**{key: value for key, value in options.items() if key != "storage_options"})
        if not asked.dry_run:
            self._start_verifying()
        find_init = None if init is None else partial(self._locate_init, init, options.get("storage_options"))
        with self._engine.reviewed_by(self._unlisted or self._engine.reviewer):
            report = self._checkpointer.resume(asked, find_init)
        if not asked.dry_run:
            self._mark_saved()
        if self._unlisted and not asked.dry_run:
            self._unlisted.open()
        return report

    def rollback(self, **options: Unpack[LoadOptions]) -> LoadReport:
        """Load the newest checkpoint whose weights are finite, in mid-run. No checkpoint is deleted.

        The options are those of `state.load`, and hold for this load alone. With `skip=["loader", "rng"]` the run goes
        on past the batches that made it diverge.

        Raises:
            CheckpointError: There is no such checkpoint. Nothing was changed.
        """
        return self._checkpointer.roll_back(Options.parse(**options))

    def step(self) -> None:
        """Add 1 to `state.step`, and save if it is time. After a signal: save, wait and raise `SystemExit`.

        Raises:
            OSError: A background save has failed. This step has been saved in its place, if that was possible.
        """
        self.state.step += 1
        if self._unlisted:
            self._unlisted.stepped()
        if self._checkpointer.verifier:
            self._checkpointer.verifier.stepped(int(self.state.step))
        group = self._engine.group
        by_steps = self._every_steps is not None and self.state.step % self._every_steps == 0
        # After uneven batches the ranks count differently, and one count is enough to go by.
        self._between_steps(save=bool(by_steps and (group.rank == 0 or not group.all_present)))

    def _between_steps(self, *, save: bool = False) -> None:
        """A point from which the training can go on: `step` without the count. Saves if a save is due."""
        self._checkpointer.begin_training()
        by_time = self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds
        self._owed |= save or by_time or self._engine.saver.background.has_failed
        self._owed = self._owed or self._checkpointer.scores.calls_for_a_save()
        self._meet(_Call.STEP)

    def save(self) -> str | None:
        """Save now. After a signal: save, wait and raise `SystemExit`.

        Returns:
            The checkpoint's path. After a background save it is there once `state.wait()` returns. None on a rank
            that leaves the writing to rank 0, and where the save is put off until DDP's `join()` has ended.
        """
        self._owed |= not self._engine.group.all_present
        return self._meet(_Call.SAVE)

    def _meet(self, call: _Call) -> str | None:
        """Agree with the other ranks on whether to save, and go on doing so until none is further behind."""
        group, verifier, path = self._engine.group, self._checkpointer.verifier, None
        while group.all_present:
            mine = verifier.verdict if verifier else Verdict.OPEN
            hindmost, owed, signal, verdict = group.highest(call, self._owed, self._signals.pending, mine)
            self._announce(Verdict(verdict))
            saves = owed or hindmost == _Call.SAVE or (signal and hindmost == _Call.STEP)
            if saves:
                path = self._save(call)
            if saves or hindmost == _Call.EXIT:
                # The score of the first `save` may still follow it.
                is_early = hindmost == _Call.STEP or (hindmost == _Call.SAVE and not self._was_told_to_save)
                self._was_told_to_save |= hindmost == _Call.SAVE
                self._checkpointer.warn_if_none_competes(only_once_logged=is_early)
            if hindmost == call:
                break
        return path

    def _save(self, call: _Call) -> str | None:
        group, signals = self._engine.group, self._signals
        self._owed = False
        try:
            group.agree(self._engine.wait)
        except Exception:
            self._write(call, background=False)  # The error ends the training, so its work is saved first.
            raise
        path = self._write(call, background=self._options.background)
        while signal := group.highest(signals.pending)[0]:  # One that came meanwhile needs no second save.
            signals.answered = True
            group.agree(self._engine.wait)
            signals.obey(signal, group)
        self._checkpointer.warn_if_not_pruned()
        return path

    def _write(self, call: _Call, *, background: Background) -> str | None:
        (signal,) = self._engine.group.highest(self._signals.pending)
        self._signals.answered = bool(signal)
        options = replace(self._options, background=False if signal else background)
        path = self._checkpointer.save(options, lock=self._entered, ends_a_step=call == _Call.STEP)
        self._mark_saved()
        return path

    def _mark_saved(self) -> None:
        self._saved_at, self._saved_step, self._saved_loads = time.monotonic(), int(self.state.step), self._engine.loads

    def _has_unsaved_steps(self) -> bool:
        loaded_since = self._engine.loads != self._saved_loads
        return bool(self.state.step != (self._engine.loaded_step if loaded_since else self._saved_step))

    def _start_verifying(self) -> None:
        self._verdict = Verdict.OPEN
        verifier = Verifier(self._engine, self._folder.location, self._unlisted) if self._verify else None
        self._checkpointer.verifier = verifier

    def _announce(self, verdict: Verdict) -> None:
        is_news, self._verdict = verdict > self._verdict, verdict
        if is_news and verdict is Verdict.DIFFERENT:
            group, verifier = self._engine.group, self._checkpointer.verifier
            group.agree(partial(warn, describe(group.all_gather(verifier.difference if verifier else None))))

    def _locate_init(self, init: PathOrFile, storage_options: dict[str, Any] | None) -> Location:
        same_store = str(init).partition("://")[0] == str(self._folder.location).partition("://")[0]
        return locate(init, self._storage_options if storage_options is None and same_store else storage_options)


between_steps = Run._between_steps  # noqa: SLF001 - for `loop`, and no part of Run's public face


def _rules(keep_best: str | None, mode: str | None, best_k: int, keep_every: int | None) -> list[Rule]:
    if keep_best is not None and not isinstance(keep_best, str):
        raise TypeError(f'keep_best names a logged metric, as in keep_best="val_loss"; got {keep_best!r}.')
    if mode not in ("min", "max", None):
        raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
    if mode is None and keep_best is not None and plainly_rises(keep_best):
        raise ValueError(
            f'keep_best={keep_best!r} would keep the smallest value. Pass mode="max" to keep the largest, or '
            'mode="min" if the smallest is the best.'
        )
    _require_positive("best_k", best_k, numbers.Integral)
    _require_positive("keep_every", keep_every, numbers.Integral, "to keep no milestones")
    if keep_best is None and best_k != 1:
        raise ValueError(f'best_k={best_k} needs a metric to rank by, as in keep_best="val_loss".')
    rules: list[Rule] = [] if keep_best is None else [Best(keep_best, mode or "min", int(best_k))]
    return rules if keep_every is None else [*rules, Milestones(int(keep_every))]


def _require_positive(name: str, value: Any, cls: type, meaning_of_none: str | None = None) -> None:
    if value is None and meaning_of_none:
        return
    kind = "integer" if cls is numbers.Integral else "number"
    alternative = f", or None {meaning_of_none}" if meaning_of_none else ""
    message = f"{name} must be a positive {kind}{alternative}; got {value!r}."
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if math.isnan(number) or number <= 0 or not isinstance(value, cls):
        raise ValueError(message)
