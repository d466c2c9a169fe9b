"""The rows that the killed run had appended after its last save."""

import gzip
import shutil
import subprocess
import sys

import pytest

from .scripts import HEAD, assert_same_result, start

pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")
SCRIPT = """
import csv, logging, os
from pathlib import Path
{top}
for epoch in loop(range(4), RUN):
    for i in loop(range(2)):
        learn()
        row = f"{{epoch}}{{i}}"
        {write}
{end}
"""
ROWS = [f"{epoch}{i}" for epoch in range(4) for i in range(2)]
REOPENED = "with open('log.csv', 'a') as file: print(row, file=file)"
WAYS = {
    "opened for each row": ("", REOPENED, ""),
    "by pathlib": ("", "with Path('log.csv').open('a') as file: csv.writer(file).writerow([row])", ""),
    "left to the collector": ("", "print(row, file=open('log.csv', 'a'))", ""),
    "by pandas": ("import pandas", "pandas.Series([row]).to_csv('log.csv', mode='a', header=False, index=False)", ""),
    "held": ("file = open('log.csv', 'a')", "print(row, file=file)", "file.close()"),
    "held and flushed": ("rows = csv.writer(open('log.csv', 'a', 1))", "rows.writerow([row])", ""),
    "held without a buffer": ("file = open('log.csv', 'ab', 0)", "file.write(row.encode() + b' ')", "file.close()"),
}


def script_of(top="", write=REOPENED, end=""):
    return SCRIPT.format(top=top, write=write, end=end)


def rows_in(folder):
    return (folder / "log.csv").read_text().split()


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize("way", WAYS)
def test_each_row_is_there_once(way, scheme, tmp_path):
    for kill_at in (3, 6, 3, 5, None, None):  # The first comes before any save.
        again = start(script_of(*WAYS[way]), f"{scheme}{tmp_path}/run", kill_at, every_steps=3)
        assert not again.warnings and not again.report.changes
    assert rows_in(tmp_path) == ROWS


@pytest.mark.slow
@pytest.mark.parametrize("way", ["opened for each row", "held and flushed"])
def test_after_a_real_kill_too(way, tmp_path):
    top, write, _ = WAYS[way]
    kill = "\n        if row == sys.argv[1]: os.kill(os.getpid(), 9)"
    body = script_of(f"import sys; tick = int\n{top}", write + kill).replace("RUN", "'run', every_steps=3")
    (tmp_path / "train.py").write_text(HEAD + body)
    assert [subprocess.run([sys.executable, "train.py", at]).returncode for at in ("20", "31", "")] == [-9, -9, 0]
    assert rows_in(tmp_path) == ROWS


def test_what_is_taken_out_is_kept(tmp_path):
    start(script_of(), tmp_path / "run", kill_at=6, every_steps=3)
    start(script_of(), tmp_path / "run", kill_at=1)
    (kept,) = (tmp_path / "run" / ".repeat-kept").iterdir()
    assert rows_in(tmp_path) == ROWS[:3] and rows_in(kept) == ROWS[3:5]


def test_a_script_may_steer_by_its_log(tmp_path, monkeypatch):
    script = """
    import os
    for i in loop(range(8), RUN):
        learn(weight=1 / len(open("log.csv").readlines()) if os.path.exists("log.csv") else 1)
        if i > 3:
            is_new = not os.path.exists("log.csv")
            with open("log.csv", "a") as file: file.write("top\\n" * is_new + f"{i}\\n")
    """
    for kill_at in (6, 5, None):
        resumed = start(script, tmp_path / "run", kill_at, every_steps=3)
        assert not resumed.warnings
    assert rows_in(tmp_path) == ["top", *"4567"]
    (tmp_path / "log.csv").unlink()
    assert_same_result(resumed, start(script, tmp_path / "unbroken"))


def test_what_was_there_before_and_what_has_been_added_since_stay(tmp_path):
    (tmp_path / "log.csv").write_text("old\n")
    script = script_of("with open('log.csv', 'a') as file: print('start', file=file)")
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
    with open(tmp_path / "log.csv", "a") as file:
        print("other", file=file)
    assert not start(script, tmp_path / "run").warnings
    assert rows_in(tmp_path) == ["old", "start", *ROWS[:3], "other", "start", *ROWS[3:]]


ANOTHER_RUN = "\n        os.system('echo x >> log.csv')"


def test_a_log_that_others_write_meanwhile_stays_whole_and_is_named(tmp_path):
    script = script_of(write=REOPENED + ANOTHER_RUN)
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
    resumed = start(script, tmp_path / "run")
    assert rows_in(tmp_path)[::2] == ROWS[:5] + ROWS[3:] and rows_in(tmp_path).count("x") == 10
    assert resumed.report.exact and not resumed.warnings and "holds other lines between" in str(resumed.report)


def test_also_if_their_lines_end_like_its_rows(tmp_path):
    script = script_of(write=REOPENED + "\n        os.system(f'echo x{row} >> log.csv')")
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
    before = rows_in(tmp_path)
    start(script, tmp_path / "run", kill_at=1)
    assert rows_in(tmp_path) == before


def test_and_reading_it_spoils_the_resume(tmp_path):
    script = script_of(write=REOPENED + ANOTHER_RUN + "; Path('log.csv').read_text()")
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
    resumed = start(script, tmp_path / "run")
    assert not resumed.report.exact and "log.csv" in resumed.warnings[0] and len(resumed.warnings) == 1


def test_the_lines_of_logging_stay(tmp_path):
    top = "logger = logging.Logger(''); logger.addHandler(logging.FileHandler('log.csv'))"
    script = script_of(top, "logger.error(row)").replace("loop(range(2))", "range(2)")
    start(script, tmp_path / "run", kill_at=4)
    assert not start(script, tmp_path / "run").said.count("log.csv")
    assert rows_in(tmp_path) == ROWS[:3] + ROWS[2:]


def test_a_new_run_leaves_the_rows_of_one_whose_checkpoints_were_deleted(tmp_path):
    start(script_of(), tmp_path / "run")
    for checkpoint in (tmp_path / "run").glob("ckpt-*"):
        checkpoint.unlink()
    start(script_of(), tmp_path / "run")
    assert rows_in(tmp_path) == ROWS * 2


def test_a_copy_of_the_whole_project_goes_on_with_its_own_log(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    monkeypatch.chdir(tmp_path / "first")
    start(script_of(), "run", kill_at=6, every_steps=3)
    monkeypatch.chdir(shutil.copytree(tmp_path / "first", tmp_path / "second"))
    assert not start(script_of(), "run").report.changes
    assert rows_in(tmp_path / "second") == ROWS and rows_in(tmp_path / "first") == ROWS[:5]


def test_a_copy_of_a_runs_folder_cuts_no_log_far_from_it(tmp_path, tmp_path_factory):
    far = tmp_path_factory.mktemp("far")
    script = script_of().replace("log.csv", str(far / "log.csv"))
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert "log.csv" in str(start(script, tmp_path / "copy", kill_at=1).report) and rows_in(far) == ROWS[:5]
    assert not start(script, tmp_path / "run").report.changes and rows_in(far) == ROWS


def test_runs_that_share_a_log_in_turn_each_take_out_their_own_rows(tmp_path):
    scripts = {name: script_of(write=f"row = '{name}' + row\n        {REOPENED}") for name in "ab"}
    for kill_at in (6, None):
        for name, script in scripts.items():
            assert not start(script, tmp_path / name, kill_at, every_steps=3).report.changes
    assert sorted(rows_in(tmp_path)) == [name + row for name in "ab" for row in ROWS]


def test_a_compressed_table_of_pandas_too(tmp_path):
    script = script_of(*WAYS["by pandas"]).replace("log.csv", "log.csv.gz")
    for kill_at in (6, None):
        start(script, tmp_path / "run", kill_at, every_steps=3)
    assert gzip.decompress((tmp_path / "log.csv.gz").read_bytes()).decode().split() == ROWS


def test_open_can_be_pickled_meanwhile(tmp_path):
    script = """
    import pickle
    before = open
    for i in loop(range(1), RUN):
        with pickle.loads(pickle.dumps(before))("a", "w"), pickle.loads(pickle.dumps(open))("b", "w"): learn()
    """
    assert not start(script, tmp_path / "run").warnings and (tmp_path / "b").exists()


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"path": 3}', b"\xff"])
def test_a_damaged_record_cuts_none_either(damage, tmp_path):
    start(script_of(), tmp_path / "run", kill_at=6, every_steps=3)
    for record in (tmp_path / "run" / ".written").iterdir():
        record.write_bytes(damage)
    assert start(script_of(), tmp_path / "run", kill_at=1).report.exact and rows_in(tmp_path) == ROWS[:5]
