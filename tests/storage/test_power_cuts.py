"""A failure or a power cut at every write, sync, rename and delete. The old or the new checkpoint opens whole."""

import itertools
import random
import shutil
from contextlib import suppress
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from resumable import CorruptError, ResumableState, Run, read

from ..distributed.conftest import ranks  # noqa: F401
from .disk import Disk, Recorder, failing, plant


@cache
def sharded_state():
    """One for each rank, since each new one would connect to the others."""
    data = DTensor.from_local(torch.zeros(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    return ResumableState(data=data, process_group=dist.group.WORLD)


def state_at(step, state=None):
    """Its data equal its step, and are sharded where there are ranks."""
    if state is None:
        state = sharded_state() if dist.is_initialized() else ResumableState(data=torch.zeros(8))
    state.data.fill_(step)
    state.step = step
    return state


def whole_step(state):
    data = state.data.to_local() if isinstance(state.data, DTensor) else state.data
    assert data.unique().tolist() == [state.step]
    return state.step


class Saves:
    """To one path, in folders that do not exist yet."""

    @staticmethod
    def save(root, step):
        state_at(step).save(root / "new" / "deep" / "c")

    @staticmethod
    def load(root):
        state, path = state_at(0), root / "new" / "deep" / "c"
        if not dist.is_initialized():
            with suppress(OSError):  # Ranks take an empty folder for a new run, and a lone process refuses it.
                path.rmdir()
        state.load(path, missing_ok=True)
        return whole_step(state)

    @staticmethod
    def litter(root):
        folder = root / "new" / "deep"
        return [*folder.glob(".resumable-*"), *folder.glob("c/**/.resumable-*"), *sorted(folder.glob("c/gen*"))[:-1]]


class Runs:
    """Each save prunes the one before."""

    @staticmethod
    def save(root, step):
        with Run(root / "run", state_at(0), keep_last=1) as run:
            run.resume()
            state_at(step, run.state)
            run.save()

    @staticmethod
    def load(root):
        run = Run(root / "run", state_at(0))
        for path in run.checkpoints:
            read(path)
        run.resume()
        return whole_step(run.state)

    @staticmethod
    def litter(root):
        return sorted(path.name for path in (root / "run").iterdir())[:-1]


def together(function, *arguments):
    """On the first rank, while the others wait."""
    if not dist.is_initialized():
        return function(*arguments)
    dist.barrier()
    if dist.get_rank() == 0:
        function(*arguments)
    dist.barrier()


def record(way, root, journal, steps):
    with Recorder(root, journal) as recorder:
        for step in steps:
            together(lambda: None)
            way.save(root, step)
            together(recorder.mark, step)


def check_power_cuts(way, folder, mixtures, first=0):
    chance, seen, root = random.Random(0), set(), folder / "after"
    for disk in Disk.replay(folder / "journal"):
        promised = max([first, *disk.marks])
        for tree in disk.after_power_cuts(chance, mixtures):
            if (key := repr((promised, tree))) not in seen:
                seen.add(key)
                plant(tree, root)
                assert way.load(root) in (promised, promised + 1), key
                way.save(root, 9)
                assert way.load(root) == 9 and not way.litter(root), key
                shutil.rmtree(root)
    assert promised == 2
    return len(seen)


MIXTURES = [2, pytest.param(40, marks=pytest.mark.slow)]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # The model of the disk takes its place.
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.mark.parametrize("mixtures", MIXTURES)
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("way", [Saves, Runs])
def test_a_power_cut_at_any_moment(way, sharded, mixtures, root, ranks):  # noqa: F811
    arguments = way, root, root.parent / "journal", [1, 2]
    ranks(2, record, *arguments) if sharded else record(*arguments)
    assert check_power_cuts(way, root.parent, mixtures) > 10


def test_a_power_cut_while_a_file_becomes_a_sharded_folder(root, ranks):  # noqa: F811
    Saves.save(root, 1)
    ranks(2, record, Saves, root, root.parent / "journal", [2])
    assert check_power_cuts(Saves, root.parent, 2, first=1) > 10


def test_the_model_finds_the_loss_of_a_save_that_is_not_synced(root):
    class Unsynced(Saves):
        @staticmethod
        def save(root, step):
            state_at(step).save(root / "new" / "deep" / "c", durable=False)

    record(Unsynced, root, root.parent / "journal", [1, 2])
    with pytest.raises((AssertionError, CorruptError)):
        check_power_cuts(Saves, root.parent, 0)


def fail_everywhere(way, root, from_then_on, victim=0):
    """Gives the names of the operations that were failed."""
    is_victim, names = not dist.is_initialized() or dist.get_rank() == victim, set()
    with mock.patch("os.fsync"):
        way.save(root, 0)
        for index in itertools.count():
            old, new, later = range(2 * index, 2 * index + 3)
            error = None
            with failing(index if is_victim else -1, from_then_on=from_then_on) as failed:
                try:
                    way.save(root, new)
                except OSError as caught:
                    error = caught
            if dist.is_initialized():
                dist.broadcast_object_list(shared := [failed], src=victim)
                (failed,) = shared
            expected = [new] if error is None else [old] if "intact" in str(error) else [old, new]
            assert way.load(root) in expected, (index, failed, error)
            way.save(root, later)
            assert not way.litter(root), (index, failed, error)
            if not failed:
                assert way.load(root) == later
                return names
            names.add(failed[0])


@pytest.mark.parametrize("from_then_on", [False, True])
@pytest.mark.parametrize("way", [Saves, Runs])
def test_a_failure_of_any_operation(way, from_then_on, root):
    assert fail_everywhere(way, root, from_then_on) >= {"write_all", "fsync", "replace", "unlink"}


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("way", "from_then_on"),
    [(Saves, False), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(Saves, True), (Runs, False)])],
)
def test_a_failure_of_any_operation_on_either_rank(way, from_then_on, victim, root, ranks):  # noqa: F811
    names = ranks(2, fail_everywhere, way, root, from_then_on, victim)[0]
    assert names >= {"write_all", "fsync", "replace"} and ("rmdir" in names) == (victim == 0)
