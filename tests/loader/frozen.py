"""The loaders behind the frozen checkpoints in tests/data/v1/loaders. Neither may change.

Each `<name>` was saved after `STOP` items of `train`, which is inside the second epoch. `expected.json` has all the
items of each unbroken run. Every draw is an integer, so that no CPU rounds it differently.
"""

import random

import numpy as np
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableLoader, ResumableState

STOP = 6


class Augmented(data.Dataset):
    def __init__(self):
        self.own = [torch.Generator(), random.Random(), np.random.RandomState(), np.random.default_rng()]

    def __len__(self):
        return 11

    def __getitem__(self, index):
        drawn = [int(torch.randint(999, ())), random.getrandbits(9), np.random.randint(999)]
        own = [int(torch.randint(999, (), generator=self.own[0])), self.own[1].getrandbits(9)]
        return torch.tensor([index, *drawn, *own, self.own[2].randint(999), self.own[3].integers(999)])


class Uneven(data.Sampler):
    def __init__(self):
        self.order = list(range(11))

    def __iter__(self):
        np.random.shuffle(self.order)
        yield from (self.order[start:stop] for start, stop in [(0, 2), (2, 5), (5, 9), (9, 11)])


def wrapped(**options):
    return ResumableLoader(data.DataLoader(Augmented(), **options))


LOADERS = {
    "shuffled": lambda: wrapped(batch_size=3, shuffle=True),
    "workers": lambda: wrapped(batch_size=3, shuffle=True, num_workers=2, generator=torch.Generator().manual_seed(1)),
    "distributed": lambda: wrapped(batch_size=2, sampler=data.DistributedSampler(range(15), 2, 1)),
    "batch_sampler": lambda: wrapped(batch_sampler=Uneven()),
    "stateful": lambda: StatefulDataLoader(range(11), 3, shuffle=True),
    "stateful_workers": lambda: StatefulDataLoader(range(11), 3, shuffle=True, num_workers=2),
}


def build(name, seed):
    torch.manual_seed(seed)
    return ResumableState(loader=LOADERS[name]())


def train(state):
    """Each batch, with a draw in place of dropout."""
    while state.epoch < 3:
        for batch in state.loader:
            yield [batch.tolist(), int(torch.randint(999, ()))]
        state.epoch += 1
