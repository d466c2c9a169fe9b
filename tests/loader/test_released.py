"""Loader state that release 0.2 stored, of streams and of samplers with a memory, goes on bit for bit."""

import io
import json
import tarfile
from itertools import islice, product

import pytest

from tests.support import ROOT, kinds

from . import released


def unpacked(name):
    with tarfile.open(ROOT / f"tests/data/v0.2/{name}.tar.xz") as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


@pytest.fixture(scope="module")
def files():
    states, shares = unpacked("loader-states"), unpacked("loader-shares")
    return states | shares | {"expected": json.loads(states["expected.json"]) | json.loads(shares["expected.json"])}


def loaded(name, content, seed=1):
    state = released.build(name, seed)
    report = state.load(io.BytesIO(content))
    assert report.exact
    assert kinds(report) <= {"version"}
    return state


# What the release stored of a loader of nodes after an epoch is the same as on its last batch, so it did not go on.
CASES = [
    case for case in product(released.LOADERS | released.SHARES, released.STOPS) if case != ("bare_nodes", "between")
]


@pytest.mark.parametrize(("name", "stop"), CASES)
def test_a_released_checkpoint_goes_on_bit_for_bit_across_another_stop(name, stop, files):
    expected = files["expected"][name]
    state, again = loaded(name, files[f"{name}/{stop}"]), io.BytesIO()
    items = released.train(state)
    served = list(islice(items, 1))
    state.save(again)
    served += released.train(loaded(name, again.getvalue()))
    assert served == expected[released.items_before(stop, expected) :]


@pytest.mark.parametrize("stop", released.STOPS)
@pytest.mark.parametrize("kind", ["shard", "distributed"])
def test_a_rank_that_was_seeded_alike_goes_on_from_the_first_ranks_released_checkpoint(kind, stop, files):
    expected = files["expected"][f"{kind}_1"]
    served = list(released.train(loaded(f"{kind}_1", files[f"{kind}_0/{stop}"], seed=0)))
    assert served == expected[released.items_before(stop, expected) :]
