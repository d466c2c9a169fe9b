"""Starting and resuming the epochs of a dataset with indices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice, starmap
from typing import Any

from torch.utils.data import DataLoader, Dataset, Subset

from ..digest import digest
from ..holdings import holdings
from ..layout import Layout, differences
from ..memory import portable, unsaved_in
from ..owner import Owner
from ..randomness import mix
from ..samplers import SamplerMemory
from ..source import Surprises
from ..workers import Workers, is_persistent
from .epoch import Epoch
from .maker import BatchMaker


class Indexed:
    format, kind = "resumable_loader", "a dataset with indices"

    def __init__(self, dataloader: DataLoader[Any], owner: Owner) -> None:
        self._dataloader, self._owner = dataloader, owner
        self._memory = SamplerMemory(dataloader)
        layout = Layout(dataloader)
        self._built_batch_size, self._built_length = layout.batch_size, layout.length
        self._subsets = _hash_of_subsets(dataloader.dataset)
        self._late_generators: set[str] = set()  # Made while a batch was, and so not seeded for it.
        self.surprises = Surprises()
        self._crew: tuple[BatchMaker, Workers] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_crew": None}

    def capture(self, epoch: Epoch | None) -> dict[str, Any]:
        layout = self._describe(epoch.layout if epoch else None)
        resized = layout["length"] != self._built_length and self._restores_length()
        return {
            "origin": self._memory.origin,
            "layout": layout,
            "sampler": self._memory.capture(),
            **({"built_length": self._built_length} if resized else {}),
            **({"subsets": self._subsets} if self._subsets is not None else {}),
            **({"late_generators": sorted(self._late_generators)} if self._late_generators else {}),
        }

    def restore(self, saved: Mapping[str, Any]) -> int | None:
        self.surprises = Surprises()
        self._memory.restore(self._fitted(saved, saved["sampler"]))
        return self._memory.seed_from(saved, self._describe()["rank"])

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        position = saved["position"]
        changes = self._layout_changes(saved)
        has_other_subsets = self._subsets is not None and saved.get("subsets", self._subsets) != self._subsets
        if has_other_subsets and not changes and not self._owner.holds(self._dataloader.dataset):
            changes.append("its Subset has other samples than before. Give random_split a generator with a fixed seed")
        workers_start_anew = position is None and self._dataloader.num_workers and not is_persistent(self._dataloader)
        if not workers_start_anew:
            changes += [
                f"{path} is a generator that is created on first use, so its draws start over. Create it in __init__"
                for path in saved.get("late_generators", ())
            ]
        return changes + unsaved_in([(position or saved)["sampler"]])

    def _layout_changes(self, saved: Mapping[str, Any]) -> list[str]:
        changed = differences(saved["layout"], self._foreseen(saved))
        causes, position, layout = list(changed.values()), saved["position"], Layout(self._dataloader)
        if not causes and not self._seeded_like(saved):
            return [f"it was saved by rank {saved['layout']['rank']}, so this rank's random draws will differ"]
        if position is None or not causes:
            return causes
        same_order = changed.keys() == {"batch_size"} and layout.recuts
        if same_order or (position["seen"] is not None and layout.sees_all):
            return [f"{' and '.join(causes)}; the epoch goes on with the samples that it has not had"]
        return [f"{' and '.join(causes)}; with this sampler, the rest of the epoch may repeat or miss samples"]

    def start(self, seed: int, number: int) -> Epoch:
        self._begin(seed, number)
        start = self._memory.capture()
        self._memory.begin_epoch()
        return Epoch(Layout(self._dataloader), seed, number, start)

    def resume(self, seed: int, saved: Mapping[str, Any]) -> Epoch:
        position = saved["position"]
        self._begin(seed, position["epoch"])
        start = self._fitted(saved, position["sampler"])

        def restart(omitted: bytes | None) -> Epoch:
            self._memory.restore(start)
            self._memory.begin_epoch()
            return Epoch(Layout(self._dataloader), seed, position["epoch"], start, omitted)

        epoch = restart(position["omitted"])
        live = self._describe(epoch.layout)
        unforeseen = [] if self._layout_changes(saved) else list(differences(saved["layout"], live).values())
        has_other_indices = live["rank"] != saved["layout"]["rank"] and not epoch.layout.sees_all
        if epoch.skip_to(position) or has_other_indices:
            if saved["layout"] == live:
                # Once it has been drawn as far as before, the sampler can take what changed in it meanwhile.
                epoch.draw(position["drawn_ahead"])
                self._memory.restore(self._fitted(saved, saved["sampler"]))
            elif unforeseen:
                self.surprises.warn(f"The resume is not exact: {' and '.join(unforeseen)}.")
            return epoch
        outcome = "The rest of this epoch may repeat or miss samples"
        if position["seen"] is not None and epoch.layout.sees_all:
            epoch, outcome = restart(position["seen"]), "The epoch goes on with the samples that it has not had"
            epoch.batches = position["batches"]
        if unforeseen:
            self.surprises.warn(f"The resume is not exact: {' and '.join(unforeseen)}. {outcome}.")
        elif not self.changes(saved):  # Or else the load has reported it.
            self.surprises.warn(
                f"The sampler does not repeat the order that it gave before the stop, so the resume is not exact. "
                f"{outcome}. Build the sampler as before, and let it draw only from the global generators or from "
                "ones that it keeps as attributes."
            )
        return epoch

    def run(self, epoch: Epoch) -> Iterator[tuple[int, Any]]:
        assert self._crew is not None
        maker, workers = self._crew
        return starmap(self._take, workers.run(epoch.tasks(), mix(maker.seed, epoch.number, "workers")))

    def _take(self, number: int, batch: Any, late_generators: list[str]) -> tuple[int, Any]:
        self._late_generators.update(late_generators)
        return number, batch

    def pass_over(self, epoch: Epoch, batches: int) -> None:
        for task in islice(epoch.tasks(), batches):
            epoch.served(task.number)

    def reclaim(self, epoch: Epoch) -> bool:
        assert self._crew is not None
        maker, workers = self._crew
        maker.begin(epoch.number)
        return workers.persistent

    def _begin(self, seed: int, number: int) -> None:
        maker, workers = self._crew or (None, None)
        if maker is None or workers is None or not workers.persistent or maker.seed != seed:
            maker = BatchMaker(self._dataloader, seed)
            self._crew = maker, Workers(self._dataloader, maker)
        maker.begin(number)

    def _describe(self, layout: Layout | None = None) -> dict[str, Any]:
        # A batch size that the run itself has changed comes back with the sampler's state.
        return (layout or Layout(self._dataloader)).describe() | {"batch_size": self._built_batch_size}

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
        keys = ["length", "replicas", "rank", *([] if Layout(self._dataloader).recuts else ["batch_size"])]
        same_data = all(saved["layout"][key] == live[key] for key in keys)
        return portable(sampler, keep_generators=self._seeded_like(saved), keep_tables=same_data)


def _hash_of_subsets(dataset: object) -> int | None:
    """Of the indices of each `Subset` in the dataset. `random_split` draws new ones in a run that is not seeded."""
    held = holdings({"": dataset}, closed=lambda value: not isinstance(value, Dataset)).values()
    indices = [subset.indices for subset in held if type(subset) is Subset]
    return digest(indices) if indices else None
