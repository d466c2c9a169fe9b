"""A dataset with indices: its epochs start anywhere, since a sampler can be run forward without reading a sample."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from .._errors import MismatchError, UnsupportedError, warn
from .epoch import Epoch
from .layout import Layout, differences
from .owner import Owner
from .randomness import mix
from .sampler_state import SamplerState, portable
from .workers import Workers

VERSION = 1
_FIELDS = {"resumable_loader", "seed", "origin", "next_epoch", "layout", "sampler", "position"}


class Indexed:
    def __init__(self, dataloader: DataLoader[Any], owner: Owner) -> None:
        self._dataloader, self._owner = dataloader, owner
        self._sampler_state = SamplerState(dataloader)
        layout = Layout(dataloader)
        self._built_batch_size, self._built_length = layout.batch_size, layout.length
        self._workers: Workers | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}

    def capture(self, epoch: Epoch | None) -> dict[str, Any]:
        layout = self._describe(epoch.layout if epoch else None)
        resized = layout["length"] != self._built_length and self._restores_length()
        return {
            "resumable_loader": VERSION,
            "origin": self._sampler_state.origin,
            "layout": layout,
            "sampler": self._sampler_state.capture(),
            **({"built_length": self._built_length} if resized else {}),
        }

    def restore(self, saved: Mapping[str, Any]) -> int | None:
        """Put back what `capture` gave, and return the seed to go on with."""
        self._sampler_state.restore(self._fitted(saved, saved["sampler"]))
        if saved["seed"] is None or self._seeded_like(saved):
            return saved["seed"]
        return mix(saved["seed"], self._sampler_state.origin)

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        """Why a resume from this state would not be exact."""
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
        self._workers_for(seed).begin(number)
        return Epoch(Layout(self._dataloader), seed, number, self._sampler_state.capture())

    def resume(self, seed: int, saved: Mapping[str, Any]) -> Epoch:
        position = saved["position"]
        self._workers_for(seed).begin(position["epoch"])
        start = self._fitted(saved, position["sampler"])

        def restart(omitted: bytes | None) -> Epoch:
            self._sampler_state.restore(start)
            return Epoch(Layout(self._dataloader), seed, position["epoch"], start, omitted)

        epoch = restart(position["omitted"])
        live = self._describe(epoch.layout)
        unforeseen = [] if self.changes(saved) else list(differences(saved["layout"], live).values())
        has_other_indices = live["rank"] != saved["layout"]["rank"] and not epoch.layout.sees_all
        if epoch.skip_to(position) or has_other_indices:
            if saved["layout"] == live:
                # Once it has been drawn as far as before, the sampler can take what changed in it meanwhile.
                epoch.draw(position["drawn_ahead"])
                self._sampler_state.restore(self._fitted(saved, saved["sampler"]))
            elif unforeseen:
                warn(f"The resume is not exact: {' and '.join(unforeseen)}.")
            return epoch
        outcome = "The rest of this epoch may repeat or miss samples"
        if position["seen"] is not None and epoch.layout.sees_all:
            epoch, outcome = restart(position["seen"]), "The epoch goes on with the samples that it has not had"
            epoch.batches = position["batches"]
        if unforeseen:
            warn(f"The resume is not exact: {' and '.join(unforeseen)}. {outcome}.")
        elif not self.changes(saved):  # Or else the load has reported it.
            warn(
                f"The sampler does not repeat the order that it gave before the stop, so the resume is not exact. "
                f"{outcome}. Build the sampler as before, and let it draw only from the global generators or from "
                "ones that it keeps as attributes."
            )
        return epoch

    def run(self, epoch: Epoch) -> Iterator[tuple[int, Any]]:
        """The number and the batch of each that the epoch has not served."""
        assert self._workers is not None
        return self._workers.run(epoch.tasks())

    def reclaim(self, epoch: Epoch) -> bool:
        """Take the dataset back from another epoch. True if that has had this one's workers too."""
        assert self._workers is not None
        self._workers.begin(epoch.number)
        return self._workers.persistent

    def _workers_for(self, seed: int) -> Workers:
        if self._workers is None or not self._workers.persistent or self._workers.seed != seed:
            self._workers = Workers(self._dataloader, seed)
        return self._workers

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
        """False for the state of another rank that had other seeds, whose shuffles this one must not copy."""
        return saved["layout"]["rank"] == self._describe()["rank"] or saved["origin"] == self._sampler_state.origin

    def _fitted(self, saved: Mapping[str, Any], sampler: dict[str, Any]) -> dict[str, Any]:
        live = self._foreseen(saved)
        keys = ["length", "replicas", "rank", *([] if Layout(self._dataloader).recuts else ["batch_size"])]
        same_data = all(saved["layout"][key] == live[key] for key in keys)
        return portable(sampler, keep_generators=self._seeded_like(saved), keep_tables=same_data)


def require_loader_state(state: object) -> None:
    version = state.get("resumable_loader") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise UnsupportedError(f"This loader state has format version {version}. Upgrade torch-resumable.")
    if not isinstance(state, Mapping) or not state.keys() >= _FIELDS:
        raise MismatchError("This is not the state of a ResumableLoader. Pass what its state_dict() returned.")
