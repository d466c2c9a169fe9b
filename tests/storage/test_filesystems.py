"""Cluster filesystems, mounted buckets and macOS, each by the one way in which it differs from ext4."""

import errno
import fcntl
import os
import socket
import stat
import time

import pytest

from resumable import ResumableState, UnsupportedError
from resumable._storage import locate
from resumable._storage.base import Temporary


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("locks", [lambda *_: None, failing(errno.ENOSYS)], ids=["host-local", "none"])
@pytest.mark.parametrize(("host", "name"), [("other", "shard-0"), ("other", "shard-1"), ("this", "shard-1")])
def test_a_writer_whose_lock_is_not_seen_is_left_alone(locks, host, name, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", locks)
    monkeypatch.setattr(socket, "gethostname", lambda: "this")
    with locate(tmp_path / "shard-0").create(size=1, durable=False) as write:
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        ResumableState().save(tmp_path / name)
        write(b"a")
    assert (tmp_path / "shard-0").read_bytes() == b"a"


def test_what_another_host_or_the_first_release_left_goes_once_it_is_stale(path):
    left = [path.with_name(".resumable-0123456789abcdef.tmp"), path.with_name(Temporary("0" * 8, "c").new_name())]
    for age, remaining in (3000, 3), (4000, 1):
        for file in left:
            file.touch()
            os.utime(file, (time.time() - age,) * 2)
        ResumableState().save(path)
        assert len(os.listdir(path.parent)) == remaining


@pytest.mark.parametrize("locks", [fcntl.flock, failing(errno.ENOSYS)], ids=["locks", "none"])
def test_a_folders_owner_discards_only_what_it_knows_to_be_abandoned(locks, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", locks)
    names = [Temporary("0" * 8, target).new_name() for target in ("ours", "theirs")]
    for name in names:
        (tmp_path / name).touch()
    locate(tmp_path).discard_unfinished(lambda target: target == "ours")
    assert os.listdir(tmp_path) == names[1:]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOTSUP])
def test_a_mount_without_rename_is_refused_with_the_cure(code, path, monkeypatch):
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "replace", failing(code))
    with pytest.raises(UnsupportedError, match=r"cannot rename.*s3://") as caught:
        ResumableState().save(path)
    assert isinstance(caught.value, OSError) and "space" not in str(caught.value)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_a_rename_whose_answer_is_lost_does_not_call_the_old_checkpoint_intact(path, monkeypatch):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), failing(errno.ENOENT)()))
    with pytest.raises(OSError, match="earlier checkpoint or the new one"):
        ResumableState().save(path)


@pytest.fixture
def macos(monkeypatch):
    """The syncs, each as its kind and whether it was of a folder. `refusal` is the answer to F_FULLFSYNC."""

    class Syncs(list):
        refusal = None

    def control(descriptor, command):
        assert command == 51
        if syncs.refusal:
            failing(syncs.refusal)()
        syncs.append(("full", stat.S_ISDIR(os.fstat(descriptor).st_mode)))

    syncs = Syncs()
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda fd: syncs.append(("plain", stat.S_ISDIR(os.fstat(fd).st_mode))))
    return syncs


@pytest.mark.parametrize(("refusal", "kind"), [(None, "full"), (errno.ENOTSUP, "plain")])
def test_macos_flushes_the_drive_where_the_filesystem_can(refusal, kind, macos, path):
    macos.refusal = refusal
    ResumableState().save(path)
    with open(path, "wb") as file:
        ResumableState().save(file)
    assert macos == [(kind, False), (kind, True), (kind, False)]


def test_a_failed_flush_of_the_drive_fails_the_save(macos, path):
    macos.refusal = errno.EIO
    with pytest.raises(OSError, match="Cannot save"):
        ResumableState().save(path)
    assert not path.exists()
