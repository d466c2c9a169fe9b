"""A load keeps the addresses of optimizer state and gradients, as a captured CUDA graph needs."""

import copy

import pytest
import torch
from torch import nn

from resumable import CorruptError, ResumableState, ResumeWarning, load_optimizer_state_dict, optimizer_state_dict

from ..support import Net, assert_same, contents, loss_of, train
from .test_fused import fuse


class OwnLoader(torch.optim.Adam):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


OPTIMIZERS = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), amsgrad=True),
    "fused kernel": lambda model: torch.optim.AdamW(model.parameters(), fused=True),
    "SGD": lambda model: torch.optim.SGD(model.parameters(), momentum=0.9),
    "Adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "NAdam": lambda model: torch.optim.NAdam(model.parameters()),
    "own loader": lambda model: OwnLoader(model.parameters()),
    "flat buffer": lambda model: torch.optim.Adam([fuse(list(model.parameters()))]),
}


def build(name="AdamW"):
    model = Net()
    return ResumableState(model, OPTIMIZERS[name](model))


def steps(state, count):
    for _ in range(count):
        state.optimizer.zero_grad(set_to_none=False)
        loss_of(state.model).backward()
        state.optimizer.step()
    return state


def held(state):
    moments = [tensor for table in state.optimizer.state.values() for tensor in table.values()]
    return [*moments, *(parameter.grad for parameter in state.model.parameters())]


@pytest.fixture
def graph(monkeypatch):
    """The allocator, as it describes itself once a graph has been captured."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: [{"segment_pool_id": pool} for pool in [(0, 0), (1, 0)]])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_live_state_and_gradients_are_filled_in_place(name, path):
    state = steps(build(name), 3)
    state.save(path)
    expected = copy.deepcopy(held(steps(state, 2)))
    before = held(state)
    assert state.load(path).exact
    assert [tensor.data_ptr() for tensor in held(state)] == [tensor.data_ptr() for tensor in before]
    assert_same(held(steps(state, 2)), expected)


def test_a_damaged_checkpoint_leaves_live_state_as_it_was(path):
    state = train(build(), 2)
    state.save(path)
    data = bytearray(path.read_bytes())
    data[-3000] ^= 1
    path.write_bytes(data)
    expected = contents(train(state))
    with pytest.raises(CorruptError):
        state.load(path)
    assert_same(contents(state), expected)


@pytest.mark.parametrize("trap", ["shared", "parameter", "gradient", "expanded", "transposed", "dtype"])
def test_live_state_that_does_not_fit_is_replaced(trap, path):
    state = train(build(), 2)
    state.save(path, grads=True)
    expected, weight = contents(state), state.model.fc1.weight
    table = state.optimizer.state[weight]
    table["exp_avg"] = {
        "shared": table["exp_avg_sq"],
        "parameter": weight.detach(),
        "gradient": weight.grad,
        "expanded": torch.zeros(6).expand(6, 6),
        "transposed": torch.zeros(6, 6).T,
        "dtype": torch.zeros(6, 6).double(),
    }[trap]
    state.load(path)
    assert_same(contents(state), expected)
    assert state.optimizer.state[weight]["exp_avg"].is_contiguous()


def test_a_dict_that_shares_the_live_state_is_read_before_it_is_overwritten():
    model = nn.ParameterList([torch.zeros(2), torch.zeros(2)])
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for index, parameter in enumerate(model):
        parameter.grad = torch.full((2,), float(index))
    optimizer.step()
    swapped = optimizer_state_dict(optimizer, model)
    swapped["param_groups"][0]["param_names"].reverse()
    load_optimizer_state_dict(optimizer, swapped, model)
    assert [optimizer.state[parameter]["momentum_buffer"][0].item() for parameter in model] == [1, 0]


def test_beside_a_graph_a_gradient_that_was_not_saved_is_zeroed_and_not_freed(path, graph):
    state = train(build(), 2)
    state.save(path)
    before = held(train(state))
    state.load(path)
    assert all(a is b for a, b in zip(held(state), before, strict=True)) and not state.model.fc1.weight.grad.any()


def test_state_that_a_graph_holds_and_the_checkpoint_lacks_is_named(path, graph):
    state = build()
    state.save(path)
    with pytest.warns(ResumeWarning, match="captured again"):
        assert not train(state).load(path).exact
