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


@pytest.mark.slow
def test_so_are_weights_that_the_killed_run_was_the_first_to_write(tmp_path):
    body = """
    import os
    for epoch in (running := loop(range(6), "run", every_steps=3, background=False)):
        time.sleep(0.05)
        if epoch == 3 and os.path.exists("best.pt"): torch.load("best.pt")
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


FIRST_OF_ITS_NAME = {
    "a table": ("np.save('bank.npy', np.ones(2))", "os.path.exists('bank.npy') and np.load('bank.npy')"),
    "weights": ("torch.save(0, 'best.tar')", "os.path.exists('best.tar') and torch.load('best.tar')"),
    "safetensors": ("save_file({}, 'best.st')", "os.path.exists('best.st') and load_file('best.st')"),
    "a picture": ("Path('a.png').write_bytes(b'1')", "Path('a.png').exists() and Path('a.png').read_bytes()"),
    "a moved file": ("Path('.part').touch(); os.replace('.part', 'done')", "os.path.isfile('done')"),
    "a flag": ("Path('flag').touch()", "Path('flag').exists()"),
    "a listing": ("torch.save(0, 'pool/a')", "os.listdir('pool')"),
    "a listing by pathlib": ("torch.save(0, 'pool/a')", "list(Path('pool').iterdir())"),
    "a search": ("torch.save(0, 'pool/a')", "glob('pool/*')"),
    "a search by pathlib": ("torch.save(0, 'pool/a')", "list(Path().glob('pool/*'))"),
}
LOOKING = """
import os
from glob import glob
from pathlib import Path
from safetensors.torch import load_file, save_file
os.makedirs("pool", exist_ok=True)
for epoch in loop(range(6), RUN):
    learn()
    time.sleep(0.01)
    if epoch == 4: {}
    if epoch == {at}: {}
"""


@pytest.mark.parametrize("at", [3, 4, 5])
@pytest.mark.parametrize("case", FIRST_OF_ITS_NAME)
def test_a_new_file_is_named_if_the_script_finds_it_before_it_has_made_it(case, at, tmp_path):
    script, functions = LOOKING.format(*FIRST_OF_ITS_NAME[case], at=at), (open, os.stat, Path.glob)
    assert not start(script, tmp_path / "run", kill_at=6, every_steps=3).warnings
    resumed = start(script, tmp_path / "run", every_steps=3)
    assert resumed.report.exact == (at > 3) and len(resumed.warnings) == (at == 3)
    assert all(map(operator.is_, functions, (open, os.stat, Path.glob)))


@pytest.mark.parametrize(
    "look",
    [
        "glob('pool/*.png'), list(Path('pool').glob('*.png'))",
        "os.path.isdir('pool'), os.path.exists('pool/b')",
        "os.path.exists('pool/a') and os.remove('pool/a')",
        "[os.remove(old) for old in sorted(glob('pool/*'))[:-2]]",
    ],
)
def test_but_not_if_it_looks_for_another_or_only_tidies_up(look, tmp_path):
    script = LOOKING.format("torch.save(0, 'pool/a')", look, at=3)
    start(script, tmp_path / "run", kill_at=6, every_steps=3)
    assert not start(script, tmp_path / "run", every_steps=3).warnings
