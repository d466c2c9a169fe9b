"""Optimizers over one flat buffer, of which the model's parameters are views."""

import pytest
import torch
from torch import nn

from resumable import MismatchError, ResumableState, ResumeWarning

from ..support import Net, loss_of, unbroken_and_resumed


def fuse(parameters, padding=3):
    flat = nn.Parameter(torch.zeros(sum(p.numel() + padding for p in parameters), device=parameters[0].device))
    flat.grad, start = torch.zeros_like(flat), 0
    for parameter in parameters:
        window = slice(start, start + parameter.numel())
        parameter.data = flat.data[window].view_as(parameter).copy_(parameter.data)
        parameter.grad, start = flat.grad[window].view_as(parameter), window.stop + padding
    return flat


def build(layout, cls=torch.optim.Adam, classes=3, **options):
    model = Net(classes)
    parameters = list(model.parameters())[:: -1 if layout == "reversed" else 1]
    return ResumableState(model, cls(parameters if layout == "unfused" else [fuse(parameters)], lr=0.01, **options))


def step(state):
    state.optimizer.zero_grad(set_to_none=False)
    loss_of(state.model).backward()
    state.optimizer.step()


@pytest.mark.parametrize(("cls", "options"), [(torch.optim.Adam, {}), (torch.optim.SGD, {"momentum": 0.9})])
@pytest.mark.parametrize(("first", "second"), [("fused", "reversed"), ("fused", "unfused"), ("unfused", "fused")])
def test_a_flat_buffer_resumes_in_any_order_or_unfused(first, second, cls, options, path):
    unbroken, resumed = unbroken_and_resumed(
        lambda: build(first, cls, **options), path, rebuild=lambda: build(second, cls, **options), step=step
    )
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))


def test_a_skipped_member_gets_second_moments_that_suit_the_shared_step(path):
    saved, state = build("fused"), build("reversed")
    step(saved)
    saved.save(path)
    state.load(path, skip=["head.*"])
    (moments,) = state.optimizer.state.values()
    assert not moments["exp_avg"][:3].any() and (moments["exp_avg_sq"][:3] > 0).all() and moments["step"] == 1


def test_members_with_different_step_counts_cannot_share_a_buffer(path):
    saved = build("unfused")
    step(saved)
    saved.optimizer.state[saved.model.head.bias]["step"] += 1
    saved.save(path)
    with pytest.raises(MismatchError, match="different values of step"):
        build("fused").load(path)


def test_a_pending_gradient_stays_a_view_of_the_buffer(path):
    saved, state = build("fused"), build("reversed")
    loss_of(saved.model).backward()
    saved.save(path, grads=True)
    state.load(path)
    assert torch.equal(state.optimizer.param_groups[0]["params"][0].grad[:3], saved.model.head.bias.grad)


def test_state_that_is_factored_only_when_unfused_restarts(path):
    saved, state = build("fused", torch.optim.Adafactor), build("unfused", torch.optim.Adafactor)
    step(saved)
    saved.save(path)
    with pytest.warns(ResumeWarning, match=r"fc1\.weight.*unfactored"):
        state.load(path)
    step(state)
