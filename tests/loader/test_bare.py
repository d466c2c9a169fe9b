"""Other libraries' loaders as entries: exact where they can be, and otherwise said not to be."""

import random

import pytest
import torch
from torch.utils import data
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableState, ResumeWarning

from .data import Noisy
from .loop import reloaded, train
from .streams import Buffering, Plain, Remembering, Seeking, Shuffling, StatefulIterator, hub, listed


def prepared(dataset, seedable=False, **options):
    import accelerate

    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=seedable)
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(data.DataLoader(dataset, 4, **options))


def masked(samples):
    return torch.tensor(samples) + torch.rand(())


def loader_of(source, transform=int):
    return nodes.Loader(nodes.Mapper(nodes.IterableWrapper(source), transform), restart_on_stop_iteration=False)


EXACT = {
    "random without workers": lambda: StatefulDataLoader(Noisy(19), 4, shuffle=True),
    "workers that draw nothing": lambda: StatefulDataLoader(range(19), 4, shuffle=True, num_workers=1),
    "a plain stream": lambda: StatefulDataLoader(Plain(), 4),
    "a stream with a position": lambda: StatefulDataLoader(Seeking(), 4),
    "an iterator with a position": lambda: StatefulDataLoader(StatefulIterator(), 4),
    "a shuffle that workers repeat": lambda: StatefulDataLoader(Shuffling(), 4, num_workers=1),
    "hub stream": lambda: hub(),
    "a hub stream inside": lambda: StatefulDataLoader(hub(), 4),
    "nodes": lambda: loader_of(range(19)),
    "nodes that draw": lambda: loader_of(range(19), lambda index: index + random.random()),
    "prepared": lambda: prepared(range(19)),
    "prepared stream": lambda: prepared(Plain()),
    "prepared and seedable": lambda: prepared(range(19), seedable=True, shuffle=True),
}
INEXACT = {
    "random workers": lambda: StatefulDataLoader(Noisy(19), 4, num_workers=1),
    "a random collate_fn": lambda: StatefulDataLoader(range(19), 4, num_workers=1, collate_fn=masked),
    "a stream that shuffles itself": lambda: StatefulDataLoader(Shuffling(), 4),
    "a stream that remembers": lambda: StatefulDataLoader(Remembering(), 4),
    "a stream that holds samples back": lambda: StatefulDataLoader(Buffering(), 4),
    "a random stream in workers": lambda: StatefulDataLoader(Seeking(), 4, num_workers=1),
    "a buffer inside": lambda: StatefulDataLoader(hub(6), 4),
    "a buffer": lambda: hub(6),
    "a random batched map": lambda: hub().map(lambda rows: {"i": masked(rows["i"])}, batched=True, batch_size=3),
    "a hub stream in persistent workers": lambda: StatefulDataLoader(hub(), 4, num_workers=1, persistent_workers=True),
    "nodes over a shuffle": lambda: loader_of(Shuffling(), listed),
    "prepared and random": lambda: prepared(Noisy(19)),
    "prepared and shuffled": lambda: prepared(range(19), shuffle=True),
}


@pytest.mark.parametrize("kind", EXACT)
def test_one_that_is_exact_is_called_exact(kind):
    assert train(EXACT[kind], {1, 2, 8}) == train(EXACT[kind])


@pytest.mark.parametrize("kind", INEXACT)
def test_one_that_goes_on_differently_is_not_called_exact_and_the_cure_is_named(kind):
    reports = []
    assert train(INEXACT[kind], {7}, reports=reports) != train(INEXACT[kind])
    assert not reports[0].exact
    assert "ResumableLoader" in reports[0].changes[0].detail


@pytest.mark.parametrize("kind", ["prepared", "prepared and seedable", "a hub stream inside"])
def test_a_loader_resumes_on_the_last_batch_and_between_epochs(kind):
    unbroken = train(EXACT[kind])
    for stops in {4}, {5}, {4, 5, 10}:
        assert train(EXACT[kind], stops) == unbroken, stops


def test_a_worker_that_has_served_nothing_since_the_resume_keeps_its_position():
    def make():
        return StatefulDataLoader(hub(), 4, num_workers=2)

    assert train(make, {1, 2}, epochs=1) == train(make, epochs=1)


def test_random_workers_are_exact_between_epochs_unless_they_persist():
    assert train(INEXACT["random workers"], {4, 5}) == train(INEXACT["random workers"])

    def persistent():
        return StatefulDataLoader(Noisy(19), 4, num_workers=1, persistent_workers=True)

    reports = []
    assert train(persistent, {5}, reports=reports) != train(persistent)
    assert "from one epoch to the next" in reports[0].changes[0].detail


def test_a_buffer_is_exact_before_its_epoch_has_begun():
    state = ResumableState(loader=hub(6))
    list(state.loader)
    state.loader.set_epoch(1)
    assert list(reloaded(state, hub(6))[0].loader) == list(state.loader)


@pytest.mark.parametrize("kind", ["hub stream", "nodes", "prepared"])
def test_saves_before_and_after_a_load_do_not_move_the_position(kind, path):
    state, second = ResumableState(loader=EXACT[kind]()), ResumableState(loader=EXACT[kind]())
    batches = iter(state.loader)
    next(batches)
    second.save(path)
    state.save(path)
    second.load(path)
    third, _ = reloaded(second, EXACT[kind]())
    assert list(map(listed, third.loader)) == list(map(listed, batches))


class Offline(Plain):
    online = True

    def __iter__(self):
        if not self.online:
            raise ConnectionError("no route to the data")
        return super().__iter__()


def test_a_trial_that_fails_is_said_and_does_not_stop_the_load():
    state, offline = ResumableState(loader=StatefulDataLoader(Offline())), Offline()
    next(iter(state.loader))
    offline.online = False
    with pytest.warns(ResumeWarning, match="trying out whether it resumes failed .*no route to the data"):
        reloaded(state, StatefulDataLoader(offline))
