"""`Run`: when to save, what to resume from, and when to stop."""

from __future__ import annotations

import math
import numbers
import time
from dataclasses import replace
from functools import partial
from os import PathLike
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from .._distributed.group import world
from .._errors import CheckpointError, CorruptError, warn
from .._opening import open_snapshot
from .._plan.options import LoadOptions, Options
from .._report import Change, LoadReport
from .._save.saver import SaveOptions
from .._state import ResumableState, engine_of
from .._storage import LocalPath, Location, PathOrFile, locate
from .folder import Folder
from .notes import Applied, logged_metrics, weights_are_finite
from .retention import Checkpoint, Retention
from .signals import Signals

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ResumeOptions(LoadOptions, total=False):
    storage_options: dict[str, Any] | None  # For `init`.


class Run:
    """A folder of checkpoints of one state. Use it in a `with` block, which catches SIGTERM and SIGUSR1.

    Args:
        directory: A local folder or an fsspec URL.
        state: What to save and restore.
        keep_last: How many of the newest checkpoints to keep; None keeps all.
        keep_best: A metric given to `state.log`. The checkpoint with its best value is kept too.
        mode: Whether the best value is the smallest or the largest.
        every_steps: `step` saves when `state.step` is a multiple of this.
        every_seconds: `step` saves when this long has passed since the last save.
        background: Whether training goes on while a checkpoint is written.
        grads: Whether to store gradients, for saves inside an accumulation window.
        storage_options: For the fsspec filesystem of `directory`.
    """

    def __init__(
        self,
        directory: str | PathLike[str],
        state: ResumableState,
        *,
        keep_last: int | None = 3,
        keep_best: str | None = None,
        mode: Literal["min", "max"] = "min",
        every_steps: int | None = None,
        every_seconds: float | None = None,
        background: bool = True,
        grads: bool = False,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(state, ResumableState):
            raise TypeError(f"Run takes a folder and then a ResumableState, not a {type(state).__name__}.")
        _require_positive("keep_last", keep_last, numbers.Integral, "to keep every checkpoint")
        _require_positive("every_steps", every_steps, numbers.Integral, "not to save by steps")
        _require_positive("every_seconds", every_seconds, numbers.Real, "not to save by time")
        if keep_best is not None and not isinstance(keep_best, str):
            raise TypeError(f'keep_best names a logged metric, as in keep_best="val_loss"; got {keep_best!r}.')
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
        self.state, self._engine = state, engine_of(state)
        self._retention = Retention(keep_last, keep_best, mode)
        self._every_steps, self._every_seconds = every_steps, every_seconds
        self._background, self._grads, self._storage_options = background, grads, storage_options
        self._signals = Signals()
        self._entered = self._warned_of_best = False
        self._saved_at = time.monotonic()
        self._stale_loads = 0  # Loads before a resume say nothing about this folder, should the resume fail.
        location = locate(directory, storage_options)
        self._folder = self._engine.group.agree(lambda: Folder(location))
        found, notes = self._engine.group.on_first_rank(self._survey)
        self._applied = Applied.of(notes[found[-1].name] if found else {})

    def __enter__(self) -> Run:
        if self._entered:
            raise RuntimeError("This Run is already open. Enter its `with` block once.")
        self._entered = True
        self._signals.catch()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._engine.wait()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._entered = False
            self._folder.unlock()
            self._signals.release(error)

    @property
    def checkpoints(self) -> list[str]:
        """Paths that `state.load` takes, oldest first, without those known to be damaged. Waits for the write."""
        return [self._path(checkpoint) for checkpoint in self._sound()]

    @property
    def latest(self) -> str | None:
        """The checkpoint written last, or None."""
        return next(reversed(self.checkpoints), None)

    @property
    def best(self) -> str | None:
        """The checkpoint with the best value of `keep_best`, or None if none has competed."""
        best = self._retention.best(self._sound())
        return None if best is None else self._path(best)

    def resume(self, *, init: PathOrFile | None = None, **options: Unpack[ResumeOptions]) -> LoadReport:
        """Load the newest sound checkpoint, with the options of `state.load`.

        In a new folder, take the weights alone from `init` if it is given; the report's `found` is False either way.
        A `rename` or `skip` that this run has already been through is not repeated.
        """
        if not options.get("dry_run"):
            self._stale_loads = self._engine.loads
        init_options = options.get("storage_options")
        asked = Options.parse(**{key: value for key, value in options.items() if key != "storage_options"})
        self._engine.group.agree(self._engine.wait)
        found, notes = self._engine.group.on_first_rank(self._survey)
        applied = Applied()
        if found:
            report, applied = self._load_newest(found, notes, replace(asked, missing_ok=False))
        elif init is not None:
            same_store = str(init).partition("://")[0] == str(self._folder.location).partition("://")[0]
            location = locate(init, self._storage_options if init_options is None and same_store else init_options)
            loaded = self._engine.load(location, replace(asked, weights_only=True))
            start = [Change("init", "weights", "", f"taken from {location}")] * loaded.found
            report = LoadReport(found=False, exact=False, changes=[*start, *loaded.changes])
        else:
            report = LoadReport(found=False, exact=False)
        if not asked.dry_run:
            self._applied = applied.including(asked)
        self._saved_at = time.monotonic()
        return report

    def step(self) -> None:
        """Add 1 to `state.step`, and save if it is time. After a signal: save, wait and raise `SystemExit`."""
        self.state.step += 1
        due = (self._every_steps is not None and self.state.step % self._every_steps == 0) or (
            self._every_seconds is not None and time.monotonic() - self._saved_at >= self._every_seconds
        )
        votes = self._engine.group.all_gather((bool(due), self._signals.pending))
        if any(due or signal for due, signal in votes):
            self.save()

    def save(self) -> None:
        """Save now. After a signal: save, wait and raise `SystemExit`."""
        group = self._engine.group
        failure = None
        try:
            group.agree(self._engine.wait)
        except Exception as error:
            failure = error
        signal = self._agreed_signal()
        if failure is None or signal:  # The last chance to save is taken even after a failed write.
            self._signals.answered = bool(signal)
            if self._writes():
                self._write(background=self._background and not signal)
            self._engine.metrics.latest.clear()
            self._saved_at = time.monotonic()
        if failure is not None:
            raise failure
        if signal := signal or self._agreed_signal():  # One that came meanwhile needs no second save.
            self._signals.answered = True
            group.agree(self._engine.wait)
            self._signals.obeyed = True
            raise SystemExit(128 + signal)

    def _agreed_signal(self) -> int:
        return next(filter(None, self._engine.group.all_gather(self._signals.pending)), 0)

    def _writes(self) -> bool:
        return self._engine.group.process_group is not None or world()[0] == 0

    def _survey(self) -> tuple[list[Checkpoint], dict[str, dict[str, Any]]]:
        found = self._folder.adopt()
        return found, {checkpoint.name: self._folder.notes(checkpoint.name) for checkpoint in found}

    def _sound(self) -> list[Checkpoint]:
        self._engine.wait()
        return [checkpoint for checkpoint in self._folder.scan() if not checkpoint.damaged]

    def _path(self, checkpoint: Checkpoint) -> str:
        location = self._folder.location.child(checkpoint.name)
        return location.path if isinstance(location, LocalPath) else str(location)

    def _load_newest(
        self, found: list[Checkpoint], notes: dict[str, dict[str, Any]], asked: Options
    ) -> tuple[LoadReport, Applied]:
        faults: dict[str, str] = {}
        for checkpoint in reversed(found):
            location = self._folder.location.child(checkpoint.name)
            applied = Applied.of(notes[checkpoint.name])
            try:
                if faults:  # The warning comes before anything changes, and only if there is something to resume.
                    self._engine.group.on_first_rank(partial(_verify, location))
                    text = f"Resuming from {location}, since what is newer is damaged:\n" + "\n".join(faults.values())
                    self._engine.group.agree(partial(warn, text))
                return self._engine.load(location, applied.remainder(asked)), applied
            except CorruptError as error:
                faults[checkpoint.name] = f"  {error}"
                self._folder.mark_damaged(checkpoint.name)
        raise CorruptError(
            f"Every checkpoint in {self._folder.location} is damaged. Restore one from a copy, or start over in a new "
            "folder.\n" + "\n".join(faults.values())
        )

    def _write(self, *, background: bool) -> None:
        state, folder, retention = self.state, self._folder, self._retention

        def claim() -> tuple[str, list[Checkpoint]]:
            if folder.inherited and self._engine.loads == self._stale_loads:
                raise CheckpointError(
                    f"{folder.location} already holds checkpoints and none has been loaded, so saving would bury them "
                    "under a run that started from nothing. Call run.resume() first, or use a new folder."
                )
            if self._entered:
                folder.lock()
            return folder.claim(int(state.step))

        name, present = self._engine.group.on_first_rank(claim)
        shares = self._engine.group.all_gather(
            self._engine.group.agree(lambda: (weights_are_finite(self._engine), logged_metrics(self._engine)))
        )
        notes = {
            "metrics": {key: value for _, metrics in reversed(shares) for key, value in metrics.items()},
            "finite": all(finite for finite, _ in shares),
            "damaged": [checkpoint.name for checkpoint in present if checkpoint.damaged],
            **self._applied.as_notes(),
        }
        self._engine.save(
            folder.location.child(name),
            SaveOptions(background, grads=self._grads),
            notes=notes,
            committed=lambda: folder.committed(name, notes, retention),
        )
        self._warn_if_none_competes([*present, Checkpoint(2**63, name, notes["metrics"], notes["finite"])])

    def _warn_if_none_competes(self, checkpoints: list[Checkpoint]) -> None:
        retention, metric = self._retention, self._retention.keep_best
        if metric and not self._warned_of_best and not retention.best(checkpoints) and retention.surplus(checkpoints):
            self._warned_of_best = True
            text = (
                f"Checkpoints are being pruned, but none has competed for keep_best={metric!r}. Call "
                f"state.log({metric}=...) with a finite value and then run.save(), with no run.step() between them."
            )
            self._engine.group.agree(partial(warn, text))


def _verify(location: Location) -> None:
    with open_snapshot(location) as snapshot:
        snapshot.verify()


def _require_positive(name: str, value: Any, cls: type, otherwise: str) -> None:
    if value is None:
        return
    kind = "integer" if cls is numbers.Integral else "number"
    message = f"{name} must be a positive {kind}, or None {otherwise}; got {value!r}."
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    if math.isnan(number) or number <= 0 or not isinstance(value, cls):
        raise ValueError(message)
