"""What a stream remembers from one epoch to the next."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from .._format.tree import detached_copy, leaves
from .._generators import get_state, is_generator
from .counts import Counts, is_own_pid
from .digest import digest
from .holdings import find_generators, holdings
from .hub import is_hub_stream
from .memory import Memory, is_plain
from .orders import spots
from .samplers import is_sampler

# Anything larger is taken to be the data itself, which is not worth a copy and a comparison at every save.
_MAX_ITEMS = 1 << 16
_MAX_ELEMENTS = 1 << 20


def has_state(value: object) -> bool:
    """False too for a `state_dict` with arguments, which only the stream's own loader can supply."""
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return False
    try:
        inspect.signature(value.state_dict).bind()
    except TypeError:
        return False
    except ValueError:  # Written in C, without a signature.
        pass
    return True


def own_states(dataset: Any, iterator: Any) -> list[Any]:
    """The state of each, or None. A stream may keep its position in either, as torchdata allows."""
    holders: list[Any] = [dataset, None if iterator is dataset else iterator]
    return [holder.state_dict() if has_state(holder) else None for holder in holders]


def iterate_from(dataset: Any, states: Sequence[Any]) -> Iterator[Any]:
    """An iterator that goes on from what `own_states` gave."""
    if states[0] is not None and has_state(dataset):
        dataset.load_state_dict(states[0])
    iterator = iter(dataset)
    if states[1] is not None and has_state(iterator):
        iterator.load_state_dict(states[1])
    return iterator


class StreamMemory(Memory):
    """The attributes of the stream and of those that it draws from, and all the generators that they hold."""

    def __init__(self, dataset: Any, collate_fn: object) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self.has_run = False  # Until then, the stream's `state_dict` has nothing to add, and may not work.
        self._set_up_flags: set[str] = set()
        self._set_before: set[str] = set()  # Attributes that had a value when the epoch began.
        super().__init__()
        self._first_paths = {path for path, _ in self._slots()}

    def _watch_objects(self) -> None:
        super()._watch_objects()
        self._large = {path: (value, digest(spots(value))) for path, value in self._slots() if _is_large_array(value)}
        owners = self.owners()
        others = {path: value for path, value in self._holdings().items() if not (path in owners or _is_closed(value))}
        self.counts = Counts(others, self._dataset, _can_save)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_large": None, "counts": None}

    def _holdings(self) -> dict[str, Any]:
        return holdings({"dataset": self._dataset, "collate_fn": self._collate_fn}, closed=_is_closed)

    def _hub_streams(self) -> dict[str, Any]:
        return {path: value for path, value in self._holdings().items() if is_hub_stream(value)}

    def owners(self) -> dict[str, Any]:
        held = self._holdings().items()
        streams = ((path, value) for path, value in held if isinstance(value, IterableDataset) or is_sampler(value))
        return {path: value for path, value in streams if not _is_closed(value)}

    def attributes(self, owner: object) -> Iterator[tuple[str, Any]]:
        return iter(list(getattr(owner, "__dict__", {}).items()))

    def generators(self) -> dict[str, Any]:
        held = self._holdings().items()
        return {path: value for path, value in held if is_generator(value) and value is not torch.default_generator}

    def follows(self, value: object) -> bool:
        return _is_small_and_plain(value)

    def _slots(self) -> Iterator[tuple[str, Any]]:
        return ((path, value) for path, value in super()._slots() if path not in self._set_up_flags)

    def begin_epoch(self) -> None:
        super().begin_epoch()
        self.has_run = True
        self._set_before = {path for path, value in self._slots() if value is not None and value is not False}

    def note_set_up(self) -> None:
        """After an epoch's first batch. A stream that has just opened or loaded something has to do so after a resume.

        So the flag or the process id with which it notes that this is done is never saved.
        """
        new = {path: value for path, value in self._slots() if path not in self._set_before}
        have_set_up = {path.rpartition(".")[0] for path, value in new.items() if not _can_save(value)}
        for path, value in new.items():
            owner, _, name = path.rpartition(".")
            if owner in have_set_up and (value is True or is_own_pid(name, value)):
                self._set_up_flags.add(path)
                self._built.pop(path, None)

    def unsaved(self) -> list[str]:
        if has_state(self._dataset):
            return []
        edited = [path for path, (array, first) in self._large.items() if digest(spots(array)) != first]
        return super().unsaved() + edited

    def shuffle_seeds(self) -> int:
        """A hash of the seeds of the `datasets` streams. These have shuffled their files before we could see them."""
        firsts = (islice(find_generators(stream).values(), 1) for stream in self._hub_streams().values())
        return digest([list(map(get_state, first)) for first in firsts])

    def capture(self) -> dict[str, Any]:
        own = self._dataset.state_dict() if self.has_run and has_state(self._dataset) else None
        return super().capture() | {
            "own": detached_copy(own) if is_plain(own) and not is_hub_stream(self._dataset) else None,
            "counts": self.counts.capture(),
            "epochs": {path: stream.epoch for path, stream in self._hub_streams().items()},
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        # A stream takes a loaded state as the place to go on from, which the end of an epoch is not. Its attributes
        # come afterwards, and so undo that.
        self.has_run = state["own"] is not None
        if self.has_run and has_state(self._dataset):
            self._dataset.load_state_dict(detached_copy(state["own"]))
        self.restore_attributes(state)
        self.forget_positions()
        for path, stream in self._hub_streams().items():
            stream.set_epoch(state["epochs"].get(path, stream.epoch))

    def restore_attributes(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self.counts.restore(state.get("counts", {}))
        owners = self.owners()
        for path, value in list(self._slots()):
            came_later = path not in self._first_paths and path not in state["values"]
            if came_later and self.follows(value):
                holder, _, name = path.rpartition(".")
                del vars(owners[holder])[name]

    def forget_positions(self) -> None:
        """A `datasets` stream would start from a loaded position every time, and not only the first."""
        for stream in self._hub_streams().values():
            stream.load_state_dict({})


def _is_small_and_plain(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)) and len(value) > _MAX_ITEMS:
        return False
    items = [leaf for _, leaf in islice(leaves(value), _MAX_ITEMS + 1)]
    elements = sum(math.prod(item.shape) for item in items if isinstance(item, (torch.Tensor, np.ndarray)))
    return len(items) <= _MAX_ITEMS and elements <= _MAX_ELEMENTS and is_plain(value)


def _can_save(value: object) -> bool:
    return is_generator(value) or _is_small_and_plain(value)


def _is_large_array(value: Any) -> bool:
    """Of one dimension, as an order of samples is. A file that is mapped into memory is of another class."""
    return type(value) in (np.ndarray, torch.Tensor) and value.ndim == 1 and len(value) > _MAX_ELEMENTS


def _is_closed(value: object) -> bool:
    """A `datasets` stream remembers only its epoch. A model, with any trainer behind it, is not the stream's."""
    return is_hub_stream(value) or (isinstance(value, torch.nn.Module) and next(value.parameters(), None) is not None)
