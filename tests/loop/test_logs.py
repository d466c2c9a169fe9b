"""The logs that each start of a script empties."""

import bz2
import gc
import gzip
import lzma
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from .scripts import assert_survives_every_kill, start

pytestmark = pytest.mark.usefixtures("in_a_folder_of_its_own")
LOG = """
file = open("log.csv", "w")
file.write("époque\\n")
for epoch in loop(range(3), RUN):
    for i in loop(range(2)):
        loss = learn()
    file.write(f"{epoch},{loss}\\n")
file.close()
"""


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


@pytest.mark.parametrize(("module", "suffix"), [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")])
@pytest.mark.parametrize("mode", ["wt", "wb", "at", "ab"])
def test_a_compressed_one_goes_on_with_a_further_stream(module, suffix, mode, tmp_path):
    script = f"""
    import os, {module.__name__}
    is_new = {"w" in mode} or not os.path.exists("log.txt.{suffix}")
    with {module.__name__}.open("log.txt.{suffix}", "{mode}") as file:
        write = lambda text: file.write(text if {"t" in mode} else text.encode())
        if is_new: write("top")
        for i in loop(range(7), RUN):
            learn()
            write(str(i))
    """
    for kill_at in (4, 4, None, None):
        assert not start(script, tmp_path / "run", kill_at, every_steps=2).warnings
    assert module.decompress((tmp_path / f"log.txt.{suffix}").read_bytes()) == b"top0123456"


def test_an_archive_is_named_at_the_first_save_and_what_it_held_is_kept(tmp_path):
    script = """
    import zipfile
    with zipfile.ZipFile("log.zip", "w") as archive:
        for i in loop(range(4), RUN, ignore="archive"):
            learn()
            archive.writestr(f"row{i}", "")
    """
    (warning,) = start(script, tmp_path / "run", kill_at=3).warnings
    assert "log.zip is open in a writer whose state cannot be stored" in warning
    (warning,) = start(script, tmp_path / "run").warnings
    assert b"row1" in kept_file(warning).read_bytes()
    assert zipfile.ZipFile(tmp_path / "log.zip").namelist() == ["row2", "row3"]


def test_a_binary_file_that_the_user_has_edited_is_not_overwritten(tmp_path):
    script = "with open('log', 'r+b', 0) as f:\n  f.read()\n  for i in loop(range(4), RUN): learn(); f.write(b'%d' % i)"
    (tmp_path / "log").write_bytes(b"old")
    start(script, tmp_path / "run", kill_at=3)
    (tmp_path / "log").write_bytes(b"new")
    (warning,) = start(script, tmp_path / "run").warnings
    assert (tmp_path / "log").read_bytes() == b"new23" and kept_file(warning).read_bytes() == b"old01"


HEADED = """
import os
name, seed, rate = "loss", 7, 7.25
os.makedirs("out", exist_ok=True)
with open({0}, "w") as file: file.write("top\\n")
for i in loop(range(4), RUN):
    learn()
    with open({0}, "a") as file: file.write(f"{{i}}\\n")
"""


@pytest.mark.parametrize(
    "path",
    [
        "'./out/loss_7.log'",
        "os.path.join('out', f'{name}_{seed}.log')",
        "'out/%s_%.0f.log' % (name, rate)",
        "'out/{}_{:.0f}.log'.format(name, rate)",
        "f'out/{name}_{rate:.0f}.log'",
    ],
)
def test_a_log_whose_header_each_start_writes_anew_is_filled_too(path, tmp_path):
    for kill_at in (2, 2, None, None):
        assert not start(HEADED.format(path), tmp_path / "run", kill_at).warnings
    assert (tmp_path / "out" / "loss_7.log").read_text().split() == ["top", *"0123"]


@pytest.mark.parametrize(
    "top",
    [
        "with open('out.csv', 'w') as file: print(len(os.listdir()), time.time(), file=file)",
        "if os.path.exists('out.csv'): os.remove('out.csv')",
    ],
)
def test_or_whose_header_differs_or_that_each_start_removes(top, tmp_path):
    script = f"""
    import os
    {top}
    for i in loop(range(4), RUN):
        learn()
        with open("out.csv", "a") as file: print(i, file=file)
    """
    for kill_at in (2, 2, None, None):
        assert not start(script, tmp_path / "run", kill_at).warnings
    assert (tmp_path / "out.csv").read_text().splitlines()["time" in top :] == [*"0123"]


def test_a_flag_that_the_user_has_removed_stays_away(tmp_path):
    script = """
    for i in loop(range(4), RUN):
        learn()
        if i == 0:
            with open("stop.txt", "w") as file: print("now", file=file)
    """
    start(script, tmp_path / "run", kill_at=3)
    (tmp_path / "stop.txt").unlink()
    assert not start(script, tmp_path / "run").warnings and not (tmp_path / "stop.txt").exists()


def test_a_log_that_the_user_has_edited_stays_so(tmp_path):
    script = """
    with open("out.csv", "a") as file: print("start", file=file)
    for i in loop(range(6), RUN):
        learn()
        with open("out.csv", "a") as file: print("row", i, file=file)
    """
    start(script, tmp_path / "run", kill_at=6)
    (tmp_path / "out.csv").write_text("mine\n")
    start(script, tmp_path / "run")
    assert (tmp_path / "out.csv").read_text() == "mine\nstart\nrow 5\n"


def test_the_best_weights_that_each_start_overwrites_come_back(tmp_path):
    script = """
    torch.save(model.state_dict(), "best.pt")
    for i in loop(range(6), RUN):
        learn()
        if i < 3: torch.save(model.state_dict(), "best.pt")
        if i == 4: model.load_state_dict(torch.load("best.pt"))
    model.load_state_dict(torch.load("best.pt"))
    """
    assert_survives_every_kill(script, tmp_path)
    assert len(list((tmp_path / "killed" / ".logs").glob("*-*-?*-0"))) == 2


def test_but_not_that_of_another_run_beside_it(tmp_path):
    other, script = tmp_path / "loss_4.log", HEADED.format("f'{name}_{seed}.log'")
    other.write_text("top\n")
    growing = "    with open(min(set(os.listdir()) - {'loss_7.log'}), 'a') as file: file.write('x')"
    start(script + growing, tmp_path / "run", kill_at=3)
    assert other.read_text() == "top\nxx"
    other.write_text("top\n")
    start(script, tmp_path / "run")
    assert other.read_text() == "top\n"  # Although a layer has 4 features.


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


def test_a_copy_of_a_descriptor_that_the_shell_has_opened_is_left_alone(tmp_path):
    script = "for i in loop(range(4), RUN): learn()"
    for kill_at in (3, None):
        descriptor = os.open("job.out", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.write(descriptor, b"killed" if kill_at else b"")
        assert not start(script, tmp_path / "run", kill_at).warnings
        os.close(descriptor)
    assert not (tmp_path / "job.out").read_bytes()


def test_a_save_goes_on_if_a_copy_fails_and_the_resume_names_the_log(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / ".logs").touch()
    start(LOG, tmp_path / "run", kill_at=4)
    assert "log.csv: has been reset by the script" in start(LOG, tmp_path / "run").warnings[0]


def test_a_log_whose_copy_is_gone_is_named(tmp_path):
    start(LOG, tmp_path / "run", kill_at=4)
    shutil.rmtree(tmp_path / "run" / ".logs")
    assert "log.csv: has been reset by the script" in start(LOG, tmp_path / "run").warnings[0]


LAZY = """
import csv, gzip
class Table:
    file = None
    def add(self, **row):
        if self.file is None:
            self.file = {}
            csv.writer(self.file).writerow(row)
        csv.writer(self.file).writerow(row.values())
table = Table()
try:
    for i in loop(range(7), RUN):
        learn()
        if i not in (2, 3): table.add(step=i)
finally:
    table.file and table.file.close()
"""


@pytest.mark.parametrize("mode", "wa")
def test_a_log_that_is_opened_at_its_first_row_goes_on_without_a_second_header(mode, tmp_path):
    for kill_at in (3, 4, 2, None):
        assert not start(LAZY.format(f"open('log.csv', '{mode}')"), tmp_path / "run", kill_at, every_steps=2).warnings
    assert (tmp_path / "log.csv").read_text().split() == ["step", *"01456"]


def test_a_compressed_one_keeps_its_rows_too(tmp_path):
    for kill_at in (6, None):
        assert not start(LAZY.format("gzip.open('log.gz', 'wt')"), tmp_path / "run", kill_at, every_steps=2).warnings
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()).replace(b"step", b"").split() == b"0 1 4 5 6".split()


@pytest.mark.parametrize("kill_at", [2, 3, 4])
@pytest.mark.parametrize(("opening", "closes"), [("open('log', 'w', 1)", "epoch"), ("gzip.open('log.gz', 'wt')", True)])
def test_one_that_each_epoch_begins_anew_holds_that_epoch(opening, closes, kill_at, tmp_path):
    script = f"""
    import gzip
    for epoch in loop(range(2), RUN):
        file = {opening}
        for i in loop(range(2)):
            learn()
            print(epoch, i, file=file)
        if {closes}: file.close()
    """
    start(script, tmp_path / "run", kill_at)
    gc.collect()
    assert not start(script, tmp_path / "run").warnings
    (log,) = tmp_path.glob("log*")
    assert (gzip.decompress if log.suffix else bytes)(log.read_bytes()) == b"1 0\n1 1\n"
