"""What DDP and FSDP2 carry between passes: in the middle of an accumulation window, and in a communication hook."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook

import resumable
from resumable import ResumableState, ResumeWarning

from ..support import assert_same, kinds, loss_of, seed, train
from .jobs import buffers, build, gathered


class Centred(nn.Module):
    """Training reads a buffer that differs by rank, and a pass uses one of two heads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
        self.heads = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))

    def forward(self, x, head=0):
        return self.heads[head](x - self.mean.lerp_(x.mean(0), 0.5))


def build_ddp(start):
    seed(start)
    model = nn.parallel.DistributedDataParallel(Centred(), find_unused_parameters=True)
    seed(start + 1 + dist.get_rank())
    return ResumableState(model, torch.optim.AdamW(model.parameters()), process_group=dist.group.WORLD)


PASSES = ["no_sync", "step", "no_grad", "step"]


def one_pass(state):
    kind = PASSES[state.step]
    with {"no_sync": state.model.no_sync, "no_grad": torch.no_grad, "step": nullcontext}[kind]():
        loss = state.model(torch.randn(4, 6), head=int(kind == "step")).square().mean()
        if kind != "no_grad":
            loss.backward()
    if kind == "step":
        state.optimizer.step()
        state.optimizer.zero_grad()
    state.step += 1


def stop_ddp_at_each_pass(path):
    unbroken = build_ddp(0)
    for _ in PASSES:
        one_pass(unbroken)
    state = build_ddp(0)
    for _ in PASSES:
        one_pass(state)
        state.save(path)
        state = build_ddp(50)
        assert state.load(path).exact
    assert_same((gathered(state), buffers(state)), (gathered(unbroken), buffers(unbroken)))


def test_ddp_resumes_after_any_kind_of_pass(ranks, path):
    ranks(2, stop_ddp_at_each_pass, path)


def held_back(state):
    state.model.set_requires_gradient_sync(False)
    loss_of(state.model).backward()
    state.model.set_requires_gradient_sync(True)
    return state


def stop_fsdp_in_a_window(path):
    unbroken = gathered(train(held_back(train(build("fsdp")))))
    state = held_back(train(build("fsdp")))
    state.save(path)
    assert_same(gathered(train(state)), unbroken)
    with pytest.warns(ResumeWarning, match="FSDP had not reduced yet"):
        assert kinds(build("fsdp").load(path)) == {"unsaved"}

    state.save(path)
    expected = gathered(train(state))
    assert held_back(state).load(path).exact  # As a rollback does. The abandoned window must not reach the next step.
    assert_same(gathered(train(state)), expected)


def test_fsdp_says_that_held_gradients_are_not_saved_and_drops_them_at_a_load(ranks, path):
    ranks(2, stop_fsdp_in_a_window, path)


def averaging_three_steps(start, *, as_entry):
    """This hook counts steps, and leaves the gradients of later ones to each rank."""
    state, alone = build("fixed", start=start), dist.new_subgroups(1)[0]
    hook = PostLocalSGDState(None, alone, start_localSGD_iter=3)
    state.model.register_comm_hook(hook, post_localSGD_hook)
    if as_entry:
        state.hook = hook
    return state


def hooks(path):
    train(averaging_three_steps(0, as_entry=False), 2).save(path)
    with pytest.warns(ResumeWarning, match="hook had a PostLocalSGDState"):
        assert kinds(averaging_three_steps(50, as_entry=False).load(path)) == {"unsaved"}

    resumable.register(
        PostLocalSGDState, get_state=lambda hook: hook.iter, set_state=lambda h, n: setattr(h, "iter", n)
    )
    state = train(averaging_three_steps(0, as_entry=True), 2)
    state.save(path)
    expected = gathered(train(state, 2))
    state = averaging_three_steps(50, as_entry=True)
    assert state.load(path).exact
    assert_same(gathered(train(state, 2)), expected)

    state = build("ddp")
    state.model.register_comm_hook(dist.group.WORLD, fp16_compress_hook)
    train(state).save(path)
    assert state.load(path).exact


def test_the_state_of_a_communication_hook_is_an_entry_or_is_named_as_lost(ranks, path):
    ranks(2, hooks, path)
