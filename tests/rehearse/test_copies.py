"""Putting the user's logs back loses and damages nothing."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from .test_warden import PRELUDE, contents, create, create_database, rehearse, rehearse_lines, unwatched  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets the calls be watched.")


def displaced(verdict):
    (note,) = verdict.notes
    return {file.name: file.read_text() for file in Path(note.rpartition(" is in ")[2].removesuffix(".")).iterdir()}


def test_a_file_that_is_changed_in_place_is_put_back_under_all_its_names(project):
    create(project, "results.md", "a.log", "b.log")
    os.link("a.log", "twin.log"), os.chmod("b.log", 0o444)
    before = contents(project)
    verdict = rehearse_lines("open('results.md', 'r+').write('x'), sh(': > a.log; rm -f b.log')")
    assert contents(project) == before and displaced(verdict) == {"1-results.md": "xeeks of work"}, str(verdict)
    assert os.path.samefile("a.log", "twin.log") and os.stat("b.log").st_mode & 0o777 == 0o444


def test_a_link_is_put_back_as_a_link(project):
    create(project, "old/train.log")
    os.symlink("old", "latest"), os.symlink("old/train.log", "latest.log")
    rehearse_lines("sh('mkdir new; echo > new/train.log; ln -sfn new latest; rm latest.log')")
    assert [os.readlink(name) for name in ("latest", "latest.log")] == ["old", "old/train.log"]
    assert Path("new/train.log").read_text() == "\n"


@pytest.mark.parametrize(
    "line", ["rm a/b.log; mkdir a/b.log", "rm -r a; echo > a", "rm -r a; mkdir c; echo > c/b.log; ln -s c a"]
)
def test_a_file_whose_place_is_taken_is_kept_elsewhere_and_the_rest_go_back(line, project):
    create(project, "a/b.log", *(others := [f"{n}.log" for n in range(5)]))
    verdict = rehearse_lines(f"sh('rm ?.log; {line}')")
    (note,) = verdict.notes
    kept = note.rpartition(" is now ")[2].removesuffix(".")
    assert {Path(name).read_text() for name in (kept, *others)} == {"weeks of work"}


@pytest.mark.parametrize("lines", ["open('logs/a.log', 'w')", "sh('rm -r logs')"])
def test_a_log_that_another_process_is_writing_stops_the_script(lines, project):
    create(project, "logs/a.log")
    with open("logs/a.log", "a") as log:
        assert "another process is writing" in rehearse_lines(lines).reason
        log.write("!")
    assert Path("logs/a.log").read_text() == "weeks of work!"


def test_so_does_one_that_has_grown_since_the_rehearsal_began(project):
    """As the log of a run on another host does."""
    create(project, "a.log")
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(rehearse_lines, "open('up', 'w')\nwhile os.path.exists('up'): pass\nopen('a.log', 'w')")
        while not os.path.exists("up") and not verdict.done():
            time.sleep(0.01)
        with open("a.log", "a") as log:
            log.write("!")
        os.remove("up")
    assert "another process is writing" in verdict.result().reason and Path("a.log").read_text() == "weeks of work!"


@pytest.mark.usefixtures("unwatched")  # So that the script's own process judges, where the mounts can be replaced.
@pytest.mark.parametrize(("kind", "days", "stops"), [("nfs4", 0, True), ("nfs4", 2, False), ("ext4", 0, False)])
def test_so_does_a_recent_one_that_another_host_could_be_writing(kind, days, stops, project):
    create(project, "my logs/a.log")
    os.utime("my logs/a.log", (then := time.time() - days * 24 * 3600, then))
    Path("mounts").write_text(f"/dev/a / xfs rw 0 0\nhost:/a {project.resolve()}/my\\040logs {kind} rw 0 0\n")
    mount = "import sys; sys.modules['resumable._tools.rehearse.peers']._MOUNTS = 'mounts'"
    verdict = rehearse_lines(f"{mount}; open('my logs/a.log', 'w')", allow="unwatched")
    assert ("cannot be seen from here" in verdict.reason) == stops
    assert Path("my logs/a.log").read_text() == "weeks of work"


# A real run waits for a line. A rehearsed one does what its last argument says.
SCRIPT = "import os, sys\nprint(flush=True)\ninput() if sys.argv[-1] == 'real' else exec(sys.argv[-1])"
REPLACE, WAIT = "open('a.log', 'w').write('x')", "open('up', 'w')\nwhile os.path.exists('up'): pass"


@contextmanager
def real_run(*words, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *words, "real"], **pipes, **options) as real:
        real.stdout.readline()
        yield real
        real.communicate(b"\n")


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("-u train.py", {}),
        ("-m train", {}),
        ("-X faulthandler ../train.py", {"cwd": "other"}),
        ("train.py", {"env": {"RESUMABLE_REHEARSAL": "another"}}),
    ],
)
def test_no_file_is_replaced_while_a_real_run_of_the_script_is_going_on(words, options, project):
    create(project, "a.log", "other/a.log")
    Path("train.py").write_text(SCRIPT)
    with real_run(*words.split(), **options) as real:
        verdict = rehearse([sys.executable, "train.py", REPLACE])
    assert f"while process {real.pid} runs the same script" in verdict.reason and "move it" not in str(verdict)
    assert Path("a.log").read_text() == "weeks of work"


def test_another_script_under_the_same_launcher_is_no_real_run(project):
    create(project, "a.log")
    Path("torchrun").write_text(SCRIPT)
    with real_run("torchrun"):
        assert "was stopped" not in rehearse([sys.executable, "torchrun", REPLACE]).reason


@pytest.mark.parametrize(("is_users", "then"), [(True, ""), (True, REPLACE), (False, REPLACE)])
def test_a_real_run_that_begins_later_loses_no_line(is_users, then, project):
    create(project, *["a.log"] * is_users)
    Path("train.py").write_text(SCRIPT)
    pause = "import time; time.sleep(1)" if then else ""  # So long serves a search for other processes.
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(rehearse, [sys.executable, "train.py", f"{REPLACE}\n{WAIT}\n{pause}\n{then}"])
        while not os.path.exists("up") and not pending.done():
            time.sleep(0.01)
        with real_run("train.py"):
            with open("a.log", "a") as log:
                log.write("!")
            os.remove("up")
            kept = [Path(note.rpartition(" is now ")[2].removesuffix(".")) for note in pending.result().notes]
    assert Path("a.log").read_text() == "x!" and [it.read_text() for it in kept] == ["weeks of work"] * is_users


@pytest.mark.slow
def test_nor_does_one_that_has_ended_again(project):
    create(project, "a.log")
    Path("train.py").write_text(SCRIPT)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(rehearse, [sys.executable, "train.py", f"{REPLACE}\n{WAIT}"])
        while not os.path.exists("up") and not pending.done():
            time.sleep(0.01)
        with real_run("train.py"):
            Path("a.log").write_text("a quick run")
            time.sleep(3)  # As long as importing torch takes.
        os.remove("up")
    assert Path("a.log").read_text() == "a quick run" and "Your version is now" in pending.result().notes[0]


@pytest.mark.slow
def test_nor_does_another_program_that_reopens_the_log_for_each_line(python, project):
    create(project, "a.log")
    Path("train.py").write_text(TRAINS_AND_WAITS)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(rehearse, [*python, "train.py", "{dir}"], steps=1)
        lines = []
        while not pending.done():
            if os.path.exists("up"):
                lines.append(f"line {len(lines)}")
                with open("a.log", "a") as log:
                    log.write(lines[-1])
                os.remove("up")
            time.sleep(0.01)
    kept = displaced(verdict := pending.result())
    assert verdict.verdict == "exact" and Path("a.log").read_text() == "weeks of work"
    assert len(lines) > 1 and list(map(kept.get, sorted(kept))) == [f"x{line}" for line in lines]


@contextmanager
def another_writer(name):
    """From when the script is up, it adds lines as fast as it can, and opens the file for each."""
    lines, is_over = [], threading.Event()

    def write():
        while not is_over.is_set():
            if lines or os.path.exists("up"):
                with open(name, "a") as log:
                    log.write(f"<{len(lines)}>\n")
                lines.append(f"<{len(lines)}>")
            time.sleep(0.0001)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield lines
    finally:
        is_over.set()
        thread.join()


DISPLACING = {
    "emptied": "open('a.log', 'w').close()",
    "emptied by a shell": "sh(': > a.log')",
    "written over": "log = open('a.log', 'w'); time.sleep(0.005); log.write('x' * 99); log.close()",
    "made by creat": "log = libc.creat(b'a.log', 0o644); time.sleep(0.005); os.write(log, b'x' * 99); os.close(log)",
    "open for reading too": "log = open('a.log', 'w+'); time.sleep(0.005); log.write('x' * 99); log.close()",
    "edited": "open('a.log', 'a'); f = open('a.log', 'rb+', 0); time.sleep(0.005); f.write(b'x' * 999)",
    "cut": "log = open('a.log', 'w'); time.sleep(0.005); log.truncate(1); log.write('x' * 99); log.close()",
    "written after a seek": "f = open('a.log', 'wb', 0); time.sleep(0.005); f.seek(3); f.write(b'x' * 99); "
    "f.seek(0); f.write(b'x' * 200)",
    "by several at once": "sh('(for i in 1 2 3; do (echo xxxxx; echo xxxxx; echo xxxxx) & done; wait) > a.log')",
    "rotated": "open('a.log', 'a'); os.replace('a.log', 'a.log.1')",
    "renamed": "open('a.log', 'a'); os.replace('a.log', out + '/old')",
    "deleted": "sh('rm -f a.log')",
    "replaced": "open('draft', 'w'), os.replace('draft', 'a.log')",
}


@pytest.mark.parametrize("is_users", [True, False])
@pytest.mark.parametrize("way", DISPLACING)
@pytest.mark.sampled(3)
def test_no_line_of_another_program_is_lost_at_any_timing(way, is_users, project):
    assert_no_line_is_lost(DISPLACING[way], is_users, project)


EDITS = {
    "a new header": "f = open(a, 'w+'); f.write('a\\n1\\n'); f.seek(0); rows = f.readlines()[1:]; f.seek(0)\n"
    "f.write('a,b\\n'); f.writelines(rows); f.close()",
    "a status": "f = open(a, 'w')\nfor text in ('long', 'a', 'longer'): f.seek(0); f.write(text); f.truncate()",
    "in place": "f = open(a, 'r+'); f.read(); f.write('more'); f.seek(1); f.write('x'); f.close()",
    "cut by its name": "os.truncate(a, 0); open(a, 'a').write('abc'); libc.truncate(a.encode(), ctypes.c_long(2))",
    "cut and grown by a program": "sh(f'truncate -s 0 {a}; echo abc >> {a}; truncate -s 2 {a}; truncate -s 5 {a}')",
    "cut while it appends": "open(a, 'w'); f = open(a, 'a'); f.write('abc'); f.truncate(1); f.write('d'); f.close()",
    "by offsets": "f = os.open(a, os.O_RDWR | os.O_TRUNC); os.pwrite(f, b'far', 9); os.writev(f, [b'a', b'', b'bc'])\n"
    "os.pwritev(f, [b'12', b'34'], 10); os.lseek(g := os.dup(f), 1, 0); os.write(g, b'!'); os.write(f, b'?')",
    "by dd": "sh(f'echo abcdef > {a}; printf XY | dd of={a} bs=1 seek=2 conv=notrunc status=none')",
    "copied onto": "import shutil; open(f'{out}/b', 'w').write('b' * 99)\n"
    "shutil.copyfile(f'{out}/b', a); sh(f'cp {out}/b {a}')",
    "beside its writer": "open(a, 'w'); f = open(a, 'ab', 0); f.write(b'abc'); g = open(a, 'r+'); g.truncate(1)\n"
    "f.write(b'd'); os.truncate(a, 1); f.write(b'e')",
    "read by an earlier reader": "f = open(a); open(a, 'w').write('new'); assert f.read() == 'new'",
    "cut by another process": "f = open(a, 'wb', 0); f.write(b'abc'); sh(f': > {a}'); f.write(b'd')",
    "by a duplicate": "f = open(a, 'wb', 0); g = os.dup(f.fileno()); f.write(b'abc'); f.truncate(1)\n"
    "os.write(g, b'd'); f.write(b'e')",
    "as standard error": "sh(f'exec 2>> {a}; echo one > /dev/stderr; echo two >&2')",
    "by two writers": "f, g = open(a, 'wb', 0), open(a, 'wb', 0); f.write(b'abcd'); g.write(b'XY'); f.write(b'e')",
}


@pytest.mark.parametrize("is_users", [True, False])
@pytest.mark.parametrize("way", EDITS)
@pytest.mark.sampled(3)
def test_a_script_that_edits_its_log_gets_what_a_real_run_gets(way, is_users, project):
    create(project, "real.log", *["a.log"] * is_users)
    lines = f"os.path.exists(a) or open(a, 'w').write('weeks of work')\n{EDITS[way]}\nprint(open(a, 'rb').read())"
    (project / "out").mkdir()
    real = subprocess.check_output([sys.executable, "-c", f"{PRELUDE}a = 'real.log'\n{lines}", "out"], text=True)
    assert rehearse_lines(f"a = 'a.log'\n{lines}").output == [real.strip(), "reached its end"]
    assert Path("a.log").read_text() == ("weeks of work" if is_users else Path("real.log").read_text())


def test_ranks_may_all_empty_the_users_log_at_once(project):
    create(project, *(names := [f"{number}.log" for number in range(20)]))
    lines = f"os.fork(), os.fork()\nfor name in {names}: open(name, 'w').write('x')\n"
    verdict = rehearse_lines(f"import contextlib\n{lines}with contextlib.suppress(OSError):\n  while True: os.wait()")
    assert "was stopped" not in verdict.reason and "".join(verdict.output).count("reached its end") == 4
    assert {Path(name).read_text() for name in names} == {"weeks of work"}


def test_its_own_lines_are_not_kept_when_it_writes_over_them(project):
    assert not rehearse_lines(f"a = 'a.csv'\n{EDITS['a new header']}").notes


def test_cutting_a_locked_log_stops_the_script(project):
    create(project, "a.log")
    verdict = rehearse_lines("import fcntl; fcntl.flock(log := open('a.log', 'r+'), fcntl.LOCK_EX); log.truncate(1)")
    assert "a log that is locked" in verdict.reason and Path("a.log").read_text() == "weeks of work"


AFTER_A_CUT = """\
f = open({name!r}, {mode!r}, 0); f.write(b'abc'); waiting, signal = os.pipe()
if not os.fork(): os.read(waiting, 1); {child}; os._exit(0)
{cut}; os.write(signal, b'!'); os.wait(); f.write(b'parent'); print(open({name!r}, 'rb').read())"""


@pytest.mark.parametrize(("name", "cut"), [("a.log", "f.truncate(1)"), ("a.md", "sh(': > a.md')")])
@pytest.mark.parametrize(
    ("mode", "child", "obstacle"),
    [
        ("wb", "f.write(b'child')", "write through one descriptor"),
        ("wb+", "os.pread(f.fileno(), 9, 0)", "another of its processes reads"),
        ("wb+", "pass", None),
        ("ab", "f.write(b'child')", None),
    ],
)
def test_after_a_cut_a_fork_gets_what_a_real_one_gets_or_the_script_is_stopped(
    mode, child, obstacle, name, cut, project
):
    lines = f"open({name!r}, 'w').close()\n" + AFTER_A_CUT.format(name=name, mode=mode, child=child, cut=cut)
    real = subprocess.check_output([sys.executable, "-c", PRELUDE + lines, "out"], text=True)
    verdict = rehearse_lines(lines)
    assert obstacle in verdict.reason if obstacle else verdict.output == [real.strip(), "reached its end"], str(verdict)


def test_a_log_may_be_cut_to_its_own_length(project):
    lines = "log = open('a.log', 'x'); log.write('x'); log.truncate(); sh('sort -o b.log a.log; cp b.log c.log')"
    assert rehearse_lines(lines).output == ["reached its end"] and Path("c.log").read_text() == "x\n"


def test_a_log_on_a_third_filesystem_is_emptied_and_comes_back(project):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == project.stat().st_dev:
        pytest.skip("It takes two filesystems.")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        create(Path(folder), "a.log")
        before, hidden = os.stat(log := str(Path(folder, "a.log"))), set(Path("/dev/shm").glob(".rehearse*"))
        verdict = rehearse_lines(f"for _ in range(2): open({log!r}, 'w').write('!')\nprint(open({log!r}).read())")
        assert verdict.output == ["!", "reached its end"] and Path(log).read_text() == "weeks of work"
        assert os.path.samestat(os.stat(log), before) and set(Path("/dev/shm").glob(".rehearse*")) <= hidden


@pytest.mark.usefixtures("unwatched")
def test_one_that_no_link_can_keep_stops_the_script(project):
    create(project, "a.log")
    no_links = "sys.modules['resumable._tools.rehearse.copies']._link = lambda *names: False"
    assert (
        "cannot be kept by a hard link" in rehearse_lines(f"{no_links}; open('a.log', 'w')", allow="unwatched").reason
    )
    assert Path("a.log").read_text() == "weeks of work"


@pytest.mark.usefixtures("unwatched")
def test_so_does_deleting_an_empty_one_to_which_a_line_may_come(project):
    Path("a.log").touch()
    no_links = "sys.modules['resumable._tools.rehearse.copies']._link = lambda *names: False"
    assert (
        "cannot be kept by a hard link" in rehearse_lines(f"{no_links}; os.remove('a.log')", allow="unwatched").reason
    )


@pytest.mark.usefixtures("unwatched")
@pytest.mark.parametrize("line", ["echo x > a.log", "echo x | tee a.log"])
def test_without_seccomp_a_log_on_a_command_line_comes_back(line, project):
    create(project, "a.log")
    rehearse_lines(f"sh({line!r})", allow="unwatched")
    assert Path("a.log").read_text() == "weeks of work"
    assert rehearse(["sh", "-c", line], allow="unwatched").notes[0].startswith("Kept your a.log")
    assert Path("a.log").read_text() == "weeks of work"


def assert_no_line_is_lost(way, is_users, project):
    create(project, *["a.log"] * is_users)
    with another_writer("a.log") as lines:
        verdict = rehearse_lines(f"import time\nfor _ in range(20): {way}; open('up', 'w'); time.sleep(0.002)")
    files = [*project.glob("a.log*"), *Path(tempfile.gettempdir()).glob("kept-*/*"), *project.glob("kept-*/*")]
    texts = [file.read_text() for file in files if file.exists()]
    assert lines and set(re.findall(r"<\d+>", "".join(texts))) == set(lines), str(verdict)
    assert any(text.startswith("weeks of work") for text in texts) == is_users


def test_the_file_itself_comes_back_although_tmpdir_is_on_another_filesystem(project, monkeypatch):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == project.stat().st_dev:
        pytest.skip("It takes two filesystems.")
    create(project, "a.log")
    before = os.stat("a.log")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as temporary:
        monkeypatch.setattr("tempfile.tempdir", temporary)
        verdict = rehearse_lines("sh('rm a.log; echo new > a.log; find . -mindepth 1 -delete')")
        assert "was about to delete" in verdict.reason and displaced(verdict) == {"1-a.log": "new\n"}
    assert os.listdir() == ["a.log"] and os.path.samestat(os.stat("a.log"), before)


def test_the_script_sees_its_log_as_it_would_in_a_real_run(project):
    create(project, "a.log")
    lines = "log = open('a.log', 'a'); open('a.log', 'w'); log.write('x'); log.close(); print(open('a.log').read())"
    lines += "\nos.umask(0o77); open('b.log', 'w'); print(oct(os.stat('b.log').st_mode))"
    assert rehearse_lines(lines).output == ["x", "0o100600", "reached its end"]
    assert Path("a.log").read_text() == "weeks of work"


TRAINS_AND_WAITS = f"""
import os, sys, torch
{REPLACE}
{WAIT}
torch.manual_seed(0)
model, path = torch.nn.Linear(1, 1), sys.argv[1] + "/last.pt"
optimizer, first = torch.optim.SGD(model.parameters(), 0.1), 0
if os.path.exists(path):
    weights, first = torch.load(path)
    model.load_state_dict(weights)
for step in range(first, 4):
    optimizer.zero_grad()
    model(torch.ones(1)).square().sum().backward()
    optimizer.step()
    torch.save((model.state_dict(), step + 1), path)
"""


def test_its_own_writers_and_a_lock_do_not(project):
    create(project, "a.log", "data.lock")
    with open("data.lock", "a"):
        verdict = rehearse_lines("log = open('a.log', 'a'); open('data.lock', 'w'), sh('rm a.log')")
    assert verdict.output == ["reached its end"] and Path("a.log").read_text() == "weeks of work", str(verdict)


def test_nor_do_the_lines_that_it_has_added_itself(project):
    create(project, "a.log")
    assert rehearse_lines("sh('echo >> a.log; echo >> a.log; rm a.log')").output == ["reached its end"]


def test_nor_does_a_file_that_it_has_touched(project):
    create(project, "a.log")
    assert rehearse_lines("os.utime('a.log'), open('a.log', 'w')").output == ["reached its end"]
    assert Path("a.log").read_text() == "weeks of work"


def test_a_database_of_results_keeps_its_rows(project):
    create_database(project / "results.db")
    before = contents(project)
    assert "results.db" in rehearse_lines("sqlite3.connect('results.db').executescript('drop table t')").reason
    assert contents(project) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_rehearsal_that_is_ended_puts_back_too(name, project):
    create(project, "a.log")
    script = "exec > a.log; touch ready; while sleep 0.01; do echo more; done"
    with subprocess.Popen([sys.executable, "-m", "resumable", "rehearse", "--", "sh", "-c", script]) as rehearsal:
        while not os.path.exists("ready") and rehearsal.poll() is None:
            time.sleep(0.05)
        rehearsal.send_signal(getattr(signal, name))
    deadline = time.monotonic() + 30
    while Path("a.log").read_text() != "weeks of work" and time.monotonic() < deadline:
        time.sleep(0.05)
    assert os.path.exists("ready") and Path("a.log").read_text() == "weeks of work"
