"""A fault on one rank is raised on all, and leaves the checkpoint and every rank's state whole."""

import errno
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import resumable
from resumable import CorruptError, MismatchError, ResumableState, Run, UnsupportedError
from resumable._storage import local

from ..support import ROOT, assert_same, train
from .jobs import build, gathered
from .test_resume import load, save


def failed_load(path, fault=None):
    state = build("fsdp", start=50)
    if fault == "mismatch":
        state.extra = nn.Linear(1, 1) if dist.get_rank() else None
    before = gathered(state)
    with pytest.raises(resumable.CheckpointError) as caught:
        state.load(path, missing_ok=True)
    assert_same(gathered(state), before)
    return caught.value


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", ["flip", "delete", "swap"])
@pytest.mark.sampled(2)
def test_a_bad_shard_raises_on_every_rank_and_loads_on_none(damage, ranks, path):
    ranks(2, save, "fsdp", path)
    (shard,) = path.glob("*/shard-1.safetensors")
    if damage == "flip":
        flip(shard, -400)
    elif damage == "delete":
        shard.unlink()
    else:
        shard.write_bytes(shard.with_name("shard-0.safetensors").read_bytes())
    for error in ranks(2, failed_load, path):
        assert type(error) is CorruptError and "shard-1" in str(error)


def test_every_bit_of_the_pointer_matters_and_its_loss_is_no_new_run(ranks, path):
    ranks(2, save, "zero", path)
    pointer = path / "current.json"
    content = pointer.read_bytes()
    for bit in range(8 * len(content)):
        pointer.write_bytes((int.from_bytes(content, "big") ^ 1 << bit).to_bytes(len(content), "big"))
        with pytest.raises(CorruptError):
            resumable.read(path)
    pointer.unlink()
    with pytest.raises(CorruptError, match="lost its"):
        ResumableState().load(path, missing_ok=True)


def test_a_mismatch_on_one_rank_is_raised_on_all(ranks, path):
    ranks(2, save, "fsdp", path)
    assert [type(error) for error in ranks(2, failed_load, path, "mismatch")] == [MismatchError] * 2


def failed_save(kind, path, fault, victim, background=False):
    state = train(build(kind), 5)
    written = []

    def write_all(file, data):
        written.append(file.write(data))
        if len(written) == 2 + (victim == 0):
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, "No space left on device")

    if dist.get_rank() == victim:
        if fault == "value":
            state.bad = torch.empty(1, device="meta")
        else:
            local.write_all = write_all
    state.save(path, background=background)
    state.wait()


@pytest.mark.parametrize(
    ("kind", "fault", "victim", "background", "expected"),
    [
        ("fsdp", "kill", 1, False, [RuntimeError, type(None)]),
        ("fsdp", "kill", 0, True, [type(None), RuntimeError]),
        ("fsdp", "disk", 1, True, [OSError] * 2),
        ("ddp", "disk", 0, False, [OSError] * 2),
        ("zero", "value", 1, False, [UnsupportedError] * 2),
    ],
)
@pytest.mark.sampled(2)
def test_a_fault_in_a_save_keeps_the_previous_checkpoint(kind, fault, victim, background, expected, ranks, path):
    saved = ranks(2, save, kind, path)[0]
    outcomes = ranks(2, failed_save, kind, path, fault, victim, background, errors=True)
    assert all(map(isinstance, outcomes, expected)), outcomes
    assert_same(ranks(2, load, kind, path)[0][0], saved)
    assert kind == "ddp" or len(list(path.iterdir())) == 2


def test_a_first_save_that_was_killed_counts_as_no_checkpoint(ranks, path):
    ranks(2, failed_save, "fsdp", path, "kill", 1, errors=True)
    assert path.is_dir() and not ResumableState().load(path, missing_ok=True).found


def without_group(kind, path):
    state = build(kind, group=False)
    for call in (lambda: state.save(path), lambda: state.load(path), state.state_dict):
        with pytest.raises(UnsupportedError, match="process_group="):
            call()


@pytest.mark.parametrize("kind", ["fsdp", "zero"])
def test_sharded_state_without_a_group_is_refused_with_the_cure(kind, ranks, path):
    ranks(2, save, kind, path)
    assert ranks(2, without_group, kind, path) == [None, None]


def job(kind, folder, signal_at=None):
    state = build(kind)
    try:
        with Run(folder, state, every_steps=2, keep_last=2) as run:
            run.resume()
            while state.step < 9:
                train(state).step -= 1
                if state.step == signal_at and dist.get_rank() == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                run.step()
    except SystemExit as stop:
        return stop.code, state.step
    return gathered(state)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.sampled(2)
def test_a_signal_to_one_rank_stops_all_at_one_step(kind, ranks, tmp_path):
    assert ranks(2, job, kind, tmp_path / "run", 4) == [(128 + signal.SIGTERM, 5)] * 2
    assert_same(ranks(2, job, kind, tmp_path / "run"), ranks(2, job, kind, tmp_path / "unbroken"))
    assert len(Run(tmp_path / "run", ResumableState()).checkpoints) == 2


def job_with_fallback(folder):
    with pytest.warns(resumable.ResumeWarning, match="damaged"):
        return job("fsdp", folder)


def test_a_run_passes_over_a_damaged_shard_on_all_ranks(ranks, tmp_path):
    expected = ranks(2, job, "fsdp", tmp_path)
    (shard,) = (tmp_path / Run(tmp_path, ResumableState()).latest).glob("*/shard-1.safetensors")
    flip(shard, -400)
    assert_same(ranks(2, job_with_fallback, tmp_path), expected)


def test_a_failed_first_save_does_not_hide_another_tools_checkpoint(ranks, path):
    shutil.copytree(ROOT / "tests/data/foreign/dcp/step-6", path)
    ranks(2, failed_save, "fsdp", path, "disk", 1, errors=True)
    state = ResumableState()
    assert state.load(path, missing_ok=True).found and state.step == 6


def misuse(folder):
    rank = dist.get_rank()
    state = train(build("zero"))
    with pytest.raises(ValueError, match="same path"):
        state.save(folder / f"rank{rank}")
    for name in ("0", "1"):
        train(state).save(folder / name)
    with pytest.raises(MismatchError, match="different checkpoints"):
        state.load(folder / str(rank))
    alone = [dist.new_group([other]) for other in range(2)][rank]
    with pytest.raises(UnsupportedError, match="more ranks than process_group"):
        ResumableState(state.model, state.optimizer, process_group=alone).save(folder / "alone")


def test_different_paths_and_too_small_a_group_are_refused(ranks, tmp_path):
    assert ranks(2, misuse, tmp_path) == [None, None]
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]
    for part in tmp_path.glob("0/*/*.safetensors"):
        with pytest.raises(UnsupportedError, match="one part of a sharded checkpoint"):
            resumable.read(part)


def unfit_shards(path):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    own = torch.full((2,), float(rank))
    for placement, cause in (Partial(), "partial sum"), (Replicate(), "same part of it, with different values"):
        state = ResumableState(total=DTensor.from_local(own, mesh, [placement]), process_group=dist.group.WORLD)
        with pytest.raises(UnsupportedError, match=cause):
            state.save(path)
    alone = [dist.new_group([other]) for other in range(2)][rank]
    with pytest.raises(UnsupportedError, match="do not make up whole tensors"):
        ResumableState(total=DTensor.from_local(own, mesh, [Shard(0)]), process_group=alone).save(path)
    with pytest.raises(ValueError, match="Only some ranks"):
        ResumableState(process_group=dist.group.WORLD).save(path, background=bool(rank))


def test_shards_that_make_no_one_tensor_are_refused(ranks, path):
    ranks(2, unfit_shards, path)
    assert not path.exists()
