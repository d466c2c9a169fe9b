"""accelerate and Fabric: what they do around a DataLoader's batches, and handing them a `ResumableLoader`."""

from __future__ import annotations

import copy
import importlib
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from inspect import unwrap
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from .._compat import Private
from .._compat import loaders as compat
from .._distributed.group import world
from .._errors import UnsupportedError, warn
from .sampling import Sampling
from .workers import unchanged

Made = Iterator[tuple[Any, Any]]  # Each batch after a note for its epoch.
FlagLast = Callable[[Made], Iterator[tuple[Any, Any, bool]]]  # Adds whether the batch is its epoch's last.

_taught: set[type] = set()


class Delivery:
    """A stock loader's: the batches go to the loop as they are."""

    def __init__(self, stock: DataLoader[Any]) -> None:
        self.stock = stock  # The loader that makes the batches.
        self.read = stock  # The loader whose dataset we read.

    @property
    def stream(self) -> Any:
        """The user's dataset, without the wrapper with which accelerate shares a stream out."""
        dataset = self.stock.dataset
        return dataset.dataset if _is_stream_shard(dataset) else dataset  # type: ignore[attr-defined]

    @property
    def global_batch(self) -> int | None:
        """Of a stream, the samples in one batch of every rank. None unless all ranks take them from one order."""
        dataset: Any = self.stock.dataset
        ranks = dataset.num_processes if _is_stream_shard(dataset) else 1 if world()[1] == 1 else None
        return ranks and ranks * (self.stock.batch_size or 1)

    @property
    def turn_size(self) -> int | None:
        """How many samples of that order come from one worker before the next has its turn."""
        return self.global_batch

    def before_epoch(self) -> None:
        """Called on all ranks for a new epoch, and not for a resumed one."""

    def deliver(self, made: Made, flag_last: FlagLast) -> Made:
        return made


class _Fabric(Delivery):
    def __init__(self, prepared: Any, package: str) -> None:
        super().__init__(_stock(compat.FABRIC_INNER_LOADER(prepared)))
        self._device, self._package = prepared.device, package

    def deliver(self, made: Made, flag_last: FlagLast) -> Made:
        move = importlib.import_module(f"{self._package}.utilities").move_data_to_device
        return made if self._device is None else ((note, move(batch, self._device)) for note, batch in made)


class _Accelerate(Delivery):
    """Each rank makes its own batches. `accumulate` steps on an epoch's last one, so that has to be flagged."""

    def __init__(self, prepared: Any) -> None:
        super().__init__(prepared.base_dataloader)
        self._prepared = prepared

    def before_epoch(self) -> None:
        from accelerate.utils import synchronize_rng_states

        if kinds := getattr(self._prepared, "rng_types", None):
            synchronize_rng_states(kinds, self._prepared.synchronized_generator)

    def deliver(self, made: Made, flag_last: FlagLast) -> Made:
        from accelerate.utils import send_to_device

        prepared = self._prepared
        device = prepared.state.device if is_dispatcher(prepared) else prepared.device
        prepared.begin()
        for note, batch, is_last in flag_last(made):
            prepared.end_of_dataloader = is_last
            if device is not None:
                batch = send_to_device(batch, device, non_blocking=compat.NON_BLOCKING(prepared))
            yield note, batch
        prepared.end()


class _Dispatched(Delivery):
    """The first rank makes all batches and shares them out. To us, what arrives is a stream."""

    def __init__(self, prepared: Any) -> None:
        super().__init__(prepared.base_dataloader)
        self.read = DataLoader(_Arrivals(prepared), batch_size=None, collate_fn=unchanged)
        self._ranks = 1 if prepared.split_batches else prepared.state.num_processes

    @property
    def global_batch(self) -> int | None:
        return self._ranks * (self.stock.batch_size or 1)

    @property
    def turn_size(self) -> int | None:
        return self.stock.batch_size or 1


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


def _is_stream_shard(dataset: object) -> bool:
    return compat.is_instance(dataset, "accelerate.data_loader", "IterableDatasetShard")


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
    methods = ("__iter__", compat.GET_ITERATOR.name)
    if any(unwrap(getattr(type(loader), name)) is not unwrap(getattr(DataLoader, name)) for name in methods):
        raise UnsupportedError(
            f"{name} iterates in its own way, which ResumableLoader would bypass. Wrap a stock DataLoader, or, if it "
            "has state_dict() and load_state_dict(), register it as the entry without a wrapper."
        )
    return loader


def teach_frameworks(ours: type[Any]) -> None:
    """Let `accelerator.prepare` and `fabric.setup_dataloaders`, if imported, take a `ResumableLoader`.

    Neither has a hook for a loader of another class: one returns it untouched, so that every rank would train on all
    the data, and the other refuses it. So their methods are wrapped. Given one of `ours`, they prepare the `DataLoader`
    inside it and return the same object. Given anything else, they do what they did.
    """

    def prepare(original: Callable[..., Any], accelerator: Any, loader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(loader, ours):
            return original(accelerator, loader, *args, **options)
        shared_out = is_accelerates(loader.dataloader) or Sampling(loader.dataloader).replicas > 1
        if not shared_out:
            loader.dataloader = original(accelerator, loader.dataloader, *args, **options)
        return loader

    def validate(original: Callable[..., Any], fabric: Any, loaders: Any) -> Any:
        return original(fabric, [loader.dataloader if isinstance(loader, ours) else loader for loader in loaders])

    def set_up(original: Callable[..., Any], fabric: Any, loader: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(loader, ours):
            return original(fabric, loader, *args, **options)
        loader.dataloader = original(fabric, loader.dataloader, *args, **options)
        return loader

    _teach("accelerate.accelerator", "Accelerator", {compat.PREPARE_ONE: prepare, compat.PREPARE_DATA_LOADER: prepare})
    for package in compat.FABRICS:
        _teach(f"{package}.fabric", "Fabric", {compat.FABRIC_VALIDATE: validate, compat.FABRIC_SET_UP: set_up})


def _teach(module: str, name: str, methods: dict[Private, Callable[..., Any]]) -> None:
    cls = getattr(sys.modules.get(module), name, None)
    if cls is None or cls in _taught:
        return
    _taught.add(cls)
    try:
        originals = {method: method(cls) for method in methods}
    except UnsupportedError as moved:  # No error, since this program may never hand its loader over.
        warn(f"{moved} Until then, do not hand a ResumableLoader to {name}: wrap the loader that it returns.")
        return
    for method, original in originals.items():
        method.set(cls, _around(original, methods[method]))


def _around(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return replacement(original, self, *args, **options) if args else original(self, **options)

    return method
