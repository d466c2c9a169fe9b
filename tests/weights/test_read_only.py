"""`resumable.read(path, only=...)`."""

import io

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from resumable import CorruptError, MismatchError, ResumableState, read
from resumable._format.tree import leaves
from tests.foreign.same import assert_same
from tests.foreign.samples import saved
from tests.foreign.test_torch_files import Counting

from .models import Tied


@pytest.fixture
def checkpoint():
    model = Tied(0)
    optimizer = torch.optim.Adam(model.parameters())
    model.head.bias.sum().backward()
    optimizer.step()
    state = ResumableState(model, optimizer, ema=AveragedModel(model), nets=[nn.PReLU(), nn.PReLU()], best=0.5)
    state.log(**{"loss": 1.0, "val/loss": 2.0})
    state.save("a")
    return "a"


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("model/head.*", ["model head.weight", "model head.bias"]),
        (["head.b*"], ["model head.bias", "ema module.head.bias"]),
        (["step", "best"], ["step", "best"]),
        (["loss", "metrics/val/*"], ["metrics loss 0", "metrics val/loss 0"]),
        (["metrics"], ["metrics loss 0", "metrics val/loss 0"]),
        (["nets", "nets/0/weight"], ["nets 0 weight", "nets 1 weight"]),
        (["nets/1"], ["nets 1 weight"]),
        ([], []),
    ],
)
def test_globs_choose_entries_and_weights_in_their_places(checkpoint, only, expected):
    found, whole = dict(leaves(read(checkpoint, only=only))), dict(leaves(read(checkpoint)))
    assert sorted(" ".join(map(str, path)) for path in found) == sorted(expected)
    assert_same(found, {path: whole[path] for path in found})


def test_a_whole_entry_is_what_a_full_read_gives(checkpoint):
    part, whole = read(checkpoint, only=["model", "optimizer"]), read(checkpoint)
    assert_same(part, {key: whole[key] for key in ("model", "optimizer")})
    assert part["model"]["head.weight"] is part["model"]["embed.weight"]
    assert read(checkpoint, only="model/norm.*")["model"]._metadata["norm"] == {"version": 2}


def ours(model):
    file = io.BytesIO()
    ResumableState(model, replay=np.ones(1_000_000), log=[0.5] * 200_000, table=torch.ones(500_000)).save(file)
    return file.getvalue()


WRITERS = {
    "ours": ours,
    "torch": lambda model: saved({"net": model.state_dict(), "optimizers": [torch.ones(500_000)]}),
    "safetensors": lambda model: safetensors.torch.save(model.state_dict()),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_no_other_tensor_is_read(writer):
    model = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 2))
    file = Counting(WRITERS[writer](model))
    found = {path[-1]: leaf for path, leaf in sorted(leaves(read(file, only=["1.*"])))}
    assert_same(found, {"1.bias": model[1].bias.data, "1.weight": model[1].weight.data})
    assert file.count < 300_000


def test_what_is_read_is_checked_and_nothing_else_is():
    model = nn.Linear(3, 3)
    data = ours(model).replace(model.bias.detach().numpy().tobytes(), bytes(12))
    assert torch.equal(read(io.BytesIO(data), only="weight")["model"]["weight"], model.weight)
    with pytest.raises(CorruptError, match="model/bias"):
        read(io.BytesIO(data), only="model")


def test_a_glob_that_matches_nothing_is_named(checkpoint):
    with pytest.raises(MismatchError, match=r"only=\['tail.\*'\] matches nothing.*model, optimizer"):
        read(checkpoint, only=["model", "tail.*"])
    with pytest.raises(TypeError, match="only takes globs"):
        read(checkpoint, only=[1])
