import random

import numpy as np
import pytest
import torch

import resumable
from resumable import MismatchError, ResumableState

from ..support import assert_same


@pytest.fixture
def replay():
    class Replay:
        def __init__(self, *items):
            self.items = list(items)

    return Replay


def teach(cls, set_state=lambda obj, data: setattr(obj, "items", data)):
    resumable.register(cls, get_state=lambda obj: obj.items, set_state=set_state)


def test_a_class_may_be_registered_after_the_state_was_built(replay, path):
    state = ResumableState(replay=replay(1))
    teach(replay)
    state.save(path)
    assert resumable.read(path)["replay"] == [1]


def test_objects_come_back_in_place_also_as_subclasses_and_in_containers(replay, path):
    teach(replay)
    child = type("Child", (replay,), {})
    ResumableState(one=replay(torch.ones(2)), many={"a": [child(3)]}).save(path)
    one, item = replay(), child()
    state = ResumableState(one=one, many={"a": [item]})
    assert state.load(path).exact
    assert state.one is one and state.many["a"][0] is item
    assert_same([one.items, item.items], [[torch.ones(2)], [3]])


def test_a_set_state_that_raises_changes_nothing(replay, path):
    def set_state(obj, data):
        obj.items.clear()
        raise ValueError("no room")

    teach(replay, set_state)
    ResumableState(replay=replay(1), count=1).save(path)
    state = ResumableState(replay=replay(2), count=2)
    with pytest.raises(MismatchError, match="ValueError: no room"):
        state.load(path)
    assert (state.replay.items, state.count) == ([2], 2)


@pytest.mark.parametrize("cls", [object, dict, "Replay"])
def test_only_a_class_of_its_own_is_taken(cls):
    with pytest.raises(TypeError, match="takes a class"):
        teach(cls)


def test_generators_in_a_registered_object_go_on_in_place(replay, path):
    def build():
        buffer = replay()
        buffer.numpy, buffer.torch, buffer.python = np.random.default_rng(0), torch.Generator(), random.Random(0)
        return ResumableState(buffer=buffer)

    def draw(buffer):
        child = buffer.numpy.spawn(1)[0]
        return buffer.numpy.random(), child.random(), torch.rand(1, generator=buffer.torch), buffer.python.random()

    resumable.register(replay, get_state=vars, set_state=lambda obj, data: vars(obj).update(data))
    before, after, without = build(), build(), ResumableState(buffer=replay())
    draw(before.buffer)
    before.save(path)
    generator = after.buffer.numpy
    assert after.load(path).exact
    assert after.buffer.numpy is generator
    assert_same(draw(after.buffer), draw(before.buffer))
    assert after.check() == []
    with pytest.raises(MismatchError, match="saved as a random generator"):
        without.load(path)
