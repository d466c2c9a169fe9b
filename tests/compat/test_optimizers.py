import warnings

import pytest
import torch
from torch.optim import lr_scheduler as lr

from resumable._compat import optimizers as private
from resumable._graph.forms import form_for_class


@pytest.fixture
def optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)


def test_hooks(optimizer):
    optimizer.register_state_dict_post_hook(print)
    assert private.has_hooks(optimizer, "state_dict") and not private.has_hooks(optimizer, "load_state_dict")


def test_an_optimizer_that_is_rebuilt_without_its_constructor_runs_step_hooks():
    class Own(torch.optim.Optimizer):
        def step(self):
            pass

    rebuilt, calls = form_for_class(Own).make(None, []), []
    vars(rebuilt).update(vars(torch.optim.Optimizer([torch.zeros(1)], {})))
    rebuilt.register_step_post_hook(lambda *arguments: calls.append(1))
    rebuilt.step()
    assert calls == [1]


def test_a_scheduler_leaves_its_marks(optimizer):
    assert not private.has_scheduler(optimizer)
    _scheduler = lr.StepLR(optimizer, 1)
    assert private.has_scheduler(optimizer) and not private.stepped_under_scheduler(optimizer)
    optimizer.step()
    assert private.stepped_under_scheduler(optimizer)


def test_a_scheduler_steps_on_a_stand_in(optimizer):
    scheduler = lr.ExponentialLR(optimizer, 0.5)
    scheduler.optimizer, scheduler.last_epoch = private.stand_in_optimizer([{"lr": 1.0}], {}), -1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        private.first_step(scheduler)()
        scheduler.step()
    assert private.last_rates(scheduler) == private.closed_form_rates(scheduler)() == [0.5]
    assert private.step_count(scheduler) == 2


def test_arguments(optimizer):
    inner = [lr.ConstantLR(optimizer), lr.ConstantLR(optimizer)]
    sequence = lr.SequentialLR(optimizer, inner, [3])
    assert (private.members(sequence), private.milestones(sequence)) == (inner, [3])
    assert private.scale_function(lr.CyclicLR(optimizer, 0.1, 1, scale_fn=abs)) is abs
    assert len(private.phases(lr.OneCycleLR(optimizer, 1, 10))) == 2


def test_every_flag_of_a_scheduler_is_known_to_be_transient(optimizer):
    flags = {name for name, value in vars(lr.StepLR(optimizer, 1)).items() if isinstance(value, bool)}
    assert flags - {"verbose"} <= private.TRANSIENT
