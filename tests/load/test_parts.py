"""`only=`, and modules on the meta device."""

import re
import warnings

import pytest
import torch
from torch import nn

from resumable import CorruptError, MismatchError, ResumableState, ResumeWarning

from ..support import Net, assert_same, contents, train


def build(device="cpu"):
    with torch.device(device):
        model = Net()
    model.fc2.weight = model.fc1.weight
    optimizer = torch.optim.AdamW(model.parameters())
    return ResumableState(model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer), best=torch.rand(1).item())


def everything(state):
    moments = {name: value for name, value in contents(state).items() if name not in ("weights", "step")}
    found = {"optimizer": moments, "scheduler": state.scheduler.last_epoch, "rng": torch.get_rng_state()}
    found |= {"step": state.step, "best": state.best, "loss": list(state.metrics.get("loss", ()))}
    return found | {name: value.clone() for name, value in state.model.state_dict().items()}


@pytest.mark.parametrize(
    ("only", "restored"),
    [
        ("head.*", ("head",)),
        (["model/fc2.weight", "best"], ("fc1.weight", "fc2.weight", "best")),
        (["model"], ("fc", "norm", "head")),
        (["optimizer", "step"], ("optimizer", "step")),
        (["rng", "loss"], ("rng", "loss")),
    ],
)
def test_only_restores_what_it_names_and_touches_nothing_else(only, restored, path):
    saved = train(build(), 3)
    saved.log(loss=1.0)
    saved.save(path)
    there, state = everything(saved), train(build())
    state.log(loss=2.0, other=3.0)
    here = everything(state)
    assert not state.load(path, only=only).exact
    assert_same(everything(state), {name: (there if name.startswith(restored) else here)[name] for name in here})
    assert state.metrics["other"] == [3.0]


def test_only_needs_no_fit_elsewhere_and_refuses_a_typo(path):
    ResumableState(Net(classes=5), extra=1).save(path)
    state = ResumableState(Net())
    state.load(path, only=["fc1.*"])
    assert "extra" not in state
    for given, meant in {"modle": "model", "head": "head.*", "model.head.*": "model/head.*"}.items():
        with pytest.raises(MismatchError, match=re.escape(f'did you mean "{meant}"')):
            state.load(path, only=[given])
    with pytest.raises(ValueError, match="only is empty"):
        state.load(path, only=[])


def test_a_model_on_the_meta_device_is_made_real_and_trains_on_bit_for_bit(path):
    unbroken = train(build(), 2)
    unbroken.save(path)
    train(unbroken, 3)
    state = build("meta")
    assert state.load(path, dry_run=True).exact and state.model.fc1.weight.is_meta
    assert state.load(path).exact and state.model.fc2.weight is state.model.fc1.weight
    assert_same(contents(train(state, 3)), contents(unbroken))


def test_an_lstm_on_the_meta_device_is_made_real(path):
    saved, empty, inputs = nn.LSTM(2, 2), nn.LSTM(2, 2, device="meta"), torch.ones(3, 2)
    ResumableState(saved).save(path)
    view = empty.bias_hh_l0[:1]
    with pytest.raises(MismatchError, match="bias_hh_l0 is on the meta device, and a view"):
        ResumableState(empty).load(path)
    assert all(parameter.is_meta for parameter in empty.parameters())
    del view
    assert ResumableState(empty).load(path).exact
    assert torch.equal(empty(inputs)[0], saved(inputs)[0])


@pytest.mark.parametrize("form", [lambda tensor: tensor, lambda tensor: {"mean": tensor}])
def test_a_loose_tensor_on_the_meta_device_gets_its_values(form, path):
    ResumableState(value=form(torch.ones(2))).save(path)
    state = ResumableState(value=form(torch.empty(2, device="meta")))
    assert state.load(path).exact
    assert_same(state.value, form(torch.ones(2)))


def test_a_history_on_the_meta_device_is_refused(path):
    ResumableState(metrics={"loss": torch.ones(2)}).save(path)
    with pytest.raises(MismatchError, match="loss  is a history on the meta device"):
        ResumableState(metrics={"loss": torch.empty(2, device="meta")}).load(path)


@pytest.mark.parametrize("options", [{}, {"strict": False}])
def test_what_the_checkpoint_cannot_fill_is_named(options, path):
    ResumableState(nn.Linear(2, 2)).save(path)
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    model.scale = torch.empty(2, device="meta")
    with pytest.raises(MismatchError, match=r"\{bias,table,scale\}  on the meta device"):
        ResumableState(model).load(path, skip=["bias"], **options)
    assert model.weight.is_meta


@pytest.mark.parametrize("fault", [CorruptError, ResumeWarning])
def test_a_load_that_fails_leaves_the_model_on_the_meta_device(fault, path):
    ResumableState(nn.Linear(100, 100)).save(path)
    if fault is CorruptError:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    state = ResumableState(nn.Linear(100, 100, device="meta"), new=1)
    with warnings.catch_warnings(), pytest.raises(fault):
        warnings.simplefilter("error")
        state.load(path)
    assert all(parameter.is_meta for parameter in state.model.parameters())
