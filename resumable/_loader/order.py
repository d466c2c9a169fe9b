"""One pass over a sampler: the indices of each batch, from the start or from a saved position."""

from __future__ import annotations

import copy
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64

from .outside import Outside
from .randomness import Draws, mix
from .sampling import Sampling, shuffled
from .workers import items_of

# Stock samplers are drawn this many batches at a time, further ahead than workers prefetch. What an epoch that is
# left early takes from the sampler's generator then does not depend on the number of workers.
_AHEAD = 256
_SKIPPED_AT_ONCE = 1 << 16
_TALLIED_AT_ONCE = 1 << 12  # NumPy takes as long over one batch of indices as over many.
_MAX_LENGTH = 1 << 28  # Of a dataset whose served samples are marked: one bit each, so 32 MiB.


class BatchTask(NamedTuple):
    """All that a worker needs to make one batch."""

    number: int
    indices: Any
    seed: int
    epoch: int


class _Batch(NamedTuple):
    indices: Any  # For this rank.
    covered: list[Any]  # For all ranks, as far as this one can tell.


class IndexEpoch:
    """An epoch of a dataset with indices.

    Args:
        start: The samplers' state as the epoch begins, which the caller has put in place.
        objects: All that the samplers reach, by name.
        sets_epoch: Whether the samplers are told the epoch's number.
        omitted: A bitmap of samples to leave out.
        kept_shuffle: The seed of the order with which the epoch began on another number of ranks. It replaces the
            sampler's, if that is a plain shuffle too.
    """

    def __init__(
        self,
        sampling: Sampling,
        seed: int,
        number: int,
        start: dict[str, Any],
        objects: Mapping[str, Any],
        *,
        sets_epoch: bool,
        omitted: bytes | None = None,
        kept_shuffle: Any = None,
    ) -> None:
        self.sampling, self.number, self.batches = sampling, number, 0
        self._seed, self._start, self._omitted = seed, start, omitted
        self._samples = 0  # Served so far, by all ranks together.
        self._weight = 1 if sampling.sees_all else sampling.replicas
        self._tally = Tally(sampling.length if sampling.sees_all and not sampling.repeats else None, omitted)
        self._queue: deque[_Batch] = deque()
        self._exhausted = False
        # No rank goes into this seed: samplers that share out one shuffle need the same one on every rank.
        self._draws = Draws(mix(seed, number, "sampler"))
        with self._draws.active():
            for sampler in sampling.samplers if sets_epoch else ():
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(number)
            own_shuffle = sampling.shuffle_seed()
            self.keeps_shuffle = kept_shuffle is not None and own_shuffle is not None
            self.shuffle_seed: Any = kept_shuffle if self.keeps_shuffle else own_shuffle
            self._source = self._open()
        self.outside = Outside(objects)

    def _open(self) -> Iterator[_Batch]:
        sampling = self.sampling
        if sampling.shares_custom_batches and sampling.sees_all:
            return _shared_batches(sampling.source, self._omitted)
        if sampling.custom_batches:
            return _custom_batches(sampling.source, self._omitted)
        if self.keeps_shuffle:
            return _Cutter(sampling, shuffled(sampling.length or 0, self.shuffle_seed), self._omitted)
        return _Cutter(sampling, _whole_order(sampling.source) if sampling.strides else sampling.source, self._omitted)

    def skip(self, samples: int) -> str:
        """Pass over this many samples of all ranks, and return the digest of their indices."""
        self._samples, left = samples, samples // self._weight
        with self._draws.active():
            while left > 0 and (indices := self._skip_some(left)) is not None:
                self._tally.add(indices)
                left -= len(indices)
        self.outside.end_turn({})
        return self._tally.digest

    def skip_batches(self, count: int) -> None:
        self.batches = 0
        self.draw(count)
        self.served(min(count, len(self._queue)) - 1)

    def _skip_some(self, limit: int) -> list[Any] | None:
        if isinstance(self._source, _Cutter):
            return self._source.take(min(limit, _SKIPPED_AT_ONCE)) or None
        if (batch := next(self._source, None)) is None:
            return None
        if (rest := batch.covered[limit:]) and not self.sampling.shares_custom_batches:
            self._queue.append(_Batch(rest, rest))
        return batch.covered[:limit]

    def draw(self, count: int) -> None:
        """Have the indices of the next `count` batches ready."""
        missing = count - len(self._queue)
        if missing > 0 and not self._exhausted:
            moved = self.outside.begin_turn()
            with self._draws.active():
                self._queue.extend(islice(self._source, missing))
            self._exhausted = len(self._queue) < count
            self.outside.end_turn({} if self._has_ended else moved)  # torch's shuffle draws once more as it ends.

    @property
    def _has_ended(self) -> bool:
        return self._exhausted or (isinstance(self._source, _Cutter) and self._source.ended)

    def has_batch(self, number: int) -> bool:
        self.draw(number - self.batches + 1)
        return number - self.batches < len(self._queue)

    def indices_of(self, number: int) -> Any:
        """Of a batch that has been drawn and not served."""
        return self._queue[number - self.batches].indices

    def tasks(self) -> Iterator[BatchTask]:
        """The batches not yet served. Taking one does not count as serving it."""
        number = self.batches
        self._draw_ahead()
        while self.has_batch(number):
            seed = mix(self._seed, self.number, self.sampling.rank, number)
            yield BatchTask(number, self.indices_of(number), seed, self.number)
            number += 1

    def _draw_ahead(self) -> None:
        if self.sampling.stock:
            self.draw(2 * _AHEAD - self.batches % _AHEAD)

    def served(self, number: int) -> None:
        """Count the batches up to this one, among which may be some that the dataset failed to make."""
        while self.batches <= number:
            covered = self._queue.popleft().covered
            self._tally.add(covered)
            self._samples += len(covered) * self._weight
            self.batches += 1
        self._draw_ahead()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.number,
            "batches": self.batches,
            "samples": self._samples,
            "drawn_ahead": len(self._queue) + self._has_ended,
            "digest": self._tally.digest,
            "seen": self._tally.seen,
            "omitted": self._omitted,
            "sampler": self._start,
        }


def _custom_batches(batch_sampler: Iterable[Any], omitted: bytes | None) -> Iterator[_Batch]:
    keep = _unseen(omitted or b"")
    for indices in batch_sampler:
        if not isinstance(indices, Iterable):  # Such as a slice, for a dataset's `__getitems__`.
            yield _Batch(indices, [indices])
        elif omitted is None:
            indices = list(indices) if isinstance(indices, Iterator) else _snapshot(indices)
            yield _Batch(indices, list(indices))
        elif kept := list(filter(keep, indices)):
            yield _Batch(kept, kept)


def _shared_batches(shard: Any, omitted: bytes | None) -> Iterator[_Batch]:
    """This rank's part of a custom batch sampler under accelerate's `BatchSamplerShard`."""
    if omitted is None:
        drawn: list[Any] = []
        watched = copy.copy(shard)
        watched.batch_sampler = _Recorded(shard.batch_sampler, drawn)
        for indices in watched:
            covered, drawn[:] = drawn.copy(), []
            yield _Batch(_snapshot(indices), covered)
        return
    # The shard would drop the batches that have become short.
    batches, ranks, rank = _custom_batches(shard.batch_sampler, omitted), shard.num_processes, shard.process_index
    while group := [batch.covered for batch in islice(batches, 1 if shard.split_batches else ranks)]:
        parts = [part for first in range(ranks) if (part := group[0][first::ranks])] if shard.split_batches else group
        yield _Batch(parts[rank % len(parts)], list(chain.from_iterable(group)))


class _Recorded:
    """A batch sampler that adds each index that it gives to a list."""

    def __init__(self, batch_sampler: Any, drawn: list[Any]) -> None:
        self._batch_sampler, self._drawn = batch_sampler, drawn
        self.batch_size = getattr(batch_sampler, "batch_size", None)

    def __iter__(self) -> Iterator[Any]:
        for indices in self._batch_sampler:
            self._drawn += indices
            yield indices


def _snapshot(indices: Any) -> Any:
    """A sampler may fill the same list or array again for its next batch."""
    if isinstance(indices, torch.Tensor):
        return indices.clone()
    return indices.copy() if isinstance(indices, (list, np.ndarray, deque, set)) else indices


def _whole_order(sampler: Any) -> list[Any]:
    """Of a `DistributedSampler`, before it is dealt out."""
    whole = copy.copy(sampler)
    whole.num_replicas, whole.rank = 1, 0
    whole.num_samples = whole.total_size = len(whole.dataset)
    return list(whole)


class _Cutter(Iterator[_Batch]):
    """Batches as torch and accelerate cut them and share them out, but from any sample on."""

    def __init__(self, sampling: Sampling, order: Iterable[Any], omitted: bytes | None) -> None:
        self._sampling = sampling
        self._size = (sampling.batch_size or 1) if sampling.batched else 1  # For this rank.
        self._replicas, self._rank = (sampling.replicas, sampling.rank) if sampling.strides else (1, 0)
        if (shard := sampling.shard) is not None:
            self._replicas, self._rank = shard.num_processes, shard.process_index
            self._size //= shard.num_processes if shard.split_batches else 1
        samples = items_of(iter(order)) if sampling.batched else map(_snapshot, items_of(iter(order)))
        self._samples = samples if omitted is None else filter(_unseen(omitted), samples)
        self._first: list[Any] = []  # The start of the order, with which its end is padded.
        self.ended = False

    def take(self, count: int) -> list[Any]:
        # Some samplers start over when they are asked again after their end.
        samples = [] if self.ended else list(islice(self._samples, count))
        self.ended = len(samples) < count
        self._first += samples[: self._size * self._replicas - len(self._first)]
        return samples

    def __next__(self) -> _Batch:
        covered = self.take(self._size * self._replicas)
        batch = self._dealt(covered) if self._sampling.shard is None else self._sliced(covered)
        if not batch.indices:
            raise StopIteration
        return batch if self._sampling.batched else _Batch(batch.indices[0], batch.covered)

    def _dealt(self, covered: list[Any]) -> _Batch:
        """Each rank gets every n-th sample, and all get equally many."""
        uneven = len(covered) % self._replicas
        if uneven and self._sampling.source.drop_last:
            covered = covered[:-uneven]
        indices = self._padded(covered, self._replicas)[self._rank :: self._replicas]
        return _Batch([] if self._sampling.drop_last and len(indices) < self._size else indices, covered)

    def _sliced(self, covered: list[Any]) -> _Batch:
        """Each rank gets consecutive samples."""
        whole, shard = self._size * self._replicas, self._sampling.shard
        if self._sampling.drop_last and len(covered) < whole:
            return _Batch([], covered)
        shared = self._padded(covered, whole) if shard is not None and shard.even_batches else covered
        return _Batch(shared[self._rank * self._size :][: self._size], covered)

    def _padded(self, samples: list[Any], multiple: int) -> list[Any]:
        return [*samples, *islice(cycle(self._first), -len(samples) % multiple)]


class Tally:
    """A hash of the indices in order, to check a replay, and a bitmap of them, to go on where a replay differs."""

    def __init__(self, length: int | None, omitted: bytes | None) -> None:
        self._hash = xxh3_64()
        self._length = length or 0
        self._waiting: list[Any] = []
        self._bits: np.ndarray | None = None
        if length is not None and length <= _MAX_LENGTH:
            earlier = np.frombuffer(omitted or b"", np.uint8)
            self._bits = np.zeros(max(len(earlier), (length + 7) // 8), np.uint8)
            self._bits[: len(earlier)] = earlier

    def add(self, indices: Sequence[Any]) -> None:
        self._waiting += indices
        if len(self._waiting) >= _TALLIED_AT_ONCE:
            self._settle()

    def _settle(self) -> None:
        indices, self._waiting = self._waiting, []
        try:
            numbers = np.frombuffer(array("q", indices), np.int64)
        except (TypeError, OverflowError):
            self._hash.update(b"".join(map(_key, indices)))
            self._bits = None
            return
        self._hash.update(numbers.tobytes())
        if self._bits is not None and len(numbers):
            ordered = np.sort(numbers)
            places, masks = ordered >> 3, (1 << (ordered & 7)).astype(np.uint8)
            in_range = ordered[0] >= 0 and ordered[-1] < self._length
            if in_range and (ordered[1:] != ordered[:-1]).all() and not (self._bits[places] & masks).any():
                np.bitwise_or.at(self._bits, places, masks)
            else:
                self._bits = None

    @property
    def digest(self) -> str:
        self._settle()
        return self._hash.hexdigest()

    @property
    def seen(self) -> bytes | None:
        """None unless the indices have been distinct positions in the dataset."""
        self._settle()
        return None if self._bits is None else self._bits.tobytes()


def _key(index: Any) -> bytes:
    index = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(index, int) and -(2**63) <= index < 2**63:
        return array("q", [index]).tobytes()
    if isinstance(index, (list, tuple)):
        return b"(%b)" % b"".join(map(_key, index))
    # The repr of other objects may hold an address, which differs between processes.
    return (repr(index) if isinstance(index, (int, float, str, bytes, slice, range)) else "?").encode()


def _unseen(seen: bytes) -> Callable[[Any], bool]:
    """A filter that drops each marked index once, so that an endless sampler comes back to it."""
    bits = bytearray(seen)

    def keep(index: Any) -> bool:
        place, bit = divmod(int(index), 8) if hasattr(index, "__index__") else (-1, 0)
        if 0 <= place < len(bits) and bits[place] >> bit & 1:
            bits[place] ^= 1 << bit
            return False
        return True

    return keep
