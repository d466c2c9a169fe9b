"""Values that alias one another, and copies of the weights."""

import collections
import copy
from argparse import Namespace

import pytest
import torch
from torch import nn

from resumable import ResumableState, ResumeWarning

from ..support import Net, assert_same, kinds


def copy_of(model):
    return copy.deepcopy(model.state_dict())


def test_aliases_that_the_code_builds_stay_aliases(path):
    def build(value):
        model, losses, args, flat = nn.Module(), [value], Namespace(size=value), torch.full((6,), float(value))
        model.register_buffer("centre", torch.full((2,), float(value)), persistent=False)
        views = {"flat": flat, "low": flat[:3], "high": flat[3:]}
        return ResumableState(
            model, metrics={"loss": losses}, config=args, centre=model.centre, losses=losses, args=args, **views
        )

    build(1).save(path)
    state = build(0)
    assert kinds(state.load(path)) == {"config"}
    assert state.model.centre.all() and state.losses is state.metrics["loss"] and state.args is state.config
    state.low += 1
    assert (state.losses, state.args.size, state.flat.tolist()) == ([1], 1, [2, 2, 2, 1, 1, 1])


def test_a_view_that_has_moved_is_not_written_through(path):
    saved, live = torch.arange(3.0), torch.zeros(3)
    ResumableState(scores=saved, best=saved[1]).save(path)
    state = ResumableState(scores=live, best=live[2])
    state.load(path)
    assert torch.equal(live, saved) and state.best == 1


def test_a_counter_that_lands_in_a_plain_dict_is_reported(path):
    ResumableState(counts=collections.Counter("a")).save(path)
    with pytest.warns(ResumeWarning, match="was a Counter"):
        ResumableState(counts={}).load(path)


def test_a_copy_follows_its_own_module_or_says_that_it_cannot_tell(path):
    def build(**options):
        critic = Net()
        return ResumableState(actor=Net(**options), critic=critic, target=copy_of(critic))

    saved, renamed, skipped = build(), build(second="body"), build()
    saved.save(path)
    assert renamed.load(path, rename={"actor/fc2": "actor/body"}).exact
    with pytest.warns(ResumeWarning, match="could be a copy of actor or critic"):
        skipped.load(path, skip=["actor/head.*"])
    assert_same([renamed.target, skipped.target], [saved.target] * 2)


def test_statistics_and_masks_under_the_weights_names_never_become_weights(path):
    def build(masks, classes):
        model = Net(classes)
        norms = {name: torch.rand(()) for name, _ in model.named_parameters()}
        return ResumableState(model, norms=norms, masks={"head.bias": model.head.bias > 0} if masks else None)

    saved, state = build(True, 3), build(False, 5)
    saved.save(path)
    own = state.norms["head.weight"].clone()
    state.load(path, skip=["head.*"])
    assert_same([state.norms["head.weight"], state.masks], [own, saved.masks])


def test_a_saved_state_dict_is_whole_with_unset_buffers_lazy_layers_and_a_child_called_module(path):
    def build():
        model = nn.ModuleDict({"fc": nn.LazyLinear(2), "module": nn.ModuleDict({"fc": nn.Linear(2, 2)})})
        model.register_buffer("mean", None)
        return ResumableState(model, best=None)

    saved, state = build(), build()
    saved.model.mean = saved.model.fc(torch.ones(2)).detach()
    saved.best = copy_of(saved.model)
    saved.save(path)
    state.load(path, skip=["fc.bias"])
    assert_same(state.best, saved.best)


def test_a_list_that_is_built_on_first_use_follows_a_new_order(path):
    def build(*names):
        return ResumableState(nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names}), ema=None)

    saved, state = build("a", "b"), build("b", "a")
    saved.ema = [parameter.detach() + 1 for parameter in saved.model.parameters()]
    saved.save(path)
    state.load(path)
    assert_same(state.ema, saved.ema[::-1])


def test_a_skipped_layer_stays_when_it_is_an_entry_of_its_own_too(path):
    saved, state = (ResumableState(model, head=model.head) for model in (Net(), Net()))
    saved.save(path)
    before = copy_of(state.head)
    state.load(path, skip=["head.*"])
    assert_same(copy_of(state.head), before)


def test_a_migration_does_not_touch_skipped_weights_or_new_rows(path):
    class Doubling(nn.Linear):
        def _load_from_state_dict(self, state, *rest):
            super()._load_from_state_dict({key: value * 2 for key, value in state.items()}, *rest)

    saved, live = nn.Linear(2, 2), Doubling(2, 3)
    ResumableState(saved).save(path)
    before = copy_of(live)
    ResumableState(live).load(path, skip=["bias"], resize=["weight"])
    assert torch.equal(live.bias, before["bias"])
    assert torch.equal(live.weight, torch.cat([saved.weight * 2, before["weight"][2:]]))
