"""Full disks, failed writes and files that cannot be deleted."""

import errno
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

import resumable
from resumable import ResumableState, ResumeWarning, Run
from resumable._storage import disk

from .small import filled, full_disk, killed, learn, small


def steps(folder):
    return [record.step for record in resumable.checkpoints(folder)]


def fail_in_background(run):
    with full_disk():
        run.save()
        for thread in threading.enumerate():
            if thread.name == "resumable-save":
                thread.join()


@pytest.mark.parametrize(("call", "saved"), [(Run.step, 1), (Run.save, 0)])
def test_the_next_call_after_a_failed_background_save_saves_and_raises(tmp_path, call, saved):
    with Run(tmp_path, small(), every_steps=1000) as run:
        fail_in_background(run)
        learn(run.state)
        with pytest.raises(OSError, match="No space"):
            call(run)
        assert steps(tmp_path) == [saved]


@pytest.mark.parametrize(("save_on_exit", "saved"), [(None, [1]), (False, [])])
def test_so_does_the_end_of_the_block(tmp_path, save_on_exit, saved):
    with (
        pytest.raises(OSError, match="No space"),
        Run(tmp_path, small(), every_steps=1000, save_on_exit=save_on_exit) as run,
    ):
        run.step()
        fail_in_background(run)
    assert steps(tmp_path) == saved


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({"every_steps": 2}, [2, 3]),
        ({"every_seconds": 600}, [3]),
        ({"every_steps": 2, "save_on_exit": False}, [2]),
        ({}, []),
    ],
)
def test_a_run_that_saves_by_itself_saves_its_last_steps(tmp_path, options, saved):
    with Run(tmp_path, small(), **options) as run:
        for _ in range(3):
            run.step()
    assert steps(tmp_path) == saved


def disk_of(folder, size):
    """A filesystem of this many bytes, which holds only the folder."""

    def usage(_):
        used = sum(path.stat().st_size for path in Path(folder).rglob("*"))
        return mock.Mock(total=size, used=used, free=size - used)

    return mock.patch.object(shutil, "disk_usage", usage)


@pytest.mark.parametrize("host", ["this", "another"])
@pytest.mark.parametrize("moment", ["replace", "unlink"])
def test_a_kill_does_not_wedge_a_disk_with_room_for_one_more(tmp_path, moment, host):
    def job(die=None):
        with Run(tmp_path, ResumableState(a=torch.zeros(50_000)), keep_last=2, every_steps=1) as run:
            run.resume()
            with mock.patch.object(os, moment, die or getattr(os, moment)):
                run.step()
                run.step()
                run.state.wait()

    def dying_job(die):
        with mock.patch("socket.gethostname", lambda: host):
            job(die)

    with disk_of(tmp_path, 700_000), mock.patch("socket.gethostname", lambda: "this"):
        job()
        killed(dying_job)
        assert len(os.listdir(tmp_path)) == 3
        job()
    assert len(os.listdir(tmp_path)) == 2 and steps(tmp_path)[-1] == 4 + (moment == "unlink")


def test_a_disk_without_a_free_byte_is_refused_on_entry_unless_room_can_be_made(tmp_path):
    size = sum(map(os.path.getsize, filled(tmp_path).checkpoints))
    with disk_of(tmp_path, size):
        with pytest.raises(OSError, match="No space"), Run(tmp_path, small()):
            pytest.fail("The block was entered.")
        with Run(tmp_path, small(), keep_last=1, every_steps=1) as run:
            run.resume()
            run.step()
    assert steps(tmp_path) == [4]


def test_a_save_that_cannot_fit_writes_nothing(tmp_path):
    with (
        disk_of(tmp_path, 100_000),
        full_disk() as write,
        pytest.raises(OSError, match=r"It needs 2\d\d,\d+ bytes, and 100,000 are free. Any earlier") as caught,
    ):
        ResumableState(a=torch.zeros(50_000)).save(tmp_path / "a")
    assert (caught.value.errno, write.called, os.listdir(tmp_path)) == (errno.ENOSPC, False, [])


@pytest.mark.parametrize("background", [True, False])
def test_a_checkpoint_that_a_reader_holds_as_on_windows_is_deleted_later(tmp_path, monkeypatch, background):
    held, unlink = set(), os.unlink

    def unlink_unless_open(path):
        if path in held:
            raise PermissionError(errno.EACCES, "It is being used by another process", path)
        unlink(path)

    monkeypatch.setattr(os, "unlink", unlink_unless_open)
    with Run(tmp_path, small(), keep_last=1, every_steps=1, background=background) as run:
        held.add(run.save())
        with pytest.warns(ResumeWarning, match="could not be deleted.*another process") as caught:
            for _ in range(3):
                run.step()
        assert (len(caught), len(run.checkpoints)) == (1, 2)
        held.clear()
        run.step()
    assert steps(tmp_path) == [4]


@pytest.mark.parametrize(("kind", "emptied"), [("fuse.drive", True), ("ext4", False)])
def test_only_on_colabs_drive_a_checkpoint_is_emptied_before_it_goes_to_the_trash(tmp_path, monkeypatch, kind, emptied):
    drive, trash = tmp_path / "My Drive", tmp_path / "trash"
    mount_point = str(drive).replace(" ", "\\040")
    (tmp_path / "mounts").write_text(f"/dev/root / ext4 rw 0 0\ndrive {mount_point} {kind} rw,nosuid 0 0\n")
    monkeypatch.setattr(disk, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(os, "unlink", lambda path: os.renames(path, trash / Path(path).name))
    (drive / "run").mkdir(parents=True)
    (drive / "run" / "notes").touch()
    filled(drive / "run", keep_last=1)
    assert [path.stat().st_size == 0 for path in trash.glob("ckpt-*")] == [emptied] * 2
    assert small().load(drive / "run").exact
