"""Private names of the loaders and streams of torch, torchdata, datasets, accelerate and Fabric."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice, repeat
from types import GeneratorType
from typing import Any

from . import Private
from .bookkeeping import LOADER_ITERATOR

GET_ITERATOR = Private("torch", "_get_iterator")
WORKER_INFO = Private("torch", "_worker_info")
RESET_ITERATOR = Private("torch", "_reset")
PERSISTENT_ITERATOR = Private("torch", "_iterator")
_SAMPLER_ITERATOR = Private("torch", "_sampler_iter")
SERVED_COUNT = Private("torch", "_num_yielded")  # These two are attributes of a loader's iterator.
SERVED_DATASET = Private("torch", "_dataset")
_INDEX_SAMPLER = Private("torch", "_index_sampler")
_TASKS_OUTSTANDING = Private("torch", "_tasks_outstanding")
_SHUT_DOWN = Private("torch", "_shutdown_workers")
STATEFUL_ITERATOR = Private("torchdata", "_iterator")
PENDING_POSITION = Private("torchdata", "next_iter_state")
_YIELDED = Private("torchdata", "_num_yielded")
_SNAPSHOT = Private("torchdata", "_snapshot")
NODES_ITERATOR = Private("torchdata", "_it")
NODES_PENDING_POSITION = Private("torchdata", "_next_iter_state_dict")
NODES_REUSES_ITERATOR = Private("torchdata", "_iter_for_state_dict")
HUB_MODULE = "datasets.iterable_dataset"
SHUFFLE_BUFFER = Private("datasets", "BufferShuffledExamplesIterable")
HUB_CHAIN = Private("datasets", "_ex_iterable")
HUB_POSITION = Private("datasets", "_state_dict")
INIT_POSITION = Private("datasets", "_init_state_dict")

CUSTOM_OBJECTS = Private("accelerate", "_custom_objects")
NON_BLOCKING = Private("accelerate", "_non_blocking")
PREPARE_ONE = Private("accelerate", "_prepare_one")
PREPARE_DATA_LOADER = Private("accelerate", "prepare_data_loader")

FABRICS = ("lightning.fabric", "lightning_fabric")
FABRIC_LOADER = Private("lightning", "_FabricDataLoader")
FABRIC_INNER_LOADER = Private("lightning", "_dataloader")
FABRIC_VALIDATE = Private("lightning", "_validate_setup_dataloaders")
FABRIC_SET_UP = Private("lightning", "_setup_dataloader")


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: no instance can exist before its module is imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_used_up(iterator: object) -> bool:
    """Of a generator, or of a loader's iterator. False where that cannot be told."""
    if issubclass(type(iterator), LOADER_ITERATOR):
        own = vars(iterator)
        return is_used_up(own.get(_SAMPLER_ITERATOR.name)) and not own.get(_TASKS_OUTSTANDING.name)
    return type(iterator) is GeneratorType and inspect.getgeneratorstate(iterator) == inspect.GEN_CLOSED


def is_hub_stream(value: object) -> bool:
    """Whether it is a stream of the `datasets` library."""
    return is_instance(value, HUB_MODULE, "IterableDataset")


def fabric_of(loader: object) -> str | None:
    """The package whose `setup_dataloaders` returned this, if one did."""
    return next((name for name in FABRICS if is_instance(loader, f"{name}.wrappers", FABRIC_LOADER.name)), None)


def forget_being_a_worker() -> None:
    """From now on `get_worker_info()` gives None in this process."""
    from torch.utils.data._utils import worker

    WORKER_INFO.set(worker, None)


def draw_first_indices(iterator: Any) -> None:
    """Have the iterator of a `DataLoader` ask its sampler now, if it has not yet, for what it would ask first."""
    indices = map(next, repeat(_SAMPLER_ITERATOR(iterator)))
    first = list(islice(indices, 1))
    _SAMPLER_ITERATOR.set(iterator, chain(first, indices if first else ()))


def is_stateful_position(state: Mapping[str, Any]) -> bool:
    """Whether a `StatefulDataLoader` returned this from `state_dict()`."""
    return "_snapshot" in state or "_num_yielded" in state


def saved_workers(position: Mapping[str, Any]) -> int:
    return len(position["_snapshot"]["_worker_snapshots"]) if "_snapshot" in position else 0


def served_batches(position: Mapping[str, Any]) -> int:
    if "_snapshot" in position:
        return position["_snapshot"]["_snapshot_step"] + position["_steps_since_snapshot"]
    return position["_num_yielded"]


def correct_count(iterator: Any, position: Mapping[str, Any]) -> None:
    """torchdata counts the batches of a stream that it reads again twice, so that a second resume would skip data."""
    _YIELDED.set(iterator, served_batches(position))
    if "_snapshot" in position:
        _SNAPSHOT(iterator)["_snapshot_step"] = position["_snapshot"]["_snapshot_step"]


def is_finished(position: Mapping[str, Any]) -> bool:
    return bool(position.get("_iterator_finished"))


def finished(position: Mapping[str, Any]) -> dict[str, Any]:
    """The position, from which the next iterator starts a new epoch."""
    return {**position, "_iterator_finished": True}


def has_stream_ended(position: Mapping[str, Any]) -> bool:
    """Without workers, a short last batch ends the stream before it ends the iterator."""
    return is_finished(position) or bool((position.get("fetcher_state") or {}).get("fetcher_ended"))


def around_next_iterator(loader: Any, around: Callable[[Callable[[], Any]], Any] | None) -> None:
    """Have a `DataLoader` get its next iterator, and that one alone, from `around(make)`. None undoes it."""

    def once() -> Any:
        around_next_iterator(loader, None)
        return around(GET_ITERATOR(loader)) if around else None

    vars(loader).pop(GET_ITERATOR.name, None)
    if around is not None:
        GET_ITERATOR.set(loader, once)


def set_empty_pass(inner: Any, empty: bool) -> None:
    """Have accelerate's next pass over a loader, and that one alone, find no batches. It calls `__iter__` by name."""

    def once() -> Iterator[Any]:
        set_empty_pass(inner, False)
        return iter(())

    vars(inner).pop("__iter__", None)
    if empty:
        vars(inner)["__iter__"] = once


def has_empty_pass(inner: Any) -> bool:
    return "__iter__" in vars(inner)


def is_unstarted_iterator_of(iterator: Any, loader: Any) -> bool:
    """Whether `iter(loader)` has given this, and it has served nothing."""
    if not isinstance(iterator, LOADER_ITERATOR) or SERVED_COUNT(iterator):
        return False
    return SERVED_DATASET(iterator) is loader.dataset and _INDEX_SAMPLER(iterator) is _INDEX_SAMPLER(loader)


def stop_workers(iterator: Any, loader: Any) -> None:
    """End the workers of an iterator that will not be used, unless the loader keeps them."""
    if loader.num_workers and not loader.persistent_workers:
        _SHUT_DOWN(iterator)()
