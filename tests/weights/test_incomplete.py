"""Checkpoints in which one entry of rank 0 is not the whole model: frozen bases, pipeline stages, tensor subclasses."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import resumable
from resumable import MismatchError, ResumableState, ResumeWarning, UnsupportedError, average, export
from resumable._tools.cli import main
from tests.support import ROOT

from .models import assert_equal, mean_of


def tuned(path, *, base, head):
    torch.manual_seed(base)
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    state = ResumableState(resumable.trainable(model))
    model[1].bias.data.fill_(head)
    state.save(path)
    return model


def test_the_trained_weights_are_written_and_the_absent_ones_named():
    models = [tuned(path, base=0, head=head) for path, head in (("a", 1), ("b", 2))]
    trained = {key: value for key, value in mean_of(models).items() if key.startswith("1.")}
    with pytest.warns(ResumeWarning, match=r"lacks 0.weight, 0.bias"):
        average(["a", "b"], "w")
    assert_equal(load_file("w"), trained)
    with pytest.warns(ResumeWarning, match=r"lacks 0.weight, 0.bias"):
        export("a", "w")
    assert_equal(load_file("w"), resumable.read("a")["model"])
    with pytest.raises(MismatchError, match=r"only fingerprints of 0.weight, 0.bias"):
        resumable.read("a", only="0.*")


def test_another_base_is_seen(capsys):
    tuned("a", base=0, head=1), tuned("b", base=1, head=1)
    with pytest.raises(MismatchError, match=r"frozen bases differ in 0.weight, 0.bias"):
        average(["a", "b"], "w")
    assert main(["diff", "a", "b"]) == 1
    assert "model (fingerprints of the frozen base)/0.weight" in capsys.readouterr().out
    assert main(["inspect", "a"]) == main(["convert", "a", "a.pt", "--to", "torch"]) == 0
    assert capsys.readouterr().out.count("without its frozen base") == 2
    assert main(["convert", "a", "c"]) == main(["diff", "a", "c"]) == 0


def test_pipeline_stages_come_out_as_one_model(capsys):
    stages = ROOT / "tests/data/v1/stages"
    weights = resumable.read(stages)["model"]
    assert {"fc0.weight", "fc1.weight"} <= weights.keys()
    assert resumable.read(stages, only="fc1.w*")["model"].keys() == {"fc1.weight"}
    export(stages, "w")
    assert_equal(load_file("w"), weights)
    average([stages, stages], "w")
    assert_equal(load_file("w"), weights)
    assert main(["inspect", str(stages), "--all"]) == 0 and "fc1.weight [" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["0.weight", "class_weight"])
@pytest.mark.parametrize("form", [lambda weights: weights, dict, lambda weights: {"model": dict(weights), "epoch": 1}])
def test_a_tensor_subclass_is_refused_rather_than_copied_or_left_out(key, form):
    weights = nn.Sequential(nn.Linear(2, 2)).state_dict()
    weights[key] = TwoTensor(torch.ones(2, 2), torch.ones(2, 2))
    torch.save(form(weights), "a")
    for call in (lambda: average(["a", "a"], "w.pt"), lambda: export("a", "w.pt")):
        with pytest.raises(UnsupportedError, match=r"weight .*tensor subclass"):
            call()
