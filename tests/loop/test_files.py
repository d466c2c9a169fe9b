"""The files that the statements before an inner loop write. A resume runs those statements again."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from .scripts import HEAD, assert_same_result, start

WRITING = """
import csv, os, shutil, tempfile
from os import remove
from pathlib import Path
from safetensors.torch import save_file

out = Path(tick.folder).parent / "out"
out.mkdir(parents=True, exist_ok=True)

def score():
    return model[0].weight.sum().item()

{before}
for epoch in loop(range(3), RUN):
{top}
    for x in loop(data.split(3)):
        learn(x)
        {inside}
    {after}
"""


def script(top, before="", inside="", after=""):
    top = textwrap.indent(textwrap.dedent(top), "    ")
    return WRITING.format(top=top, before=before, inside=inside, after=after)


def files(folder):
    out = folder / "out"
    return {str(path.relative_to(out)): path.is_file() and path.read_bytes() for path in out.rglob("*")}


def assert_same_files(body, folder, kill_at=7, **options):
    unbroken = start(body, folder / "a" / "run")
    start(body, folder / "b" / "run", kill_at, **options)
    resumed = start(body, folder / "b" / "run", **options)
    assert files(folder / "b") == files(folder / "a")
    assert str(resumed.report).startswith("Resumed exactly.") and not resumed.warnings, resumed.said
    assert_same_result(resumed, unbroken)
    assert not list(folder.glob("b/run/.repeat*"))


SCRIPTS = {
    "torch.save, safetensors and NumPy": script("""
        torch.save(model.state_dict(), out / f"{epoch}.pt")
        save_file(model.state_dict(), out / f"{epoch}.safetensors")
        np.save(out / f"{epoch}.npy", model[0].weight.detach().numpy())
    """),
    "a row that is appended": script("""
        with open(out / "log.csv", "a") as file:
            csv.writer(file).writerow([epoch, score()])
    """),
    "a file that is open all along": script(
        "print(epoch, score(), file=file)", before="file = open(out / 'log.txt', 'a')", after="file.flush()"
    ),
    "a file that stays open for the epoch": script(
        "file = open(out / f'{epoch}.txt', 'w'); print(score(), file=file)",
        inside="print(score(), file=file)",
        after="file.close()",
    ),
    "an appended file that stays open for the epoch": script(
        "file = open(out / 'log.txt', 'a', 1); print(score(), file=file)",
        inside="print(score(), file=file)",
        after="file.close()",
    ),
    "a name from the weights, in place of the one before": script("""
        for old in out.glob("*.txt"):
            remove(old)
        (out / f"{score()}.txt").write_text("best")
        (out / f"{score()}" / "deep").mkdir(parents=True)
    """),
    "a folder that is replaced, and a link to it": script("""
        made = Path(tempfile.mkdtemp(dir=out))
        (made / "score").write_text(str(score()))
        shutil.rmtree(out / f"{epoch}", ignore_errors=True)
        made.rename(out / f"{epoch}")
        (out / f"{epoch}.link").unlink(missing_ok=True)
        (out / f"{epoch}.link").symlink_to(Path(f"{epoch}", "score"))
    """),
    "a folder that the inner loop fills": script(
        "shutil.rmtree(out / f'{epoch}', ignore_errors=True); os.mkdir(out / f'{epoch}')",
        inside="(out / f'{epoch}' / str(score())).touch()",
    ),
    "a folder that is made and a file that is removed, without asking": script("""
        os.mkdir(out / f"{epoch}")
        (out / f"{epoch}" / "score").write_text(str(score()))
        if epoch:
            os.remove(out / f"{epoch - 1}" / "score")
    """),
    "a flag that is looked for by removing it, and a folder that is claimed by making it": script(
        """
        try:
            (out / "stop").unlink()
            break
        except FileNotFoundError:
            pass
        try:
            os.mkdir(out)
            break
        except (KeyError, OSError):
            pass
    """
    ),
    "a memory map that the inner loop fills": script(
        "scores = np.memmap(out / f'{epoch}', 'f4', 'w+', shape=5); scores[0], at = score(), 0",
        inside="at += 1; scores[at] = score()",
        after="scores.flush()",
    ),
    "weights that are read back after the inner loop": script(
        "torch.save(model[0].weight.data, out / 'start.pt')", after="log.append(torch.load(out / 'start.pt'))"
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.sampled(2)
def test_a_resume_leaves_the_files_of_an_unbroken_run(name, tmp_path):
    assert_same_files(SCRIPTS[name], tmp_path)


@pytest.mark.parametrize("name", ["torch.save, safetensors and NumPy", "a file that stays open for the epoch"])
def test_so_it_does_where_the_killed_run_had_gone_on_into_the_next_epoch(name, tmp_path):
    assert_same_files(SCRIPTS[name], tmp_path, kill_at=11, every_steps=6)


def test_a_file_that_the_killed_run_rewrote_after_its_last_save_is_not_fed_to_the_inner_loop(tmp_path):
    body = script(
        "time.sleep(0.02); np.save(out / 'shard.npy', epoch)", inside="log.append(int(np.load(out / 'shard.npy')))"
    )
    start(body, tmp_path / "b" / "run", 11, every_steps=6)
    assert_same_result(start(body, tmp_path / "b" / "run"), start(body, tmp_path / "a" / "run"))


def test_a_new_file_that_the_script_goes_on_to_use_is_there_for_it_and_is_named(tmp_path):
    body = script("np.save(out / 'rollout.npy', score())", after="log.append(np.load(out / 'rollout.npy').item())")
    start(body, tmp_path / "run", 11)
    os.remove(tmp_path / "out" / "rollout.npy")
    resumed = start(body + "    remove(out / 'rollout.npy')", tmp_path / "run")
    assert "rollout.npy" in resumed.warnings[0] and not resumed.report.exact


def test_a_file_of_a_writer_that_is_not_seen_is_named(tmp_path):
    body = script("time.sleep(0.02); os.system(f'echo {score()} > {out}/{epoch}.txt')")
    start(body, tmp_path / "run", 7)
    assert "1.txt" in str(start(body, tmp_path / "run").report)


def test_an_iteration_that_is_run_whole_keeps_what_it_has_written(tmp_path):
    start(script("pass"), tmp_path / "run", 11)
    (tmp_path / "out" / "log").write_text("old ")
    top = "with open(out / 'log', 'a') as file: file.write('new')\n(out / 'made').touch()\ncontinue"
    assert not start(script(top), tmp_path / "run").report.exact
    assert files(tmp_path) == {"log": b"old new", "made": b""}


def test_an_error_in_the_repeat_leaves_the_files_and_the_functions_as_they_were(tmp_path):
    body = script("(out / f'{epoch}').write_text(str(score())); (out / str(score())).touch(); tick()")
    start(body, tmp_path / "run", 9)
    before, functions = files(tmp_path), (open, os.remove)
    again = start(body, tmp_path / "run", 1)
    assert again.was_killed and files(tmp_path) == before
    assert (open, os.remove) == functions and again.names["remove"] is os.remove


def test_a_kill_in_the_repeat_loses_nothing(tmp_path):
    body = script("""
        torch.save(model.state_dict(), out / f"{epoch}.pt")
        (out / str(score())).touch()
        with open(out / "log.txt", "a") as file:
            print(score(), file=file)
        tick()
    """)
    start(body, tmp_path / "a" / "run")
    start(body, tmp_path / "b" / "run", 9)
    killer = f"import os\ndef tick(): os.kill(os.getpid(), 9)\ntick.folder = {str(tmp_path / 'b' / 'run')!r}\n"
    source = HEAD + killer + body.replace("RUN", "tick.folder, ignore=['tick']")
    (tmp_path / "train.py").write_text(source)
    root = str(Path(__file__).parents[2])
    killed = subprocess.run([sys.executable, tmp_path / "train.py"], env=os.environ | {"PYTHONPATH": root}, check=False)
    assert killed.returncode == -signal.SIGKILL

    # A copy of the folder, as one from a stranger, has no say over files outside it.
    subprocess.run(["cp", "-r", tmp_path / "b" / "run", tmp_path / "copy"], check=True)
    left = files(tmp_path / "b")
    assert ".repeat" in start(script("pass"), tmp_path / "copy", 1).said
    assert files(tmp_path / "b") == left

    start(body, tmp_path / "b" / "run")
    assert files(tmp_path / "b") == files(tmp_path / "a")
