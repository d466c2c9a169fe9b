import gc
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from resumable import ResumableState, ResumeWarning

from ..support import Net, assert_same, contents, loss_of, train, unbroken_and_resumed
from .test_fused import fuse

CLEARINGS = {
    "none": lambda state: state.optimizer.zero_grad(),
    "zeros": lambda state: state.optimizer.zero_grad(set_to_none=False),
    "model's zeros": lambda state: state.model.zero_grad(set_to_none=False),
}


def build():
    model = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
    scale = torch.ones((), requires_grad=True)
    return ResumableState(model, torch.optim.AdamW([*model.parameters(), scale], lr=0.1), scale=scale)


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("early", [False, True], ids=["cleared after the step", "cleared before the backward pass"])
@pytest.mark.parametrize("clearing", CLEARINGS)
@pytest.mark.sampled(2)
def test_a_stop_at_any_micro_step_with_a_layer_that_some_steps_leave_out(clearing, early, window, path):
    def step(state):
        if early and state.step % window == 0:
            CLEARINGS[clearing](state)
        x = state.model[0](torch.randn(3))
        (state.model[1](x) * state.scale if state.step // window % 2 == 0 else x).square().sum().backward()
        state.step += 1
        if state.step % window == 0:
            state.optimizer.step()
            if not early:
                CLEARINGS[clearing](state)

    for stops in [*((stop,) for stop in range(1, 8)), range(1, 8)]:
        unbroken, resumed = unbroken_and_resumed(build, path, step=step, stops=stops, steps=12)
        assert_same([contents(resumed), resumed.scale], [contents(unbroken), unbroken.scale])


@pytest.mark.parametrize(
    ("passes", "clips", "stops"), [(1, False, (1, 2, 5)), (1, True, (1, 2, 4)), (2, False, (1, 2, 5))]
)
def test_a_loop_that_never_clears_its_gradients_keeps_them(passes, clips, stops, path):
    def step(state):
        for _ in range(passes):
            state.model[0](torch.randn(3)).sum().backward()
        if clips:
            nn.utils.clip_grad_norm_(state.model.parameters(), 0.1)
        state.optimizer.step()

    unbroken, resumed = unbroken_and_resumed(build, path, step=step, stops=stops)
    assert_same(contents(resumed), contents(unbroken))
    unbroken.save(path, grads=False)
    assert not unbroken.load(path, dry_run=True).exact


def test_a_layer_that_joins_a_loop_which_zeroes_in_place_goes_on_with_zeros(path):
    def step(state):
        state.optimizer.zero_grad(set_to_none=False)
        state.model[state.step == 1](torch.randn(3)).sum().backward()
        state.optimizer.step()
        state.step += 1

    unbroken, resumed = unbroken_and_resumed(build, path, step=step, stops=(2,))
    assert_same(contents(resumed), contents(unbroken))


@pytest.mark.parametrize("cleared", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("fused", [False, True])
def test_a_save_after_a_step_holds_no_gradient(fused, steps, set_to_none, cleared, path):
    model = Net()
    optimizer = torch.optim.Adam([fuse(list(model.parameters()))] if fused else model.parameters())
    state = ResumableState(model, optimizer)
    for _ in range(steps):
        optimizer.zero_grad(set_to_none and not fused)
        loss_of(model).backward()
        optimizer.step()
    if cleared:
        optimizer.zero_grad(set_to_none and not fused)
    state.save(path)
    assert b"model/grads/" not in path.read_bytes()


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_gradients_that_are_older_than_the_state_are_stored_unless_it_is_told_not_to(with_optimizer, path):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        optimizer.step()
        loss_of(model).backward()
    state, expected = ResumableState(model, optimizer if with_optimizer else None), model.head.weight.grad.clone()
    state.save(path, grads=False)
    assert b"model/grads/" not in path.read_bytes() and state.load(path, dry_run=True).exact
    state.save(path)
    model.zero_grad()
    assert state.load(path).exact
    assert_same(model.head.weight.grad, expected)


def test_grads_false_says_so_only_if_it_drops_something(path):
    model = Net()
    state = train(ResumableState(model, torch.optim.Adam(model.parameters())), 2)
    state.save(path, grads=False)
    assert state.load(path).exact
    loss_of(model).backward()
    state.save(path, grads=False)
    with pytest.warns(ResumeWarning, match="grads=False"):
        assert not state.load(path).exact


def test_a_nested_state_dict_holds_unused_gradients_too():
    before, after = ResumableState(Net()), ResumableState(Net())
    loss_of(before.model).backward()
    after.load_state_dict(before.state_dict())
    assert_same(after.model.head.weight.grad, before.model.head.weight.grad)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs Tensor.grad_dtype")
def test_gradients_that_accumulate_in_a_wider_dtype_than_their_parameters(path):
    def build():
        model = nn.Linear(3, 3, bias=False).bfloat16()
        model.weight.grad_dtype = torch.float32
        return ResumableState(model)

    def step(state):
        state.model(torch.randn(3).bfloat16()).square().sum().backward()
        state.step += 1
        if state.step == 2:
            state.model.zero_grad(set_to_none=False)

    unbroken, resumed = unbroken_and_resumed(build, path, step=step)
    assert_same(resumed.model.weight.grad, unbroken.model.weight.grad)


FIRST_STEPS = {
    "never cleared": "learn(); save()",
    "only another optimizer's": "other.zero_grad(); learn(); save(); other.zero_grad()",
    "turned off": "off and optimizer.zero_grad(); learn(); save()",
    "cleared first": "optimizer.zero_grad(); learn(); save()",
    "cleared first, if it is time": "state.step % 1 or optimizer.zero_grad(); learn(); save()",
    "cleared after the save": "learn(); save(); optimizer.zero_grad()",
    "cleared after the save, if it is time": "learn(); save(); state.step % 1 or model.zero_grad()",
    "cleared by a function": "learn(); save(); clear(owner=model)",
    "cleared in a comprehension": "learn(); save(); [it.zero_grad() for it in (other, optimizer)]",
    "turned off in a function": "maybe_clear(off); learn(); save()",
    "only another's, by hand": "learn(); save(); clear(owner=spare)",
    "cleared after a callback's save": "learn(); call_back(save); state.step % 1 or optimizer.zero_grad()",
    "added to afterwards, as in a GAN": "learn(); model(torch.randn(3)).sum().backward(); save(); model.zero_grad()",
    "likewise, and zeroed": "learn(); model(torch.randn(3)).sum().backward(); save(); optimizer.zero_grad(False)",
    "likewise, and kept": "learn(); model(torch.randn(3)).sum().backward(); save(); maybe_clear(off)",
    "zeroed at once": "learn(); save(); torch._foreach_zero_([p.grad for p in model.parameters()])",
    "zeroed by hand": "learn(); save(); [p.grad.data.zero_() for p in model.parameters()]",
}
IN_DOUBT = "Resumed, but the save could not tell whether the next step needs the gradients of model."
FIRST_STEPS_SCRIPT = """
def main(path, resumes, off=False):
    torch.manual_seed(0)
    model, spare = nn.Linear(3, 3), nn.Linear(1, 1)
    optimizer, other = (torch.optim.SGD(it.parameters(), 0.1) for it in (model, spare))
    state = ResumableState(model, optimizer)
    def learn():
        model(torch.randn(3)).sum().backward()
        optimizer.step()
        state.step += 1
    def save():
        if state.step == 1:
            state.save(path)
    def maybe_clear(is_on):
        if not is_on:
            return
        optimizer.zero_grad()
    def call_back(*callbacks):
        for callback in callbacks:
            callback()
    def clear(unused=None, owner=None):
        for parameter in owner.parameters():
            parameter.grad = None
    if resumes:
        verdicts.append(str(state.load(path)).splitlines()[0])
    model.zero_grad() if not resumes else None
    while state.step < 5:
        {}
    return contents(state)
"""


@pytest.mark.parametrize("body", FIRST_STEPS)
def test_a_resume_from_the_first_step_is_exact_wherever_the_loop_clears(body, path):
    exec(FIRST_STEPS_SCRIPT.format(FIRST_STEPS[body]), names := dict(globals(), verdicts=[]))
    unbroken = names["main"](path, resumes=False)
    assert_same(names["main"](path, resumes=True), unbroken)
    clears_on_a_condition = re.search(r"save.*; (state.step % 1 or|maybe_clear)", FIRST_STEPS[body])
    assert names["verdicts"] == [IN_DOUBT if clears_on_a_condition else "Resumed exactly."]


@pytest.mark.parametrize(
    "clearing", ["state.step % 2 or optimizer.zero_grad()", "state.step % 2 and model.zero_grad()"]
)
@pytest.mark.parametrize("more", ["", "model(torch.randn(3)).sum().backward(); "])
def test_a_clearing_after_the_save_that_has_a_condition_is_on_the_first_line(more, clearing, path):
    exec(FIRST_STEPS_SCRIPT.format(f"learn(); {more}save(); {clearing}"), names := dict(globals(), verdicts=[]))
    names["main"](path, resumes=False)
    names["main"](path, resumes=True)
    assert names["verdicts"] == [IN_DOUBT]


def test_grads_false_after_the_first_step_keeps_the_zeros_of_a_loop_that_clears_on_a_condition(path):
    state = build()
    for step in range(1):
        if step % 2 == 0:
            state.optimizer.zero_grad(set_to_none=False)
        state.model[0](torch.randn(3)).sum().backward()
        state.optimizer.step()
    state.save(path, grads=False)
    state = build()
    assert state.load(path).exact and torch.equal(state.model[0].weight.grad, torch.zeros(3, 3))


def test_a_loose_parameter_that_is_cleared_after_the_first_steps_save(path):
    state = build()
    for _ in range(1):
        state.scale.backward()
        state.optimizer.step()
        state.save(path)
        state.optimizer.zero_grad()
    state = build()
    assert str(state.load(path)) == "Resumed exactly." and not state.scale.grad


def test_a_clearing_after_a_save_drops_nothing_if_the_loop_goes_back_or_steps_first():
    state = build()
    for _ in range(2):
        state.model[0](torch.randn(3)).sum().backward()
        grad, snapshot = state.model[0].weight.grad.clone(), state.state_dict()
        state.model.zero_grad()
        state.load(snapshot)
        assert_same(state.model[0].weight.grad, grad)
    snapshots = []
    for _ in range(2):
        snapshots.append(state.state_dict())
        state.optimizer.step()
        state.model.zero_grad()
    state.load(snapshots[0])
    assert_same(state.model[0].weight.grad, grad)


class ClearsOnlyAfterAStep(torch.optim.SGD):
    """As accelerate's wrapper does."""

    has_stepped = False

    def zero_grad(self):
        if self.has_stepped:
            super().zero_grad()


def test_what_only_may_clear_after_a_save_drops_nothing(path):
    model = nn.Linear(3, 1)
    state = ResumableState(model, ClearsOnlyAfterAStep(model.parameters()))
    owners = [nn.Linear(1, 1), model]
    for turn in range(1):
        model(torch.ones(3)).backward()
        state.save(path)
        state.optimizer.zero_grad()
        model.weight.grad[0, 0] = 0
        owners[turn % 2].zero_grad()
    state.load(path)
    assert_same(model.weight.grad, torch.ones(1, 3))


OUTSIDE_A_LOOP = {  # The first step, each later one, and whether the save holds gradients.
    "never cleared": ("learn()", "learn()", True),
    "in a library's loop": ("in_a_pool(learn)", "in_a_pool(learn)", True),
    "cleared only once": ("optimizer.zero_grad(); learn()", "learn()", True),
    "likewise, in one function": ("optimizer.zero_grad(); backward(); optimizer.step()", "learn()", True),
    "cleared first": ("learn(clear_first=True)", "learn(clear_first=True)", True),
    "cleared by the function": ("descend()", "descend()", False),
    "likewise, in a library's loop": ("in_a_pool(descend)", "in_a_pool(descend)", False),
    "cleared by the caller": ("learn()", "optimizer.zero_grad(); learn()", False),
}
OUTSIDE_A_LOOP_SCRIPT = """
def main(path, resumes):
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    state = ResumableState(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    def backward():
        model(torch.randn(3)).sum().backward()
    def learn(clear_first=False):
        if clear_first:
            optimizer.zero_grad()
        backward()
        optimizer.step()
    def descend():
        optimizer.zero_grad()
        learn()
    if resumes:
        assert str(state.load(path)) == "Resumed exactly."
    else:
        {}
        state.save(path)
    for _ in range(4):
        {}
    return contents(state)
"""


def in_a_pool(step):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()


@pytest.mark.parametrize("name", OUTSIDE_A_LOOP)
def test_so_is_one_from_a_first_step_outside_the_users_loops(name, path):
    first, later, holds_gradients = OUTSIDE_A_LOOP[name]
    exec(OUTSIDE_A_LOOP_SCRIPT.format(first, later), names := dict(globals()))
    unbroken = names["main"](path, resumes=False)
    assert (b"model/grads/" in path.read_bytes()) == holds_gradients
    assert_same(names["main"](path, resumes=True), unbroken)


def test_a_librarys_first_step_warns_if_the_resumed_loop_never_clears(path):
    def step(state):
        state.model[0](torch.randn(3)).sum().backward()
        in_a_pool(state.optimizer.step)

    step(state := build())
    state.save(path)
    (state := build()).load(path)
    with pytest.warns(ResumeWarning, match="does not clear the gradients of model"):
        for _ in range(3):
            step(state)


@pytest.mark.parametrize("steps", [2, 3])
def test_a_loose_parameters_used_gradient_is_not_stored(steps, path):
    state = build()
    for _ in range(steps):
        state.optimizer.zero_grad(set_to_none=False)
        state.scale.backward()
        state.optimizer.step()
    state.save(path)
    assert state.load(path).exact and not state.scale.grad.any()


def test_an_optimizer_that_joins_the_state_inside_a_window(path):
    state = ResumableState(model := Net())
    loss_of(model).backward()
    ResumableState(model)
    state.optimizer = torch.optim.Adam(model.parameters())
    state.save(path)
    assert b"model/grads/" in path.read_bytes()


def test_a_state_built_just_to_save_between_windows_spares_the_next_one_its_guess(path):
    optimizer = torch.optim.Adam((model := Net()).parameters())
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()
    ResumableState(model, optimizer).save(path)
    gc.collect()
    loss_of(model).backward()
    unused = [parameter.grad.clone() for parameter in model.parameters()]  # A step is not their only reader.
    ResumableState(model, optimizer).save(path)
    optimizer.zero_grad()
    assert str(ResumableState(model, optimizer).load(path)).strip() == "Resumed exactly."
    assert_same([parameter.grad for parameter in model.parameters()], unused)
