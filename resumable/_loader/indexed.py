"""A dataset with indices. An epoch starts anywhere, since a sampler can be run forward without reading a sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice, starmap
from typing import Any

from torch.utils.data import DataLoader, Dataset, Subset

from .._generators import global_generators, preserved
from .digest import digest
from .holdings import find_generators, holdings
from .memory import portable, unsaved_in
from .order import BatchTask, IndexEpoch
from .randomness import mix, seed_all
from .samplers import SamplerMemory
from .sampling import Sampling, differences, length_of
from .source import Cause, Owner, Surprises
from .workers import Maker, Workers, is_persistent


class Indexed:
    format, kind = "resumable_loader", "a dataset with indices"

    def __init__(self, dataloader: DataLoader[Any], owner: Owner) -> None:
        self._dataloader, self._owner = dataloader, owner
        self._memory = SamplerMemory(dataloader)
        layout = Sampling(dataloader)
        self._built_batch_size, self._built_length = layout.batch_size, layout.length
        self._subsets = _hash_of_subsets(dataloader.dataset)
        self._late_generators: set[str] = set()  # Made while a batch was, and so not seeded for it.
        self.surprises = Surprises()
        self._crew: tuple[BatchMaker, Workers] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_crew": None}

    def capture(self, epoch: IndexEpoch | None) -> dict[str, Any]:
        sampling = epoch.sampling if epoch else Sampling(self._dataloader)
        layout = self._describe(sampling)
        resized = layout["length"] != self._built_length and self._restores_length()
        return {
            "origin": self._memory.origin,
            "layout": layout,
            "global_batch": sampling.global_batch,
            "sees_all": sampling.sees_all,
            "accumulation": self._owner.accumulation,
            "shuffle": {"seed": epoch.shuffle_seed, "kept": epoch.keeps_shuffle} if epoch else None,
            "sampler": self._memory.capture(),
            **({"built_length": self._built_length} if resized else {}),
            **({"subsets": self._subsets} if self._subsets is not None else {}),
            **({"late_generators": sorted(self._late_generators)} if self._late_generators else {}),
        }

    def restore(self, saved: Mapping[str, Any]) -> int | None:
        self.surprises = Surprises()
        self._memory.restore(self._fitted(saved, saved["sampler"]))
        return self._memory.seed_from(saved, self._describe()["rank"])

    def changes(self, saved: Mapping[str, Any]) -> list[Cause]:
        position, layout_changes = saved["position"], self._layout_changes(saved)
        changes: list[str] = []
        has_other_subsets = self._subsets is not None and saved.get("subsets", self._subsets) != self._subsets
        if has_other_subsets and not layout_changes and not self._owner.holds(self._dataloader.dataset):
            changes.append("its Subset has other samples than before. Give random_split a generator with a fixed seed")
        workers_start_anew = position is None and self._dataloader.num_workers and not is_persistent(self._dataloader)
        if not workers_start_anew:
            changes += [
                f"{path} is a generator that is created on first use, so its draws start over. Create it in __init__"
                for path in saved.get("late_generators", ())
            ]
        return [*layout_changes, *map(Cause, changes + unsaved_in([(position or saved)["sampler"]]))]

    def _layout_changes(self, saved: Mapping[str, Any]) -> list[Cause]:
        changed, position = differences(saved["layout"], self._foreseen(saved)), saved["position"]
        if not changed:
            rank = f"it was saved by rank {saved['layout']['rank']}, so this rank's random draws will differ"
            return [] if self._seeded_like(saved) else [Cause(rank)]
        causes, sampling = " and ".join(changed.values()), Sampling(self._dataloader)
        step_is_same = "length" not in changed and self._owner.takes_same_step(saved, sampling.global_batch)
        if position is None:
            return [Cause(causes, warns=not step_is_same)]
        saw_all = saved.get("sees_all", False) or saved["layout"]["replicas"] == 1
        same_order = sampling.recuts and (
            changed.keys() == {"batch_size"} or (step_is_same and saw_all and sampling.sees_all)
        )
        if same_order or (position["seen"] is not None and sampling.sees_all):
            return [Cause(f"{causes}; the epoch goes on with the samples that it has not had", warns=not step_is_same)]
        return [Cause(f"{causes}; with this sampler, the rest of the epoch may repeat or miss samples")]

    def batches_served(self, saved: Mapping[str, Any]) -> int:
        batches, before, sampling = saved["position"]["batches"], saved.get("global_batch"), Sampling(self._dataloader)
        is_cut_anew = before not in (None, sampling.global_batch) and sampling.recuts and sampling.sees_all
        if not is_cut_anew or length_of(sampling.source) is None:
            return batches
        return len(self._dataloader) - sampling.batches_left(batches * before)

    def start(self, seed: int, number: int) -> IndexEpoch:
        self._begin(seed, number)
        start = self._memory.capture()
        self._memory.begin_epoch()
        return IndexEpoch(Sampling(self._dataloader), seed, number, start, sets_epoch=self._owner.sets_epoch)

    def resume(self, seed: int, saved: Mapping[str, Any]) -> IndexEpoch:
        position, batches = saved["position"], self.batches_served(saved)
        self._begin(seed, position["epoch"])
        start, shuffle = self._fitted(saved, position["sampler"]), self._shuffle_to_keep(saved)

        def restart(omitted: bytes | None) -> IndexEpoch:
            self._memory.restore(start)
            self._memory.begin_epoch()
            options = {"sets_epoch": self._owner.sets_epoch, "omitted": omitted, "kept_shuffle": shuffle}
            epoch = IndexEpoch(Sampling(self._dataloader), seed, position["epoch"], start, **options)
            epoch.batches = batches
            return epoch

        epoch = restart(position["omitted"])
        live = self._describe(epoch.sampling)
        unforeseen = [] if self._layout_changes(saved) else list(differences(saved["layout"], live).values())
        has_other_indices = live["rank"] != saved["layout"]["rank"] and not epoch.sampling.sees_all
        if _skip_served(epoch, saved) or has_other_indices:
            if saved["layout"] == live:
                # Once it has been drawn as far as before, the sampler can take what changed in it meanwhile.
                epoch.draw(position["drawn_ahead"])
                self._memory.restore(self._fitted(saved, saved["sampler"]))
            elif unforeseen:
                self.surprises.warn(f"The resume is not exact: {' and '.join(unforeseen)}.")
            return epoch
        outcome = "The rest of this epoch may repeat or miss samples"
        if position["seen"] is not None and epoch.sampling.sees_all:
            epoch, outcome = restart(position["seen"]), "The epoch goes on with the samples that it has not had"
        if unforeseen:
            self.surprises.warn(f"The resume is not exact: {' and '.join(unforeseen)}. {outcome}.")
        elif not self._was_foretold(saved, recovered=position["seen"] is not None and epoch.sampling.sees_all):
            self.surprises.warn(
                f"The sampler does not repeat the order that it gave before the stop, so the resume is not exact. "
                f"{outcome}. Build the sampler as before, and let it draw only from the global generators or from "
                "ones that it keeps as attributes."
            )
        return epoch

    def _was_foretold(self, saved: Mapping[str, Any], *, recovered: bool) -> bool:
        """Whether the load's report has said what a sampler with another order does to the epoch."""
        return any(recovered or cause.warns for cause in self.changes(saved))

    def _shuffle_to_keep(self, saved: Mapping[str, Any]) -> Any:
        """Frameworks choose the sampler by the number of ranks. An epoch keeps the order with which it began."""
        shuffle, changed = saved.get("shuffle"), differences(saved["layout"], self._describe())
        keeps = shuffle and "length" not in changed and (shuffle["kept"] or "replicas" in changed)
        return shuffle["seed"] if shuffle and keeps else None

    def run(self, epoch: IndexEpoch) -> Iterator[tuple[int, Any]]:
        assert self._crew is not None
        maker, workers = self._crew
        return starmap(self._take, workers.run(epoch.tasks(), mix(maker.seed, epoch.number, "workers")))

    def _take(self, number: int, batch: Any, late_generators: list[str]) -> tuple[int, Any]:
        self._late_generators.update(late_generators)
        return number, batch

    def flag_last(self, epoch: IndexEpoch, made: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any, bool]]:
        return ((number, batch, not epoch.has_batch(number + 1)) for number, batch in made)

    def pass_over(self, epoch: IndexEpoch, batches: int) -> None:
        for task in islice(epoch.tasks(), batches):
            epoch.served(task.number)

    def reclaim(self, epoch: IndexEpoch) -> bool:
        assert self._crew is not None
        maker, workers = self._crew
        maker.begin(epoch.number)
        return workers.persistent

    def _begin(self, seed: int, number: int) -> None:
        maker, workers = self._crew or (None, None)
        if maker is None or workers is None or not workers.persistent or maker.seed != seed:
            maker = BatchMaker(self._dataloader, seed, sets_epoch=self._owner.sets_epoch)
            self._crew = maker, Workers(self._dataloader, maker)
        maker.begin(number)

    def _describe(self, layout: Sampling | None = None) -> dict[str, Any]:
        # A batch size that the run itself has changed comes back with the sampler's state.
        return (layout or Sampling(self._dataloader)).describe() | {"batch_size": self._built_batch_size}

    def _restores_length(self) -> bool:
        """Whether a length that the run itself has changed comes back, with the dataset's epoch or its own entry."""
        dataset = self._dataloader.dataset
        return hasattr(dataset, "set_epoch") or self._owner.holds(dataset)

    def _foreseen(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The description as it will be when the first iterator is made."""
        comes_back = saved.get("built_length", -1) == self._built_length and self._restores_length()
        return self._describe() | ({"length": saved["layout"]["length"]} if comes_back else {})

    def _seeded_like(self, saved: Mapping[str, Any]) -> bool:
        return self._memory.seeded_like(saved, self._describe()["rank"])

    def _fitted(self, saved: Mapping[str, Any], sampler: dict[str, Any]) -> dict[str, Any]:
        live = self._foreseen(saved)
        keys = ["length", "replicas", "rank", *([] if Sampling(self._dataloader).recuts else ["batch_size"])]
        same_data = all(saved["layout"][key] == live[key] for key in keys)
        return portable(sampler, keep_generators=self._seeded_like(saved), keep_tables=same_data)


def _skip_served(epoch: IndexEpoch, saved: Mapping[str, Any]) -> bool:
    """Pass over the indices that were served before the stop. False if they are not the same ones."""
    position, sampling = saved["position"], epoch.sampling
    # Release 0.2 counted and hashed only one rank's indices, except with torch's own DistributedSampler.
    is_one_ranks = "sees_all" not in saved and saved["layout"]["replicas"] > 1 and position["seen"] is None
    if (
        is_one_ranks
        and sampling.sees_all
        and saved["layout"]["replicas"] == sampling.replicas
        and sampling.global_batch
    ):
        same_size = saved["layout"]["batch_size"] == sampling.batch_size
        epoch.skip(position["batches"] * sampling.global_batch if same_size else position["samples"])
        return True
    return epoch.skip(position["samples"]) == position["digest"]


def _hash_of_subsets(dataset: object) -> int | None:
    """Of the indices of each `Subset` in the dataset. `random_split` draws new ones in a run that is not seeded."""
    held = holdings({"": dataset}, closed=lambda value: not isinstance(value, Dataset)).values()
    indices = [subset.indices for subset in held if type(subset) is Subset]
    return digest(indices) if indices else None


class BatchMaker(Maker):
    def __init__(self, dataloader: DataLoader[Any], seed: int, *, sets_epoch: bool) -> None:
        super().__init__(dataloader)
        self.seed, self._sets_epoch = seed, sets_epoch
        self._batched = dataloader.batch_sampler is not None
        self._epoch: int | None = None
        self._own: dict[str, Any] | None = None  # The generators that the dataset holds, once they are looked for.
        self._in_worker = False

    def start_worker(self, worker_id: int) -> None:
        super().start_worker(worker_id)
        self._own, self._in_worker = None, True

    def begin(self, epoch: int) -> None:
        """Tell the dataset its epoch, before a sampler looks at it."""
        self._epoch, self._own = epoch, None
        if self._sets_epoch and callable(getattr(self.dataset, "set_epoch", None)):
            self._seeded(mix(self.seed, epoch, "dataset"), self.dataset.set_epoch, epoch)
            self._own = None

    def __getitem__(self, task: BatchTask) -> tuple[int, Any, list[str]]:
        """The batch's number, the batch, and the generators that the dataset created as it made the batch."""
        if task.epoch != self._epoch:  # A persistent worker has its own copy of the dataset.
            self.begin(task.epoch)
        is_first = self._own is None
        batch = self._seeded(task.seed, self._make, task.indices)
        held = find_generators(self.dataset, self.collate) if is_first else {}
        return task.number, batch, [path for path in held if path not in (self._own or {})]

    def _seeded(self, seed: int, work: Callable[[Any], Any], argument: Any) -> Any:
        if self._own is None:
            self._own = find_generators(self.dataset, self.collate)
        own = list(self._own.values())
        # In a worker, no training loop draws from the same generators.
        with preserved([] if self._in_worker else [*global_generators(), *own]):
            seed_all(seed, own)
            return work(argument)

    def _make(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            return self.collate(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return self.collate(dataset.__getitems__(indices))
        return self.collate([dataset[index] for index in indices])
