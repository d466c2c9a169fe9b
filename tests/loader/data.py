"""Datasets and samplers of the kinds that users write. Importable, so that spawned workers can have them."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler


class Jitter:
    """A transform that owns its generator, as albumentations' do."""

    def __init__(self):
        self.rng = np.random.default_rng(0)


class Noisy(Dataset):
    """Each sample is its index, a draw from each kind of generator, and the epoch that the dataset was told."""

    def __init__(self, length=23):
        self.length, self.epoch, self.reads, self.transforms = length, -1, [], [Jitter()]

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        draws = [torch.rand(()).item(), random.gauss(0, 1), np.random.randn(), self.transforms[0].rng.random()]
        return torch.tensor([int(index), *draws, self.epoch], dtype=torch.float64)


class Buckets(Sampler):
    """Batches of uneven size from a list that is shuffled in place, so that each order depends on all before it."""

    def __init__(self, length, batch_size=4):
        self.order, self.batch_size = list(range(length)), batch_size

    def __iter__(self):
        random.shuffle(self.order)
        start = 0
        while start < len(self.order):
            size = self.batch_size - np.random.randint(2)
            yield self.order[start : start + size]
            start += size


class SelfCounting(Sampler):
    """Has no set_epoch, and counts an epoch when it reaches the end of one."""

    def __init__(self, length):
        self.length, self.passes, self.rng = length, 0, random.Random(5)

    def __iter__(self):
        for index in np.random.default_rng(self.passes).permutation(self.length):
            yield index if self.rng.random() < 0.8 else 0
        self.passes += 1


class Endless(Sampler):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        while True:
            yield from torch.randperm(self.length)


def indices(batches):
    return [int(row[0]) for batch in batches for row in batch]
