"""Set-ups from torch's tutorials and other libraries, in which state sits where a state dict does not show it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from resumable import ResumableState, ResumeWarning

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


@pytest.mark.parametrize("is_done_by_code", [False, True])
@pytest.mark.parametrize("wrap", [parametrizations.orthogonal, parametrizations.weight_norm])
def test_a_weight_that_was_reparametrized_in_mid_run_comes_back_so(wrap, is_done_by_code, path):
    before, after = (ResumableState(nn.Sequential(nn.Linear(2, 2))) for _ in range(2))
    before.save(plain := path.with_name("plain.safetensors"))
    wrap(before.model[0])
    before.save(path)
    after.load(path, dry_run=True)
    assert type(after.model[0]) is nn.Linear
    if is_done_by_code:
        wrap(after.model[0])
    assert after.load(path).exact
    assert_same(after.model(torch.ones(2)), before.model(torch.ones(2)))
    assert before.load(plain).exact
    assert type(before.model[0]) is nn.Linear


@pytest.mark.parametrize("in_collection", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_metric_goes_on_from_its_updates(in_collection, persistent, path):
    torchmetrics = pytest.importorskip("torchmetrics")

    def build():
        parts = [torchmetrics.MeanMetric(), torchmetrics.CatMetric()]
        metric = torchmetrics.MetricCollection(parts) if in_collection else parts[0]
        metric.persistent(persistent)
        return ResumableState(mean=metric)

    unbroken, resumed = unbroken_and_resumed(build, path, step=lambda state: state.mean.update(torch.rand(2)))
    assert_same(resumed.mean.compute(), unbroken.mean.compute())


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
        accelerator.project_configuration.iteration = 2
        saved, accelerator.project_configuration.iteration = state.state_dict(), 0
        assert state.load_state_dict(saved).exact and accelerator.save_iteration == 2
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()


def test_logged_histories_add_nothing_to_the_printed_report():
    state = ResumableState()
    state.log(loss=1.0)
    assert str(ResumableState().load_state_dict(state.state_dict())) == "Resumed exactly."
