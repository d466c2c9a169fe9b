"""A dataset with indices. An epoch starts anywhere, since a sampler can be run forward without reading a sample."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice, starmap
from typing import Any

from torch.utils.data import DataLoader, Dataset, Subset

from .._errors import UserCodeError, user_code
from .._format.tree import is_flat
from .._graph import Ignored, Note, Terms
from .maker import BatchMaker
from .named_globals import named_generators
from .order import IndexEpoch
from .outside import notes_of_models, notes_of_obstacles
from .randomness import mix
from .replay import Replay, WorkersCopy, notes_of_missed
from .sampling import Sampling, differences, is_seedable, length_of, released_sampler_roots, sampler_roots
from .scope import DataScope
from .source import VERSION, Owner, Surprises
from .tracked import StateFit, Tracked, lost_in
from .workers import Workers, is_persistent

State = Mapping[str, Any]
_IN_WORKERS = "in each worker's copy, which no save can see; create a generator in __init__, and count in the loop"
_OTHER_SUBSET = "its Subset has other samples than before. Give random_split a generator with a fixed seed"


def data_roots(dataloader: DataLoader[Any]) -> dict[str, Any]:
    return {"dataset": dataloader.dataset, "collate_fn": dataloader.collate_fn}


def track_samplers(dataloader: DataLoader[Any], owner: Owner, data: Tracked | None = None) -> Tracked:
    """Without the dataset. If that is tracked as `data`, also without the datasets that it wraps."""
    closed = [value for value in (data.objects.values() if data else ()) if isinstance(value, Dataset)]
    roots = sampler_roots(dataloader).values()
    closed = [value for value in (dataloader.dataset, *closed) if not any(value is root for root in roots)]
    scope, named = DataScope(closed), named_generators(sampler_roots(dataloader), closed)
    for sampler in filter(is_seedable, roots):
        scope.hide(sampler, "initial_seed")
    released_roots = partial(released_sampler_roots, dataloader)
    return Tracked(lambda: sampler_roots(dataloader) | named, scope, owner, released_roots=released_roots)


class Indexed:
    format, kind = "resumable_loader", "a dataset with indices"

    def __init__(self, dataloader: DataLoader[Any], owner: Owner) -> None:
        self._dataloader, self._owner = dataloader, owner
        self._data = Tracked(partial(data_roots, dataloader), DataScope(), owner, replays=False)
        self._samplers = track_samplers(dataloader, owner, self._data)
        self._built = Sampling(dataloader).describe()
        self._first_version = VERSION
        self._crew: tuple[BatchMaker, Workers] | None = None
        self._workers_copy: WorkersCopy | None = None
        self._in_workers: dict[str, str] | None = None  # What moves on in a worker's copy. None before a probe.
        self._was_read_here = False  # Whether the loaded state is of a loader without workers.
        self._last_indices: Any = None
        self.surprises = Surprises()

    def capture(self, epoch: IndexEpoch | None) -> dict[str, Any]:
        sampling, samplers = epoch.sampling if epoch else Sampling(self._dataloader), self._samplers.capture()
        layout, ignored, position = self._describe(sampling), Ignored(self._owner.ignore), epoch and epoch.state_dict()
        has_workers = self._dataloader.num_workers > 0
        workers_go_on = has_workers and (epoch is not None or is_persistent(self._dataloader))
        in_workers = self._in_workers or {} if workers_go_on else {}
        data = self._data.capture()
        missed = self._workers_copy.missed(data["names"]) if self._workers_copy and workers_go_on else []
        if position:
            position["sampler"] = self._samplers.start_to_store(position["sampler"], samplers)
        return {
            "first_version": self._first_version,
            "origin": self._samplers.origin,
            "layout": layout,
            "built_length": self._built["length"],
            "workers": self._dataloader.num_workers,
            "global_batch": sampling.global_batch,
            "sees_all": sampling.sees_all,
            "accumulation": self._owner.accumulation,
            "shuffle": {"seed": epoch.shuffle_seed, "kept": epoch.keeps_shuffle} if epoch else None,
            "sampler": samplers,
            "sampler_seeds": [sampler.initial_seed for sampler in sampling.samplers if is_seedable(sampler)],
            "data": data,
            "seeded": self._crew[0].seeded_names() if self._crew and epoch and not has_workers else None,
            "last_indices": _storable(self._last_indices),
            "in_workers": {name: why for name, why in in_workers.items() if not ignored(name)},
            "uncopied": [name for name in missed if not ignored(name)],
            "obstacles": epoch.outside.obstacles(ignored) if epoch else {},
            "position": position,
        }

    def restore(self, saved: State, terms: Terms) -> int | None:
        self.surprises, self._first_version = Surprises(), saved["first_version"]
        self._was_read_here, self._last_indices = saved["workers"] == 0, saved["last_indices"]
        data_fit, sampler_fit = self._fits(saved)
        if is_persistent(self._dataloader):  # Their copy of the dataset is of another moment.
            self._crew = self._workers_copy = None
        if saved["data"] is not None:
            if saved["data"]["has_opened"] and data_fit.tables:
                self._reopen()
            subsets = self._subset_indices().difference(saved["data"]["names"])
            roots = self._data.restore(saved["data"], data_fit, replace(terms, skips=subsets.__contains__))
            self._dataloader.collate_fn = roots["collate_fn"]
        self._samplers.restore(saved["sampler"], sampler_fit, terms)
        self._restore_sampler_seeds(saved)
        if saved["seed"] is None or sampler_fit.generators:
            return saved["seed"]
        return mix(saved["seed"], self._samplers.origin)

    def _reopen(self) -> None:
        """Make the last batch again, so that the dataset has the files open that its saved attributes speak of."""
        if self._last_indices is not None:
            with suppress(UserCodeError, OSError), user_code():  # The epoch's own batches will show what is wrong.
                self._new_maker(0).make(self._last_indices, 0)

    def _restore_sampler_seeds(self, saved: State) -> None:
        """accelerate's sampler takes its seed from the process, so that is not the code's to decide."""
        if seeds := saved.get("sampler_seeds"):
            for sampler, seed in zip(filter(is_seedable, Sampling(self._dataloader).samplers), seeds, strict=False):
                sampler.initial_seed = seed

    def _subset_indices(self) -> set[str]:
        """By name. They are not restored, since the other part of a random split would then overlap with them."""
        lists = {id(value.indices) for value in self._data.objects.values() if type(value) is Subset}
        return {name for name, value in self._data.objects.items() if id(value) in lists}

    def notes(self, saved: State, terms: Terms) -> list[Note]:
        data_fit, sampler_fit = self._fits(saved)
        notes = self._samplers.notes(saved["sampler"], sampler_fit, terms)
        notes += self._data.notes(saved["data"], data_fit, terms) if saved["data"] is not None else ()
        subsets = self._subset_indices()
        notes = [Note("loader", note.name, _OTHER_SUBSET) if note.name in subsets else note for note in notes]
        return self._layout_notes(saved) or notes + self._notes_of_models(saved)

    def _notes_of_models(self, saved: State) -> list[Note]:
        """A sampler is run again from the epoch's start, and workers have the weights with which they began."""
        dataset, is_in_epoch = self._dataloader.dataset, saved["position"] is not None
        roots = sampler_roots(self._dataloader) if is_in_epoch else {}
        closed = [*self._samplers.plain.values(), *self._data.plain.values()]
        if saved["workers"] and (is_in_epoch or is_persistent(self._dataloader)):
            roots = data_roots(self._dataloader) | roots
        else:
            closed.append(dataset)
        return notes_of_models(roots, closed, self._owner.entries().values(), saved["sampler"])

    def lost(self, saved: State) -> list[Note]:
        return [
            *lost_in([saved["data"], (saved["position"] or saved)["sampler"]]),
            *(Note("unsaved", name, f"{why} {_IN_WORKERS}") for name, why in saved["in_workers"].items()),
            *notes_of_missed(saved["uncopied"]),
            *notes_of_obstacles(saved),
        ]

    def _layout_notes(self, saved: State) -> list[Note]:
        changed, position = differences(saved["layout"], self._foreseen(saved)), saved["position"]
        if not changed:
            rank = f"it was saved by rank {saved['layout']['rank']}, so this rank's random draws will differ"
            return [] if self._is_seeded_like(saved) else [Note("loader", "", rank)]
        causes, sampling = " and ".join(changed.values()), Sampling(self._dataloader)
        step_is_same = "length" not in changed and self._owner.takes_same_step(saved, sampling.global_batch)
        if position is None:
            return [Note("loader", "", causes, warn=not step_is_same)]
        is_shared_anew = step_is_same and saved["sees_all"] and sampling.sees_all
        keeps_order = sampling.recuts and (changed.keys() == {"batch_size"} or is_shared_anew)
        if keeps_order or (position["seen"] is not None and sampling.sees_all):
            outcome = "the epoch goes on with the samples that it has not had"
            return [Note("loader", "", f"{causes}; {outcome}", warn=not step_is_same)]
        return [Note("loader", "", f"{causes}; with this sampler, the rest of the epoch may repeat or miss samples")]

    def batches_served(self, saved: State) -> int:
        batches, before, sampling = saved["position"]["batches"], saved["global_batch"], Sampling(self._dataloader)
        is_cut_anew = before not in (None, sampling.global_batch) and sampling.recuts and sampling.sees_all
        if not is_cut_anew or length_of(sampling.source) is None:
            return batches
        return len(self._dataloader) - sampling.batches_left(batches * before)

    def start(self, seed: int, number: int) -> IndexEpoch:
        self._begin(seed, number)
        start, objects = self._samplers.begin_pass(), self._samplers.objects
        return IndexEpoch(Sampling(self._dataloader), seed, number, start, objects, sets_epoch=self._owner.tells_epoch)

    def resume(self, seed: int, saved: State) -> IndexEpoch:
        position, (data_fit, sampler_fit) = saved["position"], self._fits(saved)
        batches, shuffle = self.batches_served(saved), self._shuffle_to_keep(saved)
        # The dataset has been told this epoch before, and a sampler may edit it.
        data = saved["data"] and Replay(self._data, saved["data"], None, data_fit)
        maker = self._begin(seed, position["epoch"])

        def restart(omitted: bytes | None) -> tuple[IndexEpoch, Replay]:
            replay = Replay(self._samplers, saved["sampler"], position["sampler"], sampler_fit)
            start, objects = self._samplers.begin_pass(), self._samplers.objects
            options = {"sets_epoch": self._owner.tells_epoch, "omitted": omitted, "kept_shuffle": shuffle}
            epoch = IndexEpoch(Sampling(self._dataloader), seed, position["epoch"], start, objects, **options)
            epoch.batches = batches
            return epoch, replay

        if data:
            self.surprises.warn_of(data.finish())
        epoch, replay = restart(position["omitted"])
        live = self._describe(epoch.sampling)
        has_other_indices = live["rank"] != saved["layout"]["rank"] and not epoch.sampling.sees_all
        has_repeated = _skip_served(epoch, saved) or has_other_indices
        can_recover = position["seen"] is not None and epoch.sampling.sees_all
        if can_recover and epoch.sampling.shares_custom_batches and differences(saved["layout"], live):
            has_repeated = False  # The stop may lie inside what is now one batch of each rank.
        if has_repeated and saved["layout"] == live:
            epoch.draw(position["drawn_ahead"])  # As far as before, so that it can take what has changed meanwhile.
            self.surprises.warn_of(replay.finish())
        elif not has_repeated and can_recover:
            epoch, replay = restart(position["seen"])
        if data:
            self.surprises.warn_of(data.finish())
        if saved["seeded"] is not None:
            maker.seed_only(saved["seeded"])
        self._warn_of_order(saved, live, has_repeated=has_repeated, has_recovered=can_recover)
        return epoch

    def _warn_of_order(self, saved: State, live: dict[str, Any], *, has_repeated: bool, has_recovered: bool) -> None:
        """Say what the load's report could not know."""
        foretold = [*self._layout_notes(saved), *self.lost(saved)]
        outcome = "" if has_repeated else " The rest of this epoch may repeat or miss samples."
        if has_recovered and not has_repeated:
            outcome = " The epoch goes on with the samples that it has not had."
        if not foretold and (changed := differences(saved["layout"], live)):
            self.surprises.warn(f"The resume is not exact: {' and '.join(changed.values())}.{outcome}")
        elif not has_repeated and not any(has_recovered or note.warn for note in foretold):
            self.surprises.warn(
                f"The sampler does not repeat the order that it gave before the stop, so the resume is not exact."
                f"{outcome} Build the sampler as before, and let it draw only from the global generators or from "
                "ones that it alone holds."
            )

    def _shuffle_to_keep(self, saved: State) -> Any:
        """Frameworks choose the sampler by the number of ranks. An epoch keeps the order with which it began."""
        shuffle, changed = saved["shuffle"], differences(saved["layout"], self._describe())
        keeps = shuffle and "length" not in changed and (shuffle["kept"] or "replicas" in changed)
        return shuffle["seed"] if keeps else None

    def run(self, epoch: IndexEpoch) -> Iterator[tuple[int, Any]]:
        assert self._crew is not None
        maker, workers = self._crew
        if self._dataloader.num_workers and not (workers.persistent and self._workers_copy):
            self._workers_copy = WorkersCopy(self._data)
        maker.probes = self._in_workers is None
        made = workers.run(epoch.tasks(), mix(maker.seed, epoch.number, "workers"))
        return starmap(partial(self._take, epoch), made)

    def _take(self, epoch: IndexEpoch, number: int, batch: Any, probed: dict[str, str] | None) -> tuple[int, Any]:
        self._data.note_first_batch()
        self._samplers.note_first_batch()
        self._last_indices = None if self._dataloader.num_workers else epoch.indices_of(number)
        if probed is not None:
            known, ignored = self._in_workers or {}, Ignored(self._owner.ignore)
            self._in_workers = known | probed
            surprising = [name for name in probed if name not in known and self._was_read_here and not ignored(name)]
            self.surprises.warn_of(Note("unsaved", name, f"{probed[name]} {_IN_WORKERS}") for name in surprising)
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

    def _begin(self, seed: int, number: int) -> BatchMaker:
        maker, workers = self._crew or (None, None)
        if maker is None or hasattr(self._dataloader.dataset, "set_epoch"):
            self._data.begin_pass(with_state=False)
        if maker is None or workers is None or not workers.persistent or maker.seed != seed:
            maker = self._new_maker(seed)
            self._crew, self._workers_copy = (maker, Workers(self._dataloader, maker)), None
        tells_workers = self._owner.tells_epoch and hasattr(self._dataloader.dataset, "set_epoch")
        with self._workers_copy.telling_epoch(number) if self._workers_copy and tells_workers else nullcontext():
            maker.begin(number)
        return maker

    def _new_maker(self, seed: int) -> BatchMaker:
        plain, tells_epoch = list(self._data.plain.values()), self._owner.tells_epoch
        return BatchMaker(self._dataloader, seed, plain, tells_epoch=tells_epoch, first_version=self._first_version)

    def _describe(self, sampling: Sampling | None = None) -> dict[str, Any]:
        # A batch size that the run itself has changed comes back with the sampler's state.
        return (sampling or Sampling(self._dataloader)).describe() | {"batch_size": self._built["batch_size"]}

    def _foreseen(self, saved: State) -> dict[str, Any]:
        """The description as it will be after the load. A length that the run itself has changed comes back."""
        comes_back = saved.get("built_length", -1) == self._built["length"]
        return self._describe() | ({"length": saved["layout"]["length"]} if comes_back else {})

    def _is_seeded_like(self, saved: State) -> bool:
        """False for the state of another rank that had other seeds, whose shuffles this one must not copy."""
        is_same_rank = saved["layout"]["rank"] == self._built["rank"]
        return is_same_rank or self._samplers.is_seeded_like(saved["origin"], saved["sampler"])

    def _fits(self, saved: State) -> tuple[StateFit, StateFit]:
        """Which parts hold here of the saved data, and of the saved samplers."""
        sampling, layout, live = Sampling(self._dataloader), saved["layout"], self._foreseen(saved)
        changed = {key for key in live if layout[key] != live[key]}
        is_seeded_like, other_share = self._is_seeded_like(saved), changed & {"length", "replicas", "rank"}
        # Where all ranks draw one order, each has the same samplers as any other.
        draws_one_order = bool(saved["sees_all"] and sampling.sees_all)
        takes_over = draws_one_order and "replicas" in changed and sampling.shard is not None
        breaks_tables = {"length"} if draws_one_order else {"length", "replicas", "rank"}
        breaks_tables |= set() if sampling.recuts else {"batch_size"}
        return (
            StateFit(is_seeded_like, not other_share, not changed),
            StateFit(is_seeded_like or takes_over, changed.isdisjoint(breaks_tables), not changed),
        )


def _skip_served(epoch: IndexEpoch, saved: State) -> bool:
    """Pass over the indices that were served before the stop. False if they are not the same ones."""
    position, layout, sampling = saved["position"], saved["layout"], epoch.sampling
    # Version 1 counted and hashed only one rank's indices, except with torch's own DistributedSampler.
    is_one_ranks = saved["sees_all"] is None and position["seen"] is None and layout["replicas"] > 1
    if is_one_ranks and sampling.sees_all and not differences(layout, sampling.describe()):
        epoch.skip_batches(position["batches"])
        return True
    return epoch.skip(position["samples"]) == position["digest"]


def _storable(indices: Any) -> Any:
    """One index or a batch of them as plain data, or None."""
    items = indices if isinstance(indices, (list, tuple)) else [indices]
    plain = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    if not all(is_flat(item if isinstance(item, list) else [item]) for item in plain):
        return None
    return plain if items is indices else plain[0]
