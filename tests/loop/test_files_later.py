"""What the killed run did to its files after its last save."""

import operator
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from .scripts import HEAD, assert_same_result, start

pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")
BEST = """
from safetensors.torch import load_file, save_file
for epoch in loop(range(6), RUN):
    learn()
    time.sleep(0.01)  # A file's times are coarse.
    if epoch in (0, 4):
        {1}(model.state_dict(), "best.pt")
    elif epoch in {0}:
        model.load_state_dict({2}("best.pt"))
"""
WAYS = {"torch": ("torch.save", "torch.load"), "safetensors": ("save_file", "load_file")}


def resumed_with_a_later_file(script, folder, kill_at=6):
    unbroken = start(script, folder / "unbroken")
    start(script, folder / "run", kill_at=kill_at, every_steps=3)
    time.sleep(0.01)
    return start(script, folder / "run", every_steps=3), unbroken


@pytest.mark.parametrize("way", WAYS)
def test_reading_back_what_the_killed_run_wrote_after_its_save_is_named(way, tmp_path):
    resumed, _ = resumed_with_a_later_file(BEST.format([3], *WAYS[way]), tmp_path)
    assert not resumed.report.exact and "best.pt: was written after the save" in resumed.warnings[0]


@pytest.mark.parametrize("way", WAYS)
def test_also_if_the_same_step_writes_it_again(way, tmp_path):
    save, load = WAYS[way]
    script = BEST.format([3], save, load) + f"        {save}(model.state_dict(), 'best.pt')"
    assert not resumed_with_a_later_file(script, tmp_path)[0].report.exact


@pytest.mark.parametrize("way", WAYS)
def test_but_not_once_it_is_written_again(way, tmp_path):
    resumed, unbroken = resumed_with_a_later_file(BEST.format([5], *WAYS[way]), tmp_path)
    assert resumed.report.exact and not resumed.warnings
    assert_same_result(resumed, unbroken)


def test_nor_by_a_repeated_statement_which_is_taken_back(tmp_path):
    script = """
    for epoch in loop(range(3), RUN):
        if epoch: model.load_state_dict(torch.load("best.pt"))
        for i in loop(range(2)):
            learn()
            time.sleep(0.01)
        torch.save(model.state_dict(), "best.pt")
    """
    resumed, unbroken = resumed_with_a_later_file(script, tmp_path, kill_at=5)
    assert resumed.report.exact and not resumed.warnings
    assert_same_result(resumed, unbroken)


def test_a_later_file_with_another_number_in_its_name_is_named(tmp_path):
    script = """
    import glob
    for epoch in loop(range(6), RUN):
        learn()
        time.sleep(0.01)
        if epoch in (0, 4): torch.save(model.state_dict(), f"best_{epoch}.pt")
        if epoch == 3: torch.load(max(glob.glob("best_*")))
    """
    (tmp_path / "best_4.pt").touch()  # So it is not new, and not hidden.
    start(script.replace("epoch == 3", "False"), tmp_path / "run", kill_at=6, every_steps=3)
    assert "best_4.pt: was written after the save" in start(script, tmp_path / "run").warnings[0]


@pytest.mark.parametrize(("name", "is_named"), [("'cache/labels'", True), ("f'cache/{epoch // 3}'", False)])
def test_in_a_cache_only_one_that_was_written_again(name, is_named, tmp_path):
    (tmp_path / "cache").mkdir()
    script = f"""
    import os
    for epoch in loop(range(6), RUN):
        learn()
        time.sleep(0.01)
        torch.load({name}) if epoch != 4 and os.path.exists({name}) else torch.save(0, {name})
    """
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
    assert bool(start(script, tmp_path / "run").warnings) == is_named


@pytest.mark.slow
def test_so_are_weights_that_the_killed_run_was_the_first_to_write(tmp_path):
    body = """
    import os
    for epoch in (running := loop(range(6), "run", every_steps=3, background=False)):
        time.sleep(0.05)
        if epoch == 3 and running.report.found: torch.load("best.pt")
        if epoch == 4: torch.save(model.state_dict(), "best.pt")
        if epoch == 5 and not running.report.found: os._exit(0)
    """
    (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(body))
    subprocess.run([sys.executable, "train.py"], check=True)
    time.sleep(0.05)
    again = subprocess.run([sys.executable, "train.py"], check=True, capture_output=True, text=True)
    assert "best.pt: was written after the save" in again.stderr


def test_a_file_stays_later_through_further_saves(tmp_path):
    script = BEST.format([3], *WAYS["torch"]).replace("(0, 4)", "(0, 1, 4)")
    start(script, tmp_path / "run", kill_at=6, every_steps=1, keep_last=None)
    for newer in sorted((tmp_path / "run").glob("ckpt-*"))[2:]:
        newer.unlink()
    assert not start(script, tmp_path / "run", kill_at=2).warnings
    assert "best.pt: was written after the save" in start(script, tmp_path / "run").warnings[0]


@pytest.mark.parametrize(
    "rotation",
    [
        "epoch and os.remove(f'at{epoch - 1}'); open(f'at{epoch}', 'w').close()",
        "epoch and pathlib.Path(f'at{epoch - 1}').unlink(); open(f'at{epoch}', 'w').close()",
        "epoch and shutil.rmtree(f'at{epoch - 1}'); os.makedirs(f'at{epoch}')",
    ],
)
def test_what_the_killed_run_has_removed_or_made_since_its_save_is_no_error(rotation, tmp_path):
    script = f"import os, pathlib, shutil\nfor epoch in loop(range(8), RUN): learn(); time.sleep(0.01); {rotation}"
    start(script, tmp_path / "run", kill_at=7, every_steps=4)
    assert not start(script, tmp_path / "run", every_steps=4).warnings
    assert [path.name for path in tmp_path.glob("at*")] == ["at7"] and type(os.remove) is type(len)


def resumed_like_an_unbroken_run(script, folder, monkeypatch, kill_at):
    """Whether its variables and the names of its files end alike, in silence."""
    ends, functions = [], (open, os.stat, os.remove, Path.glob)
    for name, kills in {"unbroken": [None], "killed": [*kill_at, None]}.items():
        (folder / name / "pool").mkdir(parents=True)
        monkeypatch.chdir(folder / name)
        for at in kills:
            last = start(script, "run", at, every_steps=3)
            assert not last.warnings and not last.report.changes
        ends.append((last, sorted(str(it) for it in Path().rglob("*") if it.parts[0] != "run")))
    assert all(map(operator.is_, functions, (open, os.stat, os.remove, Path.glob)))
    assert_same_result(ends[1][0], ends[0][0])
    return ends[0][1] == ends[1][1]


TOP = """
import os, shutil
from glob import glob
from pathlib import Path
from safetensors.torch import load_file, save_file
for epoch in loop(range(8), RUN):
    learn()
    time.sleep(0.01)
"""
MADE_AND_SOUGHT = {
    "by torch": ("torch.save(0, 'best.pth.tar')", "os.path.isfile('best.pth.tar')"),
    "by safetensors": ("save_file({}, 'a.safetensors')", "os.path.lexists('a.safetensors')"),
    "by a move": ("torch.save(0, 'part'); os.replace('part', 'a.pt')", "Path('a.pt').is_file()"),
    "as one that must be new": ("open('a.pt', 'x').close()", "'a.pt' in os.listdir()"),
    "a listing": ("torch.save(0, 'pool/a.pt')", "[it.name for it in Path('pool').iterdir()]"),
    "a walk": ("torch.save(0, 'pool/a.pt')", "[names for _, _, names in os.walk('pool')]"),
    "a search": ("torch.save(0, 'pool/a.pt')", "glob('pool/*')"),
    "a search by pathlib": ("torch.save(0, 'pool/a.pt')", "[it.name for it in Path().glob('pool/*')]"),
}


@pytest.mark.parametrize("case", MADE_AND_SOUGHT)
def test_new_weights_are_hidden_until_the_script_saves_them_again(case, tmp_path, monkeypatch):
    script = TOP + "    if epoch == 4: {}\n    log.append({})".format(*MADE_AND_SOUGHT[case])
    assert resumed_like_an_unbroken_run(script, tmp_path, monkeypatch, kill_at=[6, 1])


@pytest.mark.parametrize(
    "rotation",
    [
        "for old in sorted(glob('pool/*'))[:-1]: os.remove(old)\n    shutil.copy(name, 'last')",
        "os.link(name, f'link{epoch}.pt')",
        "epoch and os.rename(former, former + '.old')",
        "epoch and shutil.move(former, '.')",
        "os.rename('pool', f'old{epoch}'); os.mkdir('pool'); log.append(torch.load(f'old{epoch}/{epoch}.pt'))",
        "if epoch: os.rename('last.pt', f'old{epoch}.pt'); log.append(torch.load(f'old{epoch}.pt'))\n"
        "    shutil.copy(name, 'last.pt')",
        "if os.path.exists(former): log.append(torch.load(former)); Path(former).unlink()",
        "log.append(sorted(os.listdir('pool')))\n    if epoch % 2: shutil.rmtree('pool'); os.mkdir('pool')",
    ],
)
def test_those_that_it_had_removed_or_moved_are_back(rotation, tmp_path, monkeypatch):
    names = "name, former = f'pool/{epoch}.pt', f'pool/{epoch - 1}.pt'"
    script = f"{TOP}    {names}\n    torch.save(epoch, name)\n    {rotation}"
    assert resumed_like_an_unbroken_run(script, tmp_path, monkeypatch, kill_at=[6, 3])
    assert not list(Path("run").rglob("file"))


def test_or_named_if_it_could_not_be_kept(tmp_path):
    script = TOP + "    torch.save(0, f'{epoch}.pt'); epoch and os.remove(f'{epoch - 1}.pt')"
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
    for link in (tmp_path / "run").rglob("file"):
        link.unlink()
    assert "2.pt: was removed by the killed run" in str(start(script, tmp_path / "run").report)


@pytest.mark.parametrize("name", ["a.png", "a.pt", "a.npy"])
def test_a_new_file_stays_on_the_disk_and_reading_it_is_named(name, tmp_path):
    script = TOP + f"    if epoch == 4: Path('{name}').write_bytes(b'1')"
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
    resumed = start(script + f"\n    if epoch == 3: log.append(Path('{name}').read_bytes())", tmp_path / "run")
    assert resumed.result[0] == [b"1"] and f"{name}: was written after the save" in resumed.warnings[0]


def test_a_marker_a_counter_and_a_note_of_an_error_outlast_the_kill(tmp_path):
    script = f"""{TOP}    with open("count", "a") as file: file.write(".")
    if epoch == 1: Path("stop").touch()
    if epoch == 4 and not os.path.exists("marker"):
        Path("marker").touch(), os.remove("stop")
        try: 1 / 0
        except ZeroDivisionError:
            with open("errors.txt", "a") as file: print(epoch, file=file)
        tick()
    """
    assert start(script, tmp_path / "run", kill_at=6, every_steps=3).was_killed
    assert not start(script, tmp_path / "run").warnings and not (tmp_path / "stop").exists()
    assert (tmp_path / "count").read_text() == "." * 10 and (tmp_path / "errors.txt").read_text() == "4\n"


def test_what_a_library_has_found_is_no_longer_hidden(tmp_path, monkeypatch):
    script = f"""{TOP}    import fsspec
    if epoch == 4 and not fsspec.filesystem("file").exists("pool/done.pt"):
        Path("pool/a.pt").touch(), Path("pool/done.pt").touch()
    log.append(sorted(os.listdir("pool")))
    """
    assert resumed_like_an_unbroken_run(script, tmp_path, monkeypatch, kill_at=[6])
