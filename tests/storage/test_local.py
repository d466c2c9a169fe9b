"""A save never destroys the last good checkpoint."""

import errno
import io
import os
import random
import signal
import stat
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch

from resumable import CorruptError, ResumableState
from resumable._storage import locate

from ..support import run_python

# Forks a writer for each line that it reads, so that torch is imported once.
WRITERS = """
import os, sys, torch
from resumable import ResumableState
torch.randn(2000, 2000).mul(2).sum()  # Starts OpenMP's threads, which a fork does not copy.
for line in sys.stdin:
    if os.fork() == 0:
        state = ResumableState(a=torch.empty(2_000_000))
        state.load(sys.argv[1])
        print(os.getpid(), flush=True)
        while True:
            state.step += 1
            state.a.numpy()[:] = state.step
            state.save(sys.argv[1])
    os.wait()
    print("ended", flush=True)
"""


def test_a_kill_during_an_overwrite_leaves_the_old_or_the_new_state(path):
    state = ResumableState(a=torch.zeros(2_000_000))
    state.save(path)
    delays, interrupted = random.Random(0), 0
    command = [sys.executable, "-c", WRITERS, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as parent:
        for _ in range(25):
            parent.stdin.write("go\n")
            writer = int(parent.stdout.readline())
            time.sleep(delays.uniform(0.01, 0.15))
            os.kill(writer, signal.SIGKILL)
            assert parent.stdout.readline() == "ended\n"
            interrupted += len(os.listdir(path.parent)) > 1
            state.load(path)
            assert state.a.unique().tolist() == [state.step]
    assert interrupted and state.step
    state.save(path)
    assert os.listdir(path.parent) == [path.name]


def test_a_live_writers_file_is_left_alone(path):
    with locate(path).create(size=2, durable=False) as write:
        write(b"a")
        ResumableState().save(path)
        write(b"b")
    assert path.read_bytes() == b"ab"


def test_a_full_disk_keeps_the_old_file_and_leaves_no_litter(path):
    ResumableState(step=1).save(path)
    code = """
import resource, sys, torch
from resumable import ResumableState
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
ResumableState(a=torch.zeros(5_000_000)).save(sys.argv[1])
"""
    result = run_python(code, path)
    assert f"OSError: [Errno {errno.EFBIG}] Cannot save" in result.stderr and str(path) in result.stderr
    state = ResumableState()
    state.load(path)
    assert state.step == 1 and os.listdir(path.parent) == [path.name]


def test_a_read_only_folder_is_named():
    code = """
import os, tempfile
from resumable import ResumableState
with tempfile.TemporaryDirectory() as folder:
    state, path = ResumableState(), folder + "/ckpt"
    state.save(path)
    before, user = open(path, "rb").read(), os.geteuid()
    os.chmod(folder, 0o555)
    os.seteuid(user or 65534)  # Root may write anywhere.
    state.step = 1
    try:
        state.save(path)
    except PermissionError as error:
        print(error)
    os.seteuid(user)
    assert open(path, "rb").read() == before
"""
    result = run_python(code, check=True)
    assert "writable folder" in result.stdout and "/ckpt" in result.stdout


def test_a_forked_child_saves_and_loads_after_its_parent_has(path):
    code = """
import os, sys, torch
from resumable import ResumableState
state = ResumableState(a=torch.randn(1500, 1500).t())
state.a.mul(2).sum()
state.save(sys.argv[1], background=True)
state.wait()
if os.fork() == 0:
    state.step = 7
    state.save(sys.argv[1])
    state.save(sys.argv[1], background=True).result()
    state.load(sys.argv[1])
    os._exit(0)
assert os.wait()[1] == 0
state.load(sys.argv[1])
print(state.step)
"""
    assert run_python(code, path, check=True).stdout == "7\n"


def test_a_link_stays_a_link_and_modes_are_kept(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    umask = os.umask(0o022)
    try:
        ResumableState().save(real)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(real.stat().st_mode) == 0o644
    real.chmod(0o640)
    link.symlink_to(real)
    ResumableState(step=3).save(link)
    state = ResumableState()
    state.load(real)
    assert link.is_symlink() and state.step == 3 and stat.S_IMODE(real.stat().st_mode) == 0o640


@pytest.mark.parametrize("durable", [True, False])
def test_durable_syncs_the_file_and_then_its_folder(durable, path, monkeypatch):
    synced, real = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda fd: (synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.exists())), real(fd))
    )
    ResumableState().save(path, durable=durable)
    assert synced == [(False, False), (True, True)] * durable


@pytest.mark.parametrize(
    "target", ["~/new/deep/a.pt", "memory://bucket/a[1].pt", "file://{home}/a", "{home}/" + "n" * 255]
)
def test_paths_and_urls(target, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    target = target.format(home=tmp_path)
    state = ResumableState()
    assert not state.load(target, missing_ok=True).found
    with pytest.raises(FileNotFoundError):
        state.load(target)
    for step in (1, 2):
        ResumableState(step=step).save(target)
    assert state.load(target).found and state.step == 2


def test_a_link_to_nowhere_is_not_taken_for_a_new_run(path):
    path.symlink_to(path.parent / "unmounted" / "ckpt")
    with pytest.raises(FileNotFoundError):
        ResumableState().load(path, missing_ok=True)


def test_file_objects_are_used_from_their_position_and_left_open():
    file = io.BytesIO(b"head")
    file.seek(4)
    ResumableState(step=5).save(file)
    state = ResumableState()
    with pytest.raises(CorruptError, match=r"seek\(0\)"):
        state.load(file)
    file.seek(4)
    state.load(file)
    assert state.step == 5 and not file.closed


def test_a_pipe_can_be_written_and_read():
    out, into = os.pipe()
    with open(into, "wb") as file:
        ResumableState(step=5).save(file)
    state = ResumableState()
    with open(out, "rb") as file:
        state.load(file)
    assert state.step == 5


def test_a_text_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(TypeError, match="text mode"):
        ResumableState().save(io.StringIO())
    for folder in (tmp_path, f"{tmp_path}/new/"):
        with pytest.raises(IsADirectoryError):
            ResumableState().save(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="blocks are reserved on Linux only")
@pytest.mark.parametrize(
    ("durable", "overwrite", "reserved"), [(True, True, True), (False, False, True), (False, True, False)]
)
def test_blocks_are_reserved_unless_an_unsynced_file_replaces_another(durable, overwrite, reserved, tmp_path):
    size, path = 8 << 20, tmp_path / "file"
    (probe := tmp_path / "probe").touch()
    if subprocess.run(["fallocate", "--keep-size", "--length=1", probe], check=False).returncode:
        pytest.skip("this filesystem reserves no blocks")
    if overwrite:
        path.write_bytes(b"old")
    with locate(path).create(size=size, durable=durable) as write:
        (temporary,) = tmp_path.glob(".resumable-*")
        assert (temporary.stat().st_blocks * 512 >= size) == reserved
        write(b"less than announced")
    assert path.read_bytes() == b"less than announced"
    assert path.stat().st_blocks * 512 < size


def test_a_forked_worker_holds_no_file_that_is_being_written_or_read(path):
    def held_in_child():
        if (child := os.fork()) == 0:
            links = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
            os._exit(sum(link.startswith(str(path.parent)) for link in links))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    with locate(path).create(size=2, durable=False) as write:
        write(b"a")
        assert held_in_child() == 0
        write(b"b")
    with closing(locate(path).open()) as source:
        assert (held_in_child(), source.read(0, 2)) == (0, b"ab")


@pytest.mark.parametrize("mangle", [Path, os.path.abspath, lambda url: Path(url).resolve() / "a", os.path.normpath])
@pytest.mark.parametrize("url", ["memory://bucket/runs", "simplecache::memory://user:hunter2@bucket/a"])
def test_a_url_that_became_a_local_path_is_refused(tmp_path, monkeypatch, mangle, url):
    monkeypatch.chdir(tmp_path)
    for call in ResumableState().save, partial(ResumableState().load, missing_ok=True):
        with pytest.raises(ValueError, match="Keep URLs as strings") as caught:
            call(mangle(url))
        assert "hunter2" not in str(caught.value)
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["memory:/bucket/a", "12:30/a", "run:/a"])
def test_a_local_folder_with_a_colon_can_be_reached(tmp_path, name):
    (tmp_path / "memory:").mkdir()
    ResumableState().save(tmp_path / name)
    assert ResumableState().load(tmp_path / name).exact


@pytest.mark.parametrize("url", [" memory://bucket/a", '"memory://bucket/a"', "'memory://bucket/a'"])
def test_a_url_with_a_space_or_quotes_is_no_local_path(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="space or a quotation mark"):
        ResumableState().save(url)
    assert not os.listdir()
