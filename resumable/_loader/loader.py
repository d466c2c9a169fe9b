"""`ResumableLoader`: which epoch is under way, and where the next iterator starts."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from .._errors import MismatchError, UnsupportedError, warn
from .._format.tree import detached_copy
from .epoch import Epoch
from .layout import Layout, differences, iterates_like
from .randomness import mix
from .sampler_state import SamplerState, portable
from .workers import Workers

T = TypeVar("T")

VERSION = 1
_FIELDS = {"resumable_loader", "seed", "origin", "next_epoch", "layout", "sampler", "position"}


class ResumableLoader(Generic[T]):
    """A stock `DataLoader` that resumes mid-epoch, with the same batches and the same random augmentation.

    Iterate over this object instead of the `DataLoader`, whose attributes it also shows. Only the first iterator
    after a load resumes; any other starts an epoch. The number of workers may change at a resume.
    """

    def __init__(self, dataloader: DataLoader[T]) -> None:
        _require_stock(dataloader)
        self.dataloader = dataloader
        self._sampler_state = SamplerState(dataloader)
        layout = Layout(dataloader)
        self._built_batch_size, self._built_length = layout.batch_size, layout.length
        self._seed: int | None = None  # Drawn for the first epoch, when a DataLoader would draw too.
        self._next_epoch: int | None = None  # The first is numbered like `state.epoch`.
        self._current: Epoch | None = None
        self._loaded: dict[str, Any] | None = None  # A mid-epoch state that no iterator has taken up yet.
        self._loads = 0
        self._workers: Workers | None = None
        self._last_used: weakref.ref[_Batches] | None = None
        self._interrupted: weakref.ref[_Batches] | None = None  # By a pass that has not outlasted one step.
        # Gives the state's entries. Weak, since workers that the cycle collector has to end take seconds over it.
        self._owner: weakref.WeakMethod[Callable[[], Mapping[str, Any]]] | None = None
        self._counted_epochs = 0  # `state.epoch` at the last batch.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dataloader":
            raise AttributeError(name)
        return getattr(self.dataloader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        theirs = not name.startswith("_") and hasattr(vars(self).get("dataloader"), name)
        setattr(self.dataloader, name, value) if theirs else super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Like a copy of a DataLoader, a copy has no iterator under way."""
        return vars(self) | dict.fromkeys(["_current", "_workers", "_last_used", "_interrupted", "_owner"])

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self.dataloader)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self)

    @property
    def position(self) -> int:
        """How many batches of the epoch under way have been served, before a stop too. 0 outside the loop."""
        if self._loaded is not None:
            return self._loaded["position"]["batches"]
        epoch, iterator = self._under_way()
        return epoch.batches if epoch and iterator else 0  # The next iterator would start an epoch.

    def set_epoch(self, epoch: int) -> None:
        """Number the next iterator's epoch, where counting iterators will not do. It resumes only that same epoch."""
        if self._loaded is None or self._loaded["position"]["epoch"] != epoch:
            if self._loaded is not None or (self._current is not None and self._current.number != epoch):
                self._loaded = self._current = None
            self._next_epoch = operator.index(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position, as plain data. Draws no random number and starts no worker."""
        if self._loaded is not None:
            return detached_copy(self._loaded)
        epoch, _ = self._under_way()
        layout = self._describe(epoch.layout if epoch else None)
        resized = layout["length"] != self._built_length and self._restores_length()
        return {
            "resumable_loader": VERSION,
            "seed": self._seed,
            "origin": self._sampler_state.origin,
            "next_epoch": self._next_epoch,
            "layout": layout,
            "sampler": self._sampler_state.capture(),
            "position": detached_copy(epoch.state_dict()) if epoch else None,
            **({"built_length": self._built_length} if resized else {}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a saved position."""
        require_loader_state(state)
        saved = detached_copy(dict(state))
        self._sampler_state.restore(self._fitted(saved, saved["sampler"]))
        self._seed, self._next_epoch = saved["seed"], saved["next_epoch"]
        if self._seed is not None and not self._seeded_like(saved):
            self._seed = mix(self._seed, self._sampler_state.origin)
        self._current, self._loaded = None, saved if saved["position"] else None
        self._interrupted = None
        self._loads += 1

    def _describe(self, layout: Layout | None = None) -> dict[str, Any]:
        # A batch size that the run itself has changed comes back with the sampler's state.
        return (layout or Layout(self.dataloader)).describe() | {"batch_size": self._built_batch_size}

    def _restores_length(self) -> bool:
        """Whether a length that the run itself has changed comes back, with the dataset's epoch or its own entry."""
        dataset = self.dataloader.dataset
        return hasattr(dataset, "set_epoch") or any(value is dataset for value in self._entries().values())

    def _foreseen(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The description as it will be when the first iterator is made."""
        comes_back = saved.get("built_length", -1) == self._built_length and self._restores_length()
        return self._describe() | ({"length": saved["layout"]["length"]} if comes_back else {})

    def _seeded_like(self, saved: Mapping[str, Any]) -> bool:
        """False for the state of another rank that had other seeds, whose shuffles this one must not copy."""
        return saved["layout"]["rank"] == self._describe()["rank"] or saved["origin"] == self._sampler_state.origin

    def _fitted(self, saved: Mapping[str, Any], sampler: dict[str, Any]) -> dict[str, Any]:
        live = self._foreseen(saved)
        keys = ["length", "replicas", "rank", *([] if Layout(self.dataloader).recuts else ["batch_size"])]
        same_data = all(saved["layout"][key] == live[key] for key in keys)
        return portable(sampler, keep_generators=self._seeded_like(saved), keep_tables=same_data)

    def _changes(self, saved: Mapping[str, Any]) -> list[str]:
        """Why a resume from this state would not be exact."""
        changed = differences(saved["layout"], self._foreseen(saved))
        causes, position, layout = list(changed.values()), saved["position"], Layout(self.dataloader)
        if not causes and not self._seeded_like(saved):
            return [f"it was saved by rank {saved['layout']['rank']}, so this rank's random draws will differ"]
        if position is None or not causes:
            return causes
        same_order = changed.keys() == {"batch_size"} and layout.recuts
        if same_order or (position["seen"] is not None and layout.sees_all):
            return [f"{' and '.join(causes)}; the epoch goes on with the samples that it has not had"]
        return [f"{' and '.join(causes)}; with this sampler, the rest of the epoch may repeat or miss samples"]

    def _join(self, entries: Callable[[], Mapping[str, Any]]) -> None:
        self._owner = weakref.WeakMethod(entries)
        self._counted_epochs = self._count("epoch")

    def _entries(self) -> Mapping[str, Any]:
        entries = None if self._owner is None else self._owner()
        return {} if entries is None else entries()

    def _count(self, name: str) -> int:
        count: Any = self._entries().get(name)
        return int(count) if hasattr(count, "__int__") else 0

    def _iterator(self) -> _Batches | None:
        """The one used last, if the loop still holds it."""
        return None if self._last_used is None else self._last_used()

    def _under_way(self) -> tuple[Epoch | None, _Batches | None]:
        """The epoch that a resume would go on with, and its iterator if the loop still holds it."""
        last, outer = self._iterator(), None if self._interrupted is None else self._interrupted()
        if outer is not None and (last is None or last.ended) and outer.is_training():
            return outer.epoch, outer
        return (None, None) if self._current is None or self._is_abandoned(self._current) else (self._current, last)

    def _is_abandoned(self, epoch: Epoch) -> bool:
        """Whether the loop has counted the epoch in `state.epoch` without running the iterator to its end.

        A `break` alone does not say so, since it is also how a loop stops in order to save.
        """
        if self._count("epoch") <= max(self._counted_epochs, epoch.number):
            return False
        try:
            return self._iterator() is None or epoch.batches == len(self)
        except TypeError:  # The sampler has no length.
            return False

    def _open_epoch(self) -> tuple[Epoch, Workers]:
        if self._seed is None:
            generator = self.dataloader.generator
            device = "cpu" if generator is None else generator.device
            self._seed = int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))
        elif self._owner is None and self._loaded is None and self.dataloader.generator is None:
            # Nothing saves this loader, so after a resume it draws its seed again. One draw for every epoch, as a
            # DataLoader makes, keeps the global generator in step with an unbroken run's.
            torch.empty((), dtype=torch.int64, device="cpu").random_()
        if self._workers is None or not self._workers.persistent or self._workers.seed != self._seed:
            self._workers = Workers(self.dataloader, self._seed)
        if self._loaded is not None:
            self._workers.begin(self._loaded["position"]["epoch"])
            epoch, self._loaded = self._resume(self._loaded, self._seed), None
        else:
            number = self._count("epoch") if self._next_epoch is None else self._next_epoch
            self._workers.begin(number)
            epoch = Epoch(Layout(self.dataloader), self._seed, number, self._sampler_state.capture())
            self._next_epoch = number + 1
        return epoch, self._workers

    def _resume(self, saved: dict[str, Any], seed: int) -> Epoch:
        position = saved["position"]
        start = self._fitted(saved, position["sampler"])

        def restart(omitted: bytes | None) -> Epoch:
            self._sampler_state.restore(start)
            return Epoch(Layout(self.dataloader), seed, position["epoch"], start, omitted)

        epoch = restart(position["omitted"])
        live = self._describe(epoch.layout)
        unforeseen = [] if self._changes(saved) else list(differences(saved["layout"], live).values())
        if epoch.skip_to(position) or (live["rank"] != saved["layout"]["rank"] and not epoch.layout.sees_all):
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
        elif not self._changes(saved):  # Or else the load has reported it.
            warn(
                f"The sampler does not repeat the order that it gave before the stop, so the resume is not exact. "
                f"{outcome}. Build the sampler as before, and let it draw only from the global generators or from "
                "ones that it keeps as attributes."
            )
        return epoch


class _Batches(Iterator[Any]):
    """An iterator over one epoch.

    The loader's position is that of the one used last, unless that was a look at the data within one training step.
    """

    def __init__(self, loader: ResumableLoader[Any]) -> None:
        self._loader = loader
        self._batches: Iterator[tuple[int, Any]] | None = None
        self._open()

    def _open(self) -> None:
        self._loads = self._loader._loads
        self._first_step = self._loader._count("step")
        self.epoch, self._workers = self._loader._open_epoch()
        self._batches = self._workers.run(self.epoch.tasks())
        self._take_over()

    def _take_over(self) -> None:
        loader = self._loader
        last, outer = loader._iterator(), None if loader._interrupted is None else loader._interrupted()
        if outer is self or loader._count("step") != self._first_step:
            loader._interrupted = None
        elif outer is None and last is not None and last is not self and last.epoch is loader._current:
            loader._interrupted = weakref.ref(last)
        loader._current, loader._last_used = self.epoch, weakref.ref(self)
        loader._counted_epochs = self._counted_epochs = loader._count("epoch")

    @property
    def ended(self) -> bool:
        return self._batches is None

    def is_training(self) -> bool:
        """Whether steps have been counted since it was made, and no epoch since its last batch."""
        return self._loader._count("step") != self._first_step and self._loader._count("epoch") == self._counted_epochs

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            raise StopIteration
        if self._loads != self._loader._loads:  # A load inside the loop, to roll back, moves the loop too.
            self._open()
        elif self._loader._iterator() is not self:  # Another has had the dataset, and any persistent workers.
            self._workers.begin(self.epoch.number)
            if self._workers.persistent:
                self._batches = self._workers.run(self.epoch.tasks())
        self._take_over()
        try:
            number, batch = next(self._batches)
        except StopIteration:
            self._batches = self._loader._current = None
            raise
        self.epoch.served(number)
        return batch


def require_loader_state(state: object) -> None:
    version = state.get("resumable_loader") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise UnsupportedError(f"This loader state has format version {version}. Upgrade torch-resumable.")
    if not isinstance(state, Mapping) or not state.keys() >= _FIELDS:
        raise MismatchError("This is not the state of a ResumableLoader. Pass what its state_dict() returned.")


def _require_stock(dataloader: object) -> None:
    name = type(dataloader).__name__
    if not isinstance(dataloader, DataLoader):
        raise TypeError(f"ResumableLoader wraps a torch.utils.data.DataLoader, not a {name}.")
    if isinstance(dataloader.dataset, IterableDataset):
        raise UnsupportedError(
            "An iterable dataset has no indices to skip. Use torchdata's StatefulDataLoader in place of DataLoader, "
            "and register that as the entry."
        )
    if not iterates_like(dataloader, DataLoader) or type(dataloader)._get_iterator is not DataLoader._get_iterator:
        raise UnsupportedError(
            f"{name} iterates in its own way, which ResumableLoader would bypass. Wrap a stock DataLoader, or, if it "
            "has state_dict() and load_state_dict(), register it as the entry without a wrapper."
        )
