"""`read` gives this library's own files as the nested data that plain torch would."""

import torch
from torch import nn

import resumable

from . import samples
from .same import assert_same


def test_entries_come_back_in_torchs_layouts(tmp_path):
    objects = samples.trained_objects()
    heads = [nn.Linear(1, 1), nn.Linear(1, 2)]
    state = resumable.ResumableState(**objects, heads=heads, metrics={"val/loss": [0.5]}, config={"lr": 1}, best=0.1)
    state.epoch = 3
    state.save(tmp_path / "a")
    data = resumable.read(tmp_path / "a")
    assert_same(data["model"], objects["model"].state_dict())
    assert_same(data["heads"], [head.state_dict() for head in heads])
    assert_same(data["optimizer"]["state"], objects["optimizer"].state_dict()["state"])
    assert data["optimizer"]["param_groups"][0]["param_names"] == list(dict(objects["model"].named_parameters()))
    assert data["scheduler"]["last_epoch"] == 1 and torch.equal(data["rng"]["torch"], torch.get_rng_state())
    assert [data[key] for key in ("epoch", "best", "metrics", "config")] == [3, 0.1, {"val/loss": [0.5]}, {"lr": 1}]


def test_an_optimizer_over_several_modules_keeps_their_names_apart(tmp_path):
    a, b = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    resumable.ResumableState(a=a, b=b, optimizer=torch.optim.SGD([b.weight, a.weight])).save(tmp_path / "a")
    assert resumable.read(tmp_path / "a")["optimizer"]["param_groups"][0]["param_names"] == ["b/weight", "a/weight"]
