"""What accelerate and Fabric do around a DataLoader's batches, done around ours."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from .._compat import loaders as compat
from .._errors import UnsupportedError
from .layout import iterates_like
from .workers import unchanged

Note = TypeVar("Note")  # What comes with a batch, for its epoch.


class Delivery:
    """A stock loader's: the batches go to the loop as they are."""

    def __init__(self, stock: DataLoader[Any]) -> None:
        self.stock = stock  # The loader that makes the batches.
        self.read = stock  # The loader whose dataset we read.

    def before_epoch(self) -> None:
        """Called on all ranks for a new epoch, and not for a resumed one."""

    def deliver(self, made: Iterator[tuple[Note, Any]]) -> Iterator[tuple[Note, Any]]:
        return made


class _Fabric(Delivery):
    def __init__(self, prepared: Any, package: str) -> None:
        super().__init__(_stock(compat.FABRIC_INNER_LOADER(prepared)))
        self._device, self._package = prepared.device, package

    def deliver(self, made: Iterator[tuple[Note, Any]]) -> Iterator[tuple[Note, Any]]:
        move = importlib.import_module(f"{self._package}.utilities").move_data_to_device
        return made if self._device is None else ((note, move(batch, self._device)) for note, batch in made)


class _Accelerate(Delivery):
    """Each rank makes its own batches. `accumulate` steps on an epoch's last one, so we have to look one ahead."""

    def __init__(self, prepared: Any) -> None:
        super().__init__(prepared.base_dataloader)
        self._prepared = prepared

    def before_epoch(self) -> None:
        from accelerate.utils import synchronize_rng_states

        if kinds := getattr(self._prepared, "rng_types", None):
            synchronize_rng_states(kinds, self._prepared.synchronized_generator)

    def deliver(self, made: Iterator[tuple[Note, Any]]) -> Iterator[tuple[Note, Any]]:
        from accelerate.utils import send_to_device

        prepared = self._prepared
        device = prepared.state.device if is_dispatcher(prepared) else prepared.device
        prepared.begin()
        ahead = next(made, None)
        while ahead is not None:
            note, batch = ahead
            if device is not None:
                batch = send_to_device(batch, device, non_blocking=compat.NON_BLOCKING(prepared))
            ahead = next(made, None)
            prepared.end_of_dataloader = ahead is None
            yield note, batch
        prepared.end()


class _Dispatched(Delivery):
    """The first rank makes all batches and shares them out. To us, what arrives is a stream."""

    def __init__(self, prepared: Any) -> None:
        super().__init__(prepared.base_dataloader)
        self.read = DataLoader(_Arrivals(prepared), batch_size=None, collate_fn=unchanged)


class _Arrivals(IterableDataset[Any]):
    def __init__(self, dispatcher: Any) -> None:
        self.dispatcher = dispatcher

    def set_epoch(self, epoch: int) -> None:
        self.dispatcher.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        # A copy of the inner loader starts new workers. Persistent ones would remember what a resume cannot.
        dispatcher = object.__new__(type(self.dispatcher))
        vars(dispatcher).update(vars(self.dispatcher), base_dataloader=copy.copy(self.dispatcher.base_dataloader))
        return iter(dispatcher)


def is_accelerates(loader: object) -> bool:
    return compat.is_instance(loader, "accelerate.data_loader", "DataLoaderShard") or is_dispatcher(loader)


def is_dispatcher(loader: object) -> bool:
    return compat.is_instance(loader, "accelerate.data_loader", "DataLoaderDispatcher")


def delivery_of(loader: Any) -> Delivery:
    """Refuses a loader whose iteration we would not reproduce."""
    if package := compat.fabric_of(loader):
        return _Fabric(loader, package)
    if not is_accelerates(loader):
        return Delivery(_stock(loader))
    if loader.skip_batches:
        raise UnsupportedError(
            "This loader comes from skip_first_batches. A ResumableLoader skips by itself, so wrap the whole loader."
        )
    return _Dispatched(loader) if is_dispatcher(loader) and loader.state.num_processes > 1 else _Accelerate(loader)


def _stock(loader: object) -> DataLoader[Any]:
    name = type(loader).__name__
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"ResumableLoader wraps a torch.utils.data.DataLoader, not a {name}. Put the dataset or the stream in one: "
            "ResumableLoader(DataLoader(dataset, ...))."
        )
    if isinstance(loader.dataset, IterDataPipe):
        raise UnsupportedError(
            "ResumableLoader would bypass the shuffling and sharding that a DataLoader arranges for a DataPipe. Write "
            "it as an IterableDataset."
        )
    own_iterator = compat.GET_ITERATOR(type(loader)) is not compat.GET_ITERATOR(DataLoader)
    if own_iterator or not iterates_like(loader, DataLoader):
        raise UnsupportedError(
            f"{name} iterates in its own way, which ResumableLoader would bypass. Wrap a stock DataLoader, or, if it "
            "has state_dict() and load_state_dict(), register it as the entry without a wrapper."
        )
    return loader
