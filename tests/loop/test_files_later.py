"""What becomes of the script's files between a save and the resume from it."""

import gzip
import os
import shutil
import time
import zlib
from pathlib import Path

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


@pytest.mark.parametrize("mode", ["'wb'", "'w+b'", "'wb', 0"])
def test_a_binary_one_too(mode, tmp_path):
    script = f"f = open('log', {mode}); f.write(b'top')\nfor i in loop(range(4), RUN): learn(); f.write(b'%d' % i)"
    start(script, tmp_path / "run", kill_at=3)
    resumed = start(script + "\nf.close()", tmp_path / "run")
    assert not resumed.warnings and (tmp_path / "log").read_bytes() == b"top0123"


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_of_any_size_and_wherever_the_run_is(scheme, tmp_path):
    script = "with open('log', 'w') as file:\n  for i in loop(range(4), RUN): learn(); file.write(str(i) * 3_000_000)"
    for _ in range(2):
        start(script, f"{scheme}{tmp_path}/run", kill_at=2)
    (tmp_path / "log").unlink()  # As on another machine.
    assert not start(script, f"{scheme}{tmp_path}/run").warnings
    assert (tmp_path / "log").read_text() == "".join(str(i) * 3_000_000 for i in range(4))


def test_a_save_copies_only_the_end_of_a_long_log(tmp_path):
    script = """
    import os
    with open("log", "w") as file:
        for i in loop(range(4), RUN):
            file.write("a" * 5_000_000 if i == 0 else "b")
            pieces = sorted(os.scandir(tick.folder + "/.logs"), key=str) if i else ()
            log.append([it.inode() for it in pieces if it.stat().st_size > 500_000])
    """
    _, (first, last), (first_again, last_again), _ = start(script, tmp_path / "run").result[0]
    assert first == first_again and last != last_again


def kept_file(warning):
    return Path(warning.rpartition("by the stop is in ")[2])


def test_an_archive_starts_anew_and_what_it_held_is_kept(tmp_path):
    script = """
    import gzip
    with gzip.open("log.gz", "wt") as file:
        for i in loop(range(4), RUN):
            learn()
            print(i, file=file)
    """
    start(script, tmp_path / "run", kill_at=3)
    (warning,) = start(script, tmp_path / "run").warnings
    assert zlib.decompressobj(wbits=31).decompress(kept_file(warning).read_bytes()) == b"0\n1\n"
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"2\n3\n"


def test_a_binary_file_that_the_user_has_edited_is_not_overwritten(tmp_path):
    script = "with open('log', 'r+b', 0) as f:\n  f.read()\n  for i in loop(range(4), RUN): learn(); f.write(b'%d' % i)"
    (tmp_path / "log").write_bytes(b"old")
    start(script, tmp_path / "run", kill_at=3)
    (tmp_path / "log").write_bytes(b"new")
    (warning,) = start(script, tmp_path / "run").warnings
    assert (tmp_path / "log").read_bytes() == b"new23" and kept_file(warning).read_bytes() == b"old01"


HEADED = """
import os
name, seed = "loss", 7
os.makedirs("out", exist_ok=True)
with open({0}, "w") as file: file.write("top\\n")
for i in loop(range(4), RUN):
    learn()
    with open({0}, "a") as file: file.write(f"{{i}}\\n")
"""


@pytest.mark.parametrize("path", ["'out/loss_7.log'", "os.path.join('out', f'{name}_{seed}.log')"])
def test_a_log_whose_header_each_start_writes_anew_is_filled_too(path, tmp_path):
    for kill_at in (2, 2, None, None):
        assert not start(HEADED.format(path), tmp_path / "run", kill_at).warnings
    assert (tmp_path / "out" / "loss_7.log").read_text().split() == ["top", *"0123"]


def test_but_not_that_of_another_run_beside_it(tmp_path):
    other, script = tmp_path / "loss_8.log", HEADED.format("f'{name}_{seed}.log'")
    other.write_text("top\n")
    growing = "    with open(min(set(os.listdir()) - {'loss_7.log'}), 'a') as file: file.write('x')"
    start(script + growing, tmp_path / "run", kill_at=3)
    assert other.read_text() == "top\nxx"
    other.write_text("top\n")
    start(script, tmp_path / "run")
    assert other.read_text() == "top\n"


def test_a_file_that_is_rewritten_in_place_is_not_named(tmp_path):
    script = """
    with open("status", "w") as file:
        for i in loop(range(4), RUN):
            learn()
            file.seek(0); file.write("x" * (9 - i)); file.truncate()
    """
    start(script, tmp_path / "run", kill_at=3)
    max((tmp_path / "run").glob("ckpt-*")).unlink()  # As if its write had been cut short.
    assert not start(script, tmp_path / "run").warnings and (tmp_path / "status").read_text() == "x" * 6


def test_a_log_whose_copy_is_gone_is_named(tmp_path):
    start(LOG, tmp_path / "run", kill_at=4)
    shutil.rmtree(tmp_path / "run" / ".logs")
    assert "log.csv: has been emptied by the script" in start(LOG, tmp_path / "run").warnings[0]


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
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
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
