"""Data that training leaves alone is compared at a load, though nothing of it is stored."""

import random

import pandas as pd
import pytest

from resumable import ResumableState, ResumeWarning


class Rows:
    def __init__(self, rows):
        self.rows = rows


def shuffled(seed, count=100):
    return random.Random(seed).sample([f"images/{number}.png" for number in range(count)], count)


def hub_table(seed):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"number": range(100)}).train_test_split(0.2, seed=seed)["train"]


TABLES = {
    "numbers": lambda seed: pd.DataFrame({"number": range(9)}).sample(frac=1, random_state=seed),
    "texts": lambda seed: pd.DataFrame({"file": shuffled(seed)}),
    "datasets": hub_table,
}


def reloaded(saved, live, folder):
    ResumableState(data=Rows(saved)).save(folder / "state")
    assert b".png" not in (folder / "state").read_bytes()
    return ResumableState(data=Rows(live)).load(folder / "state")


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_with_other_rows_is_not_exact(kind, tmp_path):
    assert str(reloaded(TABLES[kind](0), TABLES[kind](0), tmp_path)) == "Resumed exactly."
    with pytest.warns(ResumeWarning, match="data/rows"):
        assert not reloaded(TABLES[kind](0), TABLES[kind](1), tmp_path).exact


def test_a_table_may_have_its_columns_in_another_order_and_its_files_in_another_folder(tmp_path):
    saved = pd.DataFrame({"file": shuffled(0), "a": 1, "b": range(100)})
    live = saved[["b", "a"]].assign(file="/scratch/" + saved.file)
    assert str(reloaded(saved, live, tmp_path)) == "Resumed exactly."


@pytest.mark.parametrize("live", [shuffled(1, 5), shuffled(0, 6)])
def test_a_short_list_of_another_order_or_length_is_named(live, tmp_path):
    assert str(reloaded(shuffled(0, 5), live, tmp_path)).startswith("Resumed, but the code has changed data/rows.")


@pytest.mark.parametrize(
    ("saved", "live"),
    [(shuffled(0), [f"/scratch/{it}" for it in shuffled(0)]), (["--lr", "1", "a"], ["--resume", "--lr", "1", "a"])],
    ids=["files that have moved", "a command line"],
)
def test_a_list_that_serves_as_before_is_not(saved, live, tmp_path):
    assert str(reloaded(saved, live, tmp_path)) == "Resumed exactly."
