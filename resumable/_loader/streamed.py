"""A dataset without indices. An epoch starts in the middle from a bookmark, or by reading up to there again."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import chain, cycle, islice, repeat, takewhile
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from .._distributed.group import world
from .._format.tree import detached_copy
from .._graph import Ignored, Note, Terms
from . import hub
from .frameworks import Delivery
from .outside import Outside, notes_of_models, notes_of_obstacles
from .randomness import mix
from .reader import Open, Reading, ShareProgress, StreamReader, TrackedStream, set_epoch
from .replay import Replay, WorkersCopy, notes_of_missed
from .sampling import differences, length_of, sampler_roots
from .scope import has_state
from .source import VERSION, Owner, Surprises
from .tracked import StateFit, lost_in
from .workers import Workers, is_persistent

Carried = list[dict[str, Any] | None]  # For each worker, what it has last told of its memory.


class _Resumption(NamedTuple):
    """What is left to do, once the workers of a resumed epoch have started."""

    replay: Replay
    drawn_ahead: int | None  # None if the stream is cut or shared out in another way now.
    passed_over: int = 0  # Batches to read and count as served, where the saved progress is of no use.


class Streamed:
    format, kind = "resumable_stream", "a stream"

    def __init__(self, delivery: Delivery, owner: Owner) -> None:
        # The loader that cuts the batches is the one that we read, unless one rank reads for all.
        self._delivery, self._owner = delivery, owner
        self._dataloader, self._cut_by = read, stock = delivery.read, delivery.stock
        samplers = None if isinstance(stock.dataset, IterableDataset) else sampler_roots(stock)
        self._tracked = TrackedStream(delivery.stream, stock.collate_fn, owner, samplers, released_dataset=read.dataset)
        self._shuffle_seeds = hub.shuffle_seeds(self._tracked.hub_streams.values())
        self._built_length = length_of(stock.dataset)
        self._carried: Carried = []
        self._persistent: tuple[int, Workers] | None = None  # With the seed that they were started from.
        self._workers_copy: WorkersCopy | None = None  # Of persistent workers. A replay covers the others.
        self._resumption: _Resumption | None = None
        self._has_resumed = False
        self.surprises = Surprises()

    def capture(self, epoch: StreamEpoch | None) -> dict[str, Any]:
        memory, position, ignored = self._tracked.capture(), epoch and epoch.state_dict(), Ignored(self._owner.ignore)
        missed = self._workers_copy.missed(memory["names"]) if self._workers_copy else []
        if position:
            position["memory"] = self._tracked.start_to_store(position["memory"], memory)
            for share in position["shares"]:
                share["memory"] = self._tracked.without_ignored(share["memory"])
        return {
            "first_version": epoch.first_version if epoch else VERSION,
            "origin": self._tracked.origin,
            "layout": self._describe(),
            "global_batch": self._delivery.global_batch,
            "turn_size": self._delivery.turn_size,
            "accumulation": self._owner.accumulation,
            "memory": memory,
            "carried": detached_copy(list(map(self._tracked.without_ignored, self._carried))),
            "uncopied": [name for name in missed if not ignored(name)],
            # A stream that goes on from a bookmark has no need to make its first batch again.
            "obstacles": epoch.outside.obstacles(ignored, with_models=not epoch.has_bookmarks) if epoch else {},
            "position": position,
        }

    def restore(self, saved: Mapping[str, Any], terms: Terms) -> int | None:
        self.surprises, self._persistent, self._workers_copy, fit = Surprises(), None, None, self._fit(saved)
        self._tracked.restore_whole(saved["memory"], fit, terms)
        self._carried = list(saved["carried"]) if self._same_shares(saved) else []
        return saved["seed"] if saved["seed"] is None or fit.generators else mix(saved["seed"], self._tracked.origin)

    def notes(self, saved: Mapping[str, Any], terms: Terms) -> list[Note]:
        notes = self._layout_notes(saved) or self._tracked.notes(saved["memory"], self._fit(saved), terms)
        if not saved["obstacles"] and (saved["position"] is not None or is_persistent(self._dataloader)):
            roots, plain = self._tracked.roots(), self._tracked.plain.values()
            notes += notes_of_models(roots, plain, self._owner.entries().values(), saved["memory"])
        return notes

    def lost(self, saved: Mapping[str, Any]) -> list[Note]:
        if (position := saved["position"]) is None:
            at_epoch_start = [saved["memory"], *saved["carried"]]
        else:
            at_epoch_start = [position["memory"], *(share["memory"] for share in position["shares"])]
        return [*lost_in(at_epoch_start), *notes_of_missed(saved["uncopied"]), *notes_of_obstacles(saved)]

    def _layout_notes(self, saved: Mapping[str, Any]) -> list[Note]:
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
            return [
                Note(
                    "loader",
                    "",
                    f"{' and '.join(causes)}; the stream goes on with its next samples",
                    warn=not step_is_same,
                )
            ]
        if saved["position"] is None:
            outcome = "the stream's batches may differ from here on"
        elif saved["layout"] | {"batch_size": live["batch_size"]} == live and self._cut_by is self._dataloader:
            outcome = "the stream goes on with the samples that it has not had"
        else:
            outcome = "the rest of the stream's epoch may repeat or miss samples"
        return [Note("loader", "", f"{' and '.join(causes)}; {outcome}")]

    def _shares_one_order_anew(self, saved: Mapping[str, Any]) -> bool:
        """Whether another number of ranks takes its batches from the same order, which the stop has cut cleanly."""
        layout, live = saved["layout"], self._describe()
        before, now = saved["global_batch"], self._delivery.global_batch
        same_stream = all(layout[key] == live[key] for key in ("workers", "shuffle_seeds")) and not any(
            saved["carried"]
        )
        if not (before and now and same_stream) or layout["replicas"] == live["replicas"]:
            return False
        served = saved["position"]["batches"] * before if saved["position"] else 0
        merges_alike = live["workers"] <= 1 or saved["turn_size"] == self._delivery.turn_size
        return served % now == 0 and merges_alike

    def batches_served(self, saved: Mapping[str, Any]) -> int:
        batches, before, now = saved["position"]["batches"], saved["global_batch"], self._delivery.global_batch
        return batches * before // now if before and now else batches

    def start(self, seed: int, number: int) -> StreamEpoch:
        if self._has_resumed:
            self._tracked.forget_positions()
        start = self._tracked.begin_pass()
        self._tracked.has_run |= not self._cut_by.num_workers
        self._tell_epoch(seed, number)
        if len(self._carried) != (workers := self._dataloader.num_workers or 1):
            self._carried = [None] * workers
        outside = Outside({} if self._cut_by.num_workers else self._tracked.objects)
        return StreamEpoch(seed, number, start, self._carried, outside)

    def _tell_epoch(self, seed: int, number: int) -> None:
        if self._owner.tells_epoch and hasattr(self._dataloader.dataset, "set_epoch"):
            with self._workers_copy.telling_epoch(number) if self._workers_copy else nullcontext():
                set_epoch(self._dataloader.dataset, seed, number)

    def resume(self, seed: int, saved: Mapping[str, Any]) -> StreamEpoch:
        position, fit = saved["position"], self._fit(saved)
        replay = Replay(self._tracked, saved["memory"], position["memory"], fit)
        epoch, self._has_resumed = self.start(seed, position["epoch"]), True
        if not self._layout_notes(saved):
            epoch.skip_to(position, saved["first_version"])
            self._resumption = _Resumption(replay, position["drawn_ahead"])
            return epoch
        batches = self.batches_served(saved)
        if self._shares_one_order_anew(saved):
            self._resumption = _Resumption(replay, None, passed_over=batches)
            return epoch
        self._resumption = _Resumption(replay, None)
        samples = [share["progress"]["skipped"] + share["progress"]["samples"] for share in position["shares"]]
        if not self._same_shares(saved):
            each = sum(samples) * saved["layout"]["replicas"] // (world()[1] * epoch.workers)
            samples = [each] * epoch.workers
        epoch.skip_samples(samples, batches)
        return epoch

    def run(self, epoch: StreamEpoch) -> Iterator[tuple[Reading, Any]]:
        workers = self._workers_for(epoch.seed)
        answers = workers.run(epoch.tasks(), mix(epoch.seed, 0 if workers.persistent else epoch.number, "workers"))
        answers = epoch.outside.reading(answers)
        repeated = all(list(islice(answers, epoch.workers)))
        batches, resumption, self._resumption = filter(epoch.takes, answers), self._resumption, None
        if not repeated:
            self.surprises.warn(
                "The stream does not serve the data that it served before the stop, so the resume is not exact. The "
                "rest of this epoch may repeat or miss samples. Build the stream as before, over the same data, and "
                "let it draw only from the global generators or from ones that it alone seeds or holds."
            )
        if resumption is not None:
            for reading, _ in islice(batches, resumption.passed_over):
                epoch.served(reading)
            is_at_stop = repeated and resumption.drawn_ahead is not None
            batches = chain(list(islice(batches, resumption.drawn_ahead if is_at_stop else 0)), batches)  # type: ignore[assignment]
            has_sought = epoch.has_bookmarks and not self._dataloader.num_workers

            def keeps(name: str) -> bool:
                """A stream that has gone on from a bookmark has put its own attributes right."""
                return not is_at_stop or (has_sought and has_state(self._tracked.holder_of(name)))

            self.surprises.warn_of(resumption.replay.finish(keeps))
        return map(self._take, batches)

    def _take(self, made: tuple[Reading, Any]) -> tuple[Reading, Any]:
        self._tracked.note_first_batch()
        return made

    def flag_last(self, epoch: StreamEpoch, made: Iterator[tuple[Reading, Any]]) -> Iterator[tuple[Reading, Any, bool]]:
        ahead = next(made, None)
        while ahead is not None:
            current, ahead = ahead, next(made, None)
            yield *current, ahead is None

    def pass_over(self, epoch: StreamEpoch, batches: int) -> None:
        for reading, _ in islice(self.run(epoch), batches):
            epoch.served(reading)

    def reclaim(self, epoch: StreamEpoch) -> bool:
        self._tell_epoch(epoch.seed, epoch.number)
        return is_persistent(self._dataloader)

    def _workers_for(self, seed: int) -> Workers:
        if self._persistent is not None and self._persistent[0] == seed:
            return self._persistent[1]
        reader = StreamReader(self._dataloader, seed, list(self._tracked.plain.values()), self._owner)
        workers = Workers(self._dataloader, reader)
        if workers.persistent:
            self._persistent, self._workers_copy = (seed, workers), WorkersCopy(self._tracked)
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

    def _fit(self, saved: Mapping[str, Any]) -> StateFit:
        layout, live = saved["layout"], self._describe()
        if all(layout[key] == live[key] for key in ("length", "replicas", "rank")):
            return StateFit()
        if self._shares_one_order_anew(saved):
            return StateFit(is_same=False)
        is_seeded_like = layout["rank"] == live["rank"] or self._tracked.is_seeded_like(
            saved["origin"], saved["memory"]
        )
        return StateFit(is_seeded_like, tables=False, is_same=False)


class StreamEpoch:
    """`start` is the stream's memory when the epoch began. `carried` is kept up to date for the next epoch."""

    def __init__(self, seed: int, number: int, start: dict[str, Any], carried: Carried, outside: Outside) -> None:
        self.seed, self.number, self.batches, self.outside = seed, number, 0, outside
        self.first_version = VERSION  # Of the loader's state when the epoch began.
        self._start, self._carried, self._carried_at_start = start, carried, list(carried)
        self._progress = [ShareProgress() for _ in carried]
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

    def skip_to(self, saved: Mapping[str, Any], first_version: int) -> None:
        self.first_version = first_version
        self.batches, self._turn, shares = saved["batches"], saved["turn"], saved["shares"]
        self._progress = [ShareProgress(**share["progress"]) for share in shares]
        self._bookmarks = [share["bookmark"] and pickle.dumps(share["bookmark"]) for share in shares]
        self._carried_at_start = [share["memory"] for share in shares]

    def skip_samples(self, samples: list[int], batches: int) -> None:
        """Go on after this many samples of each worker's share, whatever they were."""
        self.batches, self._progress = batches, [ShareProgress(skipped=count) for count in samples]

    def tasks(self) -> Iterator[Open | int | None]:
        """For workers that take them in turn: an `Open` each, then their numbers until all have ended."""
        self._ended, self._taken = set(), self.batches
        shares = zip(self._carried_at_start, self._progress, self._bookmarks, strict=True)
        opening: list[Open | None] = [Open(self.number, self.first_version, *share) for share in shares]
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
