"""Overlapped saves on two ranks."""

import threading

import pytest
import torch
import torch.distributed as dist

from resumable import CheckpointError
from resumable._distributed import shares
from resumable._save.staging import Staged

from ..support import assert_same, loss_of, train
from .jobs import buffers, build, gathered


def hold_copies():
    event, finish = threading.Event(), Staged.finish
    Staged.finish = lambda staged: event.wait(120) and finish(staged)
    return event


def overlap_each_kind(folder):
    copy_may_start, hashed_on, digests = hold_copies(), set(), shares.digests
    shares.digests = lambda tensors: hashed_on.add(threading.current_thread()) or digests(tensors)
    for kind in "ddp", "fsdp", "zero", "tp":
        state, path = train(build(kind), 2), folder / kind
        expected = gathered(state), buffers(state)
        copy_may_start.clear()
        state.save(path, background="overlap")
        loss_of(state.model).backward()
        threading.Timer(0.1, copy_may_start.set).start()
        state.optimizer.step()
        assert copy_may_start.is_set()
        state.wait()

        copy_may_start.clear()
        state.save(path, background="overlap")
        if dist.get_rank() == 1:
            with torch.no_grad():
                state.model.get_parameter("module.head.bias" if kind in ("ddp", "zero") else "head.bias").mul_(2)
        copy_may_start.set()
        with pytest.raises(CheckpointError, match=r"head\.bias changed outside"):
            state.wait()

        resumed = build(kind, start=50)
        assert resumed.load(path).exact
        assert_same((gathered(resumed), buffers(resumed)), expected)
    assert hashed_on and threading.main_thread() not in hashed_on


def test_the_state_at_the_call_is_saved_and_a_write_on_one_rank_fails_all(ranks, tmp_path):
    ranks(2, overlap_each_kind, tmp_path)
