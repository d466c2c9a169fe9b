"""The order, the draws and the stored state of the first release."""

import json
from itertools import islice

import pytest

from tests.support import ROOT, kinds

from . import frozen

FOLDER = ROOT / "tests/data/v1/loaders"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", frozen.LOADERS)
def test_a_new_run_has_the_released_order_and_draws(name):
    assert list(frozen.train(frozen.build(name, seed=0))) == EXPECTED[name]


@pytest.mark.parametrize("name", frozen.LOADERS)
def test_a_released_checkpoint_goes_on_bit_for_bit(name):
    state = frozen.build(name, seed=1)
    assert kinds(state.load(FOLDER / name)) <= {"version"}
    assert list(frozen.train(state)) == EXPECTED[name][frozen.STOP :]


@pytest.mark.parametrize("name", ["shuffled", "workers", "distributed", "batch_sampler"])
def test_the_stored_position_is_the_released_one(name):
    released = frozen.build(name, seed=1)
    released.load(FOLDER / name)
    state = frozen.build(name, seed=0)
    items = frozen.train(state)
    list(islice(items, frozen.STOP))
    ours, theirs = (each.loader.state_dict()["position"] | {"sampler": None} for each in (state, released))
    assert ours == theirs
