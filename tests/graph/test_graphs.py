"""Seeded properties of the walk, and a fuzz target for the reader of what it stores."""

import json
import random
import warnings

import pytest

from resumable import CheckpointError, MismatchError, ResumableState, ResumeWarning

from .graphs import Plain, build, change, picture


def trained(seed):
    state = ResumableState(graph=build(seed), width=Width(1))
    change(state.graph, seed + 1)
    return state


class Width:
    """It refuses a state of another width, which fails a load after the slots have been written."""

    def __init__(self, width):
        self.width = width

    def state_dict(self):
        return {"width": self.width}

    def load_state_dict(self, data):
        if data["width"] != self.width:
            raise ValueError("another width")


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 5000), marks=pytest.mark.slow)])
def test_a_restored_graph_goes_on_like_the_original_with_the_same_sharing(seeds):
    for seed in seeds:
        original = trained(seed)
        saved, expected = original.state_dict(), picture(original.graph)
        resumed = ResumableState(graph=build(seed), width=Width(1))
        assert str(resumed.load_state_dict(saved)) == "Resumed exactly.", seed
        assert picture(resumed.graph) == expected, seed
        for state in original, resumed:
            change(state.graph, seed + 2)
        again = ResumableState(graph=build(seed), width=Width(1))
        again.load_state_dict(resumed.state_dict())
        assert picture(again.graph) == picture(resumed.graph) == picture(original.graph), seed
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ResumeWarning)
            rolled_back = original.load_state_dict(saved)
        assert picture(original.graph) == expected or not rolled_back.exact, seed


def test_a_state_goes_back_over_new_objects_that_hold_each_other():
    state = ResumableState(search=Plain())
    state.search.root = root = Plain()
    root.child = Plain()
    root.child.parent, root.visits = root, 1
    saved = state.state_dict()
    root.visits = 2
    assert state.load_state_dict(saved).exact
    assert state.search.root.visits == 1 and state.search.root.child.parent is state.search.root


@pytest.mark.filterwarnings("ignore::resumable.ResumeWarning")
def test_a_load_that_fails_or_is_a_dry_run_changes_nothing():
    for seed in range(30):
        saved, live = trained(seed).state_dict(), trained(seed)
        change(live.graph, seed + 2)
        before = picture(live.graph)
        live.load_state_dict(saved, dry_run=True)
        live.width = Width(2)
        with pytest.raises(MismatchError):
            live.load_state_dict(saved)
        assert picture(live.graph) == before, seed


def places(node):
    for index, item in enumerate(node):
        yield node, index
        if isinstance(item, list):
            yield from places(item)


@pytest.mark.filterwarnings("ignore::resumable.ResumeWarning")
@pytest.mark.parametrize("seeds", [[*range(150), 14_231], pytest.param(range(150, 30_000), marks=pytest.mark.slow)])
def test_changes_of_any_form_are_loaded_or_refused_with_nothing_changed(seeds):
    junk = [None, -1, 0, 1, 7, 10**6, 0.5, "", "graph", "os.system", "subprocess.Popen", ["list"], ["dict"], True]
    originals = {}
    for seed in seeds:
        draw, graph = random.Random(seed), seed // 20
        saved = originals.get(graph) or originals.setdefault(graph, trained(graph).state_dict())
        manifest = json.loads(saved["manifest"])
        (stored,) = [entry["changes"] for entry in manifest["entries"].values() if entry["kind"] == "changes"]
        everywhere = list(places(stored))
        node, index = draw.choice(everywhere)
        other, at = draw.choice(everywhere)
        node[index] = draw.choice([draw.choice(junk), json.loads(json.dumps(other[at]))])
        live = ResumableState(graph=build(graph), width=Width(1))
        before = picture(live.graph)
        try:
            live.load_state_dict(saved | {"manifest": json.dumps(manifest)})
        except CheckpointError:
            assert picture(live.graph) == before, seed
