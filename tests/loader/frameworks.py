"""Training under accelerate and Fabric, in one process or in each of two."""

import os
import warnings
from itertools import islice

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from resumable import ResumableLoader, ResumableState
from tests.support import assert_same, seed

N, EPOCHS, WINDOW = 19, 2, 3
RANK, WORLD = 0, 1


class Points(Dataset):
    def __len__(self):
        return N

    def __getitem__(self, index):
        return torch.tensor([index, *torch.rand(2)])


class PointStream(IterableDataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        return map(Points().__getitem__, torch.randperm(N, generator=self.generator))


DATA = {
    "shuffled": (lambda: DataLoader(Points(), 2, shuffle=True), {}),
    "workers": (lambda: DataLoader(Points(), 2, shuffle=True, num_workers=1), {}),
    "seedable": (lambda: DataLoader(Points(), 2, shuffle=True), {"use_seedable_sampler": True}),
    "split": (lambda: DataLoader(Points(), 4, shuffle=True), {"split_batches": True}),
    "stream": (lambda: DataLoader(PointStream(), 2), {"dispatch_batches": False}),
    "dispatched stream": (lambda: DataLoader(PointStream(), 2), {}),
    "dispatched indices": (lambda: DataLoader(Points(), 2, shuffle=True), {"dispatch_batches": True}),
}
ELASTIC = ["shuffled", "seedable", "stream", "dispatched stream"]


def wrapped(prepare, dataloader, handed):
    return prepare(ResumableLoader(dataloader)) if handed else ResumableLoader(prepare(dataloader))


def model_and_optimizer():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Linear(4, 1))
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def accelerator_for(data):
    config = DataLoaderConfiguration(**DATA[data][1])
    return Accelerator(cpu=True, gradient_accumulation_steps=WINDOW, dataloader_config=config)


def under_accelerate(data, handed):
    accelerator, (model, optimizer) = accelerator_for(data), model_and_optimizer()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    loader = wrapped(accelerator.prepare, DATA[data][0](), handed)

    def step(batch):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return accelerator.sync_gradients

    entries = {"accelerator": accelerator, "loader": loader}
    return ResumableState(model, optimizer, scheduler, process_group=dist.group.WORLD, **entries), step


def new_fabric():
    fabric = Fabric(accelerator="cpu", devices=WORLD, strategy="ddp" if WORLD > 1 else "auto")
    fabric.launch()
    return fabric


def under_fabric(data, handed):
    fabric = new_fabric()
    model, optimizer = fabric.setup(*model_and_optimizer())
    loader = wrapped(fabric.setup_dataloaders, DATA[data][0](), handed)
    state = ResumableState(model, optimizer, loader=loader, process_group=dist.group.WORLD)

    def step(batch):
        fabric.backward(model(batch).square().mean())
        if state.step % WINDOW == 0:
            optimizer.step()
            optimizer.zero_grad()

    return state, step


def train(build, path, stops=()):
    """What was served and when the optimizer stepped, and the weights."""
    seed(RANK)
    (state, step), log = build(), []
    while state.epoch < EPOCHS:
        for batch in state.loader:
            state.step += 1
            log.append((state.epoch, batch.tolist(), step(batch)))
            if state.step in stops:
                state.save(path, durable=False)
                seed(100 * state.step + RANK)
                state, step = build()
                report = state.load(path)
                assert report.exact, report
                break
        else:
            state.epoch += 1
    return log, [parameter.detach() for parameter in state.model.parameters()]


def check_resumes(under, data, handed, path):
    def build():
        return under(data, handed)

    unbroken = train(build, path)
    for first in range(2 if WORLD == 1 else 1):
        assert_same(train(build, path, stops=range(first, 99, 2)), unbroken, f"{under.__name__}/{data}/{handed}")


def check_like_stock_accelerate(data, handed):
    """The same samples on the same ranks, and the same last batch and remainder."""

    def epoch(wrap):
        seed(0)
        accelerator = accelerator_for(data)
        dataloader = DataLoader(torch.arange(N), 2) if data != "dispatched stream" else DATA[data][0]()
        loader = wrapped(accelerator.prepare, dataloader, handed) if wrap else accelerator.prepare(dataloader)
        return [
            (accelerator.gather_for_metrics(batch).int().tolist(), accelerator.gradient_state.end_of_dataloader)
            for batch in loader
        ]

    assert epoch(wrap=True) == epoch(wrap=False), data


def check_like_stock_fabric(handed):
    fabric = new_fabric()
    stock = fabric.setup_dataloaders(DataLoader(range(N), 2))
    ours = wrapped(fabric.setup_dataloaders, DataLoader(range(N), 2), handed)
    assert [batch.tolist() for batch in ours] == [batch.tolist() for batch in stock]
    assert len(ours) == len(stock) == 10 // WORLD


def check_ranks_share_one_shuffle(handed):
    seed(RANK)
    accelerator = accelerator_for("shuffled")
    loader = wrapped(accelerator.prepare, DATA["shuffled"][0](), handed)
    gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
    assert sorted(gathered[:, 0].tolist()) == list(range(N))


def numbered(data, size):
    """A loader of whole numbers, under accelerate."""
    dataset, options = PointStream() if "stream" in data else Points(), {"shuffle": "stream" not in data}
    dataloader = DataLoader(dataset, size, collate_fn=lambda points: torch.stack(points)[:, 0].long(), **options)
    accelerator = accelerator_for(data)
    return accelerator, ResumableLoader(accelerator.prepare(dataloader))


def save_for_one_process(data, folder):
    """A checkpoint after two batches, and beside it the global batches that follow."""
    seed(0)
    accelerator, loader = numbered(data, 2)
    state, batches = ResumableState(loader=loader, process_group=dist.group.WORLD), iter(loader)
    list(islice(batches, 2))
    state.save(folder / data, durable=False)
    torch.save([accelerator.gather(batch).tolist() for batch in batches], folder / f"{data}.{RANK}")


def check_goes_on_in_one_process(data, folder):
    seed(0)
    state = ResumableState(loader=numbered(data, 4)[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*world-size")
        warnings.filterwarnings("error", "(?s).*loader")
        state.load(folder / data)
    assert state.loader.position == 2, data
    expected, served = torch.load(folder / f"{data}.0"), [batch.tolist() for batch in state.loader]
    assert served[:-1] == expected[:-1], data
    assert len(set(served[-1]) & set(expected[-1])) == N % 4, data  # Two ranks pad the last batch.


def run_rank(rank, port, folder, names, fabric_ways):
    """One of two processes. It is forked, since its imports would take longer than its work."""
    global RANK, WORLD
    RANK, WORLD = rank, 2
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for index, data in enumerate(names):
        check_like_stock_accelerate(data, handed=index % 2)
        check_resumes(under_accelerate, data, index % 2, folder / "accelerate")
    for data in ELASTIC:
        save_for_one_process(data, folder)
    for handed in fabric_ways:
        check_ranks_share_one_shuffle(handed)
        check_like_stock_fabric(handed)
        check_resumes(under_fabric, "shuffled", handed, folder / "fabric")
    dist.destroy_process_group()
