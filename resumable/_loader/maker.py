"""Making a batch from its indices, under a seed that belongs to the batch.

The seed comes from the loader's, the epoch, the rank and the batch's number. Without workers the generators are put
back after each batch. A `TensorDataset`, tensor or array with the default collator draws nothing, and is spared that.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, default_convert

from .._generators import get_spawning, get_whole_state, global_states, set_global_states, set_spawning, set_whole_state
from .._graph import Description, back_up, describe, is_clock, is_users
from . import released
from .named_globals import generators_in_use, generators_of_packages
from .order import BatchTask
from .randomness import mix, seed_all
from .scope import DataScope, held, is_shared
from .workers import TaskRunner

_Reading = tuple[Callable[[], object], object]  # What reads an attribute or counts an object's, and its first result.
_MOST_WATCHED = 200  # The nearest attributes, which a worker looks at after each batch.


class BatchMaker(TaskRunner):
    """The seed goes to the global generators, and to those that the dataset and the collator hold or name.

    Args:
        plain: Long containers in the dataset that hold only data, and so need no search.
        first_version: That of the loader's state when the run began, which decides how generators are seeded.
    """

    def __init__(
        self, dataloader: DataLoader[Any], seed: int, plain: Sequence[Any], *, tells_epoch: bool, first_version: int
    ) -> None:
        super().__init__(dataloader)
        self.seed, self.first_version, self._plain, self._tells_epoch = seed, first_version, plain, tells_epoch
        self._batched = dataloader.batch_sampler is not None
        self._epoch: int | None = None
        self._own: list[Any] | None = None  # The generators to seed, once they are looked for.
        self._in_worker = False
        self._still: list[_Reading] | None = None  # Those that this worker has not yet seen to change.
        self.probes = False  # Whether the first worker is to report what its first batch changes in its copy.

    def start_worker(self, worker_id: int) -> None:
        super().start_worker(worker_id)
        self._own, self._in_worker, self.probes = None, True, self.probes and worker_id == 0

    def begin(self, epoch: int) -> None:
        """Tell the dataset its epoch, before a sampler looks at it."""
        self._epoch, self._own = epoch, None
        if self._tells_epoch and callable(getattr(self.dataset, "set_epoch", None)):
            self._seeded(mix(self.seed, epoch, "dataset"), self.dataset.set_epoch, epoch)
            self._own = None

    def __getitem__(self, task: BatchTask) -> tuple[int, Any, dict[str, str] | None]:
        """The batch's number, the batch, and the result of a probe."""
        if task.epoch != self._epoch:  # A persistent worker has its own copy of the dataset.
            self.begin(task.epoch)
        make = partial(self.make, task.indices, task.seed)
        if self.probes and self._in_worker:
            self.probes = False
            return task.number, *self._probe(make)
        if self._in_worker and self._still is None:
            objects = held(self._roots(), _has_users_attributes, DataScope(self._plain)).values()
            self._still = [(read, read()) for read in islice(_readers(objects), _MOST_WATCHED)]
        batch = make()
        return task.number, batch, self._probe_again(make) if self._has_changed_another() else None

    def _has_changed_another(self) -> bool:
        """Whether an attribute has changed for the first time, as a count of rare samples does long after the probe."""
        if not (watched := self._still):
            return False
        self._still = [(read, first) for read, first in watched if read() is first]
        return len(self._still) < len(watched)

    def _probe_again(self, make: Callable[[], Any]) -> dict[str, str]:
        undo = back_up(self._roots().values(), closed=self._plain)
        try:
            return self._probe(make)[1]
        finally:
            undo()

    def make(self, indices: Any, seed: int) -> Any:
        if (self.collate is default_collate or self.collate is default_convert) and _only_indexes(self.dataset):
            return self._fetch(indices)
        return self._seeded(seed, self._fetch, indices)

    def _fetch(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            return self.collate(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return self.collate(dataset.__getitems__(indices))
        return self.collate([dataset[index] for index in indices])

    def seeded_names(self) -> list[str | None] | None:
        """Of the generators that this epoch seeds, if the dataset has gained or lost one since it began."""
        now = self._generators()
        if self._own is None or list(map(id, self._own)) == list(map(id, now.values())):
            return None
        names = {id(generator): name for name, generator in now.items()}
        return [names.get(id(generator)) for generator in self._own]

    def seed_only(self, names: Sequence[str | None]) -> None:
        """For the rest of this epoch. The other generators go on from their saved state."""
        now = self._generators()
        self._own = [now.get(name or "") for name in names]

    def _roots(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "collate_fn": self.collate}

    def _generators(self) -> dict[str, Any]:
        if self.first_version == 1:
            return released.seeded_generators(self.dataset, self.collate)
        return generators_in_use(self._roots(), self._plain)

    def _seeded(self, seed: int, work: Callable[[Any], Any], argument: Any) -> Any:
        if self._own is None:
            self._own = list(self._generators().values())
        own = [generator for generator in self._own if generator is not None]
        # In a worker, no training loop draws from the same generators.
        states = [] if self._in_worker else [(generator, get_whole_state(generator)) for generator in own]
        shared = None if self._in_worker else global_states()
        try:
            seed_all(seed, self._own)
            for index, generator in enumerate(own if self.first_version > 1 else ()):
                if get_spawning(generator) is not None:
                    set_spawning(generator, dict(np.random.SeedSequence(mix(seed, index, "spawning")).state))
            return work(argument)
        finally:
            for generator, state in states:
                set_whole_state(generator, state)
            if shared is not None:
                set_global_states(shared)

    def _probe(self, make: Callable[[], Any]) -> tuple[Any, dict[str, str]]:
        """The batch, and by name the counts and generators that move on in a worker, where no save can see them."""
        roots, scope = self._roots(), DataScope(self._plain, is_shared)
        roots |= generators_of_packages(roots, self._plain)
        own = {id(it): it for it in (self._generators().values() if self._own is None else self._own)}
        seeded = held(roots, lambda value: id(value) in own, scope)
        before = describe(roots, claims=scope)
        batch = make()
        after = describe(roots, claims=scope)
        changed = [name for name in after if before.get(name) != after[name]]
        generators = [name for name in changed if after[name].is_generator and name not in seeded]
        generators += (name for name, generator in self._generators().items() if id(generator) not in own)
        counts = [name for name in changed if _has_counted(name, before, after)]
        has_edited_contents = any(after[name].is_array for name in changed if name in before)
        if counts and not has_edited_contents:
            # A number that the same batch leaves alone the second time only notes what is open or cached.
            undo = back_up(roots.values(), closed=self._plain)
            make()
            again = describe(roots, claims=scope)
            undo()
            counts = [name for name in counts if again.get(name) != after[name]]
        return batch, dict.fromkeys(generators, "is a generator that is not seeded for each batch") | dict.fromkeys(
            counts, "changes as batches are made"
        )


def _has_users_attributes(value: object) -> bool:
    return is_users(type(value)) and bool(type(value).__dictoffset__)


def _readers(objects: Iterable[object]) -> Iterator[Callable[[], object]]:
    """Of where a count may go up or a generator may be put."""
    for table in map(vars, objects):
        yield table.__len__
        yield from (partial(table.get, key) for key, it in table.items() if it is None or type(it) in (int, float))


def _only_indexes(dataset: Any) -> bool:
    """Whether reading it runs none of the user's code, and so draws nothing. A subclass may do anything."""
    cls = type(dataset)
    if cls is TensorDataset:
        return len(vars(dataset)) == 1 and all(map(_only_indexes, dataset.tensors))
    if cls is Subset:
        has_plain_indices = type(dataset.indices) is list or _only_indexes(dataset.indices)
        return len(vars(dataset)) == 2 and has_plain_indices and _only_indexes(dataset.dataset)
    return cls is Tensor or cls is range or (cls is np.ndarray and not dataset.dtype.hasobject)


def _has_counted(name: str, before: Mapping[str, Description], after: Mapping[str, Description]) -> bool:
    numbers = [found[name].value for found in (before, after) if name in found]
    is_number = len(numbers) == 2 and not any(number is None or isinstance(number, bool) for number in numbers)
    return is_number and numbers[1] != os.getpid() and not is_clock(name, numbers[1])
