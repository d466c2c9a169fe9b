"""Renamed, resized and regrouped models, against state handed over by name in memory."""

import copy
import itertools
import random
import re
import warnings

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from resumable import MismatchError, ResumableState, ResumeWarning

from ..support import Net, assert_same, contents, kinds, seed, train

FIRST_MOMENTS = {"exp_avg", "momentum_buffer", "grad_avg", "prev"}


def overlap(a, b):
    return tuple(slice(min(sizes)) for sizes in zip(a, b, strict=True))


def hand_over(old, new, names, fresh=()):
    """What a careful user would do by hand. `names` maps new leading segments to old ones."""
    weights, parameters = old.model.state_dict(), dict(old.model.named_parameters())
    for name, tensor in new.model.state_dict(keep_vars=True).items():
        head, _, rest = name.partition(".")
        source = f"{names.get(head, head)}.{rest}"
        if head in fresh:
            continue
        window = overlap(tensor.shape, weights[source].shape)
        tensor.data[window] = weights[source][window]
        for key, value in copy.deepcopy(old.optimizer.state.get(parameters.get(source), {})).items():
            if value.dim() and tensor.shape != weights[source].shape:
                shape = {"row_var": (len(tensor), 1), "col_var": (1, tensor.shape[-1])}.get(key, tensor.shape)
                kept = value[overlap(shape, value.shape)]
                value = torch.full(shape, 0.0 if key in FIRST_MOMENTS else kept.mean())
                value[overlap(shape, kept.shape)] = kept
            new.optimizer.state[tensor][key] = value
    new.step = old.step


def assert_continues_alike(state, reference):
    for either in (state, reference):
        seed(9)
        train(either, 3)
    assert_same(contents(state), contents(reference))


OPTIMIZERS = {
    "AdamW": {"amsgrad": True},
    "SGD": {"momentum": 0.9},
    "Adafactor": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {},
    "Adadelta": {},
    "Adamax": {},
    "NAdam": {},
}


@pytest.mark.parametrize("case", range(48))
@pytest.mark.sampled(2)
def test_random_changes_continue_like_a_hand_over_by_name(case, path):
    chosen = random.Random(case)
    name = list(OPTIMIZERS)[case % len(OPTIMIZERS)]

    def build(shuffler, **options):
        model = Net(**options)
        parameters = list(model.parameters())
        shuffler.shuffle(parameters)
        cuts = [0, *sorted(shuffler.sample(range(1, 8), shuffler.randrange(4))), 8]
        groups = [{"params": parameters[a:b]} for a, b in itertools.pairwise(cuts)]
        optimizer = getattr(torch.optim, name)(groups, lr=0.01, **OPTIMIZERS[name])
        return ResumableState(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))

    old = train(build(chosen), 3)
    old.save(path)
    changes = {"classes": chosen.choice([2, 3, 7]), "second": chosen.choice(["fc2", "body"])}
    fresh = chosen.choice([[], ["fc1"], ["norm"]])
    state, reference = ((seed(1), build(random.Random(-case), **changes))[1] for _ in range(2))
    state.load(path, rename={"fc2": changes["second"]}, resize=["head.*"], skip=[f"{n}.*" for n in fresh])
    hand_over(old, reference, {"body": "fc2"}, fresh)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(3):
            reference.scheduler.step()
    assert_continues_alike(state, reference)


def simple(cls=torch.optim.Adam, **options):
    model = Net(**options)
    return ResumableState(model, cls(model.parameters(), lr=0.01))


def test_new_rows_do_not_overshoot(path):
    saved = simple()
    for _ in range(300):
        saved.model.head.weight.grad = torch.randn(3, 6)
        saved.optimizer.step()
    saved.save(path)
    state = simple(classes=5)
    state.load(path, resize=["head.*"])
    before = state.model.head.weight.clone()
    state.model.head.weight.grad = torch.ones(5, 6)
    state.optimizer.step()
    assert (state.model.head.weight - before)[3:].abs().max() < 0.01


def test_new_slots_of_step_sizes_and_averages_start_where_a_fresh_optimizer_would(path):
    for cls, key in ((torch.optim.Rprop, "step_size"), (torch.optim.ASGD, "ax")):
        train(simple(cls), 2).save(path)
        state = simple(cls, classes=5)
        state.load(path, resize=["head.*"])
        expected = state.model.head.bias[3:] if key == "ax" else torch.full((2,), 0.01)
        assert torch.equal(state.optimizer.state[state.model.head.bias][key][3:], expected)


def test_state_of_unknown_meaning_restarts_and_says_so(path):
    saved = train(simple())
    saved.optimizer.state[saved.model.head.weight]["mystery"] = torch.ones(3, 6)
    saved.save(path)
    state = simple(classes=5)
    with pytest.warns(ResumeWarning, match=r"head\.weight.*mystery is unknown"):
        state.load(path, resize=["head.*"])
    assert state.model.head.weight not in state.optimizer.state and state.model.head.bias in state.optimizer.state


class Shadow:
    def __init__(self, model):
        self.shadow = {name: p.detach() + 1 for name, p in model.named_parameters()}

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


def test_ema_copies_follow_a_rename_and_a_resize(path):
    def build(**options):
        model = Net(**options)
        copies = {"averaged": AveragedModel(Net(**options)), "twin": Net(**options), "shadow": Shadow(model)}
        return ResumableState(model, **copies, plain=Shadow(model).shadow)

    def views(state):
        return state.averaged.module.state_dict(), state.twin.state_dict(), state.shadow.shadow, state.plain

    saved, state = build(), build(classes=5, second="body")
    saved.save(path)
    initial = copy.deepcopy(views(state))
    state.load(path, rename={"fc2": "body"}, resize=["head.*"])
    for old, first, new in zip(views(saved), initial, views(state), strict=True):
        assert new.keys() == first.keys() and torch.equal(new["body.weight"], old["fc2.weight"])
        assert torch.equal(new["head.weight"], torch.cat([old["head.weight"], first["head.weight"][3:]]))


def test_a_resize_follows_a_tie(path):
    def build(tokens):
        model = nn.ModuleDict({"embed": nn.Embedding(tokens, 4), "out": nn.Linear(4, tokens, bias=False)})
        model.out.weight = model.embed.weight
        return ResumableState(model, torch.optim.Adam(model.parameters()))

    saved, state = build(5), build(8)
    saved.model.out(saved.model.embed(torch.arange(5))).sum().backward()
    saved.optimizer.step()
    saved.save(path)
    state.load(path, resize=["out.*"])
    old, new = (s.optimizer.state[s.model.embed.weight]["exp_avg"] for s in (saved, state))
    assert state.model.out.weight is state.model.embed.weight and torch.equal(new[:5], old)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_old_weight_norm_names_load_with_their_moments(path):
    def build(normalize):
        model = nn.Sequential(normalize(nn.Linear(6, 3)))
        return ResumableState(model, torch.optim.Adam(model.parameters()))

    saved, state = train(build(nn.utils.weight_norm), 2), build(nn.utils.parametrizations.weight_norm)
    saved.save(path)
    assert state.load(path).exact
    for either in (saved, state):
        seed(1)
        train(either, 2)
    assert torch.equal(state.model(torch.ones(6)), saved.model(torch.ones(6)))


def test_names_can_be_swapped_and_entries_renamed(path):
    model = Net()
    saved = ResumableState(net=model, opt=torch.optim.Adam(model.parameters(), lr=0.01), metrics={"loss": [1.0]})
    train(ResumableState(model, saved.opt))
    saved.save(path)
    state = simple()
    state.metrics["train"] = []
    with pytest.raises(MismatchError, match=re.escape('rename={"net": "model"}')):
        state.load(path)
    rename = {"net": "model", "opt": "optimizer", "fc1": "fc2", "fc2": "fc1", "loss": "train"}
    assert state.load(path, rename=rename).exact and state.metrics == {"train": [1.0]}
    assert torch.equal(state.model.fc1.weight, model.fc2.weight)
    assert_same(state.optimizer.state[state.model.fc1.weight], saved.opt.state[model.fc2.weight])


def test_a_rename_that_has_been_applied_does_nothing(path):
    simple(second="body").save(path)
    assert simple(second="body").load(path, rename={"fc2": "body"}).changes == []


def test_a_glob_may_name_one_module(path):
    saved, state = (ResumableState(Net(), critic=Net()) for _ in range(2))
    saved.save(path)
    state.load(path, skip=["critic/head.*"])
    assert torch.equal(state.model.head.bias, saved.model.head.bias)
    assert not torch.equal(state.critic.head.bias, saved.critic.head.bias)


def test_one_error_lists_every_mismatch_and_its_cure_works_when_pasted(path):
    saved = simple()
    saved.model.aux = nn.Conv1d(1, 1, 1)
    train(ResumableState(saved.model, saved.optimizer, saved.scheduler)).save(path)
    state = simple(classes=12, second="body")
    state.model.extra = nn.ModuleList([nn.Embedding(2, 2)])
    with pytest.raises(MismatchError) as caught:
        state.load(path)
    text = str(caught.value)
    assert "(4 problems). Nothing was changed." in text and "model/head.{weight,bias}  3 rows saved, 12 here" in text
    assert 'rename={"fc2": "body"}' in text and 'skip=["aux.*"]' in text and 'skip=["extra.*"]' in text
    assert "All at once" not in text and "aux" not in text.splitlines()[-1]  # Dropping it discards trained weights.
    with pytest.raises(MismatchError) as caught:
        state.load(path, skip=["aux.*"])
    report = eval(f"state.load(path, {str(caught.value).rpartition('All at once: ')[2]})")
    assert kinds(report) == {"renamed", "resized", "skipped"}


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"prefer": "mine"}, ValueError, "prefer must be"),
        ({"skip": ["haed.*"]}, MismatchError, r'did you mean "head\.\*"'),
        ({"resize": ["head"]}, MismatchError, r'did you mean "head\.\*"'),
        ({"rename": {"fc9": "body"}}, MismatchError, "fc9"),
        ({"rename": {"fc1": "fc2"}}, MismatchError, "from both fc1 and fc2"),
        ({"rename": ["fc1"]}, TypeError, "rename maps"),
        ({"order": "fc1.weight"}, TypeError, "order is"),
    ],
)
def test_bad_options_change_nothing(options, error, text, path):
    train(simple()).save(path)
    state = simple()
    before = contents(state)
    with pytest.raises(error, match=text):
        state.load(path, **options)
    assert_same(contents(state), before)


def test_resize_cannot_change_the_number_of_dimensions(path):
    ResumableState(nn.Linear(2, 2)).save(path)
    with pytest.raises(MismatchError, match="number of dimensions"):
        ResumableState(nn.Conv1d(2, 2, 1)).load(path, resize=["weight"])
