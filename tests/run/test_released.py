"""Run folders as the releases left them."""

import shutil
from contextlib import nullcontext

import pytest

import resumable
from tests.support import ROOT, assert_same, contents

from . import released


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/data/v1/run-with-best", tmp_path / "released")


def steps(paths):
    return [resumable.read(path)["step"] for path in paths]


def test_it_goes_on_bit_for_bit_and_keeps_its_best(folder, tmp_path):
    assert steps(resumable.Run(folder, released.build()).checkpoints) == [2, 6, 7]
    run = released.train(folder, 12, keep_best="val")
    unbroken = released.train(tmp_path / "unbroken", 12, keep_best="val")
    assert_same(contents(run.state), contents(unbroken.state))
    assert run.state.metrics == unbroken.state.metrics
    assert steps([run.best]) == [2]
    assert steps(run.checkpoints) == [2, 6, 7, 11, 12]  # Those that recorded no rules stay.


@pytest.mark.parametrize("options", [{}, {"keep_every": 4}, {"keep_best": "val", "mode": "max"}])
def test_its_best_is_kept_whatever_a_later_run_passes(folder, options):
    released.train(folder, 9, **options)
    assert 2 in steps(released.train(folder, 12).checkpoints)


def test_its_histories_have_no_steps_and_new_records_do(folder):
    assert resumable.history(released.train(folder, 8).state)["val"][-2:] == [(None, 0.7), (8, 0.6)]


@pytest.mark.parametrize(
    ("name", "listed", "kept", "best"),
    [
        ("ruled", [2, 4, 5, 6, 7, 8], [2, 4, 6, 9, 11, 12], 2),
        ("damaged", [1, 4, 5], [1, 11, 12], 1),
        ("diverged", [2, 3, 4, 5], [2, 11, 12], 2),
        ("inherited", [6, 7, 9, 10], [6, 7, 11, 12], None),
    ],
)
def test_a_folder_with_rules_opens_whole_and_goes_on_bit_for_bit_by_them(tmp_path, name, listed, kept, best):
    folder = shutil.copytree(ROOT / "tests/data/v0.2/folders" / name, tmp_path / name)
    assert steps(resumable.checkpoints(folder)) == listed
    with pytest.warns(resumable.ResumeWarning, match="not finite") if name == "diverged" else nullcontext():
        run = released.train(folder, 12)
    unbroken = released.train(tmp_path / "unbroken", 12)
    assert_same(contents(run.state), contents(unbroken.state))
    assert run.state.metrics == unbroken.state.metrics
    assert steps(run.checkpoints) == kept
    assert (run.best and steps([run.best])[0]) == best
