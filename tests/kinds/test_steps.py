"""Only an optimizer that a state holds is hooked, and the hooks break no way of stepping."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.optim import optimizer as hooks

from resumable import ResumableState

from ..support import Net, assert_same, contents, loss_of, train, unbroken_and_resumed


def build(model=None):
    model = Net() if model is None else model
    return ResumableState(model, torch.optim.AdamW(model.parameters()))


def step_hooks(optimizer):
    own = [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]
    return [*own, *hooks._global_optimizer_pre_hooks.values(), *hooks._global_optimizer_post_hooks.values()]


def test_an_optimizer_that_no_state_holds_is_left_alone(path):
    state, model = train(build()), Net()
    state.save(path, background="overlap").result()
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of(model).backward()
    optimizer.step()
    assert not step_hooks(optimizer) and not vars(model.head.weight.grad)


def test_the_hooks_go_with_the_last_state_that_holds_the_optimizer():
    first = build()
    optimizer = first.optimizer
    second = ResumableState(first.model, optimizer)
    del first
    gc.collect()
    assert len(step_hooks(optimizer)) == 2
    del second
    gc.collect()
    assert not step_hooks(optimizer)


def test_a_state_may_be_collected_in_the_middle_of_a_step():
    states = [build()]
    model, optimizer = states[0].model, states[0].optimizer
    optimizer.register_step_pre_hook(lambda *_: states.clear())
    optimizer.register_step_pre_hook(lambda *_: print(gc.collect()))
    optimizer.register_step_pre_hook(lambda *_: None)
    loss_of(model).backward()
    optimizer.step()
    assert optimizer.state and not vars(model.head.weight.grad)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda state: pickle.loads(pickle.dumps(state))])
def test_a_copy_of_a_state_knows_its_used_gradients_too(clone, path):
    train(clone(build()), 2).save(path)
    assert b"model/grads/" not in path.read_bytes()


def test_a_held_optimizer_steps_gradients_made_in_inference_mode(path):
    state = build(nn.Linear(2, 2))
    state.save(path)
    for _ in range(3):
        with torch.inference_mode():
            state.model.weight.grad = torch.ones(2, 2)
            state.optimizer.step()
    state.save(path)
    expected = contents(state)
    assert state.load(path).exact
    assert_same(contents(state), expected)


@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.sampled(2)
def test_compiled_autograd_resumes_exactly(clears, path):
    def step(state):
        if clears:
            state.optimizer.zero_grad(set_to_none=False)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            state.model(torch.randn(2)).square().sum().backward()
        nn.utils.clip_grad_norm_(state.model.parameters(), 0.1)
        state.optimizer.step()

    unbroken, resumed = unbroken_and_resumed(lambda: build(nn.Linear(2, 2)), path, step=step, stops=(4,), steps=6)
    assert_same(contents(resumed), contents(unbroken))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("loose", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "cycle", "is_exact"),
    [  # b is a backward pass, c clips, r reads, s steps and z clears. The save falls between `before` and `after`.
        ("zbs", "", "zbs", True),
        ("bzbs", "", "bzbs", True),  # A GAN's discriminator.
        ("bszb", "bsz", "bbsz", True),
        ("bszb", "sz", "bsz", True),
        ("bszbs", "", "bsz", None),  # None: exact unless the loop zeroes in place.
        ("bs", "", "bsz", True),
        ("bbs", "", "bbsz", False),
        ("bcs", "", "bcsz", False),
        ("bbs", "z", "bbsz", True),  # The warning's advice.
        ("bc", "bcsz", "bcbcsz", True),
        ("br", "bsz", "bbsz", False),
        ("bszbM", "bsz", "bbsz", True),
        ("bszbSLb", "bsz", "bbbsz", True),
        ("bs", "", "bs", False),
    ],
)
@pytest.mark.sampled(2)
def test_a_state_built_just_to_save_resumes_exactly_or_warns(before, after, cycle, is_exact, loose, set_to_none, path):
    def run(calls):
        torch.manual_seed(0)
        model = nn.Linear(2, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        entries = {"weight": model.weight} if loose else {"model": model}
        actions = {
            "b": lambda: model(torch.randn(2)).square().sum().backward(),
            "c": lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
            "r": lambda: model.weight.grad.norm(),
            "s": optimizer.step,
            "M": lambda: ResumableState(**entries).save(path),
            "z": lambda: optimizer.zero_grad(set_to_none),
            "S": lambda: ResumableState(**entries, optimizer=optimizer).save(path),
            "L": lambda: reports.append(ResumableState(**entries, optimizer=optimizer).load(path)),
        }
        for call in calls:
            actions[call]()
        assert not model.weight._backward_hooks
        return model.weight

    reports, is_exact = [], set_to_none if is_exact is None else is_exact
    owes_clearing = before.endswith("s") and cycle.endswith("z") and not after
    unbroken = run(before + "S" + ("z" if owes_clearing else after) + cycle * 5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = run("LL" + after + cycle * 5)
    assert torch.equal(resumed, unbroken) == is_exact
    assert is_exact or "could not tell" in str(reports[-1]).splitlines()[0]
    if before == "bszb" and set_to_none:
        assert str(reports[-1]) == "Resumed exactly."
    assert ["probably not exact" in str(warning.message) for warning in caught] == ([] if is_exact else [True])


@pytest.mark.parametrize("set_to_none", [True, False])
def test_from_the_second_save_on_such_a_state_knows_what_has_been_used(set_to_none, path):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    stored = []
    for count in range(1, 10):
        loss_of(model).backward()
        if count % 3 == 0:
            optimizer.step()
        ResumableState(model, optimizer).save(path)
        gc.collect(0)
        stored.append(b"model/grads/" in path.read_bytes())
        if count % 3 == 0:
            optimizer.zero_grad(set_to_none)
    assert stored == [True, True, False] * 3
    gone = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert gone() is None
