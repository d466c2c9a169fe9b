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
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

import psutil
import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._compat.loaders import SERVED_COUNT, SERVED_DATASET
from ..._format.tree import children
from . import steps, views
from .journal import HALTED, Journal, Tail, is_part_of
from .steps import Step

_MARGIN = 3  # Steps to go on for, after the last thing that the comparison must cross.
_WITHOUT_EPOCHS = 100  # Steps to compare at the least, of a script that shows no sign of epochs.
_COPY_SECONDS = 120  # How long the other ranks wait for the first one's copy.


@dataclass
class _Pass:
    began: int  # After how many steps.
    drawn: int  # After how many steps its latest batch was drawn.
    length: int | None = None


class Passes:
    """Follows the passes over loaders. One feeds the training if steps fall between its batches."""

    def __init__(self) -> None:
        self._running: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self.latest: Callable[[], Any] = lambda: None  # The iterator that served the latest batch.
        self.position: list[int] | None = None  # Of that batch in its pass, as a `Step` has it.
        self.epoch_began: int | None = None  # When the latest pass that feeds the training did.
        self.has_length = False  # Whether that pass is sure to end.

    def served(self, iterator: Any, count: int) -> None:
        served = SERVED_COUNT(iterator)
        if served == 1 or iterator not in self._running:
            self._running[iterator] = _Pass(count, count)
            with suppress(TypeError, NotImplementedError):
                self._running[iterator].length = len(iterator)
        current, self.latest = self._running[iterator], weakref.ref(iterator)
        self.position = [served] if current.length is None else [served, current.length - served]
        if current.drawn != count:
            current.drawn, self.epoch_began = count, max(current.began, self.epoch_began or 0)
            self.has_length = hasattr(SERVED_DATASET(iterator), "__len__")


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
    def __init__(self, journal: Journal, wait_for_writes: Callable[[], None]) -> None:
        super().__init__(journal, wait_for_writes)
        self._events = Tail(self._plan.events)
        self._thread: threading.Thread | None = None  # The one that trains.
        self._stop: int | None = None
        self._viewed_at: tuple[int, object] | None = None
        self._stepped: tuple[Optimizer, int] | None = None  # The latest optimizer, and a checksum of its gradients.
        self._checkpoints: list[int] = []  # The steps of the first two after the stop.
        self._epoch: object = None  # The script's count of epochs at the stop.
        self._epoch_ended = False
        self._awaited: weakref.WeakSet[Any] = weakref.WeakSet()  # Loaders whose next pass is still to be seen.
        self._last: int | None = None  # The number of the last step to take.
        self._later = 1  # How many steps after the stop the state was last described.
        self._next_asked = max(self._plan.after, _MARGIN)
        self._times_asked = 0

    @property
    def seeks_stop(self) -> bool:  # type: ignore[override]
        return self._stop is None and threading.current_thread() is self._thread

    def wrote(self, path: Path) -> None:
        self._journal.note("checkpoint", step=self.count, path=path.relative_to(self._plan.out).as_posix())
        if not self.seeks_stop or self.count < self._plan.after:
            return
        if self._viewed_at != (place := (self.count, views.users_line())):
            self._viewed_at = place
            is_pending = self._has_pending_gradients()
            self._view("saved", pending=is_pending)
            if is_pending:  # A resumed run will see only the rest of this step's batches.
                self._batch, self.wants_calls = None, True

    def _has_pending_gradients(self) -> bool:
        if self._stepped is None:
            return False
        gradients = steps.gradients_of(self._stepped[0])
        return steps.checksum(gradients) != self._stepped[1] and any(bool(g.to_dense().any()) for g in gradients)

    def asks_for_checkpoint(self) -> bool:
        if self.count < self._next_asked or self._times_asked == 3:
            return False
        self._next_asked, self._times_asked = self.count + _MARGIN, self._times_asked + 1
        return True

    def began_persistent_pass(self, loader: Any) -> None:
        is_awaited = loader in self._awaited or (self._viewed_at is not None and self._viewed_at[0] == self.count)
        if is_awaited and loader in self._persistent:
            self._journal.note("reused", step=self.count, loader=views.name_of(loader), rank=self._rank)
        self._awaited.discard(loader)
        super().began_persistent_pass(loader)

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        if self._thread is None:
            self._thread = threading.current_thread()
            self._view("start", optimizer)
        if self._stop is None:
            self._wait_for_writes()
        written = [event for event in self._events if event["kind"] == "checkpoint"]
        if self._stop is not None:
            self._go_on(optimizer, self._stop, {event["step"] for event in written})
        elif (stop := self._stop_among(written)) is not None:
            self._take_stop(optimizer, stop)
        if self._stop is not None:
            self._sample = steps.sample(optimizer)[0]
            self._is_last_step = self._last is not None and self.count + 1 >= self._last

    def after_step(self, optimizer: Optimizer) -> Step:
        if self._stop is None and self.count + 1 >= self._plan.after:
            self._stepped = optimizer, steps.checksum(steps.gradients_of(optimizer))
        return super().after_step(optimizer)

    def _stop_among(self, written: list[dict[str, Any]]) -> int | None:
        for event in reversed(written):
            is_needed = not self._plan.needs or any(is_part_of(event["path"], glob) for glob in self._plan.needs)
            if event["step"] >= self._plan.after and is_needed and os.path.lexists(self._plan.out / event["path"]):
                return int(event["step"])
        return None

    def _take_stop(self, optimizer: Optimizer, stop: int) -> None:
        self._stop, self._epoch = stop, views.epoch_count()
        self._awaited |= self._persistent
        self._last = None if self._plan.steps is None else stop + self._plan.steps
        if self._rank == 0:
            copy = self._plan.kept.with_suffix(".part")
            copy_folder(self._plan.out, copy)
            copy.rename(self._plan.kept)
            self._journal.note("stop", step=stop)
        deadline = time.monotonic() + _COPY_SECONDS
        while not self._plan.kept.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        self._view("next", optimizer)

    def _go_on(self, optimizer: Optimizer, stop: int, checkpoints: set[int]) -> None:
        self._checkpoints = sorted({*self._checkpoints, *(step for step in checkpoints if step > stop)})[:2]
        if self._last is None and self._has_crossed_all(stop):
            self._last = self.count + _MARGIN
        is_last = self._last is not None and self.count + 1 >= self._last
        # The run may end at any step. So its state is also described now and then, at doubling distances.
        is_due = self.count - stop >= 2 * self._later and (bool(checkpoints) or self._later == 1)
        if self._rank == 0 and (is_last or is_due):
            self._later = self.count - stop
            self._view("later", optimizer)

    def _has_crossed_all(self, stop: int) -> bool:
        began = self.passes.epoch_began
        counts_epochs = self._epoch is not None and not self._epoch_ended
        if (began is not None and began > stop) or (counts_epochs and views.epoch_count() != self._epoch):
            self._epoch_ended = True
        # A script that saves only its best may never save again, and one loader may have been for a single pass.
        is_overdue = self.count - stop >= max(_WITHOUT_EPOCHS, 3 * stop)
        if (self._awaited or not self._checkpoints) and not is_overdue:
            return False
        has_epochs = self._epoch is not None or self.passes.has_length
        is_long_enough = is_overdue or (len(self._checkpoints) == 2 and self.count - stop >= _WITHOUT_EPOCHS)
        return self._epoch_ended or (not has_epochs and is_long_enough)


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
        if self._is_resuming:
            self._is_resuming = False
            saved = views.read(replace(self._plan, name=self._plan.reference).view_of(0, "saved"))
            self._view("resumed", also=saved.facts["live"] if saved else ())
        super().called(arguments)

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


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return 0


def _tensors(value: object, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if not value.requires_grad:  # What the model has computed is no batch.
            yield value
    elif depth and isinstance(value, (tuple, list, dict)):
        for _, item in itertools.islice(children(value) or (), 16):
            yield from _tensors(item, depth - 1)
