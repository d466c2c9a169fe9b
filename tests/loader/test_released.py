"""Loader state that release 0.2 stored, of streams and of samplers with a memory, goes on bit for bit."""

import io
import json
import tarfile
from itertools import islice, product

import pytest

from tests.support import ROOT, kinds

from . import released


@pytest.fixture(scope="module")
def files():
    with tarfile.open(ROOT / "tests/data/v0.2/loader-states.tar.xz") as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def loaded(name, content):
    state = released.build(name, seed=1)
    report = state.load(io.BytesIO(content))
    assert report.exact
    assert kinds(report) <= {"version"}
    return state


# What the release stored of a loader of nodes after an epoch is the same as on its last batch, so it did not go on.
CASES = [case for case in product(released.LOADERS, released.STOPS) if case != ("bare_nodes", "between")]


@pytest.mark.parametrize(("name", "stop"), CASES)
def test_a_released_checkpoint_goes_on_bit_for_bit_across_another_stop(name, stop, files):
    expected = json.loads(files["expected.json"])[name]
    state, again = loaded(name, files[f"{name}/{stop}"]), io.BytesIO()
    items = released.train(state)
    served = list(islice(items, 1))
    state.save(again)
    served += released.train(loaded(name, again.getvalue()))
    assert served == expected[released.items_before(stop, expected) :]
