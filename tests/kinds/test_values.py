"""Plain data, tensors, histories, generators, objects and config."""

import collections
import dataclasses
import enum
import random
from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn

from resumable import MismatchError, ResumableState, ResumeWarning

from ..support import Net, assert_same, contents, kinds


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass
class Progress:
    phase: Phase = Phase.WARM
    seen: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Best:
    score: float = 0.0


Pair = collections.namedtuple("Pair", "a b")


def test_containers_tensors_and_arrays_are_refilled_in_place(path):
    ResumableState(stats={"n": 2, "sum": torch.ones(2), "rows": [1, 2]}, table=np.ones(3), seen={1}).save(path)
    total, rows, table, seen = torch.zeros(2), [9], np.zeros(3), {7}
    stats = {"n": 0, "sum": total, "rows": rows, "new": 5}
    state = ResumableState(stats=stats, table=table, seen=seen)
    stats["later"] = 1
    assert state.load(path).exact
    assert state.stats is stats and stats["sum"] is total and stats["rows"] is rows and state.table is table
    assert_same(stats, {"n": 2, "sum": torch.ones(2), "rows": [1, 2], "new": 5})
    assert table.all() and seen == {1}


def test_a_key_that_the_run_deleted_does_not_come_back(path):
    saved = ResumableState(todo={"a": 1, "b": 2})
    del saved.todo["a"]
    saved.save(path)
    for _ in range(2):
        state = ResumableState(todo={"a": 1, "b": 2})
        state.load(path)
        assert state.todo == {"b": 2}
        state.save(path)


def test_a_counter_is_replaced_rather_than_added_to(path):
    ResumableState(counts=collections.Counter("aab")).save(path)
    state = ResumableState(counts=collections.Counter("a"))
    state.load(path)
    assert state.counts == collections.Counter("aab")


def test_dataclasses_enums_and_named_tuples_get_their_types(path):
    values = {"progress": Progress(Phase.MAIN, [Best(1.0), Pair(1, 2)]), "best": Best(2.0), "phase": Phase.MAIN}
    ResumableState(**values).save(path)
    progress = Progress()
    state = ResumableState(progress=progress, best=Best(), phase=Phase.WARM)
    assert state.load(path).exact
    assert state.progress is progress and {name: state[name] for name in values} == values
    assert type(progress.seen[1]) is Pair


def test_a_class_that_is_not_at_hand_is_reported(path):
    @dataclasses.dataclass
    class Local:
        score: float

    ResumableState(best=Local(2.0)).save(path)
    state = ResumableState(best=None)
    with pytest.warns(ResumeWarning, match="Local"):
        state.load(path)
    assert state.best.score == 2.0
    state.save(path)
    state = ResumableState(best=Local(0.0))
    state.load(path)
    assert state.best == Local(2.0)


def test_a_tensor_of_another_shape_is_rebound_and_reported(path):
    ResumableState(queue=torch.ones(5), total=torch.tensor(0.5)).save(path)
    state = ResumableState(queue=torch.zeros(0), total=torch.tensor(0))
    assert kinds(state.load(path)) == {"rebound"}
    assert_same([state.queue, state.total], [torch.ones(5), torch.tensor(0.5)])


def test_live_values_that_share_memory_do_not_overwrite_each_other(path):
    saved = ResumableState(Net(), best=Net().state_dict(), lists={"a": [1], "b": [2]})
    saved.save(path)
    model = Net()
    state = ResumableState(model, best=model.state_dict(), lists=dict.fromkeys("ab", []))  # noqa: RUF024
    state.load(path)
    assert_same([contents(state), state.best, state.lists], [contents(saved), saved.best, saved.lists])


def test_what_only_the_checkpoint_has_is_kept_or_its_loss_is_announced(path):
    saved = ResumableState(teacher=Net(), note="hi", centre=torch.ones(2), metrics={"loss": [1.0]})
    saved.save(path)
    state = ResumableState()
    report = state.load(path)
    assert not report.exact and [c.entry for c in report.changes if c.kind == "unused"] == ["teacher"]
    assert_same([state.note, state.centre, state.metrics], ["hi", torch.ones(2), {"loss": [1.0]}])
    state.save(path.with_name("other"))
    with pytest.warns(ResumeWarning, match="loses teacher"):
        state.save(path)
    state.save(path)


def test_a_placeholder_may_become_an_optimizer_and_back(path):
    def build(tuning):
        model = Net()
        return ResumableState(model, optimizers={"encoder": torch.optim.Adam(model.parameters()) if tuning else None})

    build(False).save(path)
    with pytest.warns(ResumeWarning, match="optimizers/encoder.*starts fresh"):
        build(True).load(path)
    build(True).save(path)
    state = build(False)
    with pytest.warns(ResumeWarning, match="optimizers/encoder: is None here"):
        assert kinds(state.load(path)) == {"unused"} and state.optimizers == {"encoder": None}


def test_generators_resume_in_place_even_one_called_rng(path):
    def build():
        others = [torch.Generator(), random.Random(), np.random.RandomState()]
        return ResumableState(rng=np.random.default_rng(), others=others)

    def draw(state):
        a, b, c = state.others
        mine = [state.rng.random(), torch.rand(1, generator=a), b.gauss(0, 1), c.randn()]
        return [*mine, torch.rand(1), random.gauss(0, 1), np.random.randn()]

    saved, state = build(), build()
    draw(saved)
    saved.save(path)
    expected = draw(saved)
    assert state.load(path).exact
    assert_same(draw(state), expected)


def test_saving_draws_nothing_and_skip_leaves_the_generators_alone(path):
    state = ResumableState(Net())
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()
    state.save(path)
    assert_same((torch.get_rng_state(), random.getstate(), np.random.get_state()), before)
    torch.rand(1)
    moved = torch.get_rng_state()
    state.load(path, skip=["rng"])
    assert torch.equal(torch.get_rng_state(), moved)


@pytest.mark.parametrize("make", [list, torch.tensor, np.array])
@pytest.mark.parametrize("fill", [lambda n: torch.full((n,), -1.0), lambda n: np.full(n, -1.0)])
def test_a_shorter_history_fills_the_front_of_an_array(make, fill, path):
    ResumableState(metrics={"loss": make([1.0, 2.0])}).save(path)
    history = fill(4)
    assert ResumableState(metrics={"loss": history}).load(path).exact
    assert history.tolist() == [1.0, 2.0, -1.0, -1.0]


def test_a_list_gets_every_record_and_records_of_another_shape_are_refused(path):
    ResumableState(metrics={"loss": torch.ones(3, 2)}).save(path)
    history = [0.0]
    ResumableState(metrics={"loss": history}).load(path)
    assert history == [[1.0, 1.0]] * 3
    with pytest.raises(MismatchError, match="each record"):
        ResumableState(metrics={"loss": torch.ones(3)}).load(path)


def test_log_appends_detached_numbers_and_a_load_takes_them_back(path):
    state = ResumableState(metrics={"fixed": torch.zeros(2)})
    state.save(path)
    state.log(loss=torch.ones(1, requires_grad=True) * 2, count=np.int64(3))
    assert_same([state.metrics["loss"], state.metrics["count"]], [[2.0], [3]])
    with pytest.raises(TypeError, match="Index it"):
        state.log(loss=1.0, fixed=1.0)
    with pytest.raises(TypeError, match="one number"):
        state.log(loss=torch.ones(2))
    assert state.metrics["loss"] == [2.0]
    state.load(path)
    assert state.metrics["loss"] == []


@pytest.mark.parametrize("make", [dict, Namespace])
def test_config_is_compared_and_never_restored(make, path):
    ResumableState(config=make(lr=0.1, data={"size": 3}, same=float("nan"), act=nn.ReLU)).save(path)
    config = make(lr=0.2, data={"size": 4}, same=float("nan"), act=nn.ReLU)
    state = ResumableState(config=config)
    report = state.load(path)
    assert [(c.name, c.detail) for c in report.changes] == [
        ("lr", "0.1 saved, 0.2 here"),
        ("data.size", "3 saved, 4 here"),
    ]
    assert state.config is config and "0.2" in repr(config)


def test_a_scaler_resumes_and_a_disabled_one_is_no_error(path):
    ResumableState(scaler=torch.amp.GradScaler("cpu", init_scale=8.0)).save(path)
    scaler = torch.amp.GradScaler("cpu")
    assert ResumableState(scaler=scaler).load(path).exact and scaler.get_scale() == 8.0
    ResumableState(scaler=torch.amp.GradScaler("cpu", enabled=False)).save(path)
    with pytest.warns(ResumeWarning, match="disabled"):
        ResumableState(scaler=scaler).load(path)


def test_torchmetrics_resume_mid_epoch(path):
    torchmetrics = pytest.importorskip("torchmetrics")

    def build():
        metrics = torchmetrics.MetricCollection([torchmetrics.MeanMetric(), torchmetrics.CatMetric()])
        metrics.persistent(True)
        return ResumableState(meters=metrics)

    saved, state = build(), build()
    saved.meters.update(torch.tensor([1.0, 2.0]))
    saved.save(path)
    assert state.load(path).exact
    for either in (saved, state):
        either.meters.update(torch.tensor([6.0]))
    assert_same(state.meters.compute(), saved.meters.compute())


class Meter:
    def __init__(self, count=0, fail=False):
        self.count, self.total, self.fail = count, torch.full((2,), float(count)), fail

    def state_dict(self):
        return {"count": self.count, "total": self.total}

    def load_state_dict(self, state):
        self.count = state["count"]
        self.total.copy_(state["total"])
        if self.fail:
            raise RuntimeError("not today")


def test_an_object_that_raises_rolls_everything_back(path):
    ResumableState(Net(), a=Meter(1), b=Meter(2), step=9).save(path)
    state = ResumableState(Net(), a=Meter(), b=Meter(fail=True))
    before = contents(state)
    with pytest.raises(MismatchError, match=r"b .*not today"):
        state.load(path)
    assert_same([contents(state), state.a.state_dict(), state.b.state_dict()], [before, *[Meter().state_dict()] * 2])


def test_enums_and_named_tuples_work_as_keys(path):
    def values():
        return {"best": {Phase.MAIN: 0.1, (Pair(1, 2), 3): 2}, "seen": {Phase.WARM, Best(1.0)}}

    ResumableState(config={"sizes": {Phase.WARM: 32}}, **values()).save(path)
    state = ResumableState(config={"sizes": {Phase.WARM: 32}}, best={Phase.MAIN: 9.0}, seen=None)
    assert state.load(path).changes == []
    assert {name: state[name] for name in values()} == values()


def test_any_dict_of_histories_is_the_users_own(path):
    saved, histories = collections.defaultdict(list), collections.defaultdict(list)
    state = ResumableState(metrics=saved)
    saved["loss"].append(1.0)
    state.save(path)
    ResumableState(metrics=histories).load(path)
    assert histories == {"loss": [1.0]}


def test_a_value_is_not_written_into_a_history_a_skipped_model_the_config_or_a_dataset(path):
    losses = torch.tensor([0.9, 0.5, 0.0])
    saved = ResumableState(Net(), metrics={"loss": losses}, best=losses[1], config={"lr": 1}, best_config={"lr": 2})
    saved.weights, saved.centres = Net().state_dict(), torch.ones(2)
    saved.save(path)
    model, live, config, data = Net(), torch.zeros(3), {"lr": 1}, torch.arange(5.0)
    state = ResumableState(model, metrics={"loss": live}, best=live[2], config=config, best_config=config)
    state.weights, state.centres = model.state_dict(), data[:2]
    before = contents(state)
    state.load(path, skip=["model"])
    assert_same([contents(state), live, config, data], [before, losses, {"lr": 1}, torch.arange(5.0)])
    for name in ("best", "best_config", "weights", "centres"):
        assert_same(state[name], saved[name])


def test_views_of_one_buffer_are_filled_in_place(path):
    saved, live = torch.arange(4.0), torch.zeros(4)
    ResumableState(halves=[saved[:2], saved[2:]]).save(path)
    assert ResumableState(halves=[live[:2], live[2:]]).load(path).changes == []
    assert torch.equal(live, saved)


@pytest.mark.parametrize("entries", [{}, {"scores": None}])
def test_going_back_forgets_keys_that_an_earlier_load_brought(entries, path):
    state = ResumableState(**entries)
    for scores in ({"a": 1, "b": 2}, {"a": 1}):
        ResumableState(scores=scores).save(path)
        state.load(path)
        assert state.scores == scores


@pytest.mark.parametrize("live", [lambda: None, dict, lambda: {0.5: [nn.Parameter(torch.zeros(2))]}])
def test_copies_of_parameters_in_a_container_come_back_under_their_keys(live, path):
    anchors = {0.5: [nn.Parameter(torch.randn(2)) for _ in range(12)], 3: (nn.Parameter(torch.randn(2)), "note")}
    ResumableState(anchors=anchors).save(path)
    state = ResumableState(anchors=live())
    assert state.load(path).exact
    assert list(state.anchors) == [0.5, 3] and state.anchors[3][1] == "note"
    assert torch.equal(torch.stack(state.anchors[0.5]), torch.stack(anchors[0.5]))


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Late:
    def state_dict(self):
        return {"masks": self.masks}

    def load_state_dict(self, state):
        self.masks = state["masks"]


def test_an_attribute_dict_and_an_object_with_no_state_yet(path):
    saved, state = (ResumableState(Net(), stats=Attributes(n=n), pruner=Late()) for n in (1, 0))
    saved.pruner.masks = {"fc1.weight": torch.ones(2), "fc2.weight": torch.ones(3)}
    saved.save(path)
    for _ in range(2):
        assert state.load(path).changes == []
        assert_same([state.stats, state.pruner.masks], [saved.stats, saved.pruner.masks])
        state.pruner.masks = {"fc1.weight": torch.zeros(0)}


def test_objects_in_config_are_compared_as_text_and_histories_may_hold_text(path):
    def build(text, slope):
        return ResumableState(config={"act": nn.LeakyReLU(slope), "o": object()}, metrics={"phase": np.array([text])})

    build("a", 0.1).save(path)
    state = build("b", 0.2)
    assert [change.name for change in state.load(path).changes] == ["act"] and state.metrics["phase"][0] == "a"
