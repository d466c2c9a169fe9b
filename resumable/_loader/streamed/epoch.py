"""One pass over a stream: how far each worker's share has been served, and whose turn it is."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from itertools import chain, cycle, repeat, takewhile
from typing import Any

from .reader import Open, Progress, Reading

Carried = list[dict[str, Any] | None]  # For each worker, what it has last told of its memory.


class StreamEpoch:
    """`start` is the stream's memory when the epoch began. `carried` is kept up to date for the next epoch."""

    def __init__(self, seed: int, number: int, start: dict[str, Any], carried: Carried) -> None:
        self.seed, self.number, self.batches = seed, number, 0
        self._start, self._carried, self._carried_at_start = start, carried, list(carried)
        self._progress = [Progress() for _ in carried]
        self._bookmarks: list[bytes | None] = [None for _ in carried]
        self._ended: set[int] = set()
        self._turn = 0
        self._taken = 0  # Batches, served or not, and the end.

    @property
    def workers(self) -> int:
        """Counting the training process as one, where there are none."""
        return len(self._progress)

    @property
    def has_bookmarks(self) -> bool:
        return any(self._bookmarks)

    def skip_to(self, saved: Mapping[str, Any]) -> None:
        self.batches, self._turn, shares = saved["batches"], saved["turn"], saved["shares"]
        self._progress = [Progress(**share["progress"]) for share in shares]
        self._bookmarks = [share["bookmark"] and pickle.dumps(share["bookmark"]) for share in shares]
        self._carried_at_start = [share["memory"] for share in shares]

    def skip_samples(self, samples: list[int], batches: int) -> None:
        """Go on after this many samples of each worker's share, whatever they were."""
        self.batches, self._progress = batches, [Progress(skipped=count) for count in samples]

    def tasks(self) -> Iterator[Open | int | None]:
        """For workers that take them in turn: an `Open` each, then their numbers until all have ended."""
        self._ended, self._taken = set(), self.batches
        shares = zip(self._carried_at_start, self._progress, self._bookmarks, strict=True)
        opening: list[Open | None] = [Open(self.number, *share) for share in shares]
        turns = cycle([(self._turn + offset) % self.workers for offset in range(self.workers)])
        return chain(opening, repeat(None, self._turn), takewhile(lambda _: len(self._ended) < self.workers, turns))

    def takes(self, answer: tuple[Reading, Any] | None) -> bool:
        """Whether a worker's answer holds a batch."""
        if answer is None:
            return False
        reading = answer[0]
        if reading.ended:
            self._ended.add(reading.worker)
            self._carried[reading.worker] = reading.memory
        self._taken += not reading.ended or len(self._ended) == self.workers
        return not reading.ended

    def served(self, reading: Reading) -> None:
        worker = reading.worker
        self.batches, self._turn = self.batches + 1, (worker + 1) % self.workers
        self._progress[worker] = reading.progress
        self._bookmarks[worker] = reading.bookmark or self._bookmarks[worker]
        if reading.memory is not None and worker not in self._ended:
            self._carried[worker] = reading.memory

    def state_dict(self) -> dict[str, Any]:
        shares = zip(self._progress, self._bookmarks, self._carried_at_start, strict=True)
        return {
            "epoch": self.number,
            "batches": self.batches,
            "drawn_ahead": self._taken - self.batches,
            "turn": self._turn,
            "memory": self._start,
            "shares": [
                {"progress": progress._asdict(), "bookmark": bookmark and pickle.loads(bookmark), "memory": memory}
                for progress, bookmark, memory in shares
            ],
        }
