"""What a type checker tells a user about the options of a run."""

import re

import pytest

from tests.support import ROOT

PROGRAM = """\
from resumable import ResumableState, Run
run = Run("runs/a", ResumableState(), keep_best="loss", mode="max")
run.resume(init="base", skip=["head.*"], strict=False, storage_options={"anon": True})
run.resume(missing=True)
run.resume(prefer="mine")
Run("runs/a", ResumableState(), mode="highest")
"""


def test_mypy_refuses_wrong_options_and_only_those(monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.chdir(ROOT)
    # Reading torch's annotations would take most of a minute, and none of these options needs them.
    quick = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    output, _, _ = mypy.run([*quick, "--cache-dir=/dev/null", "-c", PROGRAM])
    assert re.findall(r"<string>:(\d+): error", output) == ["4", "5", "6"], output
    assert 'Unexpected keyword argument "missing"' in output
