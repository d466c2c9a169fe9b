"""What a process of the script records, and when it has gone far enough.

The first start is also the unbroken run: at the stop its folder is copied, and it trains on. So a script needs no seed.
Every rank follows the same rules, and the first rank makes the copy and says when the run is done.
"""

from __future__ import annotations

import itertools
import json
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import psutil
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._format.tree import children
from . import steps, views
from .journal import HALTED, Event, Journal, Tail, is_part_of
from .steps import Step
from .window import MARGIN, Passes, Window

_MOST_ASKED = 6  # How often a run that saves by the clock is made to save.
_COPY_SECONDS = 120  # How long the other ranks wait for the first one's copy.


class Recorder:
    seeks_stop = False

    def __init__(self, journal: Journal, wait_for_writes: Callable[[], None]) -> None:
        self._journal, self._plan, self._wait_for_writes = journal, journal.plan, wait_for_writes
        self.count = self._plan.stop or 0  # Of the steps that the run has taken.
        self.passes = Passes()
        self._restored: dict[str, object] = {}  # By a global generator's name and state, the line that set it so.
        self.wants_calls = True
        self._rank = 0
        self._file: TextIO | None = None
        self._batch: int | None = None
        self._sample: list[float] | None = None  # From before the step, if it is to be recorded in full.
        self._persistent: weakref.WeakSet[Any] = weakref.WeakSet()  # The loaders that have started their workers.
        self._is_last_step = False
        self._driver_seen = time.monotonic()

    def wrote(self, path: Path) -> None:
        """A checkpoint in the scratch folder is about to be written."""

    def read(self, path: Path) -> None:
        """A file in the scratch folder is about to be read."""

    def set_generators(self) -> None:
        """The script has set the state of one of the global ones."""

    def asks_for_checkpoint(self) -> bool:
        return False

    def called(self, arguments: tuple[Any, ...]) -> None:
        """A module is. The first tensors that one gets for training stand for the step's batch."""
        if torch.is_grad_enabled() and (tensors := list(_tensors(arguments))):
            self._batch, self.wants_calls = steps.batch_checksum(tensors), False

    def began_persistent_pass(self, loader: Any) -> None:
        self._persistent.add(loader)

    def before_step(self, optimizer: Optimizer) -> None:
        if self._file is None:
            self._file = self._open_steps()
        if time.monotonic() - self._driver_seen > 1:
            self._leave_if_orphaned()

    def after_step(self, optimizer: Optimizer) -> Step:
        self.count += 1
        step = Step(self.count, self._batch, self.passes.position)
        if self._sample is not None:
            step = steps.measure(step, optimizer, self._sample)
        print(json.dumps(step), file=self._file, flush=True)
        self._batch, self.wants_calls = None, True
        if self._is_last_step and self._rank == 0:
            self._journal.note("done")
            while True:  # Until the kill. An exit would make a launcher start it again, or orphan its children.
                time.sleep(0.5)
                self._leave_if_orphaned()
        return step

    def _open_steps(self) -> TextIO:
        """Processes that train without being ranks are numbered as they come."""
        for self._rank in itertools.count(_rank()):
            try:
                return self._plan.steps_of(self._rank).open("x")
            except FileExistsError:
                continue
        raise AssertionError

    def _leave_if_orphaned(self) -> None:
        self._driver_seen = time.monotonic()
        if not psutil.pid_exists(self._plan.driver):
            os._exit(HALTED)

    def _view(self, moment: str, optimizer: Optimizer | None = None, also: Collection[str] = (), **facts: Any) -> None:
        if optimizer is not None:
            facts |= {"weights": steps.checksum(steps.parameters_of(optimizer)), "restored": self._restored}
        rank = self._rank if self._file else _rank()
        try:
            view = views.take(self.count, optimizer, self.passes.latest(), facts, also)
        except Exception as error:  # A fault of ours must not pass for the script's.
            self._journal.note("blind", error=f"{type(error).__name__}: {error}")
        else:
            views.write(view, self._plan.view_of(rank, moment))


class FirstRecorder(Recorder):
    """A checkpoint within the first epoch hides faults, since little has changed by then and a seeded script repeats
    that epoch's order. So unless the user has chosen, such a stop moves to the like checkpoint of the next epoch.
    """

    def __init__(self, journal: Journal, wait_for_writes: Callable[[], None]) -> None:
        super().__init__(journal, wait_for_writes)
        self._events = Tail(self._plan.events)
        self._early: list[Event] = []
        self._thread: threading.Thread | None = None  # The one that trains.
        self._window: Window | None = None
        self._viewed_at: tuple[int, object] | None = (
            None  # The step and the line of the latest save that was described.
        )
        self._first_epoch: int | None = None  # The script's count of epochs at its first step.
        self._saved_epoch: int | None = None  # And at that save.
        self._stepped: tuple[Optimizer, int] | None = None  # The latest optimizer, and a checksum of its gradients.
        self._later = 1  # How many steps after the stop the state was last described.
        self._asked: list[int] = []  # At which steps a run was made to save.

    @property
    def seeks_stop(self) -> bool:  # type: ignore[override]
        return (self._window is None or self._window.may_move) and threading.current_thread() is self._thread

    def wrote(self, path: Path) -> None:
        self._journal.note("checkpoint", step=self.count, path=path.relative_to(self._plan.out).as_posix())
        if not self.seeks_stop or self.count < self._plan.after:
            return
        if self._viewed_at != (place := (self.count, views.users_line())):
            self._viewed_at, self._saved_epoch = place, views.epoch_count()
            is_pending = self._has_pending_gradients()
            self._view("saving", pending=is_pending)
            if is_pending:  # A resumed run will see only the rest of this step's batches.
                self._batch, self.wants_calls = None, True

    def _has_pending_gradients(self) -> bool:
        if self._stepped is None:
            return False
        gradients = steps.gradients_of(self._stepped[0])
        return steps.checksum(gradients) != self._stepped[1] and any(bool(g.to_dense().any()) for g in gradients)

    def asks_for_checkpoint(self) -> bool:
        """Every few steps while a stop is sought, and once after each."""
        is_needed = self._window is None or self._window.may_move or self._asked[-1:] <= [self._window.stop]
        is_due = self.count >= max(self._plan.after, MARGIN + max(self._asked, default=0))
        if is_asked := is_needed and is_due and len(self._asked) < _MOST_ASKED:
            self._asked.append(self.count)
        return is_asked

    def began_persistent_pass(self, loader: Any) -> None:
        awaited = self._window.awaited if self._window else set[Any]()
        follows_a_save = self._viewed_at is not None and self._viewed_at[0] == self.count
        if loader in self._persistent and (loader in awaited or follows_a_save):
            self._journal.note("reused", step=self.count, loader=views.name_of(loader), rank=self._rank)
        awaited.discard(loader)
        super().began_persistent_pass(loader)

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        if self._thread is None:
            self._thread, self._first_epoch = threading.current_thread(), views.epoch_count()
            self._view("start", optimizer)
        if self.seeks_stop:
            self._wait_for_writes()
        written = self._new_checkpoints()
        stop = self._stop_among(written) if self.seeks_stop else None
        is_wanted = stop is not None and (self._window is None or (stop == self.count and self._is_in_mid_epoch()))
        stop = (self._first_ranks_stop(stop) if self._rank else stop) if stop is not None and is_wanted else None
        if stop is not None:
            self._take_stop(optimizer, stop)
        elif self._window is not None:
            self._go_on(optimizer, self._window, {event["step"] for event in written})
        if self._window is not None:
            self._sample = steps.sample(optimizer)[0]
            self._is_last_step = self._window.last is not None and self.count + 1 >= self._window.last

    def after_step(self, optimizer: Optimizer) -> Step:
        if self.seeks_stop and self.count + 1 >= self._plan.after:
            self._stepped = optimizer, steps.checksum(steps.gradients_of(optimizer))
        return super().after_step(optimizer)

    def _new_checkpoints(self) -> list[Event]:
        """A faster rank may already have saved after the step that this one is about to take."""
        heard = [*self._early, *(event for event in self._events if event["kind"] == "checkpoint")]
        self._early = [event for event in heard if event["step"] > self.count]
        return [event for event in heard if event["step"] <= self.count]

    def _stop_among(self, written: list[Event]) -> int | None:
        for event in reversed(written):
            is_needed = not self._plan.needs or any(is_part_of(event["path"], glob) for glob in self._plan.needs)
            # The first rank may have made its copy, gone on, and deleted the file.
            is_there = os.path.lexists(self._plan.out / event["path"]) or self._plan.kept(event["step"]).exists()
            if event["step"] >= self._plan.after and is_needed and is_there:
                return int(event["step"])
        return None

    def _is_in_mid_epoch(self) -> bool:
        if self.passes.has_length:
            return self.passes.began < self.count
        # Only the ranks that write know the epoch of a save, and all must come to the same answer.
        return self._saved_epoch is not None and self._saved_epoch == views.epoch_count() and not _has_ranks()

    def _first_ranks_stop(self, expected: int) -> int | None:
        """Once it has its copy, or has gone on without. Ranks that share no gradients hear of a save at other steps."""
        deadline, taken = time.monotonic() + _COPY_SECONDS, Tail(self._plan.steps_of(0))
        while not self._plan.kept(expected).exists() and time.monotonic() < deadline:
            if any(fields[0] > self.count for fields in taken):
                stops = [event["step"] for event in Tail(self._plan.events) if event["kind"] == "stop"]
                return stops[-1] if stops and (self._window is None or self._window.stop != stops[-1]) else None
            time.sleep(0.01)
        return expected

    def _take_stop(self, optimizer: Optimizer, stop: int) -> None:
        is_first_epoch = not self.passes.epoch_began and views.epoch_count() == self._first_epoch
        may_move = self._plan.may_move and self._window is None and is_first_epoch and self._is_in_mid_epoch()
        self._window, self._later = Window(stop, self._plan.steps, self.passes, self._persistent, may_move=may_move), 1
        kept = self._plan.kept(stop)
        if self._rank == 0:
            copy_folder(self._plan.out, kept.with_suffix(".part"))
            kept.with_suffix(".part").rename(kept)
        if (saving := self._plan.view_of(self._rank, "saving")).exists():
            saving.replace(self._plan.view_of(self._rank, "saved"))
        self._view("next", optimizer)
        if self._rank == 0:
            self._journal.note("stop", step=stop)

    def _go_on(self, optimizer: Optimizer, window: Window, checkpoints: set[int]) -> None:
        window.advance(self.count, checkpoints)
        is_last = window.last is not None and self.count + 1 >= window.last
        # The run may end at any step. So its state is also described now and then, at doubling distances.
        is_due = self.count - window.stop >= 2 * self._later and (bool(checkpoints) or self._later == 1)
        if self._rank == 0 and (is_last or is_due):
            self._later = self.count - window.stop
            self._view("later", optimizer)


class ResumedRecorder(Recorder):
    def __init__(self, journal: Journal, wait_for_writes: Callable[[], None]) -> None:
        super().__init__(journal, wait_for_writes)
        self._first = self.count
        self._last = self.count + (self._plan.steps or 1)
        self._expected: Iterator[Step] = iter(())
        self._read: set[Path] = set()
        self._is_resuming = False  # Whether it has read a file, and called no module since.

    def read(self, path: Path) -> None:
        if self.count == self._first and path not in self._read and path.is_file():
            self._read.add(path)
            self._is_resuming = self.wants_calls = True
            self._journal.note("read", path=path.relative_to(self._plan.out).as_posix())

    def set_generators(self) -> None:
        if self.count == self._first:
            for name, state in zip(steps.GENERATORS, steps.generator_checksums(), strict=True):
                self._restored.setdefault(f"{name} {state}", views.users_line())

    def called(self, arguments: tuple[Any, ...]) -> None:
        self.computes()
        super().called(arguments)

    def computes(self) -> None:
        """The model is about to be used, so the script has loaded what it is going to."""
        if self._is_resuming:
            self._is_resuming = False
            saved = views.read(replace(self._plan, name=self._plan.reference).view_of(0, "saved"))
            self._view("resumed", also=saved.facts["live"] if saved else ())

    @property
    def calls_no_module(self) -> bool:
        """Whether the unbroken run computed its steps from bare tensors."""
        return all(step.batch is None for step in steps.read_steps(self._plan.steps_of(0, self._plan.reference)))

    def began_persistent_pass(self, loader: Any) -> None:
        if loader not in self._persistent:
            self._journal.note("workers", step=self.count, loader=views.name_of(loader), rank=self._rank)
        super().began_persistent_pass(loader)

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        if self.count == self._first:
            self._expected = steps.read_steps(self._plan.steps_of(self._rank, self._plan.reference), self._first)
            self._view("next", optimizer)
        elif self.count == self._plan.later and self._rank == 0:
            self._view("later", optimizer)
        self._sample = steps.sample(optimizer)[0]
        self._is_last_step = self.count + 1 >= self._last

    def after_step(self, optimizer: Optimizer) -> Step:
        step, expected = super().after_step(optimizer), next(self._expected, None)
        if expected is not None and expected.weights != step.weights:
            self._last = min(self._last, self.count + 1)  # One more, for the other ranks to record this one.
        return step


def copy_folder(source: Path, target: Path) -> None:
    def copy(old: str, new: str) -> None:
        if os.path.isfile(old):  # Not a socket, and not a file that a thread has just deleted.
            shutil.copy2(old, new)

    shutil.copytree(source, target, symlinks=True, copy_function=copy)


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _rank() -> int:
    return torch.distributed.get_rank() if _has_ranks() else 0


def _tensors(value: object, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if not value.requires_grad:  # What the model has computed is no batch.
            yield value
    elif depth and isinstance(value, (tuple, list, dict)):
        for _, item in itertools.islice(children(value) or (), 16):
            yield from _tensors(item, depth - 1)
