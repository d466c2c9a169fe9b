"""Reading one worker's share of a stream, from its start or from where an earlier run stopped."""

from __future__ import annotations

import pickle
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from .._format.tree import detached_copy
from .._generators import get_state
from .digest import digest
from .hub import has_shuffle_buffer
from .memory import is_plain
from .randomness import Draws, global_states, mix, set_global_states
from .stream_memory import StreamMemory, has_state, iterate_from, own_states
from .workers import Maker, is_persistent, items_of

_EVIDENCE = 4  # Samples that a bookmark has to give again. Fewer could come out of a lost shuffle buffer by chance.
_BOOKMARK_BYTES = 1 << 16  # For each batch. A larger state is taken less often.


class Progress(NamedTuple):
    """How far a worker has read in an epoch."""

    skipped: int = 0  # Samples that were passed over before the first batch, at a resume with a change.
    batches: int = 0
    samples: int = 0
    digest: int = 0  # Of those batches.


class Open(NamedTuple):
    """The task that begins a worker's epoch. It is answered with whether the stream served the same data again."""

    epoch: int
    memory: dict[str, Any] | None  # What a persistent worker had when the epoch began, if it had run before.
    target: Progress
    bookmark: bytes | None


class Reading(NamedTuple):
    """Comes with each batch, and once more when the worker's share has ended."""

    worker: int
    progress: Progress
    ended: bool
    bookmark: bytes | None  # If there is a newer one.
    memory: dict[str, Any] | None  # A persistent worker's, with its first batch and at the end.


class StreamReader(Maker):
    """Takes an `Open`, then the number of its worker for each batch, or None to let its turn pass."""

    def __init__(self, dataloader: DataLoader[Any], memory: StreamMemory, seed: int, *, sets_epoch: bool) -> None:
        super().__init__(dataloader)
        self._memory, self._seed, self._sets_epoch = memory, seed, sets_epoch
        self._batch_size, self._drop_last = dataloader.batch_size, dataloader.drop_last
        self._persistent = is_persistent(dataloader)
        self._worker: int | None = None
        self._first_memory: dict[str, Any] | None = None
        self._draws: Draws | None = None  # In the training process, which has to keep its own numbers.

    def start_worker(self, worker_id: int) -> None:
        super().start_worker(worker_id)
        self._worker = worker_id

    def __getitem__(self, task: Open | int | None) -> Any:
        if task is None:
            return None
        if isinstance(task, Open) and self._worker is None:
            self._draws = Draws(mix(self._seed, task.epoch, "stream"))
        drawing: AbstractContextManager[None] = nullcontext() if self._draws is None else self._draws.active()
        with drawing:
            return self._open(task) if isinstance(task, Open) else self._serve(task)

    def _open(self, task: Open) -> bool:
        if self._persistent:
            self._first_memory = self._first_memory or self._remember()
            self._recall(task.memory or self._first_memory)
            if self._sets_epoch:
                set_epoch(self.dataset, self._seed, task.epoch)
        if task.bookmark is not None:
            start = self._remember()
            self._begin(pickle.loads(task.bookmark))
            if self._catch_up(task.target):
                return True
            self._recall(start)
        self._begin(None)
        return self._catch_up(task.target)

    def _begin(self, bookmark: dict[str, Any] | None) -> None:
        self._memory.begin_epoch()
        self._iterator = iter(self.dataset) if bookmark is None else iterate_from(self.dataset, bookmark["states"])
        self._samples = items_of(self._iterator)
        self._is_first_read = True
        self._progress, self._ended, self._reported_end = Progress(), False, False
        if bookmark is not None:
            set_global_states(bookmark["rng"])
            self._progress = Progress(**bookmark["progress"])
        self._marks = (has_state(self.dataset) or has_state(self._iterator)) and not has_shuffle_buffer(self.dataset)
        self._own_generators: list[Any] | None = None
        self._bookmark: bytes | None = None  # The newest that enough samples have followed, until it is sent.
        self._unproven: tuple[int, bytes] | None = None  # One that still waits for them, and the samples before it.
        self._interval = 1

    def _catch_up(self, target: Progress) -> bool:
        deque(islice(self._samples, target.skipped - self._progress.skipped), maxlen=0)
        self._progress = self._progress._replace(skipped=target.skipped)
        while self._progress.batches < target.batches and not self._ended:
            self._read()
        return self._progress == target

    def _serve(self, worker: int) -> tuple[Reading, Any] | None:
        assert worker == (self._worker or 0), "torch no longer hands tasks to its workers in turn"
        if self._reported_end:
            return None
        batch = self._read()
        bookmark, self._bookmark, self._reported_end = self._bookmark, None, self._ended
        reports = self._persistent and (self._ended or self._progress.batches == 1)
        return Reading(worker, self._progress, self._ended, bookmark, self._remember() if reports else None), batch

    def _read(self) -> Any:
        """The next batch, cut as a DataLoader cuts it. None at the end."""
        before, size = self._progress, self._batch_size or 1
        if self._marks and before.batches and self._unproven is None and before.batches % self._interval == 0:
            self._mark()
        samples = [] if self._ended else list(islice(self._samples, size))
        if self._is_first_read:
            self._is_first_read = False
            self._memory.note_set_up()
        if len(samples) < size:
            self._iterator = self._samples = iter(
                ()
            )  # Some streams start over when they are asked again after their end.
        self._ended = not samples or (self._drop_last and len(samples) < size)
        if self._ended:
            return None
        batch = self.collate(samples if self._batch_size else samples[0])
        # A bookmark that gives the same batch with the generators in another state would go astray later.
        evidence = [batch, self._generator_states()] if self._marks else batch
        self._progress = Progress(
            before.skipped, before.batches + 1, before.samples + len(samples), digest(evidence, before.digest)
        )
        if self._unproven is not None and self._progress.samples - self._unproven[0] >= _EVIDENCE:
            self._bookmark, self._unproven = self._unproven[1], None
        return batch

    def _mark(self) -> None:
        states = own_states(self.dataset, self._iterator)
        if is_plain(states) and any(state is not None for state in states):
            bookmark = {"states": detached_copy(states), "rng": global_states(), "progress": self._progress._asdict()}
            # As bytes, since a queue between processes opens a file for each tensor.
            packed = pickle.dumps(bookmark)
            self._unproven, self._interval = (self._progress.samples, packed), 1 + len(packed) // _BOOKMARK_BYTES

    def _generator_states(self) -> list[Any]:
        if self._own_generators is None:  # After the first batch, since a stream may make one as it starts.
            self._own_generators = [generator for _, generator in sorted(self._memory.generators().items())]
        return [*global_states(), *map(get_state, self._own_generators)]

    def _remember(self) -> dict[str, Any]:
        return self._memory.capture() | {"rng": global_states()}

    def _recall(self, memory: dict[str, Any]) -> None:
        self._memory.restore(memory)
        set_global_states(memory["rng"])


def set_epoch(dataset: Any, seed: int, epoch: int) -> None:
    if callable(getattr(dataset, "set_epoch", None)):
        with Draws(mix(seed, epoch, "dataset")).active():
            dataset.set_epoch(epoch)
