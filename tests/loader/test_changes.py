"""The rest of an epoch after the batch size, the dataset or the number of ranks has changed."""

from collections import Counter
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from resumable import ResumableLoader, ResumableState
from resumable._loader import cursor_of
from tests.support import seed as seed_everything

from .data import Buckets, Noisy, indices
from .loop import reloaded


def plain(length, batch_size=4, **options):
    return ResumableLoader(DataLoader(Noisy(length), batch_size, **options))


def ranks(length, world, batch_size, **options):
    samplers = (DistributedSampler(range(length), world, rank, **options) for rank in range(world))
    return [plain(length, batch_size, sampler=sampler) for sampler in samplers]


def resumed(loader, source):
    loader.load_state_dict(source.state_dict())
    return loader


def test_a_new_batch_size_goes_on_in_the_same_order_with_full_batches():
    seed_everything(0)
    order = indices(plain(23, shuffle=True))
    seed_everything(0)
    first = plain(23, shuffle=True)
    head = indices(islice(first, 2))
    rest = list(resumed(plain(23, 6, shuffle=True), first))
    assert head + indices(rest) == order
    assert [len(batch) for batch in rest] == [6, 6, 3]


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("lengths", [(20, 31, 40), (40, 30, 25), (30, 18, 30)])
def test_a_dataset_that_changes_twice_repeats_and_loses_nothing(shuffle, lengths):
    seed_everything(0)
    loader = plain(lengths[0], shuffle=shuffle)
    served = indices(islice(loader, 2))
    loader = resumed(plain(lengths[1], shuffle=shuffle), loader)
    served += indices(islice(loader, 2))
    loader = resumed(plain(lengths[2], shuffle=shuffle), loader)
    served += indices(islice(loader, 1))
    loader = resumed(plain(lengths[2], shuffle=shuffle), loader)
    served += indices(loader)
    assert len(set(served)) == len(served)
    assert set(served) >= set(range(lengths[2]))
    assert sorted(indices(loader)) == list(range(lengths[2]))


@pytest.mark.parametrize(("length", "batch_size"), [(30, 7), (41, 4)])
def test_a_custom_batch_sampler_covers_the_rest_too(length, batch_size):
    seed_everything(0)
    first = plain(30, 1, batch_sampler=Buckets(30))
    list(first)
    served = indices(islice(first, 3))
    second = resumed(plain(length, 1, batch_sampler=Buckets(length, batch_size)), first)
    assert sorted(served + indices(second)) == sorted(indices(second)) == list(range(length))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    length=st.integers(1, 60),
    legs=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3)), min_size=2, max_size=4),
    drop_last=st.booleans(),
)
def test_any_ranks_state_covers_the_epoch_across_changes_of_world_size(length, legs, drop_last):
    served, previous = [], None
    for number, (world, batch_size, steps) in enumerate(legs, 1):
        loaders = ranks(length, world, batch_size, drop_last=drop_last)
        if previous:
            loaders = [resumed(loader, previous[(rank + 1) % len(previous)]) for rank, loader in enumerate(loaders)]
        shares = [list(islice(loader, None if number == len(legs) else steps)) for loader in loaders]
        assert len({tuple(map(len, share)) for share in shares}) == 1
        served += [index for share in shares for index in indices(share)]
        if number < len(legs) and len(shares[0]) < steps:
            break
        previous = loaders
    repeated, missed = len(served) - len(set(served)), length - len(set(served))
    assert (repeated == 0 and missed < 4) if drop_last else (missed == 0 and repeated < 4)


@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.parametrize("length", [2, 21, 23])
def test_each_ranks_share_is_the_stock_samplers(length, drop_last):
    for loader in ranks(length, 5, 2, drop_last=drop_last):
        assert indices(loader) == list(loader.sampler)


def test_one_shuffling_process_hands_over_to_ranks_and_back():
    seed_everything(0)
    alone = plain(40, shuffle=True)
    served = indices(islice(alone, 3))
    pair = [resumed(loader, alone) for loader in ranks(40, 2, 3)]
    served += [index for loader in pair for index in indices(islice(loader, 2))]
    served += indices(resumed(plain(40, shuffle=True), pair[1]))
    assert Counter(served) == Counter(range(40))


def test_rank_zeros_state_resumes_another_rank_that_was_seeded_alike_exactly():
    def rank(number):
        seed_everything(0)
        return ranks(23, 2, 3)[number]

    unbroken = [batch.tolist() for batch in rank(1)]
    saver = rank(0)
    next(iter(saver))
    assert [batch.tolist() for batch in resumed(rank(1), saver)] == unbroken[1:]


def test_a_rank_with_its_own_seed_does_not_copy_rank_zeros_shuffles():
    class Independent(Buckets):
        def __init__(self, rank):
            super().__init__(23)
            self.rank, self.world_size = rank, 2

    seed_everything(0)
    saver = plain(23, 1, batch_sampler=Independent(0))
    list(saver)
    seed_everything(1)
    other = resumed(plain(23, 1, batch_sampler=Independent(1)), saver)
    assert indices(other) != indices(resumed(plain(23, 1, batch_sampler=Independent(0)), saver))


def test_a_batch_sampler_that_is_the_sampler_takes_a_new_batch_size_too():
    def build(size):
        sampler = BatchSampler(RandomSampler(range(23)), size, drop_last=False)
        return ResumableLoader(DataLoader(torch.arange(23), batch_size=None, sampler=sampler))

    first = build(4)
    batches = iter(first)
    next(batches)
    rest = list(resumed(build(6), first))
    assert torch.equal(torch.cat(rest), torch.cat(list(batches)))
    assert [len(batch) for batch in rest] == [6, 6, 6, 1]


def shard(sampler, world, rank, size, drop_last=False, **options):
    from accelerate.data_loader import BatchSamplerShard

    size *= world if options.get("split_batches") else 1
    batches = BatchSampler(sampler, size, drop_last)
    return {"batch_sampler": BatchSamplerShard(batches, world, rank, **options) if world > 1 else batches}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 30), st.integers(2, 4), st.integers(1, 4), st.booleans(), st.booleans(), st.booleans())
def test_each_ranks_share_is_accelerates(length, world, size, drop_last, split, even):
    for rank in range(world):
        options = shard(range(length), world, rank, size, drop_last, split_batches=split, even_batches=even)
        loader = ResumableLoader(DataLoader(range(length), **options))
        assert [batch.tolist() for batch in loader] == list(loader.batch_sampler)


def under_lightning(world, rank, size):
    sampler = DistributedSampler(range(48), world, rank, seed=5) if world > 1 else RandomSampler(range(48))
    return {"batch_size": size, "sampler": sampler}


def under_accelerate(world, rank, size):
    generator = torch.Generator().manual_seed(world) if world > 1 else None
    return shard(RandomSampler(range(48), generator=generator), world, rank, size)


def under_the_trainer(world, rank, size):
    from accelerate.data_loader import SeedableRandomSampler

    return shard(SeedableRandomSampler(range(48), data_seed=1), world, rank, size)


@pytest.mark.parametrize("sampling", [under_lightning, under_accelerate, under_the_trainer])
@pytest.mark.parametrize("worlds", [(1, 2, 2), (2, 1, 1), (4, 2, 1)])
@pytest.mark.parametrize("accumulates", [False, True])
def test_with_the_same_global_batch_other_ranks_go_on_with_the_very_next_samples(sampling, worlds, accumulates):
    def job(world):
        size, loaders = 2 if accumulates else 8 // world, []
        for rank in range(world):
            loaders.append(ResumableLoader(DataLoader(range(48), **sampling(world, rank, size))))
            cursor_of(loaders[-1]).owner.accumulation = 8 // world // size
        return loaders

    def steps(loaders, count):
        window, shares = cursor_of(loaders[0]).owner.accumulation, []
        for loader in loaders:
            seed_everything(0)
            shares.append(torch.cat(list(islice(loader, count * window))).reshape(count, -1))
        return torch.cat(shares, 1).sort().values.tolist()

    unbroken, loaders = job(worlds[0]), job(worlds[0])
    served = steps(loaders, 2)
    for world in worlds[1:]:
        saver, loaders = ResumableState(loader=loaders[0]), job(world)
        for loader in loaders:
            reloaded(saver, loader)
            assert loader.position * 6 == len(served) * len(loader)
        served += steps(loaders, 2)
    assert served == steps(unbroken, 6)
    assert all(loader.position in (0, len(loader)) for loader in loaders)


@pytest.mark.parametrize("worlds", [(2, 2), (2, 1), (1, 3), (3, 2)])
def test_a_custom_batch_sampler_under_accelerate_goes_on_with_its_next_batches(worlds):
    from accelerate.data_loader import BatchSamplerShard

    batches = [list(range(start, start + 2 + start % 3)) for start in range(0, 60, 4)]

    def job(world):
        shares = [BatchSamplerShard(batches, world, rank) for rank in range(world)] if world > 1 else [batches]
        return [ResumableLoader(DataLoader(range(60), batch_sampler=share)) for share in shares]

    def steps(loaders, count=None):
        return [batch.tolist() for step in zip(*(islice(one, count) for one in loaders), strict=True) for batch in step]

    before = job(worlds[0])
    served = steps(before, 2)
    after = [resumed(loader, before[0]) for loader in job(worlds[1])]
    served += steps(after, 1)
    served += steps([resumed(loader, after[0]) for loader in job(worlds[1])])
    assert served[: len(batches)] == batches
    assert len(served) < len(batches) + worlds[1]
