"""The loaders behind the frozen checkpoints in tests/data/v0.2/loader-states.tar.xz. Neither may change.

Release 0.2 wrote the archive, with `freeze`. It has a checkpoint `<name>/<stop>` for each loader and each of `STOPS`,
and in `expected.json` the items of each unbroken run. Every draw is an integer, so that no CPU rounds it differently.
"""

import io
import json
import random
import tarfile
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils import data
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from resumable import ResumableLoader, ResumableState

N = 12
STOPS = ("inside", "between")  # After three batches of the second epoch, and after that epoch.
WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return int(torch.randint(999, (), generator=generator))
    return generator.getrandbits(9) if isinstance(generator, random.Random) else int(generator.integers(999))


def share(items):
    info = data.get_worker_info()
    return list(items) if info is None else list(items)[info.id :: info.num_workers]


class Jitter:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __call__(self):
        return draw(self.rng)

    def collate(self, samples):
        return torch.stack(samples) + self()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(1)

    def forward(self):
        return draw(self.rng)


class Nested(data.Dataset):
    """Generators at many depths. Each is seeded by its place in the order in which they are found."""

    def __init__(self):
        self.layers = nn.Sequential(Layer())
        self.deep = [[[Jitter()]]]
        self.bound = Jitter().__call__
        self.named = {"z": Jitter(), "a": Jitter()}
        self.partial = partial(draw, generator=np.random.default_rng(2))
        self.near = np.random.default_rng(3)

    def __len__(self):
        return N

    def __getitem__(self, index):
        held = [self.layers[0], self.deep[0][0][0], self.bound, *self.named.values(), self.partial]
        return torch.tensor([index, *(transform() for transform in held), draw(self.near)])


class Counting(data.Sampler):
    """Values that are edited in place, that are assigned, and that did not exist at first."""

    def __init__(self):
        self.order, self.passes, self.weights = list(range(N)), 0, np.ones(N, np.int64)
        self.alias, self.recent, self.seen = self.order, deque(maxlen=3), {}

    def __iter__(self):
        np.random.shuffle(self.order)
        self.weights = self.weights + np.array(self.order)
        self.offset = getattr(self, "offset", 0) + sum(self.recent)
        for index in self.alias:
            self.seen[index % 3] = self.seen.get(index % 3, 0) + 1
            self.recent.append(index)
            yield int(index + self.passes + self.offset + self.weights[index] + self.seen[index % 3]) % N
        self.passes += 1


class Shards(data.Sampler):
    """The order of objects that cannot be saved, and a generator that is made on first use."""

    def __init__(self, in_place):
        self.shards, self.rng, self.in_place = [Path(str(index)) for index in range(N)], None, in_place

    def __iter__(self):
        self.rng = self.rng or np.random.default_rng(1)
        shuffled = [self.shards[place] for place in self.rng.permutation(N)]
        if self.in_place:
            self.shards[:] = shuffled
        else:
            self.shards = shuffled
        return (int(shard.name) for shard in self.shards)


class Mixing(data.Sampler):
    """Samplers and generators in containers."""

    def __init__(self):
        self.parts = {"counting": Counting(), "shards": Shards(in_place=True)}
        self.generators = [random.Random(0), torch.Generator().manual_seed(0)]

    def __iter__(self):
        for pair in zip(*self.parts.values(), strict=True):
            yield pair[sum(map(draw, self.generators)) % 2]


class Curriculum(data.Dataset):
    length = N

    def set_epoch(self, epoch):
        self.length = N + 2 * epoch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class Remembering(data.IterableDataset):
    def __init__(self):
        self.files, self.passes, self.late = [Path(str(index)) for index in range(N)], 0, None
        self.order, self.transforms = list(range(N)), {"jitter": Jitter()}

    def __iter__(self):
        self.late = self.late or np.random.default_rng(getattr(data.get_worker_info(), "seed", 0))
        self.late.shuffle(self.files)
        self.late.shuffle(self.order)
        for file, index in zip(share(self.files), share(self.order), strict=True):
            yield torch.tensor([int(file.name), index, self.passes, self.transforms["jitter"](), random.getrandbits(9)])
        self.passes += 1


class Stage:
    epoch = -1

    def run(self, items):
        self.epoch += 1
        return np.random.default_rng(self.epoch).permutation(items).tolist()


class Pipeline(data.IterableDataset):
    """A helper that counts, and a source that is opened on first use."""

    is_open = False

    def __init__(self):
        self.stages = [Stage()]

    def __iter__(self):
        if not self.is_open:
            self.source, self.is_open = range(N), True
        yield from self.stages[0].run(share(self.source))


class Seeking(data.IterableDataset):
    """Has a position of its own, and generators whose states go into the check of its bookmarks."""

    def __init__(self):
        self.next, self.loaded = 0, None
        self.unused = {"z": Jitter(1), "a": Jitter(2)}

    def __iter__(self):
        self.next, self.loaded = self.loaded or 0, None
        for index in share(range(3 * N))[self.next :]:
            self.next += 1
            yield torch.tensor([index, int(torch.randint(999, ()))])

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.loaded = state["next"]


def hub(buffer_size=0):
    import datasets

    table = datasets.table.InMemoryTable.from_pydict({"i": list(range(2 * N))})
    stream = datasets.Dataset(table, fingerprint="a").to_iterable_dataset(4)
    return stream.shuffle(seed=0, buffer_size=buffer_size) if buffer_size else stream


def prepared(*args, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(use_seedable_sampler=True, **options)
    return Accelerator(cpu=True, dataloader_config=config).prepare(data.DataLoader(*args, shuffle=True))


def wrapped(dataset, batch_size=2, **options):
    return ResumableLoader(data.DataLoader(dataset, batch_size, **options))


def seeded():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "nested": lambda: wrapped(Nested(), collate_fn=Jitter().collate),
    "nested_workers": lambda: wrapped(Nested(), collate_fn=Jitter().collate, **WORKERS),
    "counting": lambda: wrapped(range(N), sampler=Counting()),
    "counting_workers": lambda: wrapped(range(N), sampler=Counting(), **PERSISTENT),
    "order": lambda: wrapped(range(N), sampler=Shards(in_place=True)),
    "order_rebound": lambda: wrapped(range(N), sampler=Shards(in_place=False)),
    "mixing": lambda: wrapped(range(N), sampler=Mixing()),
    "subset": lambda: wrapped(data.random_split(range(2 * N), [N, N], seeded())[0], shuffle=True, generator=seeded()),
    "curriculum": lambda: wrapped(Curriculum(), shuffle=True),
    "seedable": lambda: ResumableLoader(prepared(range(N), 2)),
    "remembering": lambda: wrapped(Remembering()),
    "remembering_workers": lambda: wrapped(Remembering(), **WORKERS),
    "remembering_persistent": lambda: wrapped(Remembering(), **PERSISTENT),
    "pipeline": lambda: wrapped(Pipeline()),
    "pipeline_persistent": lambda: wrapped(Pipeline(), **PERSISTENT),
    "seeking": lambda: wrapped(Seeking(), 4),
    "seeking_persistent": lambda: wrapped(Seeking(), 4, **PERSISTENT),
    "hub": lambda: wrapped(hub(), 4),
    "hub_buffer": lambda: wrapped(hub(5), 4),
    "hub_buffer_workers": lambda: wrapped(hub(5), 4, **WORKERS),
    "bare_stateful": lambda: StatefulDataLoader(Nested(), 2, shuffle=True, generator=seeded()),
    "bare_stateful_stream": lambda: StatefulDataLoader(hub(), 4),
    "bare_prepared": lambda: prepared(range(N), 2, use_stateful_dataloader=True),
    "bare_nodes": lambda: nodes.Loader(nodes.IterableWrapper(range(N)), restart_on_stop_iteration=False),
    "bare_hub": hub,
}


def shard(rank):
    from accelerate.data_loader import BatchSamplerShard

    batches = data.BatchSampler(data.RandomSampler(range(2 * N - 1), generator=seeded()), 2, drop_last=False)
    return wrapped(range(2 * N - 1), 1, batch_sampler=BatchSamplerShard(batches, 2, rank))


def lightnings(rank):
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    return wrapped(range(2 * N), sampler=DistributedSamplerWrapper(data.RandomSampler(range(2 * N)), 2, rank))


def distributed(rank):
    return wrapped(Nested(), 1, sampler=data.DistributedSampler(range(N), 2, rank), generator=seeded())


# In tests/data/v0.2/loader-shares.tar.xz.
SHARES = {
    f"{make.__name__}_{rank}": partial(make, rank) for make in (shard, lightnings, distributed) for rank in (0, 1)
}


def build(name, seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    return ResumableState(loader=(LOADERS | SHARES)[name]())


def train(state):
    """Each batch, with a draw in place of dropout, and None after each epoch."""
    while state.epoch < 3:
        if type(state.loader).__name__ == "IterableDataset":
            state.loader.set_epoch(state.epoch)
        for batch in state.loader:
            batch = batch["i"] if isinstance(batch, dict) else batch
            yield [torch.as_tensor(batch).tolist(), int(torch.randint(999, ()))]
        state.epoch += 1
        yield None


def items_before(stop, expected):
    first_end = expected.index(None)
    return first_end + 4 if stop == "inside" else expected.index(None, first_end + 1) + 1


def freeze(archive, names=LOADERS):
    files, expected = {}, {name: list(train(build(name, seed=0))) for name in names}
    for name in names:
        for stop in STOPS:
            state, file = build(name, seed=0), io.BytesIO()
            items = train(state)
            list(islice(items, items_before(stop, expected[name])))
            state.save(file)
            files[f"{name}/{stop}"] = file.getvalue()
    with tarfile.open(archive, "w:xz") as tar:
        for name, content in (files | {"expected.json": json.dumps(expected).encode()}).items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
