"""Optimizer state without names reaches the right parameter, or none."""

import io
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from resumable import MismatchError, ResumableState, ResumeWarning, load_optimizer_state_dict

from . import models
from .same import assert_same
from .samples import saved

NAMES = "abcde"


def build(sizes, groups, frozen=()):
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(size)) for name, size in zip(NAMES, sizes, strict=True)})
    for name in frozen:
        model[name].requires_grad = False
    return model, torch.optim.Adam([{"params": [model[name] for name in group]} for group in groups if group])


def written(model, optimizer, idle=""):
    """A file in which each parameter's momentum is a tenth of its place in `NAMES`."""
    for place, name in enumerate(NAMES, 1):
        if model[name].requires_grad and name not in idle:
            model[name].grad = torch.full_like(model[name], place)
    optimizer.step()
    return io.BytesIO(saved({"net": model.state_dict(), "optim": optimizer.state_dict()}))


def owners(model, optimizer):
    """For each parameter that has state, whose momentum it has."""
    states = {name: optimizer.state.get(model[name]) for name in NAMES}
    return {name: NAMES[round(10 * state["exp_avg"][0].item()) - 1] for name, state in states.items() if state}


@pytest.mark.parametrize(
    ("before", "after", "frozen", "idle"),
    [
        (["abcde"], ["abcde"], "", "bd"),
        (["abcde"], ["bcde"], "a", ""),
        (["bcde"], ["abcde"], "a", ""),
        (["ea", "dcb"], ["ea", "dcb"], "", ""),
        (["de"], ["de"], "abc", "d"),
    ],
    ids=["partial state", "frozen left out here", "frozen left out there", "own order", "frozen and partial"],
)
def test_equal_shapes_are_named_by_position(before, after, frozen, idle):
    model, optimizer = build([2] * 5, after, frozen)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResumeWarning)  # That the frozen one joined or left the optimizer.
        report = ResumableState(model, optimizer).load(written(*build([2] * 5, before, frozen), idle))
    assert owners(model, optimizer) == {name: name for name in NAMES if name not in frozen + idle}
    assert "assumed" in {change.kind for change in report.changes}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.lists(st.integers(1, 6), min_size=5, max_size=5),
    before=st.permutations(NAMES),
    after=st.permutations(NAMES),
    cut=st.integers(0, 4),
    frozen=st.sets(st.sampled_from(NAMES), max_size=2),
    idle=st.sets(st.sampled_from(NAMES), max_size=2),
)
def test_state_is_right_or_assumed_or_warned_of_and_always_right_with_order(sizes, before, after, cut, frozen, idle):
    before, after = ([name for name in order if name not in frozen] for order in (before, after))
    file = written(*build(sizes, [before[:cut], before[cut:]], frozen), idle)
    right = {name: name for name in NAMES if name not in frozen | idle}
    for order in (None, before):
        model, optimizer = build(sizes, [after], frozen)
        file.seek(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            report = ResumableState(model, optimizer).load(file, order=order)
        found = owners(model, optimizer)
        if order:
            assert found == right
        elif "assumed" not in {change.kind for change in report.changes}:
            assert found.items() <= right.items() and (found == right or caught)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("order", [None, list("abcade"), list("abcde")])
def test_a_parameter_that_is_listed_twice_counts_once(order):
    model, optimizer = build([2] * 5, ["abca", "de"])
    writer = build([2] * 5, ["abca", "de"])
    ResumableState(model, optimizer).load(written(*writer), order=order)
    assert_same(optimizer.state_dict(), writer[1].state_dict())


@pytest.mark.parametrize(("names", "doubt"), [("cab", "in another"), ("bcd", "state to model/d, for which no weight")])
def test_an_order_that_the_saved_weights_speak_against_is_warned_of(names, doubt):
    def start(names):
        model = nn.ParameterDict([(name, nn.Parameter(torch.zeros(2))) for name in names])
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = start("bac")
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    file = io.BytesIO(saved({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
    with pytest.warns(ResumeWarning, match=doubt):
        ResumableState(*start(names)).load(file, strict=False)


@pytest.mark.parametrize("call", ["load", "load_optimizer_state_dict"])
@pytest.mark.parametrize(
    ("before", "after", "is_right"),
    [(["abcde"], ["bacde"], False), (["bacde"], ["bacde"], True), (["abcde"], ["b", "acde"], True)],
    ids=["reordered", "as it was", "split into groups"],
)
def test_two_orders_that_fit_are_warned_of(before, after, is_right, call):
    writer, (model, optimizer) = build([2] * 5, before), build([2] * 5, after)
    file = written(*writer)
    with pytest.warns(ResumeWarning, match=r"fits too and would give other state to model/[ab], model/[ab];.*order="):
        if call == "load":
            ResumableState(model, optimizer).load(file)
        else:
            load_optimizer_state_dict(optimizer, writer[1].state_dict(), model)
    assert (owners(model, optimizer) == dict(zip(NAMES, NAMES, strict=True))) == is_right
    load_optimizer_state_dict(optimizer, writer[1].state_dict(), model, order=list("".join(before)))
    assert owners(model, optimizer) == dict(zip(NAMES, NAMES, strict=True))


def test_state_of_another_optimizer_class_is_refused():
    model, _ = build([2] * 5, [NAMES])
    with pytest.raises(MismatchError, match="optimizer"):
        ResumableState(model, torch.optim.SGD(model.parameters(), momentum=0.9)).load(written(*build([2] * 5, [NAMES])))


def decay(step):
    return 0.9**step


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, decay),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
    "sequence": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [4]),
}


@pytest.mark.parametrize("pickled", [False, True], ids=["state dicts", "whole objects"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_schedule_continues_from_a_plain_torch_file(kind, pickled):
    def start():
        model = models.MLP()
        optimizer = models.sgd(model)
        return model, optimizer, SCHEDULERS[kind](optimizer)

    def train(model, optimizer, scheduler):
        for step in range(3):
            models.train_step(model, optimizer, step)
            scheduler.step(*[1.0] * (kind == "plateau"))

    torch.manual_seed(0)
    writer, reader = start(), start()
    train(*writer)
    ResumableState(*reader).load(io.BytesIO(saved([item if pickled else item.state_dict() for item in writer])))
    train(*writer)
    train(*reader)
    assert_same(reader[0].state_dict(), writer[0].state_dict())
