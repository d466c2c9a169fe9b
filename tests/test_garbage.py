"""Saves and loads hold the cycle collector back, leave it as they found it, and leave it no tensors to free."""

import gc
import io
import threading
from contextlib import suppress

import pytest
import torch
from torch import nn

from resumable import (
    CorruptError,
    MismatchError,
    ResumableState,
    Run,
    UnsupportedError,
    load_optimizer_state_dict,
    optimizer_state_dict,
)
from resumable._garbage import collection_postponed


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_whether_or_not_the_work_succeeds(enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    file = io.BytesIO()
    ResumableState(nn.Linear(2, 2)).save(file)
    ResumableState(nn.Linear(2, 2)).load(io.BytesIO(file.getvalue()))
    with pytest.raises(MismatchError):
        ResumableState(nn.Linear(2, 3)).load(io.BytesIO(file.getvalue()))
    with pytest.raises(UnsupportedError):
        ResumableState(odd=torch.empty(1, device="meta")).save(io.BytesIO())
    assert gc.isenabled() == enabled


def test_another_thread_never_turns_the_collector_off():
    seen = []
    thread = threading.Thread(target=collection_postponed()(lambda: seen.append(gc.isenabled())))
    thread.start()
    thread.join()
    assert seen == [True]


def trained(classes=4):
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, classes))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    model(torch.randn(3, 64)).sum().backward()
    optimizer.step()
    return ResumableState(model, optimizer, scheduler, extra={"centres": [torch.ones(3)]})


def refused_as_unfitting(path):
    with pytest.raises(MismatchError):
        trained(classes=6).load(path)


def refused_as_damaged(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    with suppress(CorruptError):
        trained().load(io.BytesIO(data))
        pytest.fail("The damage was not found.")


def optimizer_alone(path):
    state = trained()
    load_optimizer_state_dict(state.optimizer, optimizer_state_dict(state.optimizer, state.model), state.model)


def in_a_run(path):
    with Run(path.parent / "run", trained()) as run:
        run.resume()
        run.save()


@pytest.mark.parametrize(
    "work",
    [
        pytest.param(lambda path: trained().save(path), id="save"),
        pytest.param(lambda path: trained().load(path), id="load"),
        pytest.param(lambda path: trained().load(path, dry_run=True), id="dry run"),
        pytest.param(lambda path: trained(classes=6).load(path, resize=["2.*"]), id="resize"),
        pytest.param(lambda path: trained().load_state_dict(trained().state_dict()), id="state dict"),
        refused_as_unfitting,
        refused_as_damaged,
        optimizer_alone,
        in_a_run,
    ],
)
def test_tensors_are_freed_without_a_collection(work, tmp_path, request):
    """On an accelerator, memory that waits for the collector is memory that the next step lacks."""

    def tensors():
        return sum(type(item) in (torch.Tensor, nn.Parameter) for item in gc.get_objects())

    trained().save(tmp_path / "state")
    work(tmp_path / "state")  # Torch's lazy imports keep the frames that set them off.
    gc.collect()
    request.addfinalizer(gc.enable)
    gc.disable()
    before = tensors()
    work(tmp_path / "state")
    assert tensors() == before
