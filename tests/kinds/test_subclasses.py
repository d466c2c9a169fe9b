import pytest
import torch
from torch import nn

from resumable import ResumableState, UnsupportedError

from ..support import assert_same, unbroken_and_resumed


class Scaled(torch.Tensor):
    pass


def scaled(value, cls=Scaled):
    tensor = torch.full((2,), value).as_subclass(cls)
    tensor.scale = torch.tensor(value)
    return tensor


def linear():
    model = nn.Linear(2, 2)
    return ResumableState(model, torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("cls", [Scaled, torch.Tensor])
def test_optimizer_state_keeps_its_class_and_attributes(cls, path):
    before, after = linear(), linear()
    before.optimizer.state[before.model.bias]["moment"] = scaled(0.5, cls)
    before.save(path)
    assert after.load(path).exact
    moment = after.optimizer.state[after.model.bias]["moment"]
    assert (type(moment), moment.tolist(), moment.scale) == (cls, [0.5, 0.5], 0.5)


def test_a_class_that_no_other_process_could_find_is_refused(path):
    state = linear()
    state.optimizer.state[state.model.bias]["moment"] = scaled(1.0, type("Local", (torch.Tensor,), {}))
    with pytest.raises(UnsupportedError, match="Local"):
        state.save(path)


def test_a_value_keeps_its_class_in_place_or_anew(path):
    ResumableState(kept=scaled(0.5), new=[scaled(2.0)]).save(path)
    kept = scaled(0.0)
    state = ResumableState(kept=kept, new=[])
    assert state.load(path).exact and state.kept is kept
    assert [(type(t), t.tolist(), t.scale) for t in (kept, *state.new)] == [(Scaled, [v, v], v) for v in (0.5, 2.0)]


@pytest.mark.parametrize("name", ["AdamW8bit", "Adam4bit", "AdamFp8"])
def test_torchaos_low_bit_optimizers_resume(name, path):
    optim = pytest.importorskip("torchao.optim")

    def build():
        model = nn.Linear(64, 64)
        return ResumableState(model, getattr(optim, name)(model.parameters()))

    def step(state):
        state.optimizer.zero_grad()
        state.model(torch.randn(4, 64)).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):
            state.optimizer.step()

    unbroken, resumed = unbroken_and_resumed(build, path, step=step)
    assert type(resumed.optimizer.state[resumed.model.weight]["exp_avg"]) is not torch.Tensor
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
