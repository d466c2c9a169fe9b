"""The oracle is the mean of the live models' state dicts, taken in float64."""

import gc
import os
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import resumable
from resumable import MismatchError, ResumableState, ResumeWarning, Run, UnsupportedError, average, export
from resumable._format.lazy import LazyTensor
from tests.foreign import samples

from .models import Tied, assert_equal, mean_of


def saved(*models):
    for index, model in enumerate(models):
        ResumableState(model).save(f"c{index}")
    return [f"c{index}" for index in range(len(models))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("name", "opened"), [("w", load_file), ("w.pt", torch.load)])
def test_the_mean_is_that_of_float64(dtype, name, opened):
    models = [Tied(seed).to(dtype) for seed in range(7)]
    average(iter(saved(*models)), name)
    assert_equal(opened(name), mean_of(models))
    state = ResumableState(Tied(9).to(dtype))
    state.load(name)
    assert_equal(state.model.state_dict(), mean_of(models))


def test_large_empty_scalar_and_complex_tensors_are_averaged():
    def build():
        sizes = {"large": (1100, 1000), "empty": (0, 2), "scalar": ()}
        real = {key: torch.randn(size) for key, size in sizes.items()}
        return nn.ParameterDict({"z": torch.randn(2, dtype=torch.complex64), **real})

    a, b = build(), build()
    average(saved(a, b), "w")
    assert_equal(load_file("w"), mean_of([a, b]) | {"z": (a["z"] + b["z"]).detach() / 2})


def test_only_a_few_results_are_held_at_a_time(monkeypatch):
    sources = saved(*(nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(16))) for _ in range(2)))
    held, most, read = weakref.WeakValueDictionary(), [], LazyTensor.read

    def counted(lazy):
        held[lazy] = tensor = read(lazy)
        most.append(len(held))
        return tensor

    monkeypatch.setattr(LazyTensor, "read", counted)
    gc.disable()
    try:
        average(sources, "w")
    finally:
        gc.enable()
    assert len(most) >= 16 and max(most) <= 10


def test_sources_of_every_kind_mix():
    models = [Tied(seed) for seed in range(5)]
    state = ResumableState(Tied(9))
    with Run("run", state, background=False) as run:
        for model in models[:2]:
            state.model.load_state_dict(model.state_dict())
            run.save()
    torch.save({"epoch": 1, "net": nn.DataParallel(models[2]).state_dict()}, "theirs.pt")
    ResumableState(models[3]).save("memory://average/a")
    export(*saved(models[4]), "plain")
    average([resumable.checkpoints("run")[0], "run", "theirs.pt", "memory://average/a", "plain"], "w")
    assert_equal(load_file("w"), mean_of(models))


@pytest.mark.parametrize("folder", [samples.checkpoint("dcp"), samples.CORPUS.parent / "v1" / "sharded"])
def test_a_sharded_folder_is_put_together(folder):
    average([folder, folder], "w", entry="model")
    assert_equal(load_file("w"), resumable.read(folder)["model"])


def test_entry_chooses_the_module():
    emas = [Tied(1), Tied(2)]
    for index, ema in enumerate(emas):
        ResumableState(nn.Linear(1, index + 1), ema=ema).save(f"c{index}")
    average(["c0", "c1"], "w", entry="ema")
    assert_equal(load_file("w"), mean_of(emas))


def test_a_mean_that_is_not_a_number_is_named():
    diverged = Tied(1)
    diverged.head.bias.data[0] = float("nan")
    with pytest.warns(ResumeWarning, match="head.bias holds NaN"):
        average(saved(Tied(0), diverged), "w")


@pytest.mark.parametrize(
    ("other", "text"),
    [
        (Tied(1, width=3), r"embed.weight is float32 \[5, 4\] in one and float32 \[5, 3\] in the other"),
        (Tied(1).half(), "float16"),
        (nn.Linear(1, 1), "only c0 has embed.weight.*only c2 has weight, bias"),
    ],
)
def test_different_models_are_refused_by_name(other, text):
    with pytest.raises(MismatchError, match=text):
        average(saved(Tied(0), Tied(1), other), "w")
    assert not os.path.exists("w")


@pytest.mark.parametrize(
    ("sources", "text"),
    [([], "list of sources is empty"), ("c0", "resumable.checkpoints"), (["c0", "./c1"], "lose the original")],
)
def test_a_wrong_call_changes_nothing(sources, text):
    saved(Tied(0), Tied(1))
    with pytest.raises(ValueError, match=text):
        average(sources, "c1")
    assert ResumableState(Tied(2)).load("c1").exact


def test_a_sparse_buffer_is_refused_rather_than_copied():
    model = nn.Linear(1, 1)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    with pytest.raises(UnsupportedError, match="graph is sparse"):
        average(saved(model, model), "w.pt")
