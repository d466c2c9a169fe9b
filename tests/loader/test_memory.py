"""What samplers, streams and datasets carry from one epoch to the next: it comes back, or the report names it."""

import io
import pickle
import random
import threading
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, random_split

from resumable import ResumableLoader, ResumableState, ResumeWarning, register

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
        yield " ".join(f"{change.name} {change.detail}" for change in reports[0].changes)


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


@pytest.mark.parametrize("items", [lambda: list(range(70_000)), lambda: np.arange(2**20)], ids=["list", "array"])
def test_a_long_order_that_is_edited_in_place_comes_back_and_can_be_rolled_back(items):
    assert list(verdicts(lambda: wrap(Long(items())), [1, 3])) == ["", ""]
    loader = wrap(Long(items()))
    saved, expected = loader.state_dict(), torch.cat(list(loader))
    loader.load_state_dict(saved)
    assert torch.equal(torch.cat(list(loader)), expected)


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
    assert ".numbers a running iterator" in later


class LateGenerator(Dataset):
    rng = None

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.rng = self.rng or random.Random(0)
        return self.rng.random()


def test_a_generator_that_a_sample_creates_comes_back():
    assert list(verdicts(lambda: wrap(LateGenerator()), [0, 3, 5])) == ["", "", ""]


class Counting(Dataset):
    def __init__(self):
        self.calls = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.calls += 1
        return self.calls


@pytest.mark.parametrize(("dataset", "name"), [(LateGenerator, "dataset.rng"), (Counting, "dataset.calls")])
def test_what_moves_on_inside_a_worker_is_named_unless_new_workers_start_over_anyway(dataset, name):
    mid_epoch, between = verdicts(lambda: wrap(dataset(), num_workers=1), [0, 3])
    assert name in mid_epoch
    assert not between


@pytest.mark.parametrize(("dataset", "name"), [(LateGenerator, "dataset.rng"), (Counting, "dataset.calls")])
def test_so_is_what_only_later_samples_move_on(dataset, name):
    class Rare(dataset):
        def __getitem__(self, index):
            return super().__getitem__(index) if index > 2 else 0

    early, late = verdicts(lambda: wrap(Rare(), num_workers=1), [0, 1])
    assert not early and name in late
    assert [batch.tolist() for batch in wrap(Rare(), num_workers=1)] == [it.tolist() for it in DataLoader(Rare(), 2)]


NOISE = {}


def jitter(value):
    return value + NOISE["source"].random()


class JitteredByAFunction(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return jitter(index)


class JitteredByAnObject(JitteredByAFunction):
    def __getitem__(self, index):
        return Jitter().apply(index)


class Jitter:
    @staticmethod
    def apply(value):
        return (lambda: jitter(value))()


class JitteredAfterAnImport(JitteredByAFunction):
    def __getitem__(self, index):
        from tests.loader.test_memory import NOISE as noise

        return index + noise["source"].random()


class JitteredFromFirstUse(JitteredByAFunction):
    def __getitem__(self, index):
        return index + NOISE.setdefault("source", random.Random(0)).random()


def test_a_generator_that_a_worker_creates_in_a_global_is_named():
    NOISE.clear()
    mid_epoch, between = verdicts(lambda: wrap(JitteredFromFirstUse(), num_workers=1), [0, 3])
    assert "NOISE" in mid_epoch and not between


@pytest.mark.parametrize("dataset", [JitteredByAFunction, JitteredByAnObject, JitteredAfterAnImport])
def test_a_generator_in_a_global_that_the_dataset_uses_is_seeded_for_each_batch(dataset):
    def make(workers):
        NOISE["source"] = np.random.default_rng(0)
        return wrap(dataset(), num_workers=workers)

    unbroken = train(partial(make, 0), epochs=2)
    assert train(partial(make, 2), {1, 5}, epochs=2) == unbroken
    assert unbroken[0][1] != unbroken[3][1]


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


class Helper:
    def __init__(self):
        self.rng, self.uses = np.random.default_rng(0), 0

    def order(self):
        self.uses += 1
        return np.roll(self.rng.permutation(6), self.uses).tolist()


class Asking(Sampler):
    """Gets each epoch's order from a function."""

    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order())


def closure():
    rng, passes = random.Random(0), 0

    def order():
        nonlocal passes
        passes += 1
        return [(index + passes) % 6 for index in rng.sample(range(6), 6)]

    return order


def spawning(parent):
    return lambda: np.random.default_rng(parent.spawn(1)[0]).permutation(6).tolist()


class Collator:
    __slots__ = ("batches",)

    def __init__(self):
        self.batches = 0

    def __call__(self, samples):
        self.batches += 1
        return torch.tensor(samples) * self.batches


class Spawning(Counting):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rng.spawn(1)[0].random()


class Shuffled(Counting):
    """Each order depends on all before it."""

    def __init__(self):
        self.items = list(range(6))

    def set_epoch(self, epoch):
        random.shuffle(self.items)
        self.scale = lambda item: item * (epoch + 1)

    def __getitem__(self, index):
        return self.scale(self.items[index])


class Sharded(Counting):
    """Keeps one file open, and notes which."""

    def __init__(self):
        self.shard, self.file = -1, None

    def __getitem__(self, index):
        if index // 5 != self.shard:
            self.shard, self.file = index // 5, io.StringIO(str(index // 5))
        return int(self.file.getvalue()) * 10 + index


class Loading(IterableDataset):
    """Loads on first use what cannot be stored."""

    is_loaded = False

    def __iter__(self):
        if not self.is_loaded:
            self.decode, self.is_loaded = lambda index: -index, True
        return map(self.decode, range(6))


class Buffering(IterableDataset):
    """Its running generator shares a list and an iterator with it."""

    def __iter__(self):
        self.source, self.held = iter(range(7)), []
        held = self.held
        for item in self.source:
            held.append(item)
            if len(self.held) > 1:
                yield self.held.pop(random.randrange(2))


class Handle:
    """Its state is in an object that the walk cannot store."""

    def __init__(self):
        self.numbers = count()

    def __call__(self, samples):
        return torch.tensor(samples) + next(self.numbers)

    def state_dict(self):
        return {"next": int(repr(self.numbers)[6:-1])}

    def load_state_dict(self, state):
        self.numbers = count(state["next"])


class Simulator:
    def __init__(self):
        self.numbers, self.rng = count(), random.Random(0)

    def __call__(self):
        first = next(self.numbers)
        return [(first + index) % 6 for index in self.rng.sample(range(6), 6)]


register(
    Simulator,
    get_state=lambda simulator: {"next": Handle.state_dict(simulator)["next"], "rng": simulator.rng},
    set_state=Handle.load_state_dict,
)


def prepared(loader):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(loader.dataloader)


EXACT = {
    "a sampler's helper": lambda: wrap(range(6), sampler=Asking(Helper().order)),
    "a closure": lambda: wrap(range(6), sampler=Asking(closure())),
    "a generator that spawns": lambda: wrap(range(6), sampler=Asking(spawning(np.random.default_rng(0)))),
    "a seed sequence": lambda: wrap(range(6), sampler=Asking(spawning(np.random.SeedSequence(0)))),
    "a dataset that spawns in a worker": lambda: wrap(Spawning(), num_workers=1),
    "a dataset's count": lambda: wrap(Counting()),
    "a collator's count": lambda: wrap(range(6), collate_fn=Collator()),
    "a collator under accelerate": lambda: ResumableLoader(prepared(wrap(range(6), collate_fn=Collator()))),
    "a stream's collator": lambda: wrap(Following(), collate_fn=Collator()),
    "a collator with a state_dict": lambda: wrap(range(6), collate_fn=Handle()),
    "a registered class": lambda: wrap(range(6), sampler=Asking(Simulator())),
    "what set_epoch does": lambda: wrap(Shuffled()),
    "an open shard": lambda: wrap(Sharded()),
    "an open shard in a worker": lambda: wrap(Sharded(), num_workers=1),
    "what a stream loads": lambda: wrap(Loading()),
    "a stream's buffer": lambda: wrap(Buffering()),
}


@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.sampled(2)
def test_what_training_has_changed_comes_back_in_any_epoch(kind):
    assert train(EXACT[kind], {0, 3, 5, 6, 9}) == train(EXACT[kind])


def test_a_generator_without_a_seed_goes_on_from_the_first_epoch():
    def make():
        return wrap(range(6), sampler=Asking(partial(np.random.default_rng().permutation, 6)))

    state = ResumableState(loader=make())
    batches = iter(state.loader)
    next(batches)
    assert torch.equal(torch.cat(list(reloaded(state, make())[0].loader)), torch.cat(list(batches)))


class Scaled(Counting):
    scale = 1

    def __getitem__(self, index):
        return index * self.scale


@pytest.mark.parametrize(("persistent", "named"), [(False, False), (True, True)])
def test_a_change_between_epochs_is_missed_only_by_persistent_workers(persistent, named):
    def make():
        return wrap(Scaled(), num_workers=1, persistent_workers=persistent)

    def scale(state):
        state.loader.dataset.scale = state.epoch + 1

    reports = []
    differs = train(make, {4}, 2, reports, scale) != train(make, epochs=2, reports=[], before_epoch=scale)
    assert differs == named == (not reports[0].exact)
    assert [change.name for change in reports[0].changes] == ["dataset.scale"] * named


def test_a_change_in_mid_epoch_that_the_workers_have_not_seen_is_named_at_the_save_and_at_the_load():
    state = ResumableState(loader=wrap(Scaled(), num_workers=1))
    next(iter(state.loader))
    state.loader.dataset.scale = 2
    with pytest.warns(ResumeWarning, match="loader/dataset.scale.*after the workers had copied it") as caught:
        _, report = reloaded(state, wrap(Scaled(), num_workers=1))
    assert (len(caught), report.exact) == (2, False)


class Told(Counting):
    def __init__(self):
        self.epoch, self.shared = 0, torch.zeros(()).share_memory_()

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch * 10 + int(self.shared)


def test_persistent_workers_miss_neither_set_epoch_nor_shared_memory():
    def make():
        return wrap(Told(), num_workers=1, persistent_workers=True)

    def tell(state):
        state.loader.dataset.set_epoch(state.epoch)
        state.loader.dataset.shared.fill_(state.epoch)

    assert train(make, {5, 7}, before_epoch=tell) == train(make, before_epoch=tell)


@pytest.mark.parametrize("glob", ["loader/dataset.calls", "*.calls", "loader/dataset"])
def test_ignore_leaves_a_name_in_the_loader_out(glob, path):
    state, resumed = (ResumableState(loader=wrap(Counting())) for _ in range(2))
    next(iter(state.loader))
    state.save(path, ignore=[glob])
    assert resumed.load(path).exact
    assert (resumed.loader.position, resumed.loader.dataset.calls) == (1, 0)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_what_is_ignored_does_not_spoil_the_verdict(options, path):
    state = ResumableState(loader=wrap(Onward(), **options))
    list(state.loader)
    state.save(path, ignore=["loader/dataset.numbers"])
    assert ResumableState(loader=wrap(Onward(), **options)).load(path).exact


def test_a_list_of_pairs_that_nobody_has_changed_is_not_named():
    assert not reloaded(ResumableState(loader=wrap([(0, 5), (1, 5)])), wrap([(0, 5), (1, 5)]))[1].changes


def test_a_number_that_the_code_has_changed_stays_and_is_named():
    def make(scale):
        dataset = Scaled()
        dataset.scale = scale
        return wrap(dataset)

    resumed, report = reloaded(ResumableState(loader=make(2)), make(3))
    assert [(change.kind, change.name) for change in report.changes] == [("code", "dataset.scale")]
    assert resumed.loader.dataset.scale == 3


def test_a_model_that_the_collator_holds_is_not_the_loaders():
    model = torch.nn.Linear(300, 300)
    loader = wrap(range(6), collate_fn=lambda samples: model(torch.ones(300)))
    torch.nn.init.zeros_(model.weight)
    assert len(pickle.dumps(loader.state_dict())) < model.weight.nbytes / 10
