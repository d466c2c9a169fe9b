"""A failure or a power cut at every write, sync, rename and delete. The old or the new checkpoint opens whole."""

import itertools
import random
import shutil
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

from resumable import CorruptError

from ..distributed.conftest import ranks  # noqa: F401
from .disk import OPERATIONS, Disk, Recorder, failing, plant
from .ways import Runs, Saves

SLOW = pytest.mark.slow


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # The model of the disk takes its place.
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def on_first_rank(work):
    """The others wait for it."""
    if not dist.is_initialized():
        return work()
    dist.barrier()
    dist.broadcast_object_list(result := [work() if dist.get_rank() == 0 else None])
    return result[0]


def record(save, root, steps):
    with Recorder(root, root.with_name("journal")) as recorder:
        on_first_rank(lambda: None)  # No rank saves before all are recording.
        for step in steps:
            save(root, step)
            on_first_rank(partial(recorder.mark, step))


def outline(tree):
    return len(tree) if isinstance(tree, bytes) else {name: outline(child) for name, child in tree.items()}


def check_power_cuts(way, root, *, mixtures, first=0):
    """Replay what was recorded. Returns how many different disks it has tried."""
    chance, seen, after = random.Random(0), set(), root.with_name("after")
    for disk in Disk.replay(root.with_name("journal")):
        promised = max([first, *disk.marks])
        for tree in disk.after_power_cuts(chance, mixtures):
            if (key := repr((promised, tree))) not in seen:
                seen.add(key)
                plant(tree, after)
                assert way.load(after) in (promised, promised + 1), outline(tree)
                way.save(after, 9)
                assert way.load(after) == 9 and not way.litter(after), outline(tree)
                shutil.rmtree(after)
    assert promised == 2
    return len(seen)


@pytest.mark.parametrize("mixtures", [1, pytest.param(40, marks=SLOW)])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("way", [Saves, Runs])
@pytest.mark.sampled(2)
def test_a_power_cut_at_any_moment(way, sharded, mixtures, root, ranks):  # noqa: F811
    run = partial(ranks, 2, record) if sharded else record
    run(way.save, root, [1, 2])
    assert check_power_cuts(way, root, mixtures=mixtures) > 10


def test_a_power_cut_while_a_file_becomes_a_sharded_folder(root, ranks):  # noqa: F811
    Saves.save(root, 1)
    ranks(2, record, Saves.save, root, [2])
    assert check_power_cuts(Saves, root, mixtures=1, first=1) > 10


def test_the_model_finds_the_loss_of_a_save_that_is_not_synced(root):
    record(partial(Saves.save, durable=False), root, [1, 2])
    with pytest.raises((AssertionError, CorruptError)):
        check_power_cuts(Saves, root, mixtures=0)


def fail_once(way, root, old, name, index, *, from_then_on, victim):
    """Save over step `old` with one operation failed, and then without. Returns whether there was such an operation."""
    is_victim, error = not dist.is_initialized() or dist.get_rank() == victim, None
    with failing(name if is_victim else None, index, from_then_on=from_then_on) as failed:
        try:
            way.save(root, old + 1)
        except OSError as caught:
            error = caught
    if dist.is_initialized():
        dist.broadcast_object_list(shared := [failed], src=victim)
        (failed,) = shared
    expected = [old + 1] if error is None else [old] if "intact" in str(error) else [old, old + 1]
    assert on_first_rank(partial(way.load, root)) in expected, (name, index, error)
    way.save(root, old + 2)
    assert not on_first_rank(partial(way.litter, root)), (name, index, error)
    return bool(failed)


def fail_everywhere(way, root, from_then_on, victim=0):
    """Returns the names of the operations that were failed."""
    names, steps = set(), itertools.count(0, 2)
    with mock.patch("os.fsync"):
        way.save(root, 0)
        for name in OPERATIONS:
            for index in itertools.count():
                if not fail_once(way, root, next(steps), name, index, from_then_on=from_then_on, victim=victim):
                    break
                names.add(name)
    return names


@pytest.mark.parametrize("from_then_on", [False, True])
@pytest.mark.parametrize("way", [Saves, Runs])
def test_a_failure_of_any_operation(way, from_then_on, root):
    assert fail_everywhere(way, root, from_then_on) >= {"write_all", "fsync", "replace", "unlink"}


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("way", "from_then_on"),
    [(Saves, False), pytest.param(Saves, True, marks=SLOW), pytest.param(Runs, False, marks=SLOW)],
)
@pytest.mark.sampled(2)
@pytest.mark.slow
def test_a_failure_of_any_operation_on_either_rank(way, from_then_on, victim, root, ranks):  # noqa: F811
    names = ranks(2, fail_everywhere, way, root, from_then_on, victim)[0]
    assert names >= {"write_all", "fsync", "replace"} and ("rmdir" in names) == (victim == 0)
