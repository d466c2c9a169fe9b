import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from resumable import ResumableState
from resumable.testing import assert_resumes

from .support import Net, run_python, train


def build():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    return ResumableState(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3))


def test_a_sound_set_up_passes_after_real_interruptions():
    built = []
    assert_resumes(lambda: built.append(build()) or built[-1], train, stops=(0, 2, 4))
    assert [state.step for state in built] == [6, 0, 2, 4, 6]


def test_an_unregistered_scheduler_is_named():
    schedulers = {}

    def forgetful():
        state = build()
        schedulers[id(state)], state.scheduler = state.scheduler, None
        return state

    with pytest.raises(AssertionError, match=r"(?s)After step 3.*optimizer/groups/0/lr.*scheduler"):
        assert_resumes(forgetful, lambda state: schedulers[id(train(state))].step())


class Ema(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.updates = 0


def test_a_count_in_a_plain_attribute_is_named():
    def with_ema():
        state = build()
        state.ema = Ema()
        return state

    def step(state):
        train(state).ema.updates += 1
        state.ema.mean.lerp_(state.model.head.bias.detach(), 1 / state.ema.updates)

    with pytest.raises(AssertionError, match=r"(?s)After step 3.*ema/mean.*ema/updates \(2 unbroken, 0 resumed"):
        assert_resumes(with_ema, step)


def test_a_private_generator_is_named():
    def noisy():
        state = build()
        state.model.drop.noise = torch.Generator().manual_seed(0)
        state.model.drop.register_forward_hook(lambda module, _, out: out + torch.rand(6, generator=module.noise))
        return state

    with pytest.raises(AssertionError, match=r"(?s)model/fc1\.weight.*model/drop\.noise \(a generator"):
        assert_resumes(noisy, train)


def test_a_check_that_could_not_fail_is_refused():
    state = build()
    with pytest.raises(ValueError, match="new objects"):
        assert_resumes(lambda: state, train)
    with pytest.raises(ValueError, match="step after it"):
        assert_resumes(build, train, stops=(6,))


def test_importing_needs_no_pytest_and_nothing_heavy():
    heavy = "{'pytest', 'fsspec', 'matplotlib', 'torch.distributed.checkpoint'}"
    assert run_python(f"import sys, resumable.testing; print({heavy} & set(sys.modules))").stdout == "set()\n"


def test_a_mode_that_was_switched_mid_run_is_named():
    def step(state):
        if train(state).step == 1:
            state.model.drop.eval()

    with pytest.raises(AssertionError, match=r"model/drop\.training \(False unbroken, True resumed"):
        assert_resumes(build, step)


def test_a_generator_that_has_had_no_effect_yet_is_named():
    def noisy():
        state = build()
        state.model.drop.helper = SimpleNamespace(generators=[random.Random(0)])
        return state

    with pytest.raises(AssertionError, match=r"may part later.*model/drop\.helper/generators/0 is a generator"):
        assert_resumes(noisy, lambda state: train(state).model.drop.helper.generators[0].random())


@pytest.mark.filterwarnings("ignore::resumable.ResumeWarning")
def test_a_load_that_is_not_exact_fails_even_if_the_steps_agree():
    def build_frozen():
        state = build()
        state.model.spare = nn.Linear(1, 1).requires_grad_(False)
        return state

    with pytest.raises(AssertionError, match=r"(?s)may part later.*was trainable when saved"):
        assert_resumes(build_frozen, lambda state: train(state).model.spare.requires_grad_())
