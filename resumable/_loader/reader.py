"""Reading one worker's share of a stream, from its start or from where an earlier run stopped."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from .._compat.loaders import HUB_CHAIN, HUB_POSITION, is_hub_stream
from .._format.tree import detached_copy, identical
from .._generators import get_state, global_states, set_global_states
from .._graph import Terms
from . import hub, released
from .digest import digest
from .named_globals import named_generators
from .randomness import Draws, mix
from .scope import DataScope, has_state, held_generators, is_plain, is_shared
from .shuffle_buffer import StaleMarkError
from .source import Owner
from .tracked import StateFit, Tracked
from .workers import TaskRunner, is_persistent, items_of

_EVIDENCE = 4  # Samples that a bookmark has to give again. Fewer could come out of a lost shuffle buffer by chance.
_BOOKMARK_BYTES = 1 << 16  # For each batch. A larger state is taken less often.


class ShareProgress(NamedTuple):
    """How far a worker has read in an epoch."""

    skipped: int = 0  # Samples that were passed over before the first batch, at a resume with a change.
    batches: int = 0
    samples: int = 0
    digest: int = 0  # Of those batches.


class Open(NamedTuple):
    """The task that begins a worker's epoch. It is answered with whether the stream served the same data again."""

    epoch: int
    first_version: int  # Of the loader's state when the epoch began, which decides how its batches are hashed.
    memory: dict[str, Any] | None  # What a persistent worker had when the epoch began, if it had run before.
    target: ShareProgress
    bookmark: bytes | None


class Reading(NamedTuple):
    """Comes with each batch, and once more when the worker's share has ended."""

    worker: int
    progress: ShareProgress
    ended: bool
    bookmark: bytes | None  # If there is a newer one.
    memory: dict[str, Any] | None  # A persistent worker's, with its first batch and at the end.


class TrackedStream(Tracked):
    """With the stream's own state, and the epoch of each `datasets` stream in it.

    Args:
        more: Other roots.
        released_dataset: The stream with its wrappers, if it has any.
        in_worker: Whether to leave alone the memory that the training process shares.
    """

    def __init__(
        self,
        dataset: Any,
        collate_fn: Any,
        owner: Owner,
        more: Mapping[str, Any] | None = None,
        *,
        released_dataset: Any = None,
        in_worker: bool = False,
    ) -> None:
        self._dataset, self._in_worker, self.hub_streams = dataset, in_worker, hub.streams_in(dataset)
        roots = {"dataset": dataset, "collate_fn": collate_fn, "map": hub.functions_of(self.hub_streams.values())}
        old_roots = roots | {"dataset": dataset if released_dataset is None else released_dataset}
        scope = DataScope(also=is_shared) if in_worker else DataScope()
        roots |= more or {}
        super().__init__((roots | named_generators(roots)).copy, scope, owner, released_roots=old_roots.copy)
        self.has_run = False  # Until then, the stream's `state_dict` has nothing to add, and may not work.

    def _state(self, changes: Any) -> dict[str, Any]:
        has_own = self.has_run and has_state(self._dataset) and not is_hub_stream(self._dataset)
        own = self._dataset.state_dict() if has_own else None
        state = super()._state(changes)
        if has_state(self._dataset):  # It answers for its own position.
            state["lost"] = {name: why for name, why in state["lost"].items() if not name.startswith("dataset/")}
        epochs = {name: stream.epoch for name, stream in self.hub_streams.items()}
        return state | {"stream": detached_copy(own) if is_plain(own) else None, "epochs": epochs}

    def restore_whole(self, state: Mapping[str, Any], fit: StateFit, terms: Terms) -> None:
        # A stream takes its own state as a place to go on from, which the end of an epoch is not. Its attributes come
        # afterwards, and so undo that.
        is_released = released.is_released(state)
        own = state["own" if is_released else "stream"] if fit.tables else None
        self.has_run = own is not None
        if self.has_run and has_state(self._dataset):
            self._dataset.load_state_dict(detached_copy(own))
        self.forget_positions()
        for name, epoch in () if self._in_worker else state["epochs"].items():
            stream = released.find(self.released_roots(), name) if is_released else self.hub_streams.get(name)
            if is_hub_stream(stream):
                stream.set_epoch(epoch)  # type: ignore[union-attr]
        self.restore(state, fit, terms)

    def forget_positions(self) -> None:
        """A `datasets` stream would start from a loaded position every time, and not only the first."""
        for stream in self.hub_streams.values():
            stream.load_state_dict({})


class StreamReader(TaskRunner):
    """Takes an `Open`, then the number of its worker for each batch, or None to let its turn pass."""

    _progress: ShareProgress
    _unproven: tuple[int, bytes] | None  # A bookmark that waits for enough samples, and the samples before it.

    def __init__(self, dataloader: DataLoader[Any], seed: int, plain: Sequence[Any], owner: Owner) -> None:
        """`plain` are long containers in the stream that hold only data, and so need no search."""
        super().__init__(dataloader)
        self._seed, self._plain, self._tells_epoch, self._ignore = seed, plain, owner.tells_epoch, owner.ignore
        self._batch_size, self._drop_last = dataloader.batch_size, dataloader.drop_last
        self._persistent = is_persistent(dataloader)
        self._worker: int | None = None
        self._draws: Draws | None = None  # In the training process, which has to keep its own numbers.
        self._chains: list[tuple[Any, Any]] = []  # Each `datasets` stream, and the chain to read it through.
        self._loaded: list[tuple[Any, Any]] = []  # Each that has not begun since a bookmark, and its position then.
        # Of a persistent worker: its copy of the stream, how that was at first, and how it is if an epoch has ended.
        self._tracked: TrackedStream | None = None
        self._first_memory: dict[str, Any] | None = None
        self._present_memory: dict[str, Any] | None = None

    def start_worker(self, worker_id: int) -> None:
        super().start_worker(worker_id)
        self._worker = worker_id

    def __getitem__(self, task: Open | int | None) -> Any:
        if task is None:
            return None
        if isinstance(task, Open):
            self._prepare(task)
        drawing: AbstractContextManager[None] = nullcontext() if self._draws is None else self._draws.active()
        with drawing, hub.reading_from(self._chains):
            return self._open(task) if isinstance(task, Open) else self._serve(task)

    def _prepare(self, task: Open) -> None:
        if self._worker is None:
            self._draws = Draws(mix(self._seed, task.epoch, "stream"))
        if self._persistent:
            self._recall(task.memory)
            if self._tells_epoch:
                set_epoch(self.dataset, self._seed, task.epoch)
        streams = hub.streams_in(self.dataset, DataScope(self._plain))
        self._hub_streams, self._is_released = list(streams.values()), task.first_version == 1
        buffered = list(filter(hub.has_shuffle_buffer, self._hub_streams))
        marks_buffers = has_state(self.dataset) and not self._is_released
        self._chains = [(stream, hub.marked_chain(HUB_CHAIN(stream))) for stream in buffered if marks_buffers]
        self._can_mark = marks_buffers or not buffered

    def _track(self) -> TrackedStream:
        owner = Owner()
        owner.ignore = self._ignore
        return TrackedStream(self.dataset, self.collate, owner, in_worker=self._worker is not None)

    def _recall(self, memory: dict[str, Any] | None) -> None:
        """Begin a persistent worker's epoch as the training process knows it, however far it has read ahead."""
        if self._tracked is None:
            self._tracked = self._track()
            self._first_memory = self._present_memory = self._remember()
        memory = memory or self._first_memory
        assert memory is not None
        if not identical(memory, self._present_memory):
            self._tracked.restore_whole(memory, StateFit(), Terms())
            set_global_states(memory["rng"])
        self._tracked.forget_positions()
        self._tracked.begin_pass(with_state=False)
        self._tracked.has_run, self._present_memory = True, None

    def _remember(self) -> dict[str, Any]:
        assert self._tracked is not None
        self._tracked.note_first_batch()
        return self._tracked.capture() | {"rng": global_states()}

    def _open(self, task: Open) -> bool:
        if task.bookmark is not None:
            tracked, rng = self._track(), global_states()
            start = tracked.begin_pass()
            # A bookmark may not fit at all, if another pass over the same stream has put its position in the way.
            with suppress(StaleMarkError, LookupError):
                self._begin(pickle.loads(task.bookmark))
                # Until it is read, a stream may not give the loaded position back, so it is not asked for it.
                self._unproven = self._progress.samples, task.bookmark
                if self._catch_up(task.target):
                    return True
            self._iterator = self._samples = iter(())  # It may clean up as it goes, and must do so first.
            tracked.start_over(start)
            set_global_states(rng)
        self._begin(None)
        return self._catch_up(task.target)

    def _begin(self, bookmark: dict[str, Any] | None) -> None:
        self._loaded = [(stream, HUB_POSITION(stream)) for stream in self._hub_streams if bookmark]
        self._iterator = iter(self.dataset) if bookmark is None else iterate_from(self.dataset, bookmark["states"])
        self._samples = items_of(self._iterator)
        self._progress, self._ended, self._reported_end = ShareProgress(), False, False
        if bookmark is not None:
            set_global_states(bookmark["rng"])
            self._progress = ShareProgress(**bookmark["progress"])
        self._marks = self._can_mark and (has_state(self.dataset) or has_state(self._iterator))
        self._own_generators: list[Any] | None = None
        self._bookmark: bytes | None = None  # The newest that enough samples have followed, until it is sent.
        self._unproven = None
        self._interval = 1

    def _catch_up(self, target: ShareProgress) -> bool:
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
        memory = self._remember() if reports else None
        self._present_memory = memory if self._ended else None
        return Reading(worker, self._progress, self._ended, bookmark, memory), batch

    def _read(self) -> Any:
        """The next batch, cut as a DataLoader cuts it. None at the end."""
        before, size = self._progress, self._batch_size or 1
        if self._marks and before.batches and self._unproven is None and before.batches % self._interval == 0:
            self._mark()
        samples = [] if self._ended else self._take(size)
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
        self._progress = ShareProgress(
            before.skipped, before.batches + 1, before.samples + len(samples), digest(evidence, before.digest)
        )
        if self._unproven is not None and self._progress.samples - self._unproven[0] >= _EVIDENCE:
            self._bookmark, self._unproven = self._unproven[1], None
        return batch

    def _take(self, count: int) -> list[Any]:
        samples: list[Any] = []
        while self._loaded and len(samples) < count:
            if not (sample := list(islice(self._samples, 1))):
                return samples
            samples += sample
            # A `datasets` stream that has taken up its position must start from the top if it is iterated again.
            for stream, position in self._loaded:
                if HUB_POSITION(stream) is not position:
                    stream.load_state_dict({})
            self._loaded = [pair for pair in self._loaded if HUB_POSITION(pair[0]) is pair[1]]
        return [*samples, *islice(self._samples, count - len(samples))]

    def _mark(self) -> None:
        states = own_states(self.dataset, self._iterator)
        if is_plain(states) and any(state is not None for state in states):
            bookmark = {"states": detached_copy(states), "rng": global_states(), "progress": self._progress._asdict()}
            # As bytes, since a queue between processes opens a file for each tensor.
            packed = pickle.dumps(bookmark)
            self._unproven, self._interval = (self._progress.samples, packed), 1 + len(packed) // _BOOKMARK_BYTES

    def _generator_states(self) -> list[Any]:
        if self._own_generators is None:  # After the first batch, since a stream may make one as it starts.
            roots = {"dataset": self.dataset, "collate_fn": self.collate, "map": hub.functions_of(self._hub_streams)}
            by_name = sorted(held_generators(roots, DataScope(self._plain)).items())
            self._own_generators = [generator for _, generator in by_name]
            if self._is_released:
                self._own_generators = released.hashed_generators(self.dataset, self.collate)
        return [*global_states(), *map(get_state, self._own_generators)]


def set_epoch(dataset: Any, seed: int, epoch: int) -> None:
    if callable(getattr(dataset, "set_epoch", None)):
        with Draws(mix(seed, epoch, "dataset")).active():
            dataset.set_epoch(epoch)


def own_states(dataset: Any, iterator: Any) -> list[Any]:
    """The state of each, or None. A stream may keep its position in either, as torchdata allows."""
    holders: list[Any] = [dataset, None if iterator is dataset else iterator]
    return [holder.state_dict() if has_state(holder) else None for holder in holders]


def iterate_from(dataset: Any, states: Sequence[Any]) -> Iterator[Any]:
    """An iterator that goes on from what `own_states` gave."""
    if states[0] is not None and has_state(dataset):
        dataset.load_state_dict(states[0])
    iterator = iter(dataset)
    if states[1] is not None and has_state(iterator):
        iterator.load_state_dict(states[1])
    return iterator
