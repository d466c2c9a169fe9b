"""`ResumableLoader` over an `IterableDataset`, and `forever`."""

import multiprocessing
import os
from itertools import chain, islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from resumable import MismatchError, ResumableLoader, ResumableState, ResumeWarning
from resumable._loader import cursor_of
from tests.support import seed

from .data import Noisy
from .loop import reloaded, train
from .streams import READS, STREAMS, N, Plain, Remembering, Seeking, Shuffling, hub, listed

WORKERS = {"none": {}, "two": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def wrap(dataset, batch_size=4, **options):
    return ResumableLoader(DataLoader(dataset, batch_size, **options))


def rest(batches):
    return [listed(batch) for batch in batches]


def check_stops(name, stops, batch_size=4, **options):
    def make():
        return wrap(STREAMS[name](), batch_size, **options)

    unbroken = train(make)
    for some in stops:
        assert train(make, some) == unbroken, some


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.sampled(2)
def test_stops_at_every_place_give_the_batches_of_an_unbroken_run(name):
    check_stops(name, [set(range(first, 13, 2)) for first in range(2)])


@pytest.mark.slow
@pytest.mark.parametrize("name", STREAMS)
def test_two_stops_anywhere_give_the_batches_of_an_unbroken_run(name):
    check_stops(name, [{stop, stop + 2} for stop in range(11)])


@pytest.mark.parametrize("name", ["buffering", "two files"])
def test_a_state_that_is_not_enough_is_not_trusted_by_chance(name):
    check_stops(name, [set(range(4, 36, 2))], batch_size=None)


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("shuffling", "two"),
        ("seeking", "two"),
        ("hub with a buffer", "two"),
        ("by epoch", "persistent"),
        ("remembering", "persistent"),
        ("buffering", "persistent"),
    ],
)
@pytest.mark.sampled(4)
def test_workers_go_on_with_their_order_and_their_randomness(name, workers):
    check_stops(name, [{2, 6, 10}], **WORKERS[workers])


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["two", "persistent"])
@pytest.mark.parametrize("name", STREAMS)
def test_workers_go_on_from_every_stop(name, workers):
    check_stops(name, [set(range(first, 40, 3)) for first in range(3)], batch_size=2, **WORKERS[workers])


@pytest.mark.slow
def test_spawned_workers_resume():
    check_stops("remembering", [{8}], num_workers=1, multiprocessing_context="spawn", persistent_workers=True)


@pytest.mark.parametrize("options", [{}, {"num_workers": 3, "batch_size": 2}, {"num_workers": 2, "drop_last": True}])
def test_the_batches_are_those_of_the_stock_loader(options):
    loader = wrap(Plain(), **options)
    assert rest(loader) == rest(loader.dataloader)


def test_persistent_workers_keep_what_the_stream_remembers():
    loader = wrap(Remembering(), **WORKERS["persistent"])
    epochs = [torch.cat(list(loader)) for _ in range(3)]
    assert [set(epoch[:, 1].tolist()) for epoch in epochs] == [{0}, {1}, {2}]
    assert all(sorted(epoch[:, 0].tolist()) == list(range(N)) for epoch in epochs)


def test_a_stream_with_a_position_is_not_read_again_from_its_start():
    state = ResumableState(loader=wrap(Seeking(1000)))
    batches = iter(state.loader)
    list(islice(batches, 200))
    assert state.loader.position == 200
    resumed, _ = reloaded(state, wrap(Seeking(1000)))
    expected = rest(batches)
    READS.clear()
    assert rest(resumed.loader) == expected
    assert list(range(796, 1000)) == READS


class Scaled(IterableDataset):
    scale = 1

    def __iter__(self):
        return (index * self.scale for index in range(N))


def test_what_the_loop_has_changed_in_the_stream_comes_back():
    state = ResumableState(loader=wrap(Scaled()))
    batches = iter(state.loader)
    next(batches)
    state.loader.dataset.scale = 10
    assert rest(reloaded(state, wrap(Scaled()))[0].loader) == rest(batches)


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return (os.urandom(8) for _ in range(N))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_serves_other_data_is_named(workers):
    state = ResumableState(loader=wrap(Unrepeatable(), num_workers=workers))
    next(iter(state.loader))
    resumed, _ = reloaded(state, wrap(Unrepeatable(), num_workers=workers))
    with pytest.warns(ResumeWarning, match="does not serve the data that it served before"):
        assert len(rest(resumed.loader)) == 4
    assert len(cursor_of(resumed.loader).source.surprises) == 1


@pytest.mark.parametrize(("served", "outcome"), [(2, "may repeat or miss samples"), (9, "may differ from here on")])
def test_another_number_of_workers_is_said_by_name(served, outcome):
    state = ResumableState(loader=wrap(Plain(), num_workers=2))
    list(islice(state.loader, served))
    with pytest.warns(ResumeWarning, match=f"number of workers was 2 and is 0; .*{outcome}"):
        resumed, report = reloaded(state, wrap(Plain()))
    assert not report.exact
    assert list(chain(*rest(resumed.loader))) == list(range(8 if served == 2 else 0, N))


def test_another_batch_size_goes_on_at_the_next_sample_and_can_be_resumed_again():
    state = ResumableState(loader=wrap(Plain(), num_workers=2))
    served = rest(islice(state.loader, 3))
    with pytest.warns(ResumeWarning, match="batch size was 4 and is 3; .*samples that it has not had"):
        state, _ = reloaded(state, wrap(Plain(), 3, num_workers=2))
    served += rest(islice(state.loader, 1))
    served += rest(reloaded(state, wrap(Plain(), 3, num_workers=2))[0].loader)
    assert sorted(chain(*served)) == list(range(N))


def test_a_shuffle_without_a_seed_is_said_at_the_load():
    state = ResumableState(loader=wrap(hub(6, seed=None)))
    list(state.loader)
    with pytest.warns(ResumeWarning, match="shuffled with another seed"):
        reloaded(state, wrap(hub(6, seed=None)))


def test_a_stream_that_is_also_an_entry_is_left_to_its_loader():
    first, second = hub(6), hub(6)
    state = ResumableState(loader=wrap(first), stream=first)
    batches = iter(state.loader)
    next(batches)
    resumed, report = reloaded(state, wrap(second), stream=second)
    assert report.exact
    assert rest(resumed.loader) == rest(batches)


def test_the_state_of_a_stream_does_not_fit_indices():
    with pytest.raises(MismatchError, match="over a dataset with indices here"):
        reloaded(ResumableState(loader=wrap(Plain())), wrap(range(N)))


@pytest.mark.parametrize("workers", ["none", "persistent"])
@pytest.mark.parametrize("stream", [Remembering, Seeking])
def test_a_load_inside_the_loop_rolls_back(stream, workers):
    loader = wrap(stream(), **WORKERS[workers])
    batches = loader.forever()
    list(islice(batches, 3))
    saved, expected = loader.state_dict(), rest(islice(batches, 10))
    loader.load_state_dict(saved)
    assert rest(islice(batches, 10)) == expected


@pytest.mark.parametrize("workers", WORKERS)
def test_a_pass_inside_an_epoch_does_not_disturb_it(workers):
    expected = rest(wrap(Shuffling(), **WORKERS[workers]))
    seed(0)
    loader = wrap(Shuffling(), **WORKERS[workers])
    outer = iter(loader)
    head = rest(islice(outer, 3))
    list(loader)
    assert head + rest(outer) == expected


def test_workers_end_when_the_loop_is_left():
    before, loader = set(multiprocessing.active_children()), wrap(Plain(), num_workers=2)
    list(islice(loader.forever(), 2))
    assert set(multiprocessing.active_children()) <= before


KINDS = {"indices": lambda: wrap(Noisy(10), shuffle=True), "stream": lambda: wrap(Shuffling())}


@pytest.mark.parametrize("kind", KINDS)
def test_forever_is_one_epoch_after_another_across_stops_and_calls(kind):
    loader = KINDS[kind]()
    expected = [batch for _ in range(4) for batch in rest(loader)][:12]
    for stop in range(1, 8):
        seed(0)
        state = ResumableState(loader=KINDS[kind]())
        head = rest(islice(state.loader.forever(), stop))
        state.epoch = 9
        resumed, _ = reloaded(state, KINDS[kind]())
        assert head + rest(islice(resumed.loader.forever(), 12 - stop)) == expected
        assert head + rest(islice(state.loader.forever(), 12 - stop)) == expected


def test_forever_does_not_spin_over_nothing():
    with pytest.raises(ValueError, match="Epoch 0 of this loader has no batches"):
        next(wrap(range(3), drop_last=True).forever())


@pytest.mark.parametrize("kind", KINDS)
def test_seek_is_like_a_load(kind):
    loader, sought = KINDS[kind](), KINDS[kind]()
    loader.set_epoch(3)
    expected = rest(loader)[2:]
    seed(0)
    cursor_of(sought).seek(3, 2)
    sought.set_epoch(3)
    assert (sought.position, rest(sought)) == (2, expected)
