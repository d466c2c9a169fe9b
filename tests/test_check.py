import itertools

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from resumable import ResumableState

from .kinds.test_fused import fuse
from .kinds.test_module import Extra
from .support import Net, train


def found(state, **options):
    return [(finding.kind, finding.name) for finding in state.check(**options)]


def with_adam(model, **entries):
    return ResumableState(model, torch.optim.Adam(model.parameters()), **entries)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(2, 2, 2, bidirectional=True),
        lambda: nn.Transformer(4, 2, 1, 1, 4),
        lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
        lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.GRU(2, 2), "weight_hh_l0"),
        lambda: torch.compile(Net(), backend="eager"),
        lambda: torch.jit.script(nn.Linear(2, 2)),
        lambda: nn.DataParallel(Net()),
        lambda: nn.LazyLinear(2),
    ],
)
def test_ordinary_models_raise_no_alarm(make):
    assert found(with_adam(make()), device="cpu") == []


def test_an_ema_a_frozen_layer_and_a_flat_buffer_raise_no_alarm():
    model = Net()
    ema = AveragedModel(model)
    model.fc1.requires_grad_(False)
    optimizer = torch.optim.Adam([fuse([p for p in model.parameters() if p.requires_grad])])
    assert found(ResumableState(model, optimizer, ema=ema)) == []


def test_tensors_and_layers_in_plain_attributes_are_named():
    model = Net()
    model.head.anchors, model.extras = torch.ones(2), [nn.Linear(1, 1)]
    assert found(with_adam(model)) == [("unregistered-tensor", f"model/{n}") for n in ("extras", "head.anchors")]


def test_a_replaced_head_and_assigned_weights_leave_dead_parameters():
    state = with_adam(Net())
    state.model.head = nn.Linear(6, 2, bias=False)
    assert [kind for kind, _ in found(state)] == ["foreign-parameter"] * 2 + ["untrained-parameter"]
    state = with_adam(Net())
    state.model.load_state_dict(Net().state_dict(), assign=True)
    assert {kind for kind, _ in found(state)} == {"foreign-parameter", "untrained-parameter"}


def test_a_cast_after_training_leaves_state_behind():
    state = train(with_adam(Net()))
    state.model.double()
    assert ("stale-state", "optimizer/fc1.weight") in found(state)


def test_a_scheduler_on_another_optimizer_and_an_unstorable_value():
    state = with_adam(Net(), extra={"f": torch.empty(1, device="meta")})
    state.scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.Adam(state.model.parameters()), 1)
    assert found(state) == [("detached-scheduler", "scheduler"), ("unsupported-value", "extra")]


def test_a_state_too_large_for_the_device_is_measured():
    state = with_adam(nn.Linear(10**7, 10**7, bias=False, device="meta"))
    (finding,) = [finding for finding in state.check(device="cpu") if finding.kind == "device-memory"]
    assert f"{4 * 4 * 10**14:,} bytes" in finding.detail


def test_a_scheduler_that_is_no_entry():
    state = with_adam(Net())
    torch.optim.lr_scheduler.StepLR(state.optimizer, 30)
    assert found(state) == [("unregistered-scheduler", "optimizer")]


def test_a_tensor_in_extra_state_raises_no_alarm():
    model = Extra()
    model.seen = {"total": torch.ones(2)}
    assert found(ResumableState(model)) == []


def test_a_running_iterator_is_named_and_a_generator_is_not():
    model = Net()
    model.head.noise, model.head.draws = torch.Generator(), itertools.cycle([1, 2])
    assert found(ResumableState(model)) == [("unsaved", "model/head.draws")]
