"""The arguments that an error suggests put every layer in its place, and may stay in the script."""

import re

import pytest
import torch
from torch import nn

from resumable import MismatchError, ResumableState

from ..support import Net, assert_same


def cure(state, path):
    with pytest.raises(MismatchError) as caught:
        state.load(path)
    last = str(caught.value).splitlines()[-1]
    return eval(f"dict({last[re.search(r'(rename|resize|skip)=', last).start() :]})")


def weights(model):
    return [module.weight for module in model.modules() if isinstance(module, nn.Linear)]


def linears(*names):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})


def stack(layout):
    """L is a layer of one shape, W one of another, B a batch norm, and a dot has no weights."""
    make = {"L": lambda: nn.Linear(2, 2), "W": lambda: nn.Linear(2, 5), "B": lambda: nn.BatchNorm1d(2), ".": nn.Tanh}
    return nn.Sequential(*(make[letter]() for letter in layout))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: linears("query", "key", "value"), lambda: linears("q_proj", "k_proj", "v_proj")),
        (
            lambda: nn.ModuleDict({"b": linears("x"), "aa": linears("x")}),
            lambda: nn.ModuleDict({"b": linears("y"), "aa": linears("y")}),
        ),
        (lambda: linears("fc", "out"), lambda: nn.ModuleDict({"fc": linears("base"), "out": nn.Linear(2, 2)})),
        (lambda: stack("L.L.L"), lambda: stack("..L.L.L")),
        (lambda: stack("L.L.W"), lambda: stack("..L.L.W")),
        (lambda: stack("L.L.W"), lambda: stack("LB.LB.W")),
        (lambda: stack("LB.LB.W"), lambda: stack("L.L.W")),
    ],
)
def test_a_suggested_rename_keeps_layers_in_order(before, after, path):
    saved, state = ResumableState(before()), ResumableState(after())
    saved.save(path)
    options = cure(state, path)
    state.load(path, **options)
    assert_same(weights(state.model), weights(saved.model))
    if options.keys() == {"rename"}:
        state.save(path)
        again = ResumableState(after())
        assert again.load(path, **options).changes == []


def test_a_layer_of_another_rank_is_not_taken_for_a_rename(path):
    ResumableState(linears("a", "b")).save(path)
    state = ResumableState(nn.ModuleDict({"a": nn.Linear(2, 2), "c": nn.Conv1d(2, 2, 1)}))
    assert cure(state, path).keys() == {"skip"}


def test_the_combined_cure_covers_another_optimizer_and_an_ema_beside_a_loss_module(path):
    def build(cls, **options):
        model = Net(**options)
        ema = {"decay": 0.9, **{name: p.detach() + 1 for name, p in model.named_parameters()}}
        return ResumableState(model, cls(model.parameters()), ema=ema, loss=nn.MSELoss())

    saved, state = build(torch.optim.SGD), build(torch.optim.Adam, second="body")
    saved.save(path)
    options = cure(state, path)
    assert options == {"rename": {"fc2": "body"}, "skip": ["optimizer"]}
    state.load(path, **options)
    assert_same(list(state.ema.values()), list(saved.ema.values()))


def test_an_ema_in_a_list_follows_reordered_added_and_skipped_layers(path):
    def build(*names):
        model = linears(*names)
        return ResumableState(model, ema={"shadows": [p.detach() + 1 for p in model.parameters()]})

    saved, state = build("a", "b", "c"), build("b", "new", "a", "c")
    saved.save(path)
    old, live = saved.ema["shadows"], [tensor.clone() for tensor in state.ema["shadows"]]
    state.load(path, skip=["new.*", "c.*"])
    assert_same(state.ema["shadows"], [*old[2:4], *live[2:4], *old[:2], *live[6:]])


def test_a_layer_that_was_renamed_and_has_other_inputs_gets_one_cure(path):
    ResumableState(linears("a", "b")).save(path)
    state = ResumableState(nn.ModuleDict({"a": nn.Linear(2, 2), "c": nn.Linear(3, 2)}))
    assert cure(state, path) == {"rename": {"b": "c"}, "resize": ["c.*"]}
