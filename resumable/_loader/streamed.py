"""A dataset without indices. An epoch starts in the middle from a bookmark, or by reading up to there again."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from itertools import chain, cycle, islice, repeat, takewhile
from typing import Any, NamedTuple

from .._distributed.group import world
from .._format.tree import detached_copy
from .frameworks import Delivery
from .memory import portable, unsaved_in
from .randomness import mix
from .reader import Open, Progress, Reading, StreamReader, set_epoch
from .sampling import differences, length_of
from .source import Cause, Owner, Surprises
from .stream_memory import StreamMemory
from .workers import Workers, is_persistent

Carried = list[dict[str, Any] | None]  # For each worker, what it has last told of its memory.


class _Return(NamedTuple):
    """From the start of a resumed epoch to the moment of the stop."""

    memory: dict[str, Any]  # With what the loop has changed in the stream meanwhile.
    drawn_ahead: int | None  # None if the stream is cut or shared out in another way now.
    passed_over: int = 0  # Batches to read and count as served, where the saved progress is of no use.


class Streamed:
    format, kind = "resumable_stream", "a stream"

    def __init__(self, delivery: Delivery, owner: Owner) -> None:
        # The loader that cuts the batches is the one that we read, unless one rank reads for all.
        self._delivery, self._owner = delivery, owner
        self._dataloader, self._cut_by = dataloader, cut_by = delivery.read, delivery.stock
        self._memory = StreamMemory(dataloader.dataset, dataloader.collate_fn)
        self._shuffle_seeds, self._built_length = self._memory.shuffle_seeds(), length_of(cut_by.dataset)
        self._carried: Carried = []
        self._persistent: tuple[int, Workers] | None = None  # With the seed that they were started from.
        self._return: _Return | None = None
        self.surprises = Surprises()
        self._has_resumed = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_persistent": None}

    def capture(self, epoch: StreamEpoch | None) -> dict[str, Any]:
        return {
            "origin": self._memory.origin,
            "layout": self._describe(),
            "global_batch": self._delivery.global_batch,
            "turn_size": self._delivery.turn_size,
            "accumulation": self._owner.accumulation,
            "memory": self._memory.capture(),
            "carried": detached_copy(self._carried),
        }

    def restore(self, saved: Mapping[str, Any]) -> int | None:
        self.surprises = Surprises()
        self._memory.restore(self._fitted(saved, saved["memory"]))
        self._carried = list(saved["carried"]) if self._same_shares(saved) else []
        return self._memory.seed_from(saved, world()[0])

    def changes(self, saved: Mapping[str, Any]) -> list[Cause]:
        if (position := saved["position"]) is None:
            at_epoch_start = [saved["memory"], *saved["carried"]]
        else:
            at_epoch_start = [position["memory"], *(share["memory"] for share in position["shares"])]
        return [*self._layout_changes(saved), *map(Cause, unsaved_in(at_epoch_start))]

    def _layout_changes(self, saved: Mapping[str, Any]) -> list[Cause]:
        live = self._describe()
        causes = list(differences(saved["layout"], live).values())
        if not causes and saved["layout"]["rank"] != live["rank"]:
            causes.append(f"it was saved by rank {saved['layout']['rank']}")
        if saved["layout"]["shuffle_seeds"] != live["shuffle_seeds"]:
            causes.append("the stream is shuffled with another seed (give shuffle() the same seed in every run)")
        if not causes or saved["seed"] is None:  # Which means that nothing had been read.
            return []
        if self._shares_one_order_anew(saved):
            step_is_same = self._owner.takes_same_step(saved, self._delivery.global_batch)
            return [Cause(f"{' and '.join(causes)}; the stream goes on with its next samples", warns=not step_is_same)]
        if saved["position"] is None:
            outcome = "the stream's batches may differ from here on"
        elif saved["layout"] | {"batch_size": live["batch_size"]} == live and self._cut_by is self._dataloader:
            outcome = "the stream goes on with the samples that it has not had"
        else:
            outcome = "the rest of the stream's epoch may repeat or miss samples"
        return [Cause(f"{' and '.join(causes)}; {outcome}")]

    def _shares_one_order_anew(self, saved: Mapping[str, Any]) -> bool:
        """Whether another number of ranks takes its batches from the same order, which the stop has cut cleanly."""
        layout, live = saved["layout"], self._describe()
        before, now = saved.get("global_batch"), self._delivery.global_batch
        same_stream = all(layout[key] == live[key] for key in ("workers", "shuffle_seeds"))
        if not (before and now and same_stream) or layout["replicas"] == live["replicas"]:
            return False
        served = saved["position"]["batches"] * before if saved["position"] else 0
        merges_alike = live["workers"] <= 1 or saved["turn_size"] == self._delivery.turn_size
        return served % now == 0 and merges_alike

    def batches_served(self, saved: Mapping[str, Any]) -> int:
        batches, before, now = saved["position"]["batches"], saved.get("global_batch"), self._delivery.global_batch
        return batches * before // now if before and now else batches

    def start(self, seed: int, number: int) -> StreamEpoch:
        if self._has_resumed:
            self._memory.forget_positions()
        start = self._memory.capture()
        if self._owner.sets_epoch:
            set_epoch(self._dataloader.dataset, seed, number)
        if len(self._carried) != (workers := self._dataloader.num_workers or 1):
            self._carried = [None] * workers
        return StreamEpoch(seed, number, start, self._carried)

    def resume(self, seed: int, saved: Mapping[str, Any]) -> StreamEpoch:
        position, at_stop = saved["position"], self._memory.capture()
        self._memory.restore(self._fitted(saved, position["memory"]))
        epoch, self._has_resumed = self.start(seed, position["epoch"]), True
        if not self._layout_changes(saved):
            epoch.skip_to(position)
            self._return = _Return(at_stop, position["drawn_ahead"])
            return epoch
        batches = self.batches_served(saved)
        if self._shares_one_order_anew(saved):
            self._return = _Return(at_stop, None, passed_over=batches)
            return epoch
        self._return = _Return(at_stop, None)
        samples = [share["progress"]["skipped"] + share["progress"]["samples"] for share in position["shares"]]
        if not self._same_shares(saved):
            each = sum(samples) * saved["layout"]["replicas"] // (world()[1] * epoch.workers)
            samples = [each] * epoch.workers
        epoch.skip_samples(samples, batches)
        return epoch

    def run(self, epoch: StreamEpoch) -> Iterator[tuple[Reading, Any]]:
        workers = self._workers_for(epoch.seed)
        answers = workers.run(epoch.tasks(), mix(epoch.seed, 0 if workers.persistent else epoch.number, "workers"))
        repeated = all(list(islice(answers, epoch.workers)))
        batches, back, self._return = filter(epoch.takes, answers), self._return, None
        if not repeated:
            self.surprises.warn(
                "The stream does not serve the data that it served before the stop, so the resume is not exact. The "
                "rest of this epoch may repeat or miss samples. Build the stream as before, over the same data, and "
                "let it draw only from the global generators or from ones that it seeds or keeps as attributes."
            )
        if back is None:
            return batches
        for reading, _ in islice(batches, back.passed_over):
            epoch.served(reading)
        # A stream that runs in this process and goes on from a bookmark has put its own attributes right.
        has_sought = epoch.has_bookmarks and not self._dataloader.num_workers
        if has_sought or not repeated or back.drawn_ahead is None:
            self._memory.counts.restore(back.memory["counts"])  # The training may count with the same helper.
            return batches
        ahead = list(islice(batches, back.drawn_ahead))
        self._memory.restore_attributes(back.memory)
        return chain(ahead, batches)

    def flag_last(self, epoch: StreamEpoch, made: Iterator[tuple[Reading, Any]]) -> Iterator[tuple[Reading, Any, bool]]:
        ahead = next(made, None)
        while ahead is not None:
            current, ahead = ahead, next(made, None)
            yield *current, ahead is None

    def pass_over(self, epoch: StreamEpoch, batches: int) -> None:
        for reading, _ in islice(self.run(epoch), batches):
            epoch.served(reading)

    def reclaim(self, epoch: StreamEpoch) -> bool:
        if self._owner.sets_epoch:
            set_epoch(self._dataloader.dataset, epoch.seed, epoch.number)
        return is_persistent(self._dataloader)

    def _workers_for(self, seed: int) -> Workers:
        if self._persistent is not None and self._persistent[0] == seed:
            return self._persistent[1]
        workers = Workers(
            self._dataloader, StreamReader(self._dataloader, self._memory, seed, sets_epoch=self._owner.sets_epoch)
        )
        self._persistent = (seed, workers) if workers.persistent else None
        return workers

    def _describe(self) -> dict[str, Any]:
        rank, replicas = world()
        return {
            "batch_size": self._cut_by.batch_size,
            "length": self._built_length,
            "replicas": replicas,
            "rank": rank,
            "workers": self._cut_by.num_workers,
            "persistent": is_persistent(self._cut_by),
            "shuffle_seeds": self._shuffle_seeds,
        }

    def _same_shares(self, saved: Mapping[str, Any]) -> bool:
        """Whether each worker has the part of the stream that it had."""
        live = self._describe()
        return all(saved["layout"][key] == live[key] for key in ("replicas", "rank", "workers"))

    def _fitted(self, saved: Mapping[str, Any], memory: dict[str, Any]) -> dict[str, Any]:
        live = self._describe()
        if all(saved["layout"][key] == live[key] for key in ("length", "replicas", "rank")):
            return memory
        seeded_like = self._memory.seeded_like(saved, live["rank"])
        return portable(memory, keep_generators=seeded_like, keep_tables=False) | {"own": None}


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
        epoch_has_ended = len(self._ended) == self.workers
        if not reading.ended or epoch_has_ended:
            self._taken += 1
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
