"""Set-ups from torch's tutorials and other libraries, in which state sits where a state dict does not show it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from resumable import MismatchError, ResumableState, ResumeWarning

from ..support import Net, assert_same, loss_of, unbroken_and_resumed


def test_optimizers_in_a_dict_by_parameter_that_step_in_the_backward_pass(path):
    def build():
        model = Net()
        optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in model.parameters()}

        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(update)
        return ResumableState(model, optimizers=optimizers)

    unbroken, resumed = unbroken_and_resumed(build, path, step=lambda state: loss_of(state.model).backward())
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize("wrap", [lambda layer: prune.l1_unstructured(layer, "weight", 2), parametrizations.orthogonal])
def test_a_weight_that_was_pruned_or_reparametrized_in_mid_run_is_offered_no_rename(wrap, path):
    before, after = (ResumableState(nn.Sequential(nn.Linear(2, 2))) for _ in range(2))
    wrap(before.model[0])
    before.save(path)
    with pytest.raises(MismatchError, match="do the same to it before the load") as error:
        after.load(path)
    assert "rename=" not in str(error.value)
    wrap(after.model[0])
    assert after.load(path).exact
    assert_same(after.model(torch.ones(2)), before.model(torch.ones(2)))


@pytest.mark.parametrize("in_collection", [False, True])
def test_a_metric_whose_updates_are_not_saved_spoils_exact(in_collection, path):
    torchmetrics = pytest.importorskip("torchmetrics")
    metric = torchmetrics.MetricCollection([torchmetrics.MeanMetric()]) if in_collection else torchmetrics.MeanMetric()
    state = ResumableState(mean=metric)
    metric.update(1.0)
    state.save(path)
    with pytest.warns(ResumeWarning, match=r"persistent\(True\)"):
        assert not state.load(path).exact
    metric.reset()
    assert state.load_state_dict(state.state_dict()).exact
    metric.persistent(True)
    metric.update(1.0)
    assert state.load_state_dict(state.state_dict()).exact


def test_a_save_inside_the_window_of_an_accelerator_that_is_no_entry_spoils_exact(path):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    try:
        model = Net()
        state = ResumableState(*accelerator.prepare(model, torch.optim.Adam(model.parameters())))
        with accelerator.accumulate(state.model):
            accelerator.backward(loss_of(state.model))
        state.save(path)
        with pytest.warns(ResumeWarning, match="accelerator=accelerator"):
            assert not state.load(path).exact
        state.accelerator = accelerator
        assert state.load_state_dict(state.state_dict()).exact
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()


def test_logged_histories_add_nothing_to_the_printed_report():
    state = ResumableState()
    state.log(loss=1.0)
    assert str(ResumableState().load_state_dict(state.state_dict())) == "Resumed exactly."
