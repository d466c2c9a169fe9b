"""One pass over a sampler: the indices of each batch, from the start or from a saved position."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from ..layout import Layout, iterates_like
from ..randomness import Draws, mix
from .tally import Tally, unseen

# Stock samplers are drawn this many batches at a time, further ahead than workers prefetch. What an epoch that is
# left early takes from the sampler's generator then does not depend on the number of workers.
_AHEAD = 256
_SKIP = 1 << 16


class Task(NamedTuple):
    """All that a worker needs to make one batch."""

    number: int
    indices: Any
    seed: int
    epoch: int


class _Batch(NamedTuple):
    indices: Any  # For this rank.
    covered: list[Any]  # For all ranks, as far as this one can tell.


class Epoch:
    """`start` is the sampler's state, which the caller has put in place. `omitted` marks samples to leave out."""

    def __init__(
        self, layout: Layout, seed: int, number: int, start: dict[str, Any], omitted: bytes | None = None
    ) -> None:
        self.layout, self.number, self.batches = layout, number, 0
        self._seed, self._start, self._omitted = seed, start, omitted
        self._samples = 0  # Served so far, by all ranks together.
        self._weight = 1 if layout.sees_all else layout.replicas
        self._tally = Tally(layout.length if layout.sees_all and not layout.repeats else None, omitted)
        self._queue: deque[_Batch] = deque()
        self._exhausted = False
        # No rank goes into this seed: samplers that share out one shuffle need the same one on every rank.
        self._draws = Draws(mix(seed, number, "sampler"))
        with self._draws.active():
            for sampler in layout.samplers:
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(number)
            self._source = _custom_batches(layout, omitted) if layout.custom_batches else _Cutter(layout, omitted)

    def skip_to(self, saved: dict[str, Any]) -> bool:
        """Pass over the indices that were served before the stop. False if they are not the same ones."""
        self.batches, self._samples = saved["batches"], saved["samples"]
        left = self._samples // self._weight
        with self._draws.active():
            while left > 0:
                if isinstance(self._source, _Cutter):
                    indices = self._source.take(min(left, _SKIP))
                    if not indices:
                        break
                else:
                    batch = next(self._source, None)
                    if batch is None:
                        break
                    indices, rest = batch.covered[:left], batch.covered[left:]
                    if rest:
                        self._queue.append(_Batch(rest, rest))
                self._tally.add(indices)
                left -= len(indices)
        return self._tally.digest == saved["digest"]

    def draw(self, count: int) -> None:
        """Have the indices of the next `count` batches ready."""
        missing = count - len(self._queue)
        if missing > 0 and not self._exhausted:
            with self._draws.active():
                self._queue.extend(islice(self._source, missing))
            self._exhausted = len(self._queue) < count

    def tasks(self) -> Iterator[Task]:
        """The batches not yet served. Taking one does not count as serving it."""
        number = self.batches
        while True:
            if self.layout.stock:
                self.draw(2 * _AHEAD - self.batches % _AHEAD)
            self.draw(number - self.batches + 1)
            if number - self.batches >= len(self._queue):
                return
            seed = mix(self._seed, self.number, self.layout.rank, number)
            yield Task(number, self._queue[number - self.batches].indices, seed, self.number)
            number += 1

    def served(self, number: int) -> None:
        """Count the batches up to this one, among which may be some that the dataset failed to make."""
        while self.batches <= number:
            covered = self._queue.popleft().covered
            self._tally.add(covered)
            self._samples += len(covered) * self._weight
            self.batches += 1
        if self.layout.stock:
            self.draw(2 * _AHEAD - self.batches % _AHEAD)

    def state_dict(self) -> dict[str, Any]:
        ended = self._exhausted or (isinstance(self._source, _Cutter) and self._source.ended)
        return {
            "epoch": self.number,
            "batches": self.batches,
            "samples": self._samples,
            "drawn_ahead": len(self._queue) + ended,
            "digest": self._tally.digest,
            "seen": self._tally.seen,
            "omitted": self._omitted,
            "sampler": self._start,
        }


def _custom_batches(layout: Layout, omitted: bytes | None) -> Iterator[_Batch]:
    keep = unseen(omitted or b"")
    for indices in layout.source:
        # A copy, since the sampler may fill the same list again.
        indices = list(indices) if isinstance(indices, Iterator) else copy.copy(indices)
        if omitted is not None:
            indices = list(filter(keep, indices))
        if len(indices) or omitted is None:
            yield _Batch(indices, list(indices))


class _Cutter(Iterator[_Batch]):
    """Batches as `BatchSampler` cuts them and `DistributedSampler` shares them out, but from any sample on."""

    def __init__(self, layout: Layout, omitted: bytes | None) -> None:
        self._layout, self._replicas, self._rank = layout, 1, 0
        self._order = layout.source
        if iterates_like(layout.source, DistributedSampler):
            whole = copy.copy(layout.source)
            whole.num_replicas, whole.rank = 1, 0
            whole.num_samples = whole.total_size = len(whole.dataset)
            self._order, self._replicas, self._rank = list(whole), layout.source.num_replicas, layout.source.rank
        self._samples = iter(self._order) if omitted is None else filter(unseen(omitted), self._order)
        self.ended = False

    def take(self, count: int) -> list[Any]:
        # Some samplers start over when they are asked again after their end.
        samples = [] if self.ended else list(islice(self._samples, count))
        self.ended = len(samples) < count
        return samples

    def __next__(self) -> _Batch:
        layout = self._layout
        size = (layout.batch_size or 1) if layout.batched else 1
        shared = covered = self.take(size * self._replicas)
        if uneven := len(covered) % self._replicas:  # Ranks must take the same number of steps.
            if layout.source.drop_last:
                shared = covered = covered[:-uneven]
            else:
                shared = [*covered, *islice(cycle(self._order), self._replicas - uneven)]
        indices = shared[self._rank :: self._replicas]
        if not indices or (layout.drop_last and len(indices) < size):
            raise StopIteration
        return _Batch(indices if layout.batched else indices[0], covered)
