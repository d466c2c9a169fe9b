import collections
import copy
import io

import pytest
import torch
from torch import nn

import resumable
from resumable import MismatchError, ResumableState, ResumeWarning, UnsupportedError

from ..support import Net, assert_same, contents, groups, kinds, seed, train, unbroken_and_resumed


def build(cls=torch.optim.Adam, reverse=False, **options):
    model = Net()
    return ResumableState(model, cls(groups(model, reverse=reverse), **options))


def test_state_keeps_its_dtype_and_its_strings(path):
    def make():
        model = nn.Linear(2, 2).bfloat16()
        return ResumableState(model, torch.optim.SGD(model.parameters()))

    saved, state = make(), make()
    kept = {"count": torch.tensor(1001), "master": torch.randn(2, 2), "mode": "warm", "codes": torch.ones(3).byte()}
    saved.optimizer.state[saved.model.weight] = kept
    saved.optimizer.state["total"] = {saved.model.bias: torch.randn(2), "n": 3}
    saved.save(path)
    state.load(path)
    assert_same(state.optimizer.state[state.model.weight], kept)
    assert_same(state.optimizer.state["total"][state.model.bias], saved.optimizer.state["total"][saved.model.bias])


def test_groups_and_a_tensor_rate_keep_their_identity(path):
    def make():
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.01))
        return ResumableState(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))

    saved, state = train(make(), 3), make()
    saved.save(path)
    held = state.optimizer.param_groups, state.optimizer.param_groups[0], state.optimizer.param_groups[0]["lr"]
    assert state.load(path).exact
    assert state.optimizer.param_groups is held[0] and held[0][0] is held[1] and held[1]["lr"] is held[2]
    assert_same(contents(state), contents(saved))


def test_implementation_flags_stay_as_the_code_set_them(path):
    train(build(fused=True)).save(path)
    state = build(foreach=True)
    assert state.load(path).changes == []
    assert {(group["fused"], group["foreach"]) for group in state.optimizer.param_groups} == {(None, True)}


def test_moments_take_the_layout_of_a_channels_last_parameter(path):
    def make(layout):
        model = nn.Conv2d(3, 4, 3).to(memory_format=layout)
        return ResumableState(model, torch.optim.Adam(model.parameters(), fused=True))

    def step(state):
        state.model.weight.grad = torch.empty_like(state.model.weight).copy_(torch.randn(4, 3, 3, 3))
        state.optimizer.step()

    unbroken, resumed = unbroken_and_resumed(
        lambda: make(torch.contiguous_format), path, rebuild=lambda: make(torch.channels_last), step=step
    )
    torch.testing.assert_close(resumed.model.weight, unbroken.model.weight)


@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.Adam])
def test_another_class_is_refused(cls, path):
    train(build(torch.optim.AdamW)).save(path)
    state = build(cls)
    with pytest.raises(MismatchError, match=rf'(?s)AdamW saved, {cls.__name__} here.*skip=\["optimizer"\]'):
        state.load(path)
    assert kinds(state.load(path, skip=["optimizer"])) == {"skipped"} and not state.optimizer.state


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.Adagrad])
def test_going_back_to_step_zero_forgets_later_state(cls, path):
    state = build(cls)
    state.save(path)
    first = contents(train(state, 2))
    assert state.load(path).exact
    assert_same(contents(train(state, 2)), first)


def test_an_option_newer_than_the_file_keeps_its_live_value(path):
    saved = train(build())
    for group in saved.optimizer.param_groups:
        del group["maximize"]
    ResumableState(saved.model, saved.optimizer).save(path)
    state = build(maximize=True)
    state.load(path)
    assert all(group["maximize"] for group in state.optimizer.param_groups)


def test_a_loose_parameter_must_be_registered_and_then_resumes(path):
    def make(register=True):
        model, weight = Net(), nn.Parameter(torch.randn(()))
        optimizer = torch.optim.Adam([weight, *model.parameters()])
        return ResumableState(model, optimizer, **{"weights": {"loss": weight}} if register else {})

    with pytest.raises(UnsupportedError, match=r"parameter 0 of group 0.*Register it"):
        make(False).save(path)

    def step(state):
        state.optimizer.zero_grad()
        (state.model(torch.randn(4, 6)).square().mean() * state.weights["loss"].exp()).backward()
        state.optimizer.step()

    unbroken, resumed = unbroken_and_resumed(make, path, step=step)
    assert_same(resumed.weights, unbroken.weights)
    assert_same(contents(resumed), contents(unbroken))


def test_two_models_with_the_same_names_and_two_optimizers(path):
    def make(reverse=False):
        nets = [Net(), Net()]
        optimizers = tuple(torch.optim.Adam(groups(net, reverse=reverse)) for net in nets)
        return ResumableState(nets=nets, optimizers=optimizers)

    def step(state):
        for net, optimizer in zip(state.nets, state.optimizers, strict=True):
            train(ResumableState(net, optimizer))

    unbroken, resumed = unbroken_and_resumed(make, path, rebuild=lambda: make(True), step=step)
    assert_same([dict(net.state_dict()) for net in resumed.nets], [dict(net.state_dict()) for net in unbroken.nets])


def test_added_and_removed_parameters_are_named_in_one_warning(path):
    def make(*layers):
        model = Net()
        return ResumableState(model, torch.optim.Adagrad([p for n in layers for p in getattr(model, n).parameters()]))

    saved, state = train(make("fc1", "fc2"), 2), make("head", "fc2")
    saved.save(path)
    with pytest.warns(ResumeWarning, match=r"(?s)fc1\.weight.*no longer.*head\.weight.*new") as caught:
        state.load(path)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert_same(contents(state)["fc2.weight"], contents(saved)["fc2.weight"])
    assert not state.optimizer.state[state.model.head.weight]["sum"].any()
    train(state)


def test_state_that_spans_parameters_is_refused_in_another_order(path):
    def make(order):
        model = nn.Linear(2, 2)
        return ResumableState(model, torch.optim.LBFGS(list(model.parameters())[::order]))

    saved = make(1)

    def closure():
        loss = saved.model(torch.ones(2)).square().sum()
        loss.backward()
        return loss

    saved.optimizer.step(closure)
    saved.save(path)
    with pytest.raises(MismatchError, match="spans all parameters"):
        make(-1).load(path)


class Slow(torch.optim.SGD):
    """Keeps a list by position, outside the usual slots."""

    def __init__(self, params, fail=False):
        super().__init__(params, lr=0.1, momentum=0.9)
        self.count, self.fail = 0, fail

    def state_dict(self):
        parameters = [p for group in self.param_groups for p in group["params"]]
        return {**super().state_dict(), "count": self.count, "sums": [p.detach() * 2 for p in parameters]}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        parameters = [p for group in self.param_groups for p in group["params"]]
        self.count, self.sums = state["count"], dict(zip(parameters, state["sums"], strict=True))
        if self.fail:
            raise ValueError("bad count")


def test_what_an_optimizer_keeps_by_position_follows_its_parameter(path):
    saved, state = train(build(Slow)), build(Slow, reverse=True)
    saved.optimizer.count = 4
    saved.save(path)
    assert state.load(path).exact and state.optimizer.count == 4
    assert torch.equal(state.optimizer.sums[state.model.fc1.weight], saved.model.fc1.weight * 2)
    with pytest.warns(ResumeWarning, match="sums: is kept by position"):
        build(Slow).load(path, skip=["head.*"])


def test_an_optimizers_own_loader_that_raises_is_rolled_back(path):
    saved, state = train(build(Slow)), train(build(Slow, fail=True), 2)
    saved.optimizer.count = 4
    saved.save(path)
    before = contents(state)
    with pytest.raises(MismatchError, match="bad count"):
        state.load(path)
    assert_same(contents(state), before)
    assert state.optimizer.count == 0


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_the_one_line_replacements_go_by_name_and_torch_reads_them():
    saved = train(build(), 2)
    data = through_torch(resumable.optimizer_state_dict(saved.optimizer, nn.DataParallel(saved.model)))
    untouched = copy.deepcopy(data)
    ours, plain = build(reverse=True, weight_decay=0.5), build()
    assert resumable.load_optimizer_state_dict(ours.optimizer, data, ours.model).exact
    plain.optimizer.load_state_dict(copy.deepcopy(data))
    for state in (ours, plain, saved):
        state.model.load_state_dict(saved.model.state_dict())
        state.step = 2
    for state in (ours, plain, saved):
        seed(1)
        train(state)
    assert_same(contents(ours), contents(saved))
    assert_same(contents(plain), contents(saved))
    assert_same(data, untouched)


def test_nameless_state_is_assumed_or_matched_or_named_as_ambiguous():
    saved = train(build(), 2)
    data, names = saved.optimizer.state_dict(), [name for name, _ in saved.model.named_parameters()]
    same, moved, told = build(), build(reverse=True), build(reverse=True)
    report = resumable.load_optimizer_state_dict(same.optimizer, data, same.model)
    assert kinds(report) == {"assumed"} and not report.exact
    assert resumable.load_optimizer_state_dict(told.optimizer, data, told.model, order=names).exact
    assert_same(contents(told)["fc2.bias"], contents(saved)["fc2.bias"])
    shuffled = train(build(reverse=True), 2)
    with pytest.warns(ResumeWarning, match=r"fc1\.weight.*order="):
        resumable.load_optimizer_state_dict(same.optimizer, shuffled.optimizer.state_dict(), same.model)
    assert_same(contents(same)["head.weight"], contents(shuffled)["head.weight"])
    assert same.model.fc1.weight not in same.optimizer.state
    with pytest.raises(MismatchError, match="another shape"):
        resumable.load_optimizer_state_dict(moved.optimizer, data, moved.model, order=names[::-1])


def test_nameless_state_of_another_class_is_refused():
    data = train(build(torch.optim.Adam)).optimizer.state_dict()
    state = build(torch.optim.SGD)
    with pytest.raises(MismatchError, match="another optimizer"):
        resumable.load_optimizer_state_dict(state.optimizer, data, state.model)


class Master(torch.optim.SGD):
    count = 0

    def state_dict(self):
        state = super().state_dict()
        state["param_groups"][0]["count"] = self.count
        return state

    def load_state_dict(self, state):
        self.count = state["param_groups"][0].pop("count")
        super().load_state_dict(state)
        self.master = {p: p.detach().clone() for group in self.param_groups for p in group["params"]}


def test_an_own_loader_sees_its_extras_inside_groups_and_the_loaded_weights(path):
    saved, state = train(build(Master)), build(Master, reverse=True)
    saved.optimizer.count = 3
    saved.save(path)
    assert state.load(path).exact and state.optimizer.count == 3
    assert torch.equal(state.optimizer.master[state.model.fc1.weight], saved.model.fc1.weight)


def test_a_file_with_an_optimizer_alone_loads_beside_skipped_weights(path):
    saved, state = train(build(), 2), build()
    torch.save(saved.optimizer.state_dict(), path)
    state.load(path, skip=["model"])
    assert_same(contents(state)["fc1.weight"], contents(saved)["fc1.weight"])


class ConfigFloat(float):
    pass


class ConfigList(collections.UserList):
    pass


def test_settings_from_a_configuration_library_are_stored_as_plain_values(path):
    def make():
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), lr=ConfigFloat(0.01))
        optimizer.param_groups[0]["betas"] = ConfigList([0.8, 0.9])
        return ResumableState(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, ConfigFloat(0.9)))

    unbroken, resumed = unbroken_and_resumed(make, path)
    assert_same(contents(resumed)["weights"], contents(unbroken)["weights"])
