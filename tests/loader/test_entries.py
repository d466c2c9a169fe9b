"""Loaders as entries of a state, with the dropout of a training loop beside them."""

import io
import pickle
import random
import weakref
from itertools import islice

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import MismatchError, ResumableLoader, ResumableState, ResumeWarning, UnsupportedError
from tests.support import seed as seed_everything

from .data import Buckets, Noisy, indices


class Counting(data.IterableDataset):
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while self.next < 10:
            self.next += 1
            yield self.next
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def seeded():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "resumable": lambda: ResumableLoader(DataLoader(Noisy(10), 4, shuffle=True)),
    "resumable generator": lambda: ResumableLoader(DataLoader(Noisy(10), 4, shuffle=True, generator=seeded())),
    "resumable buckets": lambda: ResumableLoader(DataLoader(Noisy(10), batch_sampler=Buckets(10))),
    "stateful": lambda: StatefulDataLoader(range(10), 4, shuffle=True),
    "stateful generator": lambda: StatefulDataLoader(range(10), 4, shuffle=True, generator=seeded()),
    "stateful distributed": lambda: StatefulDataLoader(range(20), 4, sampler=data.DistributedSampler(range(20), 2, 1)),
    "stateful iterable": lambda: StatefulDataLoader(Counting(), 4),
    "stateful workers": lambda: StatefulDataLoader(range(10), 4, shuffle=True, num_workers=1),
    "stateful persistent": lambda: StatefulDataLoader(range(10), 4, True, num_workers=1, persistent_workers=True),
}


def reloaded(state, loader, **options):
    file = io.BytesIO()
    state.save(file)
    file.seek(0)
    new = ResumableState(loader=loader)
    return new, new.load(file, **options)


def train(make, stops=(), save_only=False, limit=None):
    """Each batch with a draw in place of dropout. The run may stop before and after each batch and epoch."""
    seed_everything(0)
    state, log, chances = ResumableState(loader=make()), [], iter(range(1000))

    def stopped():
        nonlocal state
        if next(chances) not in stops:
            return False
        if save_only:
            state.save(io.BytesIO())
            return False
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(len(log) + 1)
            loader = make()
        state, report = reloaded(state, loader)
        assert report.exact
        return True

    stopped()
    while state.epoch < 3:
        if hasattr(state.loader.sampler, "set_epoch"):
            state.loader.sampler.set_epoch(state.epoch)
        for batch in islice(state.loader, limit and limit - state.loader.position):
            log.append((batch.tolist(), torch.rand(()).item()))
            if stopped():
                break
        else:
            state.epoch += 1
            stopped()
    return log


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.sampled(4)
def test_batches_and_dropout_resume_exactly_across_two_stops(kind):
    unbroken = train(LOADERS[kind])
    assert train(LOADERS[kind], range(20), save_only=True) == unbroken
    for stop in range(7):
        assert train(LOADERS[kind], {stop, stop + 1}) == unbroken, stop


def test_an_epoch_that_the_loop_cut_short_and_counted_is_not_resumed():
    unbroken = train(LOADERS["resumable"], limit=2)
    for stop in range(8):
        assert train(LOADERS["resumable"], {stop}, limit=2) == unbroken, stop


def test_an_epoch_that_was_counted_before_its_iterator_ended_is_not_resumed():
    state = ResumableState(loader=LOADERS["resumable"]())
    batches = iter(state.loader)
    for _ in range(len(state.loader)):
        next(batches)
    state.epoch += 1
    assert indices(reloaded(state, LOADERS["resumable"]())[0].loader) == indices(state.loader)


def test_an_epoch_that_is_only_noted_for_a_save_on_its_last_batch_resumes_empty():
    state = ResumableState(loader=LOADERS["resumable"]())
    list(state.loader)
    assert len(list(islice(state.loader, 3))) == len(state.loader)
    state.epoch = 1
    assert list(reloaded(state, LOADERS["resumable"]())[0].loader) == []


def test_a_loader_that_is_new_to_a_run_starts_at_the_runs_epoch():
    with pytest.warns(ResumeWarning, match="starts fresh"):
        state, _ = reloaded(ResumableState(epoch=7), LOADERS["resumable"]())
    next(iter(state.loader))
    assert state.loader.dataset.epoch == 7


def test_an_iterator_that_is_kept_across_counted_epochs_is_resumed():
    state = ResumableState(loader=LOADERS["resumable"]())
    batches = iter(state.loader)
    next(batches)
    state.epoch += 1
    assert indices(reloaded(state, LOADERS["resumable"]())[0].loader) == indices(batches)


@pytest.mark.parametrize(
    ("length", "options", "detail"),
    [
        (10, {"batch_size": 3, "shuffle": True}, "batch size was 4 and is 3; .* samples that it has not had"),
        (12, {"batch_size": 4, "shuffle": True}, "dataset length was 10 and is 12; .* samples that it has not had"),
        (10, {"batch_size": 4, "sampler": data.DistributedSampler(range(10), 2, 0)}, "world size was 1 and is 2"),
    ],
)
def test_a_change_is_reported_once_and_before_anything_changes(length, options, detail):
    state = ResumableState(loader=LOADERS["resumable"]())
    served = indices([next(iter(state.loader))])
    loader = ResumableLoader(DataLoader(Noisy(length), **options))
    with pytest.raises(ResumeWarning, match=detail):
        reloaded(state, loader)
    assert loader.position == 0
    with pytest.warns(ResumeWarning, match=detail):
        _, report = reloaded(state, loader)
    assert not report.exact
    assert [(change.kind, change.entry) for change in report.changes] == [("loader", "loader")]
    assert not set(served) & set(indices(loader))


def test_where_samples_may_repeat_the_report_says_so():
    def weighted(length):
        return ResumableLoader(DataLoader(Noisy(length), 4, sampler=data.WeightedRandomSampler([1] * length, 12)))

    state = ResumableState(loader=weighted(10))
    next(iter(state.loader))
    with pytest.warns(ResumeWarning, match="may repeat or miss samples"):
        state, _ = reloaded(state, weighted(11))
    assert len(list(state.loader)) == 2


def test_a_stateful_loader_with_other_workers_or_an_unrepeatable_sampler_is_named():
    def torchs_sampler():
        return StatefulDataLoader(range(10), 4, sampler=data.RandomSampler(range(10)))

    state = ResumableState(loader=torchs_sampler())
    next(iter(state.loader))
    with pytest.warns(ResumeWarning, match="RandomSampler draws a new order"):
        reloaded(state, torchs_sampler())
    with pytest.raises(MismatchError, match=r"(?s)0 workers saved, 1 here.*num_workers=0"):
        reloaded(state, LOADERS["stateful workers"]())


@pytest.mark.parametrize(("saved", "live"), [("stateful", "resumable"), ("resumable", "stateful")])
def test_one_kind_of_loader_does_not_take_the_others_state(saved, live):
    state = ResumableState(loader=LOADERS[saved]())
    with pytest.raises(MismatchError, match="skip="):
        reloaded(state, LOADERS[live]())
    assert not reloaded(state, LOADERS[live](), skip=["loader"])[1].exact


def test_a_registered_loader_can_be_pickled_and_goes_with_its_state():
    state = ResumableState(loader=LOADERS["resumable"]())
    next(iter(state.loader))
    state, _ = reloaded(state, LOADERS["resumable"]())
    assert indices(pickle.loads(pickle.dumps(state.loader))) == indices(state.loader)
    loader = weakref.ref(state.loader)
    del state
    assert loader() is None


def test_a_bare_dataloader_is_refused_with_advice():
    with pytest.raises(UnsupportedError, match=r"train=ResumableLoader\(dataloader\)"):
        ResumableState(train=DataLoader(range(3)))
    with pytest.raises(UnsupportedError, match="StatefulDataLoader"):
        ResumableState(train=DataLoader(Counting()))


def shuffled(dataset=range(12), **options):
    return ResumableLoader(DataLoader(dataset, 2, **(options or {"shuffle": True})))


def listed(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("look", [list, lambda loader: next(iter(loader))])
@pytest.mark.parametrize("step", [0, 2, 5])
def test_a_save_after_a_second_pass_inside_a_step_has_the_position_of_the_training_loop(look, step):
    state, served = ResumableState(loader=shuffled()), []
    for batch in state.loader:
        served.append(batch.tolist())
        if state.step == step:
            look(state.loader)
            state.step += 1
            look(state.loader)
            resumed, _ = reloaded(state, shuffled())
        else:
            state.step += 1
    assert listed(resumed.loader) == served[step + 1 :]
    assert listed(resumed.loader) == listed(state.loader)


@pytest.mark.parametrize("counter", ["step", "epoch", None])
def test_an_iterator_that_is_left_lying_around_is_not_the_training_loop(counter):
    state = ResumableState(loader=shuffled())
    forgotten = iter(state.loader)
    next(forgotten)
    for _ in state.loader:
        state.step += counter == "step"
    state.epoch += counter == "epoch"
    assert listed(reloaded(state, shuffled())[0].loader) == listed(state.loader)


def test_a_look_at_a_batch_before_the_loop_does_not_shift_the_count():
    loader = shuffled()
    next(iter(loader))
    assert [number for number, _ in enumerate(loader, loader.position)] == list(range(6))


class Growing(data.Dataset):
    length = 4

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index

    def state_dict(self):
        return {"length": self.length}

    def load_state_dict(self, state):
        self.length = state["length"]


class Curriculum(Growing):
    growth = 4

    def set_epoch(self, epoch):
        self.length = 4 + self.growth * epoch


@pytest.mark.parametrize("served", [0, 1])
@pytest.mark.parametrize("cls", [Growing, Curriculum])
def test_a_length_that_the_run_itself_changed_is_no_change(cls, served, tmp_path):
    def build():
        dataset = cls()
        return ResumableState(loader=shuffled(dataset), dataset=dataset if cls is Growing else None)

    state, resumed = build(), build()
    list(state.loader), list(state.loader)
    state.loader.dataset.length = 8
    batches = iter(state.loader) if served else state.loader
    if served:
        next(batches)
    state.save(tmp_path / "ckpt")
    assert resumed.load(tmp_path / "ckpt").exact
    assert listed(resumed.loader) == listed(batches)


class Listed(Growing):
    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return len(list(self.folder.iterdir()))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_length_that_changes_after_the_load_is_named_by_the_first_iterator(shuffle, tmp_path):
    for name in "abcd":
        (tmp_path / name).touch()
    state = ResumableState(loader=shuffled(Listed(tmp_path), shuffle=shuffle))
    next(iter(state.loader))
    resumed, _ = reloaded(state, shuffled(Listed(tmp_path), shuffle=shuffle))
    (tmp_path / "e").touch()
    with pytest.warns(ResumeWarning, match="length was 4 and is 5"):
        iter(resumed.loader)


def test_a_sampler_of_whole_batches_is_not_said_to_survive_a_new_batch_size():
    def build(size):
        sampler = Buckets(12)
        sampler.batch_size = size
        return ResumableLoader(DataLoader(torch.arange(12), batch_size=None, sampler=sampler))

    state = ResumableState(loader=build(4))
    next(iter(state.loader))
    with pytest.warns(ResumeWarning, match="may repeat or miss"):
        reloaded(state, build(2))


class PerClass(data.Sampler):
    def __init__(self):
        self.generators = {"even": random.Random(0), "odd": random.Random(1)}

    def __iter__(self):
        for start, generator in enumerate(self.generators.values()):
            yield from generator.sample(range(start, 12, 2), 6)


class Drawing(Growing):
    length = 1

    def __init__(self):
        self.generator = random.Random(0)

    def __getitem__(self, index):
        return self.generator.random()


@pytest.mark.parametrize(
    "build",
    [
        lambda: shuffled(sampler=PerClass()),
        lambda: ResumableLoader(DataLoader(data.ConcatDataset([Drawing() for _ in range(300)]), 300)),
    ],
    ids=["in a sampler's dict", "in many datasets"],
)
def test_generators_in_containers_are_found(build):
    state = ResumableState(loader=build())
    listed(state.loader)
    assert listed(reloaded(state, build())[0].loader) == listed(state.loader)


def test_a_validation_loader_that_is_not_registered_does_not_shift_the_global_generator(tmp_path):
    def epochs(count, load):
        state, validation = ResumableState(), ResumableLoader(DataLoader(range(4)))
        if load:
            state.load(tmp_path / "ckpt")
        for _ in range(count):
            list(validation)
            if not load and not (tmp_path / "ckpt").exists():
                state.save(tmp_path / "ckpt")
        return torch.rand(1)

    assert epochs(3, load=False) == epochs(2, load=True)
