import pytest
import safetensors.torch

import resumable

from ..support import ROOT, assert_same, seed
from .released import PROGRAMS, SAVED_AT, STEPS, advance, tensors

FOLDER = ROOT / "tests/data/v0.2/states"


def resumed(name, path):
    seed(1)
    state = PROGRAMS[name][0]()
    report = state.load(path)
    assert report.exact, str(report)
    return state


@pytest.mark.parametrize("saved_again_after", [None, 0, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_state_of_release_0_2_opens_whole_and_goes_on_bit_for_bit(name, saved_again_after, path):
    state, step = resumed(name, FOLDER / name), PROGRAMS[name][1]
    assert state.step == resumable.read(FOLDER / name)["step"] == SAVED_AT
    assert_same(tensors(state), safetensors.torch.load_file(FOLDER / f"{name}.saved"))
    if saved_again_after is not None:
        advance(state, step, SAVED_AT + saved_again_after)
        state.save(path, durable=False)
        state = resumed(name, path)
    advance(state, step, STEPS)
    assert_same(tensors(state), safetensors.torch.load_file(FOLDER / f"{name}.final"))
