"""The wrapper serves what the bare loader serves. A resumed run that equals an unbroken one would not show that."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

from resumable import ResumableLoader

from .streams import share


class Items:
    """Gives `self.items()` again for each epoch. The subclasses are the ways in which people write that."""

    def __init__(self, items):
        self.items = items


class Generating(Items):
    def __iter__(self):
        yield from self.items()


class Listing(Items):
    def __iter__(self):
        return iter(list(self.items()))


class Rewinding(Items):
    """Its own iterator, as lhotse's samplers are."""

    def __iter__(self):
        self.rest = iter(self.items())
        return self

    def __next__(self):
        return next(self.rest)


class Restarting(Items):
    """Its own iterator, which starts over when it is asked again after its end."""

    served = 0

    def __iter__(self):
        return self

    def __next__(self):
        for item in islice(self.items(), self.served, None):
            self.served += 1
            return item
        self.served = 0
        raise StopIteration


class OnlyNext:
    def __init__(self, items):
        self.rest = iter(items)

    def __next__(self):
        return next(self.rest)


class WithoutIter(Items):
    """Its iterator is not iterable itself."""

    def __iter__(self):
        return OnlyNext(self.items())


class WithRewindingIterator(Items):
    def __iter__(self):
        return iter(Rewinding(self.items))


class Counted(Generating):
    """Its `state_dict` is for a loader of its own, as litdata's is."""

    def state_dict(self, served, workers):
        return {"served": served}

    def load_state_dict(self, state):
        raise AssertionError("only its own loader can call this")


class Rotating(Items):
    """Each epoch starts one item later than the one before."""

    epochs = 0

    def __iter__(self):
        items = list(self.items())
        yield from items[self.epochs :] + items[: self.epochs]
        self.epochs += 1


FORMS = [Generating, Listing, Rewinding, Restarting, WithoutIter, WithRewindingIterator, Counted, Rotating]
# torch's BatchSampler calls iter() on the sampler's iterator for each batch, and asks it again after its end.
UNDER_BATCH_SAMPLER = [Generating, Listing, Counted, Rotating]


class Several(data.Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.as_tensor(index) * 2

    def __getitems__(self, indices):
        return [torch.tensor(-int(index)) for index in indices]


DATASETS = [
    torch.arange,
    np.arange,
    Several,
    lambda length: data.TensorDataset(torch.arange(length), -torch.arange(length)),
    lambda length: data.Subset(Several(length + 1), range(1, length + 1)),
]


def refilled(batches):
    batch = []
    for indices in batches:
        batch[:] = indices
        yield batch


def indexed(rng, length, size, workers):
    order = rng.choices(range(length), k=rng.randrange(2 * length))
    batches = [order[start : start + size] for start in range(0, len(order), size)]
    forms = [form for form in FORMS if not (workers and form is Restarting)]  # Workers ask again after the end too.
    form, simple_form, drop_last = rng.choice(forms), rng.choice(UNDER_BATCH_SAMPLER), rng.random() < 0.5
    index_type, batch_type = (
        rng.choice([int, np.int64, torch.tensor]),
        rng.choice([list, tuple, np.array, torch.tensor]),
    )
    dataset, replicas, cut = rng.choice(DATASETS), rng.randint(1, 3), {"batch_size": size, "drop_last": drop_last}
    rank = rng.randrange(replicas)
    samplings = [
        lambda: cut,
        lambda: cut | {"sampler": order},
        lambda: cut | {"sampler": simple_form(lambda: map(index_type, order))},
        lambda: cut | {"sampler": data.DistributedSampler(range(length), replicas, rank, drop_last=not drop_last)},
        lambda: cut | {"sampler": data.SubsetRandomSampler(order, torch.Generator().manual_seed(0))},
        lambda: {"batch_size": None, "sampler": form(lambda: order)},
        lambda: {"batch_sampler": form(lambda: map(batch_type, batches))},
        lambda: {"batch_sampler": form(lambda: map(list if workers else iter, batches))},
        lambda: {"batch_sampler": Generating(lambda: batches if workers else refilled(batches))},
        lambda: {"batch_sampler": data.BatchSampler(simple_form(lambda: order), size, drop_last)},
    ]
    sampling = rng.choice(samplings)
    return lambda: {"dataset": dataset(length), **sampling()}


def streamed(rng, length, size, workers):
    cls = type("Stream", (rng.choice(FORMS), data.IterableDataset), {})
    options = rng.choice([{"batch_size": None}, {"batch_size": size}, {"batch_size": size, "drop_last": True}])
    chained = rng.random() < 0.2

    def stream():
        return cls(lambda: share(range(length)))

    return lambda: {"dataset": data.ChainDataset([stream(), stream()]) if chained else stream(), **options}


def plain(batch):
    return list(map(plain, batch)) if isinstance(batch, (list, tuple)) else torch.as_tensor(batch).tolist()


def epochs(loader):
    served = []
    for epoch in range(3):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        served.append([plain(batch) for batch, _ in zip(loader, range(200), strict=False)])
    return served


@pytest.mark.parametrize("draw", [indexed, streamed])
@pytest.mark.parametrize(("workers", "examples"), [(0, 150), (2, 3), pytest.param(3, 80, marks=pytest.mark.slow)])
@pytest.mark.sampled(2)
def test_the_wrapper_serves_the_batches_of_the_bare_loader(draw, workers, examples):
    for seed in range(examples):
        rng = random.Random(seed)
        arguments = draw(rng, rng.randint(1, 13), rng.randint(1, 5), workers)
        options = {"num_workers": workers, "persistent_workers": workers > 0 and rng.random() < 0.5}
        bare, wrapped = (DataLoader(**arguments(), **options) for _ in range(2))
        assert epochs(ResumableLoader(wrapped)) == epochs(bare), seed


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("role", ["stream", "sampler", "batch_sampler"])
def test_each_form_resumes_with_the_rest_of_what_the_bare_loader_serves(form, role):
    def build():
        if role == "stream":
            return DataLoader(type("Stream", (form, data.IterableDataset), {})(lambda: range(7)), 2)
        if role == "sampler":
            return DataLoader(range(7), None, sampler=form(lambda: range(7)))
        return DataLoader(range(7), batch_sampler=form(lambda: [[0, 1], [2], [3, 4, 5], [6]]))

    expected, first, second = epochs(build()), ResumableLoader(build()), ResumableLoader(build())
    list(first)
    head = list(map(plain, islice(first, 2)))
    second.load_state_dict(first.state_dict())
    assert [head + list(map(plain, second)), list(map(plain, second))] == expected[1:]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_workers_seed_is_not_drawn_on_the_default_device(workers):
    """The meta device stands in for a GPU: neither takes a draw from a generator of the CPU."""
    loader = ResumableLoader(DataLoader(range(4), 2, num_workers=workers, collate_fn=list))
    with torch.device("meta"):
        assert list(loader) == [[0, 1], [2, 3]]
