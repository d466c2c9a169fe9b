"""A dict in memory loads as the file of that dict does."""

import io
import threading
from types import MappingProxyType

import pytest
import torch
from torch import nn

from resumable import MismatchError, ResumableState, UnsupportedError
from tests.support import Net, assert_same, contents, train

from . import samples


def build():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    return ResumableState(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2))


FORMS = {
    "weights": lambda s: {f"module.{key}": value for key, value in s.model.state_dict().items()},
    "checkpoint": lambda s: {"net": s.model.state_dict(), "optim": s.optimizer.state_dict(), "step": 3},
    "whole objects": lambda s: {"model": s.model, "optimizer": s.optimizer, "scheduler": s.scheduler},
    "our own": lambda s: s.state_dict(),
}


@pytest.mark.filterwarnings("ignore:Resuming from")
@pytest.mark.parametrize("form", FORMS)
def test_a_dict_gives_what_its_file_gives_and_is_not_shared(form):
    writer, from_dict, from_file = train(build(), 3), build(), build()
    data, before = FORMS[form](writer), contents(writer)
    assert from_dict.load(data) == from_file.load(io.BytesIO(samples.saved(data)))
    assert_same(contents(from_dict), contents(from_file))
    assert_same(contents(from_dict)["weights"], before["weights"])
    train(from_dict)
    assert_same(contents(writer), before)


def test_every_kind_of_value_comes_back_as_from_a_file():
    data = samples.plain_values() | samples.numpy_values() | samples.dense_tensors() | samples.special_tensors()
    from_dict, from_file = ResumableState(), ResumableState()
    from_dict.load({"values": data, "step": 1})
    from_file.load(io.BytesIO(samples.saved({"values": data, "step": 1})))
    assert repr(from_dict["values"]) == repr(from_file["values"])


def test_a_model_can_swap_its_own_layers():
    model = Net()
    first, second = model.fc1.weight.clone(), model.fc2.weight.clone()
    ResumableState(model).load(MappingProxyType(model.state_dict()), rename={"fc1": "fc2", "fc2": "fc1"})
    assert torch.equal(model.fc1.weight, second) and torch.equal(model.fc2.weight, first)


def test_ties_stay_ties_and_code_is_no_obstacle():
    def tied():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    writer, reader = tied(), tied()
    report = ResumableState(reader).load({"model": writer.state_dict(), "schedule": lambda step: 1})
    assert "tie" not in {change.kind for change in report.changes}
    assert_same(reader.state_dict(), writer.state_dict())


def test_a_dict_that_does_not_fit_changes_nothing():
    state = train(build())
    before = contents(state)
    with pytest.raises(MismatchError, match="head"):
        state.load(Net(classes=5).state_dict())
    with pytest.raises(UnsupportedError, match="lock"):
        state.load({"model": Net().state_dict(), "guard": threading.Lock()})
    assert_same(contents(state), before)
