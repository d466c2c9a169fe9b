"""A restored set iterates, pops and grows like the one that was saved."""

import random
import subprocess
import sys
from dataclasses import dataclass

import pytest

import resumable
from resumable import ResumableState
from resumable._compat.sets import make_set, members_of, with_layout
from resumable._graph.description import describe


@dataclass(frozen=True)
class Cell:
    row: int
    column: int


class Key:
    def __init__(self, number):
        self.number = number

    def __hash__(self):
        return hash(self.number)

    def __eq__(self, other):
        return self.number == other.number


class Pool:
    def __init__(self, members):
        self.members = members


MEMBERS = {"int": int, "float": lambda n: n / 7, "tuple": lambda n: (n % 9, n), "dataclass": lambda n: Cell(n % 9, n)}
MEMBERS |= {"with None": lambda n: (n, None), "own hash": Key}


def churn(members, rng, make=int):
    """Changes it at random, and returns all that shows its order."""
    shown = []
    for _ in range(rng.randrange(1, 8)):
        some = [make(rng.randrange(3000)) for _ in range(rng.choice([1, 5, 40, 700]))]
        action = rng.randrange(4)
        if action < 2:
            members.update(set(some) if action else some)
        elif action == 2:
            members.difference_update(list(members)[:: rng.choice([1, 2, 7])])
        else:
            shown += [members.pop() for _ in some if members]
        shown += members
    return shown


@pytest.mark.parametrize("member", MEMBERS)
def test_a_copy_goes_on_like_the_original(member):
    for seed in range(60 if member != "own hash" else 10):
        original = set()
        churn(original, random.Random(seed), MEMBERS[member])
        copy = make_set(set, original)
        assert members_of(copy).layout == members_of(original).layout
        shown = [churn(members, random.Random(seed + 100), MEMBERS[member]) for members in (copy, original)]
        assert shown[0] == shown[1]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("size", [20, 3000])
def test_sets_keep_their_order_wherever_they_are(tmp_path, size, background):
    def build():
        return ResumableState(plain=set(range(size)), nested={"of": set()}, pool=Pool(set(range(size))), new=Pool(None))

    def go_on(state, seed):
        sets = state.plain, state.nested["of"], state.pool.members, *state.new.members
        return [churn(members, random.Random(seed), make) for members, make in zip(sets, makers, strict=True)]

    makers = int, MEMBERS["tuple"], int, MEMBERS["float"], MEMBERS["dataclass"]
    for seed in range(4):
        saved, loaded = build(), build()
        saved.new.members = [set(), set()]
        go_on(saved, seed)
        saved.save(tmp_path / "a", background=background)
        saved.wait()
        assert loaded.load(tmp_path / "a").exact
        assert go_on(loaded, seed + 100) == go_on(saved, seed + 100)


def test_frozen_sets_keep_their_order(tmp_path):
    rng = random.Random(0)
    lists = [rng.sample(range(10_000), rng.choice([3, 6, 30, 200])) for _ in range(40)]
    frozen = [make(items) for items in lists for make in (frozenset, lambda items: frozenset(set(items)))]
    frozen += [frozenset(items) ^ frozenset(items[rng.randrange(1, 9) :]) for items in lists]  # Few, in a large table.
    saved, loaded = (ResumableState(plain=None, pool=Pool(None)) for _ in range(2))
    saved.plain = saved.pool.members = frozen
    saved.save(tmp_path / "a")
    loaded.load(tmp_path / "a")
    assert list(map(list, loaded.plain)) == list(map(list, loaded.pool.members)) == list(map(list, frozen))


def test_a_pool_that_an_inner_loop_draws_from_resumes(tmp_path):
    def train(folder, stop=None):
        pool, drawn = set(range(0, 900, 3)), []
        for _ in resumable.loop(range(4), folder, every_steps=1):
            pool -= set(list(pool)[::2])
            for _ in resumable.loop(range(3)):
                if len(drawn) == stop:
                    raise InterruptedError
                drawn.append(pool.pop())
                pool.add(drawn[-1] * 31)
        return drawn

    with pytest.raises(InterruptedError):
        train(tmp_path / "stopped", stop=7)
    assert train(tmp_path / "stopped") == train(tmp_path / "unbroken")


def test_a_layout_that_hides_a_member_is_not_used():
    layout = members_of({1, 2}).layout
    assert make_set(set, with_layout([5, 6], layout)) >= {5, 6}


@pytest.mark.parametrize("slots", [b"", b"\1" * 8, b"\1" + b"\2" * 7, b"\1" + bytes(8), b"\1\3" + bytes(6)])
def test_an_impossible_layout_is_refused(slots):
    with pytest.raises(ValueError, match="layout"):
        with_layout([1], bytes(8) + slots)


def test_a_set_that_was_emptied_and_filled_again_pops_on_from_its_place(tmp_path):
    saved, loaded = (ResumableState(short=Pool(set(range(9))), long=Pool(set(range(99)))) for _ in range(2))
    for pool in saved.short.members, saved.long.members:
        pool.update([pool.pop() for _ in range(5)])
    saved.save(tmp_path / "a")
    loaded.load(tmp_path / "a")
    assert (loaded.short.members.pop(), loaded.long.members.pop()) == (
        saved.short.members.pop(),
        saved.long.members.pop(),
    )


def test_an_emptied_set_and_one_among_many_keep_their_order(tmp_path):
    def build():
        return ResumableState(emptied=Pool(set()), many=Pool([set(range(9)) for _ in range(1000)]))

    saved, loaded = build(), build()
    saved.emptied.members.update(range(50))
    saved.emptied.members.difference_update(range(50))
    saved.many.members[3].add(saved.many.members[3].pop())
    saved.save(tmp_path / "a")
    loaded.load(tmp_path / "a")
    for state in saved, loaded:
        state.emptied.members.update([9, 2])
    assert list(loaded.emptied.members) == list(saved.emptied.members)
    assert loaded.many.members[3].pop() == saved.many.members[3].pop()


def test_an_unchanged_set_that_is_built_in_another_order_is_the_same(tmp_path):
    numbers = random.Random(0).sample(range(10**6), 3000)
    ResumableState(pool=Pool(set(numbers))).save(tmp_path / "a")
    assert ResumableState(pool=Pool({*sorted(numbers)})).load(tmp_path / "a").exact


def test_a_set_that_training_has_filled_is_read_as_a_set(tmp_path):
    state = ResumableState(pool=Pool(set()))
    state.pool.members.update("abc")
    state.save(tmp_path / "a")
    assert resumable.read(tmp_path / "a")["pool"]["members"] == set("abc")


CHANGED_MEANWHILE = """
import sys, threading
from resumable._compat.sets import fill_set, layout_of, members_of, with_layout

def change():
    while True:
        for start in range(0, 90_000, 9_000):
            shared.update(range(start, start + 9_000))
        shared.clear()

shared = set()
sys.setswitchinterval(1e-6)
threading.Thread(target=change, daemon=True).start()
for _ in range(300):
    try:
        members = members_of(shared)
    except RuntimeError:  # It has changed while it was listed.
        continue
    fill_set(shared, with_layout(members, layout_of(members)))
"""


@pytest.mark.slow
def test_a_set_that_another_thread_changes_crashes_nothing():
    subprocess.run([sys.executable, "-c", CHANGED_MEANWHILE], check=True)


def test_a_rehearsal_tells_a_set_from_a_copy_that_has_lost_its_order():
    pool = set(range(9))
    pool.add(pool.pop())
    assert describe({"a": pool}) == describe({"a": make_set(set, pool)}) != describe({"a": set(range(9))})


class Junction:
    pass


def test_sets_that_refer_to_each_other_have_a_description():
    junctions = [Junction(), Junction()]
    for junction in junctions:
        junction.neighbours = set(junctions)
    assert describe({"map": junctions})["map/0.neighbours"].text == "a set of 2 items"
