"""What training has changed is saved, and the rest is the code's. The oracle is an unbroken run."""

import collections
import copy
import ctypes
import enum
import functools
import itertools
import logging
import os
import queue
import random
import subprocess
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from tqdm import tqdm

import resumable
from resumable import MismatchError, ResumableState, ResumeWarning

from ..support import Net, assert_same, contents, seed, train, unbroken_and_resumed


class Bag:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("count", "later")

    def __init__(self):
        self.count = 0


class Phase(enum.Enum):
    WARM, MAIN = 1, 2


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def bump(holder, name, change):
    setattr(holder, name, change(getattr(holder, name, None)))
    return getattr(holder, name)


def remembered(h):
    h.memory.append((np.random.rand(2), random.random(), len(h.memory) % 2 == 0))
    return random.choice(h.memory)[0].sum()


def averaged(h):
    key = id(h.model.fc1.weight)
    h.shadow[key] = h.shadow.get(key, 0) * 0.5 + h.model.fc1.weight.detach()
    return h.shadow[key].sum()


def through_a_view(h):
    if not hasattr(h, "whole"):
        h.whole, h.array = torch.zeros(4), np.zeros(4)
        h.part, h.row = h.whole[1:3], h.array[::2]
    h.part += 1
    h.row += 2
    return h.whole.sum() + h.array.sum()


# Each gives the attributes to start from, and what a step computes with them.
HIDING_PLACES = {
    "number": (lambda: {"n": 0}, lambda h: bump(h, "n", lambda n: n + 1)),
    "new attribute": (dict, lambda h: bump(h, "n", lambda n: (n or 0) + 1)),
    "string": (lambda: {"s": ""}, lambda h: len(bump(h, "s", lambda s: s + "ab"))),
    "enum": (lambda: {"p": Phase.WARM}, lambda h: h.p.value + 0 * bump(h, "p", lambda _: Phase.MAIN).value),
    "tensor in place": (lambda: {"t": torch.zeros(2)}, lambda h: h.t.add_(torch.rand(2)).sum()),
    "tensor that grows": (dict, lambda h: bump(h, "t", lambda t: torch.rand(1 + len(() if t is None else t))).sum()),
    "array": (lambda: {"a": np.zeros(2)}, lambda h: np.add(h.a, 1, out=h.a).sum()),
    "slots": (lambda: {"s": Slotted()}, lambda h: bump(h.s, "count", lambda n: n + 1)),
    "closure": (lambda: {"f": counter()}, lambda h: h.f()),
    "partial": (lambda: {"f": functools.partial(random.Random.random, random.Random(1))}, lambda h: h.f()),
    "torch generator": (lambda: {"g": [torch.Generator().manual_seed(1)]}, lambda h: torch.rand((), generator=h.g[0])),
    "spawning": (lambda: {"g": Bag(g=np.random.default_rng(1))}, lambda h: h.g.g.spawn(1)[0].random()),
    "new generator": (dict, lambda h: bump(h, "g", lambda g: g or np.random.default_rng(3)).random()),
    "new object": (dict, lambda h: bump(bump(h, "o", lambda o: o or Slotted()), "count", lambda n: n + 1)),
    "replay buffer": (lambda: {"memory": collections.deque(maxlen=3)}, remembered),
    "table by id": (lambda: {"shadow": {}}, averaged),
    "views": (dict, through_a_view),
    "class attribute": (lambda: {"o": type("Own", (), {"n": 0})()}, lambda h: bump(type(h.o), "n", lambda n: n + 1)),
}
OWNERS = {
    "layer": lambda state: state.model.fc1,
    "optimizer": lambda state: state.optimizer,
    "scheduler's function": lambda state: state.scheduler.lr_lambdas[0].__closure__[0].cell_contents,
    "plain object": lambda state: state.other["deep"][0],
}


@pytest.mark.parametrize(("place", "owner"), list(zip([*HIDING_PLACES] * 2, itertools.cycle(OWNERS), strict=False)))
@pytest.mark.sampled(2)
def test_state_comes_back_from_wherever_it_hides(place, owner, path):
    attributes, compute = HIDING_PLACES[place]

    def build():
        model, held = Net(), Bag()
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0 if held else 0.0)
        parts = types.SimpleNamespace(model=model, optimizer=optimizer, scheduler=scheduler, other={"deep": [Bag()]})
        OWNERS[owner](parts).hidden = Bag(model=model, **attributes())
        return ResumableState(**vars(parts))

    def step(state):
        state.log(seen=float(compute(OWNERS[owner](train(state)).hidden)))

    unbroken, resumed = unbroken_and_resumed(build, path, step=step)
    assert resumed.metrics == unbroken.metrics


def resumed_from(saved, live, path, **options):
    saved.save(path)
    return live.load(path, **options)


def test_objects_keep_their_identity_and_what_was_one_is_one_again(path):
    def build():
        return ResumableState(bag=Bag(items=[], tensor=torch.zeros(2), inner=Bag()))

    saved, live = build(), build()
    shared = Bag(owner=saved.bag)
    shared.itself = (shared,)
    saved.bag.items += [shared, shared, saved.bag.tensor.add_(1), saved.bag.inner]
    bag, before = live.bag, dict(vars(live.bag))
    assert str(resumed_from(saved, live, path)) == "Resumed exactly."
    first, second, tensor, inner = bag.items
    assert live.bag is bag and all(getattr(bag, name) is value for name, value in before.items())
    assert first is second is first.itself[0] and first.owner is bag and inner is bag.inner
    assert tensor is bag.tensor and tensor.tolist() == [1, 1]


def test_no_code_of_the_objects_runs(path):
    class Touchy:
        def __getattr__(self, name):
            raise AttributeError(name)

        def __setattr__(self, name, value):
            calls.append(name)

        def __reduce__(self):
            calls.append("pickled")

        costly = property(lambda self: calls.append("property"))

    calls = []
    saved, live = (ResumableState(bag=Bag(old=Touchy())) for _ in range(2))
    saved.bag.new = Touchy()
    vars(saved.bag.old)["n"] = vars(saved.bag.new)["n"] = 1
    assert resumed_from(saved, live, path).exact
    assert (live.bag.old.n, live.bag.new.n, calls) == (1, 1, [])


class Half:
    """Its state dict forgets one counter, and its load code resets that."""

    def __init__(self):
        self.saved, self.forgotten, self._source = 0, 0, iter(itertools.cycle([1]))

    def state_dict(self):
        return {"count": self.saved}

    def load_state_dict(self, data):
        self.saved, self.forgotten = data["count"], 0


@pytest.mark.parametrize("hold", [lambda half: half, lambda half: Bag(half=half)])
def test_the_rule_covers_what_a_state_dict_leaves_out(hold, path):
    first, second = Half(), Half()
    saved, live = ResumableState(entry=hold(first)), ResumableState(entry=hold(second))
    first.saved, first.forgotten = 3, 4
    assert str(resumed_from(saved, live, path)) == "Resumed exactly."
    assert (second.saved, second.forgotten) == (3, 4)


class Late:
    """Like a gradient scaler, it keeps what it is given aside until its next use."""

    def __init__(self):
        self.start, self.level = 1, None

    def advance(self):
        self.level = (self.start if self.level is None else self.level) % 3 + 1

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, data):
        self.start = data["level"]


def test_what_load_code_writes_is_not_taken_for_a_change_of_trainings(path):
    def step(state):
        state.late.advance()
        state.log(level=state.late.level)

    unbroken, resumed = unbroken_and_resumed(lambda: ResumableState(late=Late()), path, step=step, stops=(1, 3, 5, 6))
    assert resumed.metrics == unbroken.metrics


def test_a_registered_class_is_not_looked_into_at_any_depth(path):
    class Simulator:
        def __init__(self):
            self.pointer, self.position, self.scratch = ctypes.c_void_p(), 0, 0

    resumable.register(Simulator, get_state=lambda s: s.position, set_state=lambda s, at: setattr(s, "position", at))
    saved, live = (ResumableState(env=Bag(inner=[Simulator()])) for _ in range(2))
    saved.env.inner[0].position = saved.env.inner[0].scratch = 5
    assert resumed_from(saved, live, path).exact
    assert (live.env.inner[0].position, live.env.inner[0].scratch) == (5, 0)


def grow_in_place(state):
    points = state.model.points
    points.data, points.grad = torch.cat([points.data, torch.rand(1, 2)]), None
    state.optimizer.state.pop(points)


def replace(state):
    old = state.model.points
    new = state.model.points = nn.Parameter(torch.cat([old.data, torch.rand(1, 2)]))
    moments = state.optimizer.state.pop(old)
    state.optimizer.state[new] = {key: torch.cat([v, v[:1]]) if v.dim() else v for key, v in moments.items()}
    state.optimizer.param_groups[0]["params"] = [new]


def add_a_layer(state):
    state.model.layers.append(nn.Linear(2, 2))
    state.optimizer.add_param_group({"params": state.model.layers[-1].parameters(), "lr": 0.3 / state.step})


def unfreeze(state):
    if not state.model.layers[0].weight.requires_grad:
        state.optimizer.add_param_group({"params": state.model.layers[0].requires_grad_().parameters()})


def prune_more(state):
    prune.l1_unstructured(state.model.layers[0], "weight", 1 if state.step < 5 else 0)


@pytest.mark.parametrize("rolls_back", [False, True])
@pytest.mark.parametrize("change", [grow_in_place, replace, add_a_layer, unfreeze, prune_more])
def test_a_model_that_training_rebuilds_goes_on_with_its_optimizer(change, rolls_back, path):
    def build():
        model = nn.Module()
        model.points, model.layers = (
            nn.Parameter(torch.rand(2, 2)),
            nn.Sequential(nn.Linear(2, 2).requires_grad_(False)),
        )
        return ResumableState(model, torch.optim.Adam([model.points], 0.1))

    def step(state):
        state.optimizer.zero_grad()
        state.model.layers(state.model.points).square().sum().backward()
        state.optimizer.step()
        state.step += 1
        if state.step % 2 == 0:
            change(state)

    unbroken, resumed = unbroken_and_resumed(build, path, step=step, stops=(1, 2, 5))
    if rolls_back:
        seed(0)
        resumed = build()
        for count in range(14):
            if count == 3:
                resumed.save(path)
            if count == 9:
                assert resumed.load(path).exact
            step(resumed)
    assert_same(contents(resumed), contents(unbroken))


def test_a_layers_own_mode_comes_back_and_the_models_is_the_codes(path):
    saved, live = ResumableState(Net(), critic=Net()), ResumableState(Net(), critic=Net())
    saved.model.norm.eval()
    saved.critic.eval()
    assert str(resumed_from(saved, live, path)) == "Resumed exactly."
    assert [name for name, layer in live.model.named_modules() if not layer.training] == ["norm"]
    assert all(layer.training for layer in live.critic.modules())


@pytest.mark.parametrize("prefer", ["auto", "code"])
def test_small_unseeded_noise_is_restored_and_named(prefer, path):
    saved, live = (ResumableState(bag=Bag(noise=torch.randn(64, 100), order=np.random.rand(40).tolist())) for _ in "ab")
    report = resumed_from(saved, live, path, prefer=prefer)
    assert {change.name for change in report.changes} == {"noise", "order"}
    assert report.exact == torch.equal(live.bag.noise, saved.bag.noise) == (prefer == "auto")
    assert (live.bag.order == saved.bag.order) == (prefer == "auto")


def test_a_changed_dropout_rate_stays_and_is_not_exact(path):
    model = Net()
    model.drop.p = 0.5
    with pytest.warns(ResumeWarning, match="model/drop.p: 0.2 saved, 0.5 here"):
        assert not resumed_from(ResumableState(Net()), ResumableState(model), path).exact
    assert model.drop.p == 0.5


def test_another_number_elsewhere_stays_and_the_first_line_names_it(path):
    live = ResumableState(env=Bag(gravity=1.6, started=time.time() + 1))
    report = resumed_from(ResumableState(env=Bag(gravity=9.8, started=time.time())), live, path)
    assert report.exact and live.env.gravity == 1.6
    assert str(report).splitlines()[0] == "Resumed, but the code has changed env/gravity."


@pytest.mark.parametrize(("prefer", "expected"), [("auto", 0.5), ("checkpoint", 0.5), ("code", 2.0)])
def test_prefer_decides_where_both_have_changed_a_value(prefer, expected, path):
    saved, live = ResumableState(noise=Bag(level=1.0)), ResumableState(noise=Bag(level=2.0))
    saved.noise.level = 0.5
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        report = resumed_from(saved, live, path, prefer=prefer)
    assert (live.noise.level, report.exact, len(said)) == (expected, prefer != "code", prefer == "auto")


@pytest.mark.parametrize(
    ("last", "said"), [("a", "Resumed exactly."), ("b", "Resumed, but the code has changed data/text.")]
)
def test_a_text_as_long_as_a_corpus_is_compared_and_not_stored(path, last, said):
    ResumableState(data=Bag(text="corpus " * 10_000 + "a")).save(path)
    assert str(ResumableState(data=Bag(text="corpus " * 10_000 + last)).load(path)).splitlines()[0] == said
    assert b"corpus" not in path.read_bytes()


def test_an_unchanged_string_is_not_stored_even_where_it_has_moved(path):
    saved, live = (
        ResumableState(bag=Bag(key=key, row=[key[:5], 0], headers={"k": key})) for key in ("hunter22", "swordfish")
    )
    saved.bag.row[1], saved.bag.headers["n"], saved.bag.session = 1, 1, Bag(auth=saved.bag.key)
    assert resumed_from(saved, live, path).exact
    assert b"hunte" not in path.read_bytes()
    assert (live.bag.row, live.bag.session.auth, live.bag.headers) == (
        ["sword", 1],
        "swordfish",
        {"k": "swordfish", "n": 1},
    )


def test_handles_and_the_notes_of_their_opening_are_left_alone(path):
    def build():
        return ResumableState(bag=Bag(log=logging.getLogger("t"), file=None, is_open=False, pid=None, lines=0))

    saved, live = build(), build()
    with open(os.devnull, "w") as file, tqdm(file=file) as bar:
        vars(saved.bag).update(file=file, is_open=True, pid=os.getpid(), lines=3, bar=bar, lock=threading.Lock())
        assert str(resumed_from(saved, live, path)) == "Resumed exactly."
    assert vars(live.bag) == {**vars(build().bag), "lines": 3}


@pytest.mark.parametrize(
    ("make", "what"),
    [
        (lambda: (x for x in range(9)), "running iterator"),
        (lambda: lambda: 1, "new function"),
        (lambda: ctypes.pointer(ctypes.c_int()), "written in C"),
        (lambda: subprocess.Popen([sys.executable, "-S", "-c", ""]), "child process"),
    ],
)
def test_what_cannot_be_stored_is_named_at_the_first_save_and_in_the_report(make, what, path):
    saved, live = (ResumableState(bag=Bag(n=0)) for _ in range(2))
    saved.bag.n, saved.bag.inner = 1, [Bag(thing=make())]
    with pytest.warns(ResumeWarning, match=f"bag/inner.0.thing: .*{what}"):
        saved.save(path)
    saved.save(path)
    with pytest.warns(ResumeWarning, match="bag/inner.0.thing"):
        assert not live.load(path).exact
    assert vars(live.bag) == {"n": 1}
    saved.save(path, ignore=["*.thing"])
    assert str(live.load(path)) == "Resumed exactly."


def test_a_data_frame_is_named_once_training_writes_to_it(path):
    pandas = pytest.importorskip("pandas")
    saved = ResumableState(data=Bag(rows=pandas.DataFrame({"text": ["a", "b"], "weight": [1.0, 1.0]})))
    saved.save(path)
    saved.data.rows.loc[0, "weight"] = 2.0
    with pytest.warns(ResumeWarning, match="data/rows: a data frame"):
        saved.save(path)


def test_a_queue_of_data_and_a_changed_mask_are_named_and_a_threads_queue_is_not(path):
    writer = Bag(jobs=queue.Queue(), thread=threading.Thread())
    saved = ResumableState(data=Bag(pending=queue.Queue(), seen=np.ma.zeros(3), writer=writer))
    saved.save(path)
    saved.data.seen[0] = np.ma.masked
    saved.data.pending.put(1)
    writer.jobs.put(1)
    with pytest.warns(ResumeWarning, match="data/pending: a queue") as said:
        saved.save(path)
    assert "data/seen" in str(said[0].message) and "jobs" not in str(said[0].message)


def test_a_hook_that_the_code_adds_before_each_load_is_no_loss_and_keeps_its_count(path):
    def start():
        state, advance = ResumableState(nn.Identity()), counter()
        state.model.register_forward_hook(lambda *_: advance())
        return state, state.load(path, missing_ok=True)

    state, _ = start()
    state.model(0)
    state.save(path)
    state, report = start()
    assert report.exact and state.model(0) == 2


def test_ignore_leaves_out_attributes_weights_and_entries(path):
    saved, live = (ResumableState(Net(), bag=Bag(n=0, big=torch.rand(100_000)), extra=[n]) for n in (1, 2))
    saved.bag.n, head = 1, live.model.head.weight.clone()
    saved.save(path, ignore=["bag/*", "model/head.weight", "extra"])
    assert str(live.load(path)) == "Resumed exactly."
    assert (live.bag.n, live.extra) == (0, [2]) and torch.equal(live.model.head.weight, head)
    assert torch.equal(live.model.head.bias, saved.model.head.bias)


def test_changes_follow_rename_skip_and_only(path):
    saved = ResumableState(Net(), bag=Bag(n=0))
    saved.model.fc2.calls = saved.model.head.calls = saved.bag.n = 7
    saved.save(path)
    live = ResumableState(Net(second="body"), sack=Bag(n=0))
    live.load(path, rename={"fc2": "body", "bag": "sack"}, skip=["head.*"])
    assert (live.model.body.calls, live.sack.n) == (7, 7) and not hasattr(live.model.head, "calls")
    live = ResumableState(Net(), bag=Bag(n=0))
    live.load(path, only=["head.*"])
    assert (live.model.head.calls, live.bag.n) == (7, 0) and not hasattr(live.model.fc2, "calls")


def test_a_buffer_of_another_capacity_is_refused_or_resized_and_a_refusal_changes_nothing(path):
    saved, live = (ResumableState(replay=Bag(rows=np.zeros(size), at=0)) for size in (3, 5))
    saved.replay.rows[:2], saved.replay.at, saved.replay.new = 1, 2, []
    with pytest.raises(MismatchError, match=r'resize=\["replay/rows"\]'):
        resumed_from(saved, live, path)
    live.load(path, resize=["replay/rows"], dry_run=True)
    assert vars(live.replay).keys() == {"rows", "at"} and live.replay.at == live.replay.rows.sum() == 0
    live.load(path, resize=["replay/rows"])
    assert (live.replay.rows.tolist(), live.replay.at) == ([1, 1, 0, 0, 0], 2)


def test_a_long_container_is_compared_whole_and_stored_once_it_changes(path):
    def build(first=0):
        return ResumableState(data=Bag(samples=[Bag(path=f"{n}.png", seen=0) for n in range(first, 2000)]))

    saved, live = build(), build()
    saved.data.current = saved.data.samples[5]
    assert resumed_from(saved, live, path).exact and live.data.current is live.data.samples[5]
    assert path.stat().st_size < 20_000
    with pytest.warns(ResumeWarning, match="data/samples: differs"):
        build(first=1).load(path)
    saved.data.samples[1999].seen = 1
    assert resumed_from(saved, live, path).exact
    assert live.data.samples[1999].seen == 1 and live.data.current is live.data.samples[5]


@pytest.mark.parametrize("row", [("7.png", 1), ("7.png", 0.0), ("7.png", False), ("7.png", [0])])
def test_one_other_row_in_a_long_list_of_samples_is_a_change_and_an_equal_one_is_none(row, path):
    def build():
        return ResumableState(data=Bag(samples=[(f"{n}.png", 0) for n in range(5000)]))

    saved, live = build(), build()
    saved.data.samples[7] = (f"{7}.png", 0)
    assert resumed_from(saved, live, path).exact and path.stat().st_size < 20_000
    saved.data.samples[7] = row
    assert resumed_from(saved, live, path).exact
    assert repr(live.data.samples) == repr(saved.data.samples)


def test_a_long_list_whose_items_all_refer_back_to_it_is_no_endless_walk(path):
    def build():
        nodes = []
        nodes += ({"siblings": nodes, "again": nodes, "visits": 0} for _ in range(1500))
        return ResumableState(tree=Bag(nodes=nodes))

    saved, live = build(), build()
    saved.tree.nodes[7]["visits"] = 1
    assert resumed_from(saved, live, path).exact
    assert live.tree.nodes[0]["siblings"] is live.tree.nodes and live.tree.nodes[7]["visits"] == 1


def test_what_lies_beyond_the_limit_of_depth_is_stored_whole(path):
    def build():
        chain = end = Bag(n=0)
        for _ in range(3000):
            chain = Bag(next=chain)
        return ResumableState(chain=chain), end

    (saved, end), (live, _) = build(), build()
    end.n = 1
    assert resumed_from(saved, live, path).exact
    assert functools.reduce(getattr, ["next"] * 3000, live.chain).n == 1


@pytest.mark.parametrize("background", [False, True, "overlap"])
def test_a_replay_buffer_that_is_an_entry_itself_is_refilled_in_place(background, path):
    Transition = collections.namedtuple("Transition", "observation action reward")
    saved, live = (ResumableState(memory=collections.deque(maxlen=5000)) for _ in range(2))
    saved.memory.extend(Transition(np.random.rand(3), torch.tensor([n]), n / 2) for n in range(1500))
    memory, expected = live.memory, copy.deepcopy(list(saved.memory))
    saved.save(path, background=background)
    saved.memory[0].observation[:] = 0
    saved.wait()
    assert live.load(path).exact and live.memory is memory
    assert_same(list(memory), expected)
    assert len(resumable.read(path)["memory"]) == 1500


def test_a_long_list_of_rows_that_is_listed_comes_back_whole_even_unchanged_or_unknown(path):
    rows = [(n, random.random()) for n in range(1500)]
    ResumableState(rows=rows).save(path)
    for live in ResumableState(rows=rows[::-1]), ResumableState():
        assert live.load(path).exact and live.rows == rows


def test_another_number_of_threads_leaves_exact_true_and_is_in_the_first_line(path, request):
    ResumableState(Net()).save(path)
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(torch.get_num_threads() + 1)
    report = ResumableState(Net()).load(path)
    assert report.exact and "rounding may differ" in str(report).splitlines()[0]


@pytest.mark.parametrize("is_in_a_module", [False, True])
def test_an_optimizer_may_train_what_a_plain_object_holds_and_grows(is_in_a_module, path):
    def build():
        cloud = Bag(holder=nn.Module() if is_in_a_module else Bag())
        cloud.holder.points = nn.Parameter(torch.randn(3))
        return ResumableState(cloud=cloud, optimizer=torch.optim.Adam([cloud.holder.points]))

    def step(state):
        holder, optimizer = state.cloud.holder, state.optimizer
        moments = optimizer.state.pop(holder.points, {})
        holder.points = optimizer.param_groups[0]["params"][0] = nn.Parameter(holder.points.detach().repeat(2))
        optimizer.state[holder.points] = {key: it.repeat(2) if it.ndim else it for key, it in moments.items()}
        (holder.points * torch.randn_like(holder.points)).square().sum().backward()
        optimizer.step()

    unbroken, resumed = unbroken_and_resumed(build, path, step=step)
    assert_same(resumed.cloud.holder.points, unbroken.cloud.holder.points)


def test_a_gradient_hook_that_training_adds_comes_back_or_is_named(path):
    def gradient(state):
        return torch.autograd.grad(state.model.weight.sum(), state.model.weight)[0]

    saved, state = (ResumableState(nn.Linear(4, 1)) for _ in range(2))
    saved.save(early := path.with_name("early.safetensors"))
    saved.model.weight.register_hook(torch.rand(4).mul)
    saved.save(path)
    assert state.load(path).exact
    assert_same(gradient(state), gradient(saved))
    assert state.load(early).exact
    assert_same(gradient(state), torch.ones(1, 4))

    saved.model.bias.register_hook(lambda grad: grad * 2)
    with pytest.warns(ResumeWarning, match="bias._backward_hooks"):
        saved.save(path)
    with pytest.warns(ResumeWarning, match="bias._backward_hooks"):
        assert not state.load(path).exact


def test_a_step_hook_that_training_adds_comes_back(path):
    def build():
        model = Net()
        return ResumableState(model, torch.optim.Adam(model.parameters()))

    def step(state):
        if not train(state).metrics:
            state.log(is_hooked=True)
            state.optimizer.register_step_post_hook(Shrinker(state.model.fc1.weight))

    unbroken, resumed = unbroken_and_resumed(build, path, step=step)
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


class Shrinker:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, *_):
        self.weight.data.mul_(0.9)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_in_a_plain_object_comes_back(path):
    def build():
        return ResumableState(agent=Bag(net=torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))))

    unbroken, resumed = unbroken_and_resumed(build, path, step=lambda state: state.agent.net(torch.randn(3, 2)))
    assert_same(resumed.agent.net.state_dict(), unbroken.agent.net.state_dict())
