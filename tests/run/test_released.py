"""A run folder as the first release left it."""

import shutil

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
    assert steps(run.checkpoints) == [2, 11, 12]
