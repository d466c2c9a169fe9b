"""accelerate and Fabric: their loaders inside ours, ours handed to them, and the accelerator as an entry."""

import multiprocessing
import socket

import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from torch.utils.data import DataLoader

from resumable import ResumableLoader, ResumableState, ResumeWarning, UnsupportedError

from . import frameworks
from .streams import Counter

either_way = pytest.mark.parametrize("handed", [False, True], ids=["wrapping", "handed over"])


@either_way
@pytest.mark.parametrize("data", ["shuffled", "seedable", "dispatched stream"])
@pytest.mark.sampled(2)
def test_accelerate_resumes_at_every_batch_of_an_accumulation_window(data, handed, path):
    frameworks.check_like_stock_accelerate(data, handed)
    frameworks.check_resumes(frameworks.under_accelerate, data, handed, path)


@either_way
@pytest.mark.parametrize("data", ["shuffled", "stream"])
@pytest.mark.sampled(2)
def test_fabric_resumes_at_every_batch(data, handed, path):
    frameworks.check_like_stock_fabric(handed)
    frameworks.check_resumes(frameworks.under_fabric, data, handed, path)


@pytest.mark.parametrize(
    ("names", "fabric_ways"),
    [
        pytest.param(["shuffled", "dispatched stream"], [True], id="some"),
        pytest.param(list(frameworks.DATA), [False, True], id="all", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_two_processes(names, fabric_ways, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = server.getsockname()[1], tmp_path, names, fabric_ways
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=frameworks.run_rank, args=(rank, *shared)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(300)
        assert [rank.exitcode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for data in frameworks.ELASTIC:
        frameworks.check_goes_on_in_one_process(data, tmp_path)


@either_way
def test_batches_go_to_the_device(handed, monkeypatch):
    accelerator, fabric = Accelerator(cpu=True), frameworks.new_fabric()
    for cls in type(accelerator), type(fabric):
        monkeypatch.setattr(cls, "device", torch.device("meta"))
    for prepare in accelerator.prepare, fabric.setup_dataloaders:
        assert next(iter(frameworks.wrapped(prepare, DataLoader(range(4)), handed))).is_meta


def test_a_loader_that_is_handed_over_comes_back_itself_and_is_prepared_once():
    accelerator, loader = Accelerator(cpu=True), ResumableLoader(DataLoader(range(4)))
    assert accelerator.prepare_data_loader(loader) is loader
    prepared = loader.dataloader
    assert accelerator.prepare(loader).dataloader is prepared
    assert loader.total_batch_size == 1


def test_prepared_loaders_without_a_position_are_refused_with_the_cure():
    prepared = Accelerator(cpu=True).prepare(DataLoader(range(4)))
    for loader in prepared, frameworks.new_fabric().setup_dataloaders(DataLoader(range(4))):
        with pytest.raises(UnsupportedError, match=r"loader=ResumableLoader\(dataloader\)"):
            ResumableState(loader=loader)
    with pytest.raises(UnsupportedError, match="skip_first_batches"):
        ResumableLoader(skip_first_batches(Accelerator(cpu=True).prepare(DataLoader(frameworks.PointStream())), 1))


def test_the_scaler_and_registered_objects_come_back(path):
    def build(scale, done):
        accelerator, counter = Accelerator(cpu=True), Counter()
        accelerator.scaler, counter.done = torch.amp.GradScaler("cpu", init_scale=scale), done
        accelerator.register_for_checkpointing(counter)
        return ResumableState(accelerator=accelerator), counter

    build(8.0, 3)[0].save(path)
    state, counter = build(2.0, 0)
    assert state.load(path).exact
    assert (state.accelerator.scaler.get_scale(), counter.done) == (8.0, 3)
    state.accelerator.scaler = None
    with pytest.warns(ResumeWarning, match="scale is dropped"):
        state.load(path)


def test_another_accumulation_window_is_said_and_keeps_the_open_batches(path):
    state = ResumableState(accelerator=Accelerator(cpu=True, gradient_accumulation_steps=3))
    state.accelerator.step = 7
    state.save(path)
    state = ResumableState(accelerator=Accelerator(cpu=True, gradient_accumulation_steps=4))
    with pytest.warns(ResumeWarning, match="gradient_accumulation_steps.* was 3 and is 4"):
        assert not state.load(path).exact
    assert state.accelerator.step == 1
