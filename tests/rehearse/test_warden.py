"""Writers in C and other programs cannot change the user's files. These scripts start in new interpreters."""

import ctypes
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from resumable._tools.rehearse.rehearsal import rehearse

from .test_other_styles import COUNTED

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets the calls be watched.")

PRELUDE = """\
import ctypes, os, sqlite3, subprocess, sys
libc, out = ctypes.CDLL(None), sys.argv[1]
def sh(line):
    subprocess.run(line, shell=True, check=True)
"""
# What making an optimizer does, without the seconds that torch takes.
AS_IF_TRAINING = "sys.modules['resumable._tools.rehearse.journal'].Journal.of_this_process().note('training')\n"
FILES = ("mine/last.pt", "mine/epoch3.h5", "mine/run7", "mine/store/0.0", "mine/store/zarr.json", "mine/latest.txt")


def create(project, *names):
    for name in names:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("weeks of work")


def create_database(path, journal="delete"):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"pragma journal_mode = {journal}; create table t (x); insert into t values (1)")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rehearse_lines(lines, **options):
    """Without torch, which takes seconds to import."""
    return rehearse([sys.executable, "-c", f"{PRELUDE}{lines}\nprint('reached its end')", "{dir}"], **options)


WAYS = {
    "fopen": 'libc.fopen(b"mine/run7", b"w")',
    "creat": 'libc.creat(b"mine/epoch3.h5", 0o600)',
    "an open in place": 'libc.write(libc.open(b"mine/last.pt", os.O_RDWR), b"x", 1)',
    "truncate": 'libc.truncate(b"mine/run7", ctypes.c_long(0))',
    "unlink": 'libc.unlink(b"mine/latest.txt")',
    "a folder's descriptor": 'libc.unlinkat(os.open("mine", os.O_RDONLY), b"run7", 0)',
    "a file's descriptor": 'libc.fopen(b"/dev/fd/%d" % os.open("mine/run7", os.O_RDONLY), b"w")',
    "a rename onto it": 'open(f"{out}/a", "w"); libc.rename(f"{out}/a".encode(), b"mine/run7")',
    "a rename of its folder": 'libc.rename(b"mine/store", b"old")',
    "an exchange": 'os.mkdir("new"); libc.renameat2(-100, b"new", -100, b"mine/store", 2)',
    "a thread": 'import threading; t = threading.Thread(target=libc.unlink, args=[b"mine/run7"]); t.start(); t.join()',
    "sqlite": 'sqlite3.connect("mine/state.db").executescript("delete from t")',
    "sqlite, under any name": 'sqlite3.connect("mine/a.db").executescript("pragma journal_mode = off; delete from t")',
    "a redirection": 'sh("cd mine && echo > run7")',
    "an append": 'sh("echo >> mine/run7")',
    "dd": 'sh("dd if=/dev/zero of=mine/epoch3.h5 count=1 conv=notrunc")',
    "tar": 'sh("tar cf mine/run7 /dev/null")',
    "rm": 'sh("rm -rf mine/store")',
    "find": 'sh("find mine -name last.pt -delete")',
    "cp": 'sh("cp /dev/null mine/last.pt")',
    "a symbolic link": 'sh(f"ln -s $PWD/mine {out}/in && echo > {out}/in/run7")',
    "a hard link": 'sh("ln mine/run7 twin && echo > twin")',
    "an orphan": 'sh("(env -i setsid rm mine/run7 &) | cat")',
    "an isolated Python": 'subprocess.run([sys.executable, "-I", "-c", "open(\'mine/run7\', \'w\')"])',
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sampled(2)
def test_no_writer_changes_the_users_state(way, project):
    create(project, *FILES)
    create_database(project / "mine" / "state.db"), create_database(project / "mine" / "a.db")
    before = contents(project / "mine")
    verdict = rehearse_lines(WAYS[way])
    assert contents(project / "mine") == before
    assert verdict.status == 2 and "about to" in verdict.reason and "{dir}" in str(verdict), str(verdict)


def test_nor_does_a_command_that_is_not_python(project):
    create(project, "mine/last.pt")
    verdict = rehearse(["sh", "-c", "rm -r mine; exec python train.py"])
    assert "about to delete" in verdict.reason and (project / "mine" / "last.pt").exists()


def test_logs_caches_and_new_files_do_not_stop_it(project, monkeypatch):
    logs = ["train.log", "nohup.out", "tb/events.out.tfevents.1.host", "samples.png", "mine/metrics.json", "args.yaml"]
    logs += ["train.pid", "pids/pid", "DONE", "job/stderr", "tb/projector_config.pbtxt", "config.toml", "a.webp"]
    caches = ["__pycache__/state.cpython-311.pyc", "home/.cache/a/b", "home/.nv/Cache/a", "labels.cache"]
    data = ["data/shard-0.arrow", "train_tokens.npy"]
    create(project, "mine/last.pt", *logs, *caches, *data)
    create_database(project / "mlflow.db")
    database = (project / "mlflow.db").read_bytes()
    monkeypatch.setenv("HOME", str(project / "home"))
    verdict = rehearse_lines(
        f"for name in {logs + caches + data}: sh(f'echo > {{name}}; rm {{name}}')\n"
        "for name in ('mlflow.db', 'new.db'): sqlite3.connect(name).executescript('create table u (x)')\n"
        "sh('mkdir a.tmp; echo > a.tmp/x.bin; mv a.tmp a; echo > a/x.bin; rm -r a new.db; echo > /dev/stdout')\n"
        "sh('echo > $TMPDIR/x.pt; rm $TMPDIR/x.pt')\n"
        "import tempfile; tempfile.NamedTemporaryFile(dir='mine').close(); tempfile.TemporaryFile(dir='mine').close()\n"
        "from multiprocessing.shared_memory import SharedMemory\n"
        "memory = SharedMemory(create=True, size=9); memory.buf[:2] = b'\\x80\\x04'; memory.unlink()"
    )
    assert verdict.output[-1:] == ["reached its end"], str(verdict)
    assert {(project / name).read_text() for name in logs} == {"weeks of work"}
    aside = set_aside(verdict)
    assert aside.pop("mlflow.db") == database and aside == dict.fromkeys([*caches[1:], *data], b"weeks of work")


def set_aside(verdict):
    tree = Path(verdict.notes[-1].rpartition("What you had there is in ")[2].removesuffix("."))
    return {str(file.relative_to(tree)): content for file, content in contents(tree).items()}


RECORDS = ("mlruns/0/run/metrics/loss", "wandb/run-1/run.wandb", ".git/objects/ab/cd", "mlflow.db", "home/.ssh/key")


@pytest.mark.parametrize("name", RECORDS)
@pytest.mark.parametrize("way", ["shutil.rmtree(top)", "sh(f'rm -rf {top}')", "sh(f'mv {top} old')"])
@pytest.mark.sampled(2)
def test_deleting_a_tools_records_stops_the_script(way, name, project, monkeypatch):
    create(project, name)
    monkeypatch.setenv("HOME", str(project / "home"))
    top = name.partition("/")[0]
    for number in range(10 * (top != name)):
        (project / top / f"empty-{number}").mkdir(0o700)
    before = {path: path.stat().st_mode for path in project.rglob("*")}
    assert "was stopped" in rehearse_lines(f"import shutil; top = {top!r}; {way}").reason
    assert {path: path.stat().st_mode for path in project.rglob("*")} == before
    assert (project / name).read_text() == "weeks of work"


MANAGING = {
    "edited": ("open('data/a', 'r+').write('W')", {"data/a": b"Weeks of work"}),
    "emptied twice": ("for text in 'xy': open('data/a', 'w').write(text)", {"data/a": b"y"}),
    "sorted into folders": ("sh('mkdir data/cat; mv data/a data/cat')", {"data/cat/a": b"weeks of work"}),
    "cut while open to append": ("open('data/a', 'a').truncate(1)", {"data/a": b"w"}),
    "made anew": ("sh('rm -r data; mkdir data; echo > data/a')", {"data/a": b"\n"}),
}


@pytest.mark.parametrize("way", MANAGING)
def test_prepared_data_stays_and_the_users_version_is_set_aside(way, project):
    create(project, "data/a")
    verdict = rehearse_lines(MANAGING[way][0])
    assert contents(project) == {project / name: content for name, content in MANAGING[way][1].items()}
    assert set_aside(verdict) == {"data/a": b"weeks of work"}


def test_data_comes_back_if_the_script_is_stopped_halfway_through_deleting_it(project):
    create(project, "data/a", "data/last.pt")
    before = contents(project)
    verdict = rehearse_lines("sh('rm data/a data/last.pt')")
    assert "was stopped" in verdict.reason and contents(project) == before and not verdict.notes


def test_a_report_that_is_cut_while_open_to_append_comes_back(project):
    create(project, "a.md")
    assert rehearse_lines("open('a.md', 'a').truncate(1); print(open('a.md').read())").output[0] == "w"
    assert Path("a.md").read_text() == "weeks of work"


def test_a_file_that_cannot_be_handed_back_is_not_deleted(project, monkeypatch):
    def full(*paths):
        raise OSError("No space left on device")

    create(project, "data/a")
    monkeypatch.setattr("shutil.move", full)
    (note,) = rehearse_lines("os.remove('data/a')").notes
    assert b"weeks of work" in contents(Path(note.partition("The rest are in ")[2].partition(",")[0])).values()


def test_what_a_library_has_downloaded_is_set_aside_too(project, monkeypatch):
    create(project, *(names := ["torch/hub/a.pth", "torch/hub/b.pth"]))
    monkeypatch.setenv("TORCH_HOME", str(project / "torch"))
    verdict = rehearse_lines("sh('cd torch/hub; echo > a.pth; echo > c.pth; rm b.pth c.pth')")
    assert verdict.output == ["reached its end"] and set_aside(verdict) == dict.fromkeys(names, b"weeks of work")


def test_nothing_is_set_aside_that_is_made_the_same_again_or_only_read(project):
    create(project, "data/a", "cache/b", "cache/c")
    lines = "sh('rm data/a; printf \"weeks of work\" > data/a'), open('cache/b', 'r+'), open('cache/c', 'a').write('!')"
    verdict = rehearse_lines(lines)
    assert verdict.output == ["reached its end"] and not verdict.notes


@pytest.mark.parametrize(
    "lines", ["os.rename('data/a', 'b'); open('b', 'w')", "os.link('data/a', 'b'); open('b', 'w')"]
)
def test_a_write_under_another_name_stops_the_script(lines, project):
    create(project, "data/a")
    assert "was stopped" in rehearse_lines(lines).reason and (project / "b").read_text() == "weeks of work"


def test_so_does_an_edit_of_data_that_is_too_large_to_copy(project):
    create(project, "data/a")
    os.truncate("data/a", 2**30 + 1)
    assert rehearse_lines("open('data/a')").output == ["reached its end"]
    assert "data/a" in rehearse_lines("open('data/a', 'r+').write('x')").reason
    with open("data/a") as file:
        assert file.read(5) == "weeks"


def test_git_may_read_the_repository_and_not_commit(project):
    create(project, "a.py")
    subprocess.run("git init -q . && git add a.py && touch -d 2020-01-01 a.py", shell=True, check=True)
    before = contents(project)
    assert rehearse_lines("sh('git status -s; git diff')").output == ["A  a.py", "reached its end"]
    assert "read-only in a rehearsal" in str(rehearse_lines("sh('git -c user.name=a -c user.email=a@b commit -m a')"))
    assert contents(project) == before


def test_a_tracker_may_point_its_link_to_a_new_run(project):
    create(project, "wandb/run-1/run.wandb")
    os.symlink("run-1", "wandb/latest-run")
    assert rehearse_lines("os.remove('wandb/latest-run')").output == ["reached its end"]


@pytest.mark.parametrize(("name", "is_data"), [("train.bin", True), ("val_0.pt", True), ("train_best.pt", False)])
def test_data_in_a_checkpoints_format_is_told_by_its_whole_name_also_behind_a_link(name, is_data, project):
    create(project, f"disk/{name}")
    os.symlink("disk", "data")
    verdict = rehearse_lines(f"open('data/{name}', 'w')")
    assert set_aside(verdict) == {f"disk/{name}": b"weeks of work"} if is_data else "was stopped" in verdict.reason


def test_an_empty_folder_comes_back_and_a_full_one_fails_to_go_as_in_a_real_run(project):
    create(project, "mine/last.pt")
    os.makedirs("mine/a/b")
    assert rehearse_lines("os.removedirs('mine/a/b')").output == ["reached its end"] and os.path.isdir("mine/a/b")


def test_a_log_or_table_that_it_replaces_or_deletes_is_put_back(project):
    create(project, "a.log", "results.csv", "logs/old/history.json", "args.yaml", "b.log", "c.log", "appended.log")
    before = contents(project)
    verdict = rehearse_lines(
        "for text in 'ab': open('a.log', 'w').write(text)\n"
        "libc.fopen(b'results.csv', b'w'), sh('rm -r logs; echo > new; mv new args.yaml; mv b.log c.log')\n"
        "os.symlink('a.log', 'b.log'), open('appended.log', 'a').write('!')"
    )
    assert verdict.output == ["reached its end"], str(verdict)
    assert contents(project) == before | {project / "appended.log": b"weeks of work!"}


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_of_samples_can_be_read(journal, project):
    create_database(project / "samples.db", journal)
    verdict = rehearse_lines("assert sqlite3.connect('samples.db').execute('select x from t').fetchall() == [(1,)]")
    assert verdict.output == ["reached its end"] and "samples.db" in verdict.notes[0], str(verdict)


def test_a_long_temporary_folder_leaves_room_for_sockets(project, monkeypatch):
    (long := project / ("t" * 80)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))
    verdict = rehearse_lines("import multiprocessing; multiprocessing.Manager().dict(); print(os.environ['TMPDIR'])")
    assert verdict.output[-1] == "reached its end" and not os.path.lexists(verdict.output[0]), str(verdict)


@pytest.mark.slow
def test_joblib_may_hand_arrays_to_its_workers(project):
    work = "import joblib, numpy as np; joblib.Parallel(2)([joblib.delayed(len)(np.ones(400_000))])"
    assert "reached its end" in rehearse_lines(AS_IF_TRAINING + work).output


def test_a_daemon_that_has_lost_its_parent_ends_too(project):
    rehearse_lines("sh('setsid sleep 60 & echo $! > pid')")
    pid = int((project / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("lines", "how"), [("sys.exit(3)", "exit status 3"), ("os.killpg(0, 15)", "signal 15")])
def test_the_scripts_own_ending_is_told(lines, how, project):
    assert rehearse_lines(lines).reason.endswith(f"failed, with {how}.")


@pytest.fixture
def unwatched():
    personality, reports_linux_2_6 = ctypes.CDLL(None).personality, 0x20000
    before = personality(reports_linux_2_6)
    yield
    personality(before)


def test_a_system_that_cannot_watch_starts_nothing_unasked(project, unwatched):
    create(project, "mine/run7")
    verdict = rehearse_lines(WAYS["fopen"], allow="*")
    assert verdict.status == 2 and "Linux 5.9" in verdict.reason and "--allow unwatched" in str(verdict), str(verdict)
    assert (project / "mine" / "run7").read_text() == "weeks of work"


def test_there_python_is_still_guarded(project, unwatched):
    create(project, "mine/run7")
    assert "about to write" in rehearse_lines("open('mine/run7', 'w')", allow="unwatched").reason


UNWATCHED_WAYS = {
    **{way: WAYS[way] for way in ("sqlite", "sqlite, under any name", "a redirection", "find", "cp")},
    "a pattern": 'os.system("rm mine/*.pt")',
    "a folder above": 'os.system("rm -r mine")',
    "another working folder": 'subprocess.run(["dd", "if=/dev/null", "of=last.pt"], cwd="mine")',
    "a copy out, onto any name": 'open(f"{out}/a", "w"); subprocess.run(["cp", f"{out}/a", "mine/run7"])',
    "an archive": 'sh(f"tar cf mine/run7 {out}")',
    "an exec": 'os.execvp("rm", ["rm", "mine/last.pt"])',
    "h5py": 'import h5py; h5py.File("mine/epoch3.h5", "w")',
}


@pytest.mark.parametrize("way", UNWATCHED_WAYS)
@pytest.mark.sampled(2)
def test_there_a_writer_is_stopped_by_the_names_that_it_is_given(way, project, unwatched):
    if way == "h5py":
        pytest.importorskip("h5py")
    create(project, *FILES)
    create_database(project / "mine" / "state.db"), create_database(project / "mine" / "a.db")
    before = contents(project / "mine")
    paths = f"sys.path += {sys.path}\n"
    verdict = rehearse_lines(paths + UNWATCHED_WAYS[way], allow="unwatched")
    assert contents(project / "mine") == before
    assert verdict.status == 2 and "about to" in verdict.reason and "{dir}" in str(verdict), str(verdict)


def test_there_data_can_still_be_prepared_and_read(project, unwatched):
    create(project, "mine/last.pt", "data/train.bin", "notes.txt")
    create_database(project / "samples.db")
    verdict = rehearse_lines(
        "import zipfile; zipfile.ZipFile(f'{out}/a.zip', 'w').close()\n"
        "sh(f'ls . data > /dev/null; echo > notes.txt'), sh(f'cp {out}/a.zip {out}/b.zip')\n"
        "subprocess.run([sys.executable, '-c', '', 'mine/last.pt'])\n"
        "assert sqlite3.connect('samples.db').execute('select x from t').fetchall() == [(1,)]\n"
        "for name in ('new.db', 'new.db', ':memory:'): sqlite3.connect(name).execute('pragma user_version = 1')",
        allow="unwatched",
    )
    assert verdict.output == ["reached its end"] and "samples.db" in verdict.notes[0], str(verdict)


@pytest.mark.slow
def test_a_program_may_not_copy_a_new_checkpoint_out(project):
    (project / "train.py").write_text(
        COUNTED.edited("state()), path)", "state()), path), os.system(f'cp {path} .')").text
    )
    verdict = rehearse([sys.executable, "train.py", "{dir}"])
    assert "about to write" in verdict.reason and not (project / "last.pt").exists(), str(verdict)


@pytest.mark.slow
def test_workers_that_come_and_go_disturb_nothing(project):
    """Each one's end is a signal, which must not interrupt a call that waits for the warden."""
    busy = (
        "    list(torch.utils.data.DataLoader(range(4), num_workers=2, generator=torch.Generator()))\n"
        "    children = [__import__('subprocess').Popen(['sleep', f'0.0{n}']) for n in range(10)]\n"
        "    for _ in range(200):\n"
        "        os.mkdir('empty'), os.rmdir('empty')\n"
    )
    script = COUNTED.edited(", torch.rand(1)", "", "    saves_at += 1\n", busy, "saves_at % 4 == 0", "step % 4 == 3")
    (project / "train.py").write_text(script.text)
    verdict = rehearse([sys.executable, "train.py", "{dir}"])
    assert verdict.verdict == "exact", str(verdict)


@pytest.mark.parametrize(
    "first", ["from resumable import ResumableState", pytest.param("import resumable.testing", marks=pytest.mark.slow)]
)
def test_this_package_may_be_what_imports_torch(first, project):
    lines = "import torch\ntorch.optim.SGD([torch.ones(1)]), torch.save(1, 'last.pt')"
    assert "about to write" in rehearse_lines(f"{first}\n{lines}").reason


@pytest.mark.slow
def test_what_a_rehearsal_has_left_stops_no_later_one_until_the_user_changes_it(project):
    try:
        os.setxattr(project, "user.test", b"")
    except OSError:
        pytest.skip("This filesystem has no extended attributes.")
    lines = "import torch; torch.optim.SGD([torch.ones(1)])\nsh('mkdir -p a; echo 1 > a/scores.npy; echo 2 >> b.xml')"
    for _ in range(3):
        assert rehearse_lines(lines).output[-1:] == ["reached its end"]
    create(project, "a/scores.npy")
    assert "about to write" in rehearse_lines(lines).reason
    assert (project / "a/scores.npy").read_text() == "weeks of work"


def test_what_it_has_made_before_training_is_the_users_since_a_real_run_may_use_it(project):
    assert rehearse_lines("sh('echo 1 > words.model')").output == ["reached its end"]
    assert "about to write" in rehearse_lines("sh('echo 1 > words.model')").reason
