"""Our talk between ranks: on a connection of its own, patient with work, and never with a rank that is not coming."""

import io
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from resumable import CheckpointError, ResumableState
from resumable._compat.distributed import timeout_of
from resumable._distributed.group import Group

from ..support import train
from .jobs import build

TIMEOUT = timedelta(seconds=3)


def impatient_group():
    """Made with a long timeout and then shortened, so that a slow start on a busy machine does not count."""
    group = dist.new_group(timeout=timedelta(seconds=90))
    dist.distributed_c10d._set_pg_timeout(TIMEOUT, group)
    assert timeout_of(group) == TIMEOUT
    dist.barrier()
    return group


class Slow(io.BytesIO):
    def write(self, data):
        if not self.tell():
            time.sleep(1.3 * TIMEOUT.total_seconds())
        return super().write(data)


def slow_and_absent(path):
    group, files = impatient_group(), [Slow(), Slow()]
    state, other = (ResumableState(data=torch.ones(3), process_group=group) for _ in files)
    other.save(files[0], background=True)
    state.save(files[1])
    other.wait()
    assert [bool(file.getvalue()) for file in files] == [dist.get_rank() == 0] * 2
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="if rank == 0"):
            state.save(path)
    dist.barrier()


@pytest.mark.slow
def test_a_long_write_is_waited_for_but_a_rank_that_never_calls_is_not(ranks, path):
    ranks(2, slow_and_absent, path)
    assert not path.exists()


def outlive_a_rank(folder, victim):
    """The survivors stay alive until all have noticed, so that none learns of it only by another's exit."""
    state, rank = ResumableState(process_group=dist.group.WORLD), dist.get_rank()
    future = state.save(Held(folder / "go"), background=True)
    if rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.3)
    (folder / "go").touch()
    future.exception()
    for _ in range(3):  # Waiting out the group's timeout would outlast the fixture's patience.
        with pytest.raises(RuntimeError, match="Another rank has died") as caught:
            state.save(folder / "next")
    (folder / f"noticed{rank}").touch()
    while len(list(folder.glob("noticed*"))) < 2:
        time.sleep(0.01)
    raise caught.value


@pytest.mark.parametrize("victim", [0, 2])
def test_every_rank_notices_at_once_that_one_has_died_during_a_background_save(victim, ranks, tmp_path):
    outcomes = ranks(3, outlive_a_rank, tmp_path, victim, errors=True)
    assert [type(outcome) for outcome in outcomes] == [type(None) if r == victim else RuntimeError for r in range(3)]


def off_the_training_group(folder):
    """Each collective adds one to a group's sequence number. One on NCCL would have to go through a group."""
    for kind in "ddp", "fsdp":
        state = train(build(kind))
        world, groups = dist.group.WORLD, dist.get_pg_count()
        before = world._get_sequence_number_for_group()
        for background in False, True:
            state.save(folder / kind, background=background)
        state.load(folder / kind)
        assert Group(world).highest(dist.get_rank(), 7 - dist.get_rank()) == [1, 7]
        assert (world._get_sequence_number_for_group(), dist.get_pg_count()) == (before, groups)
        train(state)
        assert world._get_sequence_number_for_group() > before


def test_saving_and_loading_send_nothing_on_the_training_group(ranks, tmp_path):
    ranks(2, off_the_training_group, tmp_path)


class Held(io.BytesIO):
    """Its writer goes on only when `path` exists."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def write(self, data):
        while not self.path.exists():
            time.sleep(0.01)
        return super().write(data)


def overlapping_subgroups(folder):
    rank = dist.get_rank()
    members = [0, 1], [1, 2], [0, 1, 2]
    groups = [group for some in members for group in [dist.new_group(some)] if rank in some]
    states = [ResumableState(step=rank, process_group=group) for group in [*groups, groups[-1]]]
    files = [Held(folder / "go") for _ in states]
    futures = [state.save(file, background=True) for state, file in zip(states, files, strict=True)]
    assert not any(future.done() for future in futures)
    dist.barrier()
    (folder / "go").touch()
    for state in states:
        state.wait()
    return sum(bool(file.getvalue()) for file in files)


def test_several_states_and_subgroups_write_in_the_background_at_once(ranks, tmp_path):
    assert ranks(3, overlapping_subgroups, tmp_path) == [3, 1, 0]


def uneven(path):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    state, group = ResumableState(model, process_group=dist.group.WORLD), Group(dist.group.WORLD)
    present = []
    for batches in (2, 4, 3), (2, 1, 2):
        with model.join():
            for _ in range(batches[dist.get_rank()]):
                model(torch.ones(2)).sum().backward()
                present.append(group.all_present)
                if group.all_present:
                    assert group.highest(dist.get_rank()) == [2]
                else:
                    with pytest.raises(CheckpointError, match="after the join block"):
                        state.save(path)
        state.save(path)
    return "".join("+" if flag else "-" for flag in present)


def test_the_ranks_that_still_train_know_when_another_has_joined(ranks, path):
    assert ranks(3, uneven, path) == ["+++-", "++--+", "++-+-"]


class Interrupting:
    how = None

    def state_dict(self):
        if self.how == "raise":
            raise KeyboardInterrupt
        if self.how == "signal":
            os.kill(os.getpid(), signal.SIGINT)
        return {}

    def load_state_dict(self, state):
        pass


def interrupted(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    state = ResumableState(thing=Interrupting(), process_group=dist.group.WORLD)
    outcomes = []
    for how in "raise", "signal", None:
        state.thing.how = how if dist.get_rank() == 1 else None
        try:
            state.save(folder / str(how))
            outcomes.append("saved")
        except KeyboardInterrupt:
            outcomes.append("interrupted")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return outcomes


def test_an_interrupt_on_one_rank_leaves_the_ranks_in_step(ranks, tmp_path):
    first, second = ranks(2, interrupted, tmp_path)
    assert (first, second) == (["interrupted", "saved", "saved"], ["interrupted", "interrupted", "saved"])
    assert sorted(os.listdir(tmp_path)) == ["None", "signal"]


def messages_of_each_size():
    group, sizes = Group(dist.group.WORLD), [0, *range(990, 1010), 100_000]
    return all(group.all_gather(b"x" * size) == [b"x" * size] * 2 for size in sizes)


def test_a_message_arrives_whether_or_not_it_fits_into_its_head(ranks):
    assert ranks(2, messages_of_each_size) == [True, True]
