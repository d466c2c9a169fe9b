import random
import time
from types import SimpleNamespace

import pytest
import torch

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


def test_a_scheduler_that_no_entry_holds_comes_first():
    scheduler = None

    def forgetful():
        nonlocal scheduler
        state = build()
        scheduler, state.scheduler = state.scheduler, None
        return state

    def step(state):
        train(state)
        scheduler.step()

    with pytest.raises(
        AssertionError, match=r"(?s)^scheduler\.last_epoch: 2 before the stop, 0 after.*step 3"
    ) as failure:
        assert_resumes(forgetful, step)
    assert "resumable/" not in str(failure.getrepr(style="long"))


def test_attributes_and_plain_objects_resume():
    def with_helpers():
        model = Net()
        model.drop.noise = torch.Generator().manual_seed(0)
        model.drop.register_forward_hook(lambda module, _, out: out + torch.rand(6, generator=module.noise))
        game = SimpleNamespace(dice=random.Random(0), score=0.0, started=0.0)
        return ResumableState(model, torch.optim.AdamW(model.parameters()), game=game)

    def step(state):
        train(state).game.score += state.game.dice.random()
        state.game.started = time.time()

    assert_resumes(with_helpers, step)


def test_a_variable_that_outlives_the_state_is_named():
    calls = []

    def step(state):
        calls.append(None)
        train(state).game.score += len(calls)

    with pytest.raises(AssertionError, match=r"(?s)^The steps change calls.*neither was resumed.*game\.score"):
        assert_resumes(
            lambda: ResumableState(model := Net(), torch.optim.SGD(model.parameters()), game=SimpleNamespace(score=0)),
            step,
        )


def test_a_generator_that_has_had_no_effect_yet_is_named():
    outside = {}

    def noisy():
        outside["dice"] = random.Random(0)
        return build()

    with pytest.raises(AssertionError, match=r"(?s)^outside\.dice: a random generator, not restored.*may part later"):
        assert_resumes(noisy, lambda state: (train(state), outside["dice"].random()))


@pytest.mark.filterwarnings("ignore::resumable.ResumeWarning")
def test_a_load_that_is_not_exact_fails_even_if_the_steps_agree():
    def with_iterator():
        state = build()
        state.model.counts = (count for count in range(99))
        return state

    with pytest.raises(AssertionError, match=r"(?s)counts.*may part later"):
        assert_resumes(with_iterator, lambda state: next(train(state).model.counts))


@pytest.mark.parametrize(
    "step", [lambda state: None, lambda state: setattr(state, "step", state.step + torch.rand(1).numel())]
)
def test_steps_that_change_nothing_fail(step):
    with pytest.raises(AssertionError, match="change nothing"):
        assert_resumes(build, step)


def test_a_check_that_could_not_fail_is_refused():
    state = build()
    with pytest.raises(ValueError, match="new objects"):
        assert_resumes(lambda: state, train)
    with pytest.raises(ValueError, match="step after it"):
        assert_resumes(build, train, stops=(6,))


def test_importing_needs_no_pytest_and_nothing_heavy():
    heavy = "{'pytest', 'fsspec', 'matplotlib', 'torch.distributed.checkpoint'}"
    assert run_python(f"import sys, resumable.testing; print({heavy} & set(sys.modules))").stdout == "set()\n"
