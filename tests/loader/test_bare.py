"""Other libraries' loaders as entries: exact where they can be, and otherwise said not to be."""

import random
from contextlib import nullcontext
from itertools import islice

import pytest
import torch
from torch.utils import data
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableLoader, ResumableState, ResumeWarning

from .data import Noisy
from .loop import reloaded, train
from .streams import Buffering, Plain, Remembering, Seeking, Shuffling, StatefulIterator, hub, listed, noisy


def prepared(dataset, seedable=False, **options):
    import accelerate

    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=seedable)
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(data.DataLoader(dataset, 4, **options))


def masked(samples):
    return torch.tensor(samples) + torch.rand(())


def loader_of(source, transform=int):
    return nodes.Loader(nodes.Mapper(nodes.IterableWrapper(source), transform), restart_on_stop_iteration=False)


class Balanced(data.Dataset):
    """Only its rare samples are augmented."""

    def __init__(self, size, *rare):
        self.values, self.rare = torch.rand(size, generator=torch.Generator().manual_seed(0)), rare

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.augmented(index) if index in self.rare else self.values[index]

    def augmented(self, index):
        return self.values[index] + random.random()


EXACT = {
    "an augmentation that is off": lambda: StatefulDataLoader(Balanced(19), 4, num_workers=1),
    "random without workers": lambda: StatefulDataLoader(Noisy(19), 4, shuffle=True),
    "workers that draw nothing": lambda: StatefulDataLoader(range(19), 4, shuffle=True, num_workers=1),
    "a plain stream": lambda: StatefulDataLoader(Plain(), 4),
    "a stream with a position": lambda: StatefulDataLoader(Seeking(), 4),
    "an iterator with a position": lambda: StatefulDataLoader(StatefulIterator(), 4),
    "a shuffle that workers repeat": lambda: StatefulDataLoader(Shuffling(), 4, num_workers=1),
    "hub stream": lambda: hub(),
    "a hub stream inside": lambda: StatefulDataLoader(hub(), 4),
    "nodes": lambda: loader_of(range(19)),
    "sampled nodes": lambda: nodes.Loader(nodes.SamplerWrapper(data.DistributedSampler(range(5), 1, 0))),
    "nodes that draw": lambda: loader_of(range(19), lambda index: index + random.random()),
    "prepared": lambda: prepared(range(19)),
    "prepared stream": lambda: prepared(Plain()),
    "prepared and seedable": lambda: prepared(range(19), seedable=True, shuffle=True),
}
INEXACT = {
    "draws in rare samples": lambda: StatefulDataLoader(Balanced(19, 2, 18), 4, num_workers=1),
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
@pytest.mark.sampled(2)
def test_one_that_is_exact_is_called_exact(kind):
    assert train(EXACT[kind], {1, 2, 8}) == train(EXACT[kind])


@pytest.mark.parametrize("kind", INEXACT)
@pytest.mark.sampled(2)
def test_one_that_goes_on_differently_is_not_called_exact_and_the_cure_is_named(kind):
    reports = []
    assert train(INEXACT[kind], {7}, reports=reports) != train(INEXACT[kind])
    assert not reports[0].exact
    assert "ResumableLoader" in reports[0].changes[0].detail


@pytest.mark.parametrize(
    "kind",
    ["random without workers", "workers that draw nothing", "prepared and seedable", "hub stream", "sampled nodes"],
)
def test_a_pass_that_the_loop_has_left_and_counted_is_not_resumed(kind):
    assert train(EXACT[kind], {0, 2, 5}, limit=2) == train(EXACT[kind], limit=2)


@pytest.mark.parametrize(
    "kind", ["prepared", "prepared and seedable", "a hub stream inside", "hub stream", "nodes", "sampled nodes"]
)
def test_a_loader_resumes_on_the_last_batch_and_between_epochs(kind):
    unbroken = train(EXACT[kind])
    last = len(unbroken) // 3 - 1
    for stops in {last}, {last + 1}, {last, last + 1, 2 * last + 2}:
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


class Shards(data.IterableDataset):
    skip = 0

    def __init__(self, sample=int):
        self.sample = sample

    def __iter__(self):
        first, self.skip = self.skip, 0
        return map(self.sample, range(first, 19))

    def state_dict(self, served):
        return {"skip": served}

    def load_state_dict(self, state):
        self.skip = state["skip"]


class Seeks(data.DataLoader):
    """Counts the samples, and hands that count to its stream, as litdata's loader does."""

    served = 0

    def __iter__(self):
        for batch in super().__iter__():
            self.dataset.skip, self.served = 0, self.served + len(batch)
            yield batch
        self.dataset.skip = self.served = 0

    def state_dict(self):
        return self.dataset.state_dict(self.served)

    def load_state_dict(self, state):
        self.served = state["skip"]
        self.dataset.load_state_dict(state)


class Skips(data.DataLoader):
    """Reads its batches again up to its position."""

    served = 0

    def __iter__(self):
        for batch in islice(super().__iter__(), self.served, None):
            self.served += 1
            yield batch
        self.served = 0

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class Wraps(Skips):
    """Takes a position on its last batch for the start of the next epoch."""

    def load_state_dict(self, state):
        self.served = state["served"] % len(self)


SUBCLASSES = {
    "one that wraps around": lambda: Wraps(range(19), 4, shuffle=True),
    "a stream": lambda: Seeks(Shards(), 4),
    "a random stream": lambda: Seeks(Shards(noisy), 4),
    "a stream in a worker": lambda: Seeks(Shards(), 4, num_workers=1),
    "a shuffle": lambda: Skips(range(19), 4, shuffle=True),
    "a generator": lambda: Skips(range(19), 4, shuffle=True, generator=torch.Generator().manual_seed(0)),
    "persistent workers": lambda: Skips(range(19), 4, shuffle=True, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("kind", SUBCLASSES)
@pytest.mark.sampled(2)
def test_a_subclass_with_its_own_position_does_not_shift_the_dropout(kind):
    assert train(SUBCLASSES[kind], {1, 4, 5, 7, 8}) == train(SUBCLASSES[kind])


@pytest.mark.parametrize("make", [lambda: Skips(Noisy(19), 4), lambda: Seeks(Shards(noisy), 4, num_workers=1)])
def test_a_subclass_whose_position_leaves_random_draws_out_is_named(make):
    reports = []
    assert train(make, {1}, reports=reports) != train(make)
    assert "draws random numbers" in reports[0].changes[0].detail


def test_a_registered_subclass_draws_what_it_draws_by_itself():
    def epochs(loader):
        torch.manual_seed(0)
        return [(batch.tolist(), torch.rand(()).item()) for _ in range(2) for batch in loader]

    assert epochs(ResumableState(loader=SUBCLASSES["a shuffle"]()).loader) == epochs(SUBCLASSES["a shuffle"]())


@pytest.mark.parametrize("dataset", [range, Noisy])
def test_bare_passes_with_persistent_workers_go_on_or_are_named(dataset):
    def make():
        return ResumableLoader(data.DataLoader(dataset(4), 4, shuffle=True, num_workers=1, persistent_workers=True))

    def validate(state):
        return [batch.tolist() for batch in state.loader.dataloader], torch.rand(()).item()

    state = ResumableState(loader=make())
    validate(state)
    with pytest.warns(ResumeWarning, match="own persistent workers") if dataset is Noisy else nullcontext():
        resumed, report = reloaded(state, make())
    with torch.random.fork_rng():
        expected = validate(state)
    assert (validate(resumed) == expected) == report.exact == (dataset is range)


@pytest.mark.parametrize(
    ("dataset", "said"),
    [(Balanced(90, 50, 80), "draws random numbers in workers"), (Balanced(900, 500, 800), "cannot be tried out")],
)
def test_draws_that_only_later_samples_make_are_named(dataset, said, path):
    state = ResumableState(loader=StatefulDataLoader(dataset, 4, num_workers=1))
    next(iter(state.loader))
    state.save(path)
    with pytest.warns(ResumeWarning, match=said):
        assert not ResumableState(loader=StatefulDataLoader(dataset, 4, num_workers=1)).load(path).exact
