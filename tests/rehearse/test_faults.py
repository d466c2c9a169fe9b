"""Planted faults are named first, and the same scripts without them are called exact."""

import pytest

from .scripts import EXACT, FAULTS


def cases(names):
    """Importing the trainers takes longer than all the other rehearsals."""
    is_slow = ("lightning", "trainer", "accelerate")
    return [pytest.param(name, marks=[pytest.mark.slow] * name.startswith(is_slow)) for name in names]


@pytest.mark.parametrize("name", cases(EXACT))
@pytest.mark.sampled(2)
def test_a_script_without_a_fault_is_called_exact(name, verdict_on, project):
    verdict = verdict_on(EXACT[name])
    assert (verdict.verdict, verdict.causes) == ("exact", []), str(verdict)
    assert verdict.compared >= 5
    assert [path.name for path in project.iterdir()] == ["train.py"]


@pytest.mark.parametrize("name", cases(FAULTS))
@pytest.mark.sampled(2)
def test_a_planted_fault_comes_first(name, verdict_on):
    script, cause = FAULTS[name]
    verdict = verdict_on(script)
    assert verdict.verdict == "differs", str(verdict)
    assert verdict.causes[0].name.startswith(cause), str(verdict)
