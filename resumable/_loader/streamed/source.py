"""Starting and resuming the epochs of a stream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from ..._distributed.group import world
from ..._format.tree import detached_copy
from ..layout import differences, length_of
from ..memory import portable, unsaved_in
from ..randomness import mix
from ..source import Surprises
from ..workers import Workers, is_persistent
from .epoch import Carried, StreamEpoch
from .memory import StreamMemory
from .reader import Reader, Reading, set_epoch


class _Return(NamedTuple):
    """From the start of a resumed epoch to the moment of the stop."""

    memory: dict[str, Any]  # With what the loop has changed in the stream meanwhile.
    drawn_ahead: int | None  # None if the stream is cut or shared out in another way now.


class Streamed:
    """`cut_by` is the loader that makes the batches: the same one, unless the stream is of another loader's batches."""

    format, kind = "resumable_stream", "a stream"

    def __init__(self, dataloader: DataLoader[Any], cut_by: DataLoader[Any]) -> None:
        self._dataloader, self._cut_by = dataloader, cut_by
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
            "memory": self._memory.capture(),
            "carried": detached_copy(self._carried),
        }

    def restore(self, saved: Mapping[str, Any]) -> int | None:
        self.surprises = Surprises()
        self._memory.restore(self._fitted(saved, saved["memory"]))
        self._carried = list(saved["carried"]) if self._same_shares(saved) else []
        return self._memory.seed_from(saved, world()[0])

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        if (position := saved["position"]) is None:
            at_epoch_start = [saved["memory"], *saved["carried"]]
        else:
            at_epoch_start = [position["memory"], *(share["memory"] for share in position["shares"])]
        return self._layout_changes(saved) + unsaved_in(at_epoch_start)

    def _layout_changes(self, saved: Mapping[str, Any]) -> list[str]:
        live = self._describe()
        causes = list(differences(saved["layout"], live).values())
        if not causes and saved["layout"]["rank"] != live["rank"]:
            causes.append(f"it was saved by rank {saved['layout']['rank']}")
        if saved["layout"]["shuffle_seeds"] != live["shuffle_seeds"]:
            causes.append("the stream is shuffled with another seed (give shuffle() the same seed in every run)")
        if not causes or saved["seed"] is None:  # Which means that nothing had been read.
            return []
        if saved["position"] is None:
            outcome = "the stream's batches may differ from here on"
        elif saved["layout"] | {"batch_size": live["batch_size"]} == live and self._cut_by is self._dataloader:
            outcome = "the stream goes on with the samples that it has not had"
        else:
            outcome = "the rest of the stream's epoch may repeat or miss samples"
        return [f"{' and '.join(causes)}; {outcome}"]

    def start(self, seed: int, number: int) -> StreamEpoch:
        if self._has_resumed:
            self._memory.forget_positions()
        start = self._memory.capture()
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
        self._return = _Return(at_stop, None)
        samples = [share["progress"]["skipped"] + share["progress"]["samples"] for share in position["shares"]]
        if not self._same_shares(saved):
            each = sum(samples) * saved["layout"]["replicas"] // (world()[1] * epoch.workers)
            samples = [each] * epoch.workers
        epoch.skip_samples(samples, position["batches"])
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
        # A stream that runs in this process and goes on from a bookmark has put its own attributes right.
        has_sought = epoch.has_bookmarks and not self._dataloader.num_workers
        if has_sought or not repeated or back.drawn_ahead is None:
            self._memory.counts.restore(back.memory["counts"])  # The training may count with the same helper.
            return batches
        ahead = list(islice(batches, back.drawn_ahead))
        self._memory.restore_attributes(back.memory)
        return chain(ahead, batches)

    def pass_over(self, epoch: StreamEpoch, batches: int) -> None:
        for reading, _ in islice(self.run(epoch), batches):
            epoch.served(reading)

    def reclaim(self, epoch: StreamEpoch) -> bool:
        set_epoch(self._dataloader.dataset, epoch.seed, epoch.number)
        return is_persistent(self._dataloader)

    def _workers_for(self, seed: int) -> Workers:
        if self._persistent is not None and self._persistent[0] == seed:
            return self._persistent[1]
        workers = Workers(self._dataloader, Reader(self._dataloader, self._memory, seed))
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
