"""The arguments that an error suggests put every layer in its place, and may stay in the script."""

import re

import pytest
import torch
from torch import nn

from resumable import MismatchError, ResumableState

from ..support import Net, assert_same


def refusal(state, path, **options):
    with pytest.raises(MismatchError) as caught:
        state.load(path, **options)
    return str(caught.value)


def cure(state, path, **options):
    last = refusal(state, path, **options).splitlines()[-1]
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
        (lambda: linears("q", "k", "v"), lambda: linears("q_proj", "k_proj", "v_proj")),
        (lambda: linears("q", "k"), lambda: nn.ModuleDict({"attention": linears("q", "k")})),
        (
            lambda: nn.ModuleDict({"b": linears("x"), "aa": linears("x")}),
            lambda: nn.ModuleDict({"b": linears("y"), "aa": linears("y")}),
        ),
        (lambda: linears("fc", "out"), lambda: nn.ModuleDict({"fc": linears("base"), "out": nn.Linear(2, 2)})),
        (lambda: stack("L.W"), lambda: stack("..L.W")),
        (lambda: stack("L.L.W"), lambda: stack("LB.LB.W")),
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
    text = refusal(state, path)
    assert "rename=" not in text and 'skip=["b.*"]' in text and 'skip=["c.*"]' in text


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: linears("query", "key", "value"), lambda: linears("v_proj", "q_proj", "k_proj")),
        (lambda: linears("a", "b"), lambda: linears("b", "c")),
        (lambda: linears("a", "b"), lambda: linears("c")),
        (lambda: linears("fc1", "fc2"), lambda: linears("layer0", "layer1")),
        (lambda: stack("L.L.L"), lambda: stack("..L.L.L")),
        (lambda: stack("LL"), lambda: stack("LLL")),
    ],
)
def test_order_among_equal_shapes_is_no_evidence(before, after, path):
    ResumableState(before()).save(path)
    text = refusal(ResumableState(after()), path)
    assert "rename=" not in text and "All at once" not in text and "by hand" in text


def test_a_shift_past_twins_renames_nothing_that_matches_and_has_no_combined_cure(path):
    ResumableState(stack("L.L.W")).save(path)
    text = refusal(ResumableState(stack("..L.L.W")), path)
    assert re.findall(r"rename=(\{.*?\})", text) == ['{"4": "6"}'] and "All at once" not in text


def test_removed_layers_are_moved_aside_and_dropping_them_is_left_to_the_user(path):
    saved, state = ResumableState(stack("LB.LB.W")), ResumableState(stack("L.L.W"))
    saved.save(path)
    text = refusal(state, path)
    assert text.count("discards trained weights") == 2 and "All at once" not in text
    state.load(path, **cure(state, path), skip=["1.*", "4_removed.*"])
    assert_same(weights(state.model), weights(saved.model))


def test_layers_that_have_swapped_names_are_not_resized_into_each_other(path):
    ResumableState(nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 5)})).save(path)
    text = refusal(ResumableState(nn.ModuleDict({"a": nn.Linear(2, 5), "b": nn.Linear(2, 2)})), path)
    assert "resize=" not in text and "may be another layer" in text


@pytest.mark.parametrize("changed", [nn.Linear(2, 1), nn.Conv1d(2, 2, 1), None], ids=["shrunk", "other rank", "gone"])
def test_a_cure_that_discards_weights_says_so_and_is_not_combined(changed, path):
    ResumableState(linears("a", "b")).save(path)
    text = refusal(ResumableState(nn.ModuleDict({"a": nn.Linear(2, 3), "b": changed})), path)
    assert "All at once" not in text and "discards trained weights" in text.splitlines()[-1]


def test_a_buffer_that_training_made_is_kept_by_following_the_advice(path):
    saved, state = ResumableState(linears("a")), ResumableState(linears("a"))
    saved.model.register_buffer("mean", torch.ones(2))
    torch.save(saved.model.state_dict(), path)
    assert "registering a buffer as None" in refusal(state, path)
    state.model.register_buffer("mean", None)
    state.load(path)
    assert state.model.mean.tolist() == [1, 1]


def test_entries_are_renamed_by_their_shapes_and_never_by_their_order(path):
    ResumableState(g=stack("L"), d=stack("W")).save(path)
    state = ResumableState(critic=stack("W"), actor=stack("L"))
    assert cure(state, path) == {"rename": {"d": "critic", "g": "actor"}}
    ResumableState(g=stack("L"), d=stack("L")).save(path)
    text = refusal(ResumableState(critic=stack("L"), actor=stack("L")), path)
    assert "rename=" not in text and "All at once" not in text and "g or d" in text


def test_skipping_a_whole_saved_module_is_not_combined(path):
    ResumableState(stack("L"), teacher=stack("L")).save(path)
    text = refusal(ResumableState(stack("W"), teacher=torch.Generator()), path)
    assert "All at once" not in text and 'discards trained weights, with skip=["teacher"]' in text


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
