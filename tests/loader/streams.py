"""Streams of the kinds that users write. Importable, so that spawned workers can have them."""

import random
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

N = 19
READS = []  # No attribute of a stream, which a load would put back.


def share(items):
    info = get_worker_info()
    return list(items) if info is None else list(items)[info.id :: info.num_workers]


def noisy(index):
    return torch.tensor([index, int(torch.randint(999, ())), random.getrandbits(9), np.random.randint(999)])


class Plain(IterableDataset):
    def __iter__(self):
        return iter(share(range(N)))


class Shuffling(IterableDataset):
    """Shuffles and augments with the global generators."""

    def __iter__(self):
        yield from map(noisy, random.sample(mine := share(range(N)), len(mine)))


class ByEpoch(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(share(random.Random(self.epoch).sample(range(N), N)))


class Remembering(IterableDataset):
    """Each order depends on all before it, through a list, a generator, a count and the worker's seed."""

    def __init__(self):
        self.files, self.rng, self.passes, self.late = list(range(N)), np.random.default_rng(0), 0, None

    def __iter__(self):
        self.late = self.late or random.Random(getattr(get_worker_info(), "seed", 0))
        self.rng.shuffle(self.files)
        for index in share(self.files):
            yield torch.tensor([index, self.passes, self.late.getrandbits(9), random.getrandbits(9)])
        self.passes += 1


class Files(IterableDataset):
    """Shuffles a list in place whose items cannot be saved."""

    def __init__(self):
        self.files = [Path(str(index)) for index in range(N)]

    def __iter__(self):
        random.shuffle(self.files)
        return (int(file.name) for file in share(self.files))


class Stage:
    """Counts the epochs itself, as webdataset's `detshuffle` does."""

    epoch = -1

    def run(self, items):
        self.epoch += 1
        return random.Random(self.epoch).sample(items, len(items))


class Pipeline(IterableDataset):
    def __init__(self):
        self.stages = [Stage()]

    def __iter__(self):
        yield from self.stages[0].run(share(range(N)))


class Opening(IterableDataset):
    """Opens its source on first use, and notes that in a flag."""

    is_open = False

    def __iter__(self):
        if not self.is_open:
            self.source, self.is_open = range(N), True
        yield from share(self.source)


class Seeking(IterableDataset):
    """Has a position of its own, which it takes up once."""

    def __init__(self, length=N):
        self.length, self.next, self.loaded = length, 0, None

    def source(self):
        self.next, self.loaded = self.loaded or 0, None
        for index in share(range(self.length))[self.next :]:
            self.next += 1
            READS.append(index)
            yield index

    def __iter__(self):
        return map(noisy, self.source())

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.loaded = state["next"]


class Buffering(Seeking):
    """Its state leaves out the samples that it holds back."""

    def __iter__(self):
        source, rng = self.source(), random.Random(0)
        held = list(islice(source, 3))
        while held:
            yield held.pop(rng.randrange(len(held)))
            held += islice(source, 1)


class TwoFiles(Seeking):
    """Its state leaves out the order of its files, which a resume would get right by chance half the time."""

    def __iter__(self):
        files = random.sample([0, 100], 2)
        yield from (files[index > 14] + index for index in self.source())


class Counter:
    def __init__(self):
        self.items, self.done = share(range(N)), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == len(self.items):
            raise StopIteration
        self.done += 1
        return self.items[self.done - 1]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StatefulIterator(IterableDataset):
    def __iter__(self):
        return Counter()


def hub(buffer_size=0, seed=0, length=N):
    import datasets

    table = datasets.table.InMemoryTable.from_pydict({"i": list(range(length))})
    stream = datasets.Dataset(table, fingerprint="a").to_iterable_dataset(4)
    return stream.shuffle(seed=seed, buffer_size=buffer_size) if buffer_size else stream


class AroundHub(IterableDataset):
    """Hands its state on to a `datasets` stream, and has no `set_epoch`."""

    def __init__(self, buffer_size=0):
        self.inner = hub(buffer_size)

    def __iter__(self):
        return (row["i"] for row in self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


STREAMS = {
    "plain": Plain,
    "shuffling": Shuffling,
    "by epoch": ByEpoch,
    "remembering": Remembering,
    "files": Files,
    "pipeline": Pipeline,
    "opening": Opening,
    "seeking": Seeking,
    "buffering": Buffering,
    "two files": TwoFiles,
    "stateful iterator": StatefulIterator,
    "hub": hub,
    "hub with a buffer": lambda: hub(6),
    "around hub": AroundHub,
    "around hub with a buffer": lambda: AroundHub(6),
}


def listed(batch):
    batch = batch["i"] if isinstance(batch, dict) else batch
    return batch.tolist() if hasattr(batch, "tolist") else batch
