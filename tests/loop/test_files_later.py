"""What becomes of the script's files between a save and the resume from it."""

import shutil
import time

import pytest

from .scripts import assert_same_result, start

LOG = """
file = open("log.csv", "w")
file.write("époque\\n")
for epoch in loop(range(3), RUN):
    for i in loop(range(2)):
        loss = learn()
    file.write(f"{epoch},{loss}\\n")
file.close()
"""
BEST = """
for epoch in loop(range(6), RUN):
    learn()
    time.sleep(0.01)  # A file's times are coarse.
    if epoch in (0, 4):
        torch.save(model.state_dict(), "best.pt")
    elif epoch in {}:
        model.load_state_dict(torch.load("best.pt"))
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kill_at", [4, 5, None])
def test_a_log_that_each_start_empties_is_filled_again(kill_at, tmp_path):
    start(LOG, tmp_path / "unbroken")
    whole = (tmp_path / "log.csv").read_bytes()
    for _ in range(2):
        start(LOG, tmp_path / "run", kill_at)
    assert not start(LOG, tmp_path / "run").warnings and (tmp_path / "log.csv").read_bytes() == whole


HOLDERS = {
    "a logging handler": (
        "logger = logging.Logger('own'); logger.addHandler(logging.FileHandler('log.csv', 'w'))",
        "logger.error",
    ),
    "a writer": ("rows = csv.writer(open('log.csv', 'w+', 1))", "rows.writerow"),
    "a wrapper": (
        "files = {'log': io.TextIOWrapper(open('log.csv', 'wb', 0), write_through=True)}",
        "files['log'].write",
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_whoever_holds_it(holder, tmp_path):
    script = "import csv, io, logging\n{}\nfor i in loop(range(4), RUN): learn(); {}(str(i))".format(*HOLDERS[holder])
    start(script, tmp_path / "run", kill_at=3)
    assert not start(script, tmp_path / "run").warnings
    assert "".join((tmp_path / "log.csv").read_text().split()) == "0123"


def test_a_file_that_is_opened_to_be_edited_keeps_what_the_user_has_put_in(tmp_path):
    script = "notes = open('notes.txt', 'r+')\nfor i in loop(range(4), RUN): learn()\nnotes.close()"
    (tmp_path / "notes.txt").write_text("old")
    start(script, tmp_path / "run", kill_at=3)
    (tmp_path / "notes.txt").write_text("new")
    assert not start(script, tmp_path / "run").warnings and (tmp_path / "notes.txt").read_text() == "new"


def test_or_else_named(tmp_path):
    start(LOG, tmp_path / "run", kill_at=4)
    shutil.rmtree(tmp_path / "run" / ".logs")
    assert "log.csv: has been emptied by the script" in start(LOG, tmp_path / "run").warnings[0]


def resumed_with_a_later_file(reads_in, folder):
    unbroken = start(BEST.format(reads_in), folder / "unbroken")
    start(BEST.format(reads_in), folder / "run", kill_at=6, every_steps=3)
    time.sleep(0.01)
    return start(BEST.format(reads_in), folder / "run", every_steps=3), unbroken


def test_reading_back_what_the_killed_run_wrote_after_its_save_is_named(tmp_path):
    resumed, _ = resumed_with_a_later_file([3], tmp_path)
    assert not resumed.report.exact and "best.pt: was written after the save" in resumed.warnings[0]


def test_but_not_once_it_is_written_again(tmp_path):
    resumed, unbroken = resumed_with_a_later_file([5], tmp_path)
    assert resumed.report.exact and not resumed.warnings
    assert_same_result(resumed, unbroken)
    assert type(open) is type(len)
