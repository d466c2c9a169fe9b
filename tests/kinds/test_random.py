import numpy as np
import pytest
import torch
from torch import nn

from resumable import ResumableState


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="NumPy 1.25 added spawn")
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.Philox])
def test_a_numpy_generator_spawns_the_children_that_it_would_have(make, path):
    before, after = make(), make()  # Each with entropy of its own.
    before.spawn(2)
    ResumableState(g=before).save(path)
    assert ResumableState(g=after).load(path).exact
    children = [np.random.default_rng(generator.spawn(1)[0]) for generator in (before, after)]
    assert children[0].random() == children[1].random()


class OnCuda(nn.Parameter):
    is_cuda = True


@pytest.mark.parametrize(
    ("layers", "dropout", "cudnn", "named"), [(2, 0.1, True, True), (2, 0, True, False), (2, 0.1, False, False)]
)
def test_dropout_inside_a_stacked_rnn_on_cudnn_is_named(layers, dropout, cudnn, named, path, monkeypatch):
    state = ResumableState(nn.ModuleDict({"encoder": nn.LSTM(2, 2, layers, dropout=dropout)}))
    state.save(path)
    assert state.load(path).exact
    state.model.encoder.weight_hh_l0.__class__ = OnCuda
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
    report = state.load(path, dry_run=True)
    assert (report.exact, "model/encoder: cuDNN" in str(report)) == (not named, named)


class DeviceGenerator:
    state = torch.zeros(1, dtype=torch.uint8)

    def manual_seed(self, seed):
        self.state = torch.tensor([seed], dtype=torch.uint8)

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_a_generator_restored_before_the_device_starts_outlives_an_earlier_seed(name, path, monkeypatch):
    """Torch's own queue and `_lazy_init` run here, over a stand-in for the driver."""
    backend, generator = getattr(torch, name), DeviceGenerator()
    stand_ins = {"default_generators": (generator,), "_cudart": object(), "_is_compiled": lambda: True}
    stand_ins |= {"is_available": lambda: True, "device_count": lambda: 1, "current_device": lambda: 0}
    for attribute, value in stand_ins.items():
        monkeypatch.setattr(backend, attribute, value, raising=False)
    for attribute in (f"_{name}_init", f"_{name}_getDeviceCount"):
        monkeypatch.setattr(torch._C, attribute, lambda: 1, raising=False)

    def new_process():
        monkeypatch.setattr(backend, "_initialized", False)
        monkeypatch.setattr(backend, "_queued_calls", [])
        monkeypatch.setattr(backend, "_lazy_seed_tracker", type(backend._lazy_seed_tracker)())
        torch.manual_seed(1)

    new_process()
    backend.init()
    generator.manual_seed(7)
    ResumableState().save(path)
    new_process()
    assert ResumableState().load(path).exact and not backend.is_initialized()
    backend.init()
    assert generator.state == 7
