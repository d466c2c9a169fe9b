"""What samplers, streams and datasets carry from one epoch to the next: it comes back, or the report names it."""

import pickle
import random
import threading
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, random_split

from resumable import ResumableLoader, ResumableState, ResumeWarning

from .loop import reloaded, train
from .streams import Stage


def wrap(dataset, **options):
    return ResumableLoader(DataLoader(dataset, 2, **options))


def verdicts(make, stops):
    """What the report says at each of these stops, each in a run of its own, and whether that run went astray."""
    unbroken = train(make, epochs=2)
    for stop in stops:
        reports = []
        differs = train(make, {stop}, epochs=2, reports=reports) != unbroken
        assert reports[0].exact != differs
        yield " ".join(change.detail for change in reports[0].changes)


class Shards(Sampler):
    def __init__(self):
        self.shards, self.rng = [Path(str(index)) for index in range(6)], None

    def __iter__(self):
        self.rng = self.rng or random.Random(1)
        self.rng.shuffle(self.shards)
        return (int(shard.name) for shard in self.shards)


def test_a_sampler_gets_back_the_order_of_its_objects_and_a_generator_made_on_first_use():
    def make():
        return wrap(range(6), sampler=Shards())

    assert train(make, {1, 3, 5, 7}) == train(make)


class Long(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        self.items[:] = self.items[7:] + self.items[:7] if isinstance(self.items, list) else np.roll(self.items, 7)
        return iter(self.items[:6])


def test_a_long_list_keeps_its_order_and_a_large_array_is_named():
    assert list(verdicts(lambda: wrap(Long(list(range(70_000)))), [3])) == [""]
    first_epoch, later = verdicts(lambda: wrap(Long(np.arange(2**20 + 1))), [1, 3])
    assert not first_epoch
    assert "dataset.items goes on from one epoch to the next" in later


class Onward(IterableDataset):
    def __init__(self):
        self.numbers = count()

    def __iter__(self):
        return islice(self.numbers, 6)


class OnwardSampler(Sampler):
    __init__, __iter__ = Onward.__init__, Onward.__iter__


@pytest.mark.parametrize(
    "make", [lambda: wrap(Onward()), lambda: wrap(range(99), sampler=OnwardSampler())], ids=["stream", "sampler"]
)
def test_an_iterator_that_outlives_an_epoch_is_named_once_it_has(make):
    first_epoch, later = verdicts(make, [1, 3])
    assert not first_epoch
    assert ".numbers goes on from one epoch to the next" in later


class LateGenerator(Dataset):
    rng = None

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.rng = self.rng or random.Random(0)
        return self.rng.random()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_a_sample_creates_is_named_unless_new_workers_create_it_again(workers):
    mid_epoch, between = verdicts(lambda: wrap(LateGenerator(), num_workers=workers), [0, 3])
    assert "dataset.rng is a generator that is created on first use" in mid_epoch
    assert bool(between) != bool(workers)


def test_another_random_split_is_named():
    def split(seed):
        return wrap(random_split(range(10), [8, 2], torch.Generator().manual_seed(seed))[0])

    state = ResumableState(loader=split(0))
    assert reloaded(state, split(0))[1].exact
    with pytest.warns(ResumeWarning, match="its Subset has other samples"):
        reloaded(state, split(1))


class Guarded(IterableDataset):
    def __init__(self):
        self.locks = [threading.Lock()]

    def __getstate__(self):
        return {}

    def __iter__(self):
        return iter(range(4))


def test_what_a_stream_leaves_out_of_its_pickle_stays_out():
    assert torch.cat(list(pickle.loads(pickle.dumps(wrap(Guarded()))))).tolist() == [0, 1, 2, 3]


class Following(IterableDataset):
    def __init__(self):
        self.stage = Stage()

    def __iter__(self):
        return (self.stage.epoch for _ in range(6))


def test_a_count_that_the_loop_keeps_in_a_helper_is_not_left_at_the_start_of_the_epoch():
    state = ResumableState(loader=wrap(Following()))
    for _ in islice(state.loader, 2):
        state.loader.dataset.stage.epoch += 5
    resumed, _ = reloaded(state, wrap(Following()))
    with pytest.warns(ResumeWarning, match="does not serve the data"):
        assert next(iter(resumed.loader)).tolist() == [9, 9]
