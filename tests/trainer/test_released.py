"""The checkpoints of release 0.2 open whole, and their runs go on bit for bit."""

import json

import pytest

import resumable

from ..support import ROOT
from .jobs import forked
from .released import FOLDERS, train

FOLDER = ROOT / "tests/data/v0.2/trainer"


@pytest.mark.parametrize("name", FOLDERS)
def test_the_run_ends_as_it_did_unbroken(name, tmp_path):
    ((report, result),) = forked(lambda: train(name, tmp_path, resume=FOLDER / name))
    assert report.exact, str(report)
    expected = json.loads((FOLDER / "expected.json").read_text())[name]
    assert result["weights"] == expected["weights"]
    assert result["losses"] == pytest.approx(expected["losses"])  # Releases of transformers sum in different dtypes.


@pytest.mark.parametrize("name", FOLDERS)
def test_the_folder_opens_whole(name):
    checkpoint = resumable.read(FOLDER / name)
    assert checkpoint["model"].keys() == {"first", "second"} and len(checkpoint["optimizer"]["state"]) == 2
