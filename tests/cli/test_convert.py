"""The ways in and out: what `convert` writes is judged by plain torch and by the safetensors library."""

import os

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler

import resumable
from resumable import ResumableState
from tests.foreign import models, samples
from tests.foreign.same import assert_same

SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 4]),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.01, 2),
    "nested": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [4]
    ),
}


def train(model, optimizer, scheduler, steps):
    for step in steps:
        models.train_step(model, optimizer, step)
        scheduler.step()


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_plain_torch_resumes_exactly_from_a_converted_file(cli, schedule):
    def build():
        model = models.ConvNet()
        optimizer = models.adamw_decay_groups(model)
        return model, optimizer, SCHEDULERS[schedule](optimizer)

    torch.manual_seed(0)
    first, second = build(), build()
    train(*first, range(3))
    ResumableState(*first).save("a")
    assert cli("convert", "a", "a.pt", "--to", "torch").status == 0
    data = torch.load("a.pt", weights_only=True)
    for live, key in zip(second, ("model", "optimizer", "scheduler"), strict=True):
        live.load_state_dict(data[key])
    train(*first, range(3, 7))
    train(*second, range(3, 7))
    assert_same(second[0].state_dict(), first[0].state_dict())


def test_a_file_converted_to_torch_loads_back(cli, trained):
    cli("convert", "a.safetensors", "a.pt", "--to", "torch")
    losses, draw = list(trained.metrics["loss"]), torch.rand(1)
    models.train_step(trained.model, trained.optimizer, 9)
    trained.metrics["loss"].clear()
    trained.load("a.pt")
    assert trained.metrics["loss"] == losses and torch.rand(1) == draw
    trained.save("b.safetensors")
    for key in ("model", "optimizer", "scheduler"):
        assert_same(resumable.read("b.safetensors")[key], resumable.read("a.safetensors")[key])


def test_default_torch_load_opens_any_converted_values(cli):
    data = {**samples.plain_values(), "numpy": samples.numpy_values(), **samples.trained_objects()}
    torch.save(data, "rich.pt")
    assert cli("convert", "rich.pt", "plain.pt", "--to", "torch").status == 0
    plain = torch.load("plain.pt", weights_only=True)
    assert plain["spaces"] == [{"lr": 0.1}, {"a": [1]}] and plain["paths"][0] == "runs/a"
    assert plain["numpy"]["arrays"][1].tolist() == data["numpy"]["arrays"][1].tolist()


@pytest.mark.parametrize("case", samples.CASES)
def test_another_tools_checkpoint_loses_nothing_in_a_native_file(cli, case):
    assert cli("convert", samples.checkpoint(case), "native").status == 0
    assert_same(resumable.read("native"), resumable.read(samples.checkpoint(case)))
    assert cli("diff", samples.checkpoint(case), "native").status == 0
    assert "every checksum matches" in cli("verify", "native").out


@pytest.mark.parametrize(("name", "load"), [("w.safetensors", safetensors.torch.load_file), ("w.pt", torch.load)])
def test_weights_alone_load_strictly(cli, trained, name, load):
    assert cli("convert", "a.safetensors", name, "--to", "weights").status == 0
    model = models.ConvNet()
    model.load_state_dict(load(name))
    assert_same(model.state_dict(), trained.model.state_dict())


def test_exported_weights_lose_a_wrapper_and_keep_tied_names(cli):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    torch.save(nn.DataParallel(model).state_dict(), "a")
    assert "'module.' was taken off" in cli("convert", "a", "w", "--to", "weights").out
    assert safetensors.torch.load_file("w").keys() == model.state_dict().keys()


def test_several_modules_are_exported_under_their_names_or_one_is_chosen(cli):
    cli("convert", samples.checkpoint("captioning"), "both", "--to", "weights")
    cli("convert", samples.checkpoint("captioning"), "one", "--to", "weights", "--entry", "decoder")
    assert safetensors.torch.load_file("both").keys() == models.Captioner().state_dict().keys()
    assert safetensors.torch.load_file("one").keys() == models.CaptionDecoder().state_dict().keys()


def test_a_damaged_source_writes_nothing(cli):
    with open("a", "wb") as file:
        file.write(samples.saved({"fc.w": torch.ones(2)}).replace(torch.ones(2).numpy().tobytes(), bytes(8)))
    assert [cli("convert", "a", "b", "--to", to).status for to in ("native", "torch", "weights")] == [1, 1, 1]
    assert os.listdir() == ["a"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_a_message(cli, trained):
    status, _, err = cli("convert", "a.safetensors", "/dev/full", "--to", "torch")
    assert status == 2 and "No space left" in err


def test_a_pickled_scheduler_and_loss_leave_files_that_plain_torch_takes(cli):
    def build():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return model, optimizer, lr_scheduler.StepLR(optimizer, 1)

    saved, (model, optimizer, scheduler) = build(), build()
    torch.save(
        {"net": saved[0].state_dict(), "optimizer": saved[1], "schedule": saved[2], "loss": nn.MSELoss()}, "a.pt"
    )
    assert [cli("convert", "a.pt", f"{to}.pt", "--to", to).status for to in ("torch", "weights")] == [0, 0]
    model.load_state_dict(torch.load("weights.pt"))
    scheduler.load_state_dict(torch.load("torch.pt")["schedule"])
    assert scheduler.optimizer is optimizer and torch.equal(model.weight, saved[0].weight)
    assert "--to torch" in cli("convert", "a.pt", "b.pt").out


def test_weights_under_other_keys_are_compared_and_nested_histories_are_found(cli):
    torch.save({"model": nn.Linear(2, 2).state_dict(), "log": {"train": {"loss": [1.0, 0.5]}}}, "a.pt")
    torch.save({"state_dict": nn.Linear(2, 2).state_dict()}, "b.pt")
    assert "4 of 4 values differ" in cli("diff", "a.pt", "b.pt").out
    assert "log/train/loss" in cli("inspect", "a.pt").out
