"""`ResumableLoader` by itself, through `state_dict` and `load_state_dict`."""

import gc
import multiprocessing
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from resumable import MismatchError, ResumableLoader, ResumableState, ResumeWarning, UnsupportedError
from tests.support import seed as seed_everything

from .data import Buckets, Endless, Noisy, SelfCounting, indices

N = 23


def generator():
    return torch.Generator().manual_seed(3)


def noisy_collate(samples):
    return torch.stack(samples) + torch.rand(())


KINDS = {
    "sequential": lambda d: {"batch_size": 4},
    "shuffled": lambda d: {"batch_size": 4, "shuffle": True},
    "drop_last": lambda d: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "generator": lambda d: {"batch_size": 4, "shuffle": True, "generator": generator()},
    "replacement": lambda d: {"batch_size": 20, "sampler": data.RandomSampler(d, True, 110, generator())},
    "weighted": lambda d: {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(1, N + 1), N)},
    "subset": lambda d: {"batch_size": 3, "sampler": data.SubsetRandomSampler(np.arange(5, 20))},
    "distributed": lambda d: {"batch_size": 2, "sampler": data.DistributedSampler(d, 2, 1)},
    "batch_sampler": lambda d: {"batch_sampler": data.BatchSampler(data.RandomSampler(d), 5, False)},
    "buckets": lambda d: {"batch_sampler": Buckets(N)},
    "self_counting": lambda d: {"batch_size": 4, "sampler": SelfCounting(N)},
    "list": lambda d: {"batch_sampler": [[3, 1], [2], [9, 8, 7], [0]]},
    "unbatched": lambda d: {"batch_size": None, "sampler": data.SubsetRandomSampler(range(5))},
    "collate": lambda d: {"batch_size": 4, "shuffle": True, "collate_fn": noisy_collate},
}


def build(kind="shuffled", seed=0, length=N, **options):
    seed_everything(seed)
    dataset = Noisy(length)
    return ResumableLoader(DataLoader(dataset, **{**KINDS[kind](dataset), **options}))


def run(loaders, stops=(), epochs=3):
    """The batches of all epochs, moving to the next of `loaders` after each count of batches in `stops`."""
    loaders, served, stops, epoch = iter(loaders), [], list(stops), 0
    loader = next(loaders)
    while epoch < epochs:
        for batch in loader:
            served.append(batch.tolist())
            if stops and len(served) == stops[0]:
                stops.pop(0)
                saved, loader = loader.state_dict(), next(loaders)
                loader.load_state_dict(saved)
                break
        else:
            epoch += 1
    return served


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(6)
def test_two_stops_anywhere_give_the_batches_of_an_unbroken_run(kind):
    unbroken = run([build(kind)])
    for stop in range(1, len(unbroken) - 1):
        assert run((build(kind, seed) for seed in range(3)), [stop, stop + 2]) == unbroken, stop


@pytest.mark.parametrize("kind", ["generator", "replacement", "distributed", "buckets", "self_counting", "collate"])
def test_the_number_of_workers_may_change_at_each_resume(kind):
    settings = [{"num_workers": 2}, {}, {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 5}, {}]
    assert run((build(kind, **options) for options in settings), [3, 4, 15]) == run([build(kind)])


def test_spawned_workers_make_the_same_batches():
    spawned = build(num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    assert run([spawned], epochs=2) == run([build()], epochs=2)


def test_workers_that_may_finish_out_of_order_are_kept_in_order():
    assert run([build(num_workers=2, in_order=False)], epochs=1) == run([build()], epochs=1)


@pytest.mark.parametrize("kind", ["sequential", "distributed", "list"])
@pytest.mark.parametrize("length", [N, 24])
def test_the_indices_are_those_of_the_stock_loader(kind, length):
    loader = build(kind, length=length)
    for epoch in range(2):
        ours = [indices([batch]) for batch in loader]
        assert getattr(loader.sampler, "epoch", epoch) == epoch
        assert ours == [indices([batch]) for batch in loader.dataloader]
        assert len(ours) == len(loader)


def test_skipped_samples_are_not_read():
    first, second = build(), build()
    served = indices(islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert second.position == 4
    rest = indices(second)
    assert second.dataset.reads == served + rest
    assert sorted(served + rest) == list(range(N))
    assert second.position == 0


def test_only_the_first_iterator_after_a_load_resumes():
    first, second = build(), build()
    list(islice(first, 6))
    second.load_state_dict(first.state_dict())
    assert list(second) == []
    assert len(list(islice(second, 2))) == 2
    assert len(list(second)) == 6


def test_a_state_that_was_loaded_but_not_used_is_saved_again():
    first, second, third = build(), build(seed=1), build(seed=2)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    third.load_state_dict(second.state_dict())
    assert torch.equal(torch.cat(list(third)), torch.cat(list(batches)))


def test_randomness_differs_between_batches_epochs_ranks_and_seeds():
    def draws(seed, rank):
        loader = build("sequential", seed, sampler=data.DistributedSampler(range(N), 2, rank, shuffle=False))
        return torch.cat([batch for _ in range(2) for batch in loader])[:, 1:5].flatten().tolist()

    together = draws(0, 0) + draws(0, 1) + draws(1, 0)
    assert len(set(together)) == len(together)
    assert draws(0, 0) == draws(0, 0)


def test_two_loaders_built_together_shuffle_differently():
    first, second = build(), build()
    assert indices(first) != indices(second)


def test_the_loaders_generator_decides_when_it_has_one():
    assert run([build("generator", seed=1)]) == run([build("generator", seed=2)])


def test_saving_and_resuming_leave_the_global_generators_alone():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    first, second = build("buckets"), build("buckets")
    before = states()
    first.state_dict()
    assert states() == before
    next(iter(first))
    before = states()
    state = ResumableState(loader=second)
    second.load_state_dict(first.state_dict())
    run([state.loader])
    assert states() == before


class NoisyRows(data.TensorDataset):
    def __getitem__(self, index):
        return torch.tensor(np.random.randn())


@pytest.mark.parametrize(
    ("dataset", "collate"),
    [
        (NoisyRows(torch.zeros(4)), None),
        (data.Subset(NoisyRows(torch.zeros(4)), [0, 1, 2]), None),
        (data.TensorDataset(torch.zeros(4)), lambda rows: torch.tensor(np.random.randn())),
    ],
)
def test_code_around_plain_tensors_is_seeded_and_leaves_numpys_spare_gaussian(dataset, collate):
    def draws(numpys_seed, *, loads=True):
        torch.manual_seed(0)
        np.random.seed(numpys_seed)
        np.random.randn()
        batches = ResumableLoader(DataLoader(dataset, 2, collate_fn=collate)) if loads else ()
        return [batch.tolist() for batch in batches], np.random.randn(2).tolist()

    assert draws(1)[0] == draws(2)[0]
    assert draws(1)[1] == draws(1, loads=False)[1]


def test_an_endless_sampler_resumes():
    def endless():
        return build("sequential", sampler=Endless(N))

    unbroken, first, second = torch.cat(list(islice(endless(), 30))), endless(), endless()
    seed_everything(0)
    head = list(islice(first, 17))
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat([*head, *islice(second, 13)]), unbroken)


def test_epochs_that_are_left_early_do_not_depend_on_prefetching():
    def short_epochs(**options):
        loader = build("replacement", **options)
        return [indices(islice(loader, 1)) for _ in range(3)]

    assert short_epochs(num_workers=2) == short_epochs()


@pytest.mark.parametrize("in_place", [True, False])
def test_weights_that_the_loop_changes_come_back(in_place):
    def weighted():
        weights = torch.ones(N, dtype=torch.float64)
        return build("weighted", sampler=data.WeightedRandomSampler(weights, N)), weights

    def train(stop):
        (loader, weights), served = weighted(), []
        while len(served) < 18:
            for batch in loader:
                served.append(indices([batch]))
                if in_place:
                    weights[served[-1]] *= 0.1
                elif len(served) % 4 == 0:
                    loader.sampler.weights = weights + torch.arange(N) ** (len(served) / 4)
                if len(served) == stop:
                    saved, (loader, weights) = loader.state_dict(), weighted()
                    loader.load_state_dict(saved)
                    break
        return served

    assert train(stop=9) == train(stop=None)


@pytest.mark.parametrize("kind", ["generator", "buckets", "self_counting"])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_load_inside_the_loop_rolls_the_running_iterator_back(kind, options):
    loader = build(kind, **options)
    batches = iter(loader)
    next(batches)
    saved = loader.state_dict()
    expected = [batch.tolist() for batch in batches] + run([loader], epochs=1)
    batches = iter(loader)
    next(batches)
    loader.load_state_dict(saved)
    assert [batch.tolist() for batch in batches] + run([loader], epochs=1) == expected


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_pass_over_the_loader_inside_an_epoch_does_not_disturb_it(options):
    loader, resumed = build(**options), build()
    outer = iter(loader)
    served = [next(outer)]
    assert len(list(loader)) == 6
    served.append(next(outer))
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in [*served, *resumed]] == run([build()], epochs=1)


def test_set_epoch_numbers_the_next_epoch_and_resumes_only_the_same_one():
    first, same, other = build("distributed"), build("distributed"), build("distributed")
    first.set_epoch(7)
    next(iter(first))
    for loader, epoch, batches in (same, 7, 5), (other, 8, 6):
        loader.load_state_dict(first.state_dict())
        loader.set_epoch(epoch)
        assert len(list(loader)) == batches
        assert loader.sampler.epoch == loader.dataset.epoch == epoch


class Faulty(Noisy):
    def __getitem__(self, index):
        if index == 5:
            raise OSError("unreadable image")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_failed_is_tried_again_unless_the_loop_went_past_it(workers):
    loader = ResumableLoader(DataLoader(Faulty(), batch_size=4, num_workers=workers))
    batches = iter(loader)
    next(batches)
    with pytest.raises(OSError, match="unreadable image"):
        next(batches)
    assert loader.position == 1
    assert indices([next(batches)]) == [8, 9, 10, 11]
    assert loader.position == 3


class Batched(Noisy):
    def __getitems__(self, some):
        return [torch.tensor([index, getattr(self, "worker", -1)]) for index in some]


def mark_worker(worker_id):
    data.get_worker_info().dataset.worker = worker_id


def test_worker_init_fn_finds_the_users_dataset_and_getitems_is_used():
    loader = ResumableLoader(DataLoader(Batched(4), batch_size=2, num_workers=2, worker_init_fn=mark_worker))
    assert torch.cat(list(loader)).tolist() == [[0, 0], [1, 0], [2, 1], [3, 1]]


def test_workers_end_when_the_loop_is_left():
    gc.collect()
    before = set(multiprocessing.active_children())
    loader = build(num_workers=2)
    for _ in loader:
        assert len(set(multiprocessing.active_children()) - before) == 2
        break
    assert set(multiprocessing.active_children()) <= before


def test_indices_need_not_be_numbers():
    def by_name():
        names = {name: ord(name) for name in "abcdef"}
        return ResumableLoader(DataLoader(names, batch_size=2, sampler=data.SubsetRandomSampler(list(names))))

    first, second = by_name(), by_name()
    head = next(iter(first))
    second.load_state_dict(first.state_dict())
    assert sorted(torch.cat([head, *second]).tolist()) == list(range(97, 103))


def test_a_sampler_that_cannot_be_replayed_is_named_and_no_sample_repeats():
    def unrepeatable(seed):
        class Hidden(data.Sampler):
            def __iter__(self):
                return iter(random.Random(seed).sample(range(N), N))

        return build("sequential", sampler=Hidden())

    first, second = unrepeatable(0), unrepeatable(1)
    head = indices(islice(first, 3))
    second.load_state_dict(first.state_dict())
    with pytest.warns(ResumeWarning, match="does not repeat the order.*samples that it has not had"):
        assert sorted(head + indices(second)) == list(range(N))


def test_attributes_are_the_wrapped_loaders():
    loader = build()
    loader.collate_fn = len
    assert (loader.batch_size, len(loader.dataset), next(iter(loader))) == (4, N, 4)


def test_what_cannot_be_wrapped_is_refused_with_advice():
    class Lines(data.IterDataPipe):
        def __iter__(self):
            return iter(range(3))

    class OnDevice(DataLoader):
        def __iter__(self):
            return (batch.to("meta") for batch in super().__iter__())

    with pytest.raises(UnsupportedError, match="Write it as an IterableDataset"):
        ResumableLoader(DataLoader(Lines()))
    with pytest.raises(UnsupportedError, match="OnDevice iterates in its own way"):
        ResumableLoader(OnDevice(Noisy()))
    with pytest.raises(TypeError, match="not a Noisy"):
        ResumableLoader(Noisy())


def test_another_kind_or_version_of_state_is_refused():
    loader = build()
    with pytest.raises(MismatchError, match="not the state of a ResumableLoader"):
        loader.load_state_dict({"_num_yielded": 3})
    with pytest.raises(UnsupportedError, match="Upgrade"):
        loader.load_state_dict({**loader.state_dict(), "resumable_loader": 3})


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("normals", [0, 1])
def test_numpys_spare_normal_number_and_bit_generator_are_left_alone(bits, normals):
    def draws(loader):
        np.random.set_bit_generator(bits(0))
        np.random.randn(normals)
        list(loader)
        return np.random.randn(3).tolist()

    usual, loader = np.random.get_bit_generator(), build()
    try:
        assert draws(loader) == draws([])
    finally:
        np.random.set_bit_generator(usual)


@pytest.mark.parametrize("normals", [0, 1])
def test_pythons_spare_normal_number_is_left_alone(normals):
    def draws(loader):
        random.seed(0)
        first = [random.gauss(0, 1) for _ in range(normals)]
        list(loader)
        return first + [random.gauss(0, 1) for _ in range(3)]

    loader = build()
    assert draws(loader) == draws([])
