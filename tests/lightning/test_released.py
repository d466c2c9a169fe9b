"""The checkpoints of release 0.2 open whole, and their runs go on bit for bit."""

import json

import pytest

import resumable

from ..support import ROOT
from .released import FILES, train

FOLDER = ROOT / "tests/data/v0.2/lightning"


@pytest.mark.parametrize("name", FILES)
def test_the_run_ends_as_it_did_unbroken(name):
    report, result = train(FOLDER / name, resume=True)
    assert report.exact, str(report)
    assert result == json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", FILES)
def test_the_file_opens_whole(name):
    checkpoint = resumable.read(FOLDER / name)
    assert checkpoint["state_dict"].keys() == {"first.weight", "second.weight"}
    assert len(checkpoint["optimizer_states"][0]["state"]) == 2 and checkpoint["resumable"]["lightning"] == 1
