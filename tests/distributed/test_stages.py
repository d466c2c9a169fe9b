"""Pipeline stages: each rank holds other layers of one model, under one entry name."""

import shutil

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

from resumable import MismatchError, ResumableState, ResumeWarning
from resumable._distributed import parts

from ..support import ROOT, assert_same, kinds, seed
from . import frozen

WHOLE = "abcd"
RATES = {"a": 0.01, "b": 0.02, "c": 0.03, "x": 0.03, "d": 0.04}


def build(layers, *, start=0, grouped=True, tied=False):
    """Each layer has a rate of its own and learns by itself, so every split of the model trains alike."""
    seed(start)
    made = {name: nn.Linear(3, 3) for name in "abcdx"}
    for name, layer in made.items():
        layer.register_buffer("mask", torch.full((2,), RATES[name]), persistent=False)
    if tied:
        made["d"].weight = made["a"].weight
    model = nn.ModuleDict({name: made[name] for name in layers})
    owners = {parameter: name[0] for name, parameter in model.named_parameters()}
    groups = [{"params": [p for p, owner in owners.items() if owner == name], "lr": RATES[name]} for name in layers]
    optimizer = torch.optim.AdamW(groups)
    phases = [lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    scheduler = lr_scheduler.SequentialLR(optimizer, phases, [2])
    return ResumableState(model, optimizer, scheduler, process_group=dist.group.WORLD if grouped else None)


def advance(state, steps):
    for _ in range(steps):
        state.optimizer.zero_grad()
        sum(layer(torch.arange(3.0) + state.step).square().sum() for layer in state.model.values()).backward()
        state.optimizer.step()
        state.scheduler.step()
        state.step += 1
    return state


def contents(state):
    rates = {id(p): group["lr"] for group in state.optimizer.param_groups for p in group["params"]}
    parameters = state.model.named_parameters()
    return {name: [p.detach().clone(), dict(state.optimizer.state[p]), rates[id(p)]] for name, p in parameters}


def save(split, path, background=False):
    state = advance(build(split[dist.get_rank()]), 3)
    if dist.get_rank() == len(split) - 1:
        state.log(loss=0.5)
    state.save(path, background=background)
    state.wait()


def go_on(layers, path, *, exact=False, grouped=True):
    state = build(layers, start=50, grouped=grouped)
    assert state.load(path).exact == exact
    assert_same(contents(advance(state, 3)), contents(advance(build(layers, grouped=False), 6)))
    return state


def save_and_split_again(folder, splits):
    """The file of the whole model goes to each split, and each split's checkpoint goes to each."""
    for first in splits:
        go_on(first[dist.get_rank()], folder / "whole")
        save(first, folder / "-".join(first), background="overlap")
        for second in splits:
            go_on(second[dist.get_rank()], folder / "-".join(first), exact=first == second)


def load_all(folder, splits):
    for split in splits:
        for path in sorted(folder.iterdir()):
            go_on(split[dist.get_rank()], path)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.slow
def test_any_split_goes_on_as_any_other_and_as_the_whole_model(ranks, tmp_path):
    advance(build(WHOLE, grouped=False), 3).save(tmp_path / "whole")
    ranks(2, save_and_split_again, tmp_path, [("ab", "cd"), ("a", "bcd"), ("db", "ca")])
    ranks(3, load_all, tmp_path, [("a", "bc", "d"), ("ab", "cd", "ab"), (WHOLE,) * 3])
    assert go_on(WHOLE, tmp_path / "a-bcd", grouped=False).metrics == {"loss": [0.5]}


def test_each_rank_writes_its_own_layers_and_replicas_write_them_once(ranks, path):
    ranks(3, save, ("ab", "cd", "cd"), path)
    stored = {}
    for file in path.glob("*/*.safetensors"):
        with safetensors.safe_open(file, "pt") as opened:
            weights = [key for key in opened.keys() if "model/" in key and "mask" not in key]  # noqa: SIM118
            stored[file.stem] = sorted(key.split("model/")[1].split("@")[0] for key in weights)
    assert stored["state"] == [] and stored["shard-0"] == ["a.bias", "a.weight", "b.bias", "b.weight"]
    assert sorted(stored["shard-1"] + stored["shard-2"]) == ["c.bias", "c.weight", "d.bias", "d.weight"]
    go_on(WHOLE, path, grouped=False)


def changed_code(folder):
    rank, path = dist.get_rank(), folder / "ckpt"
    save(("ab", "cd"), path)
    saved = contents(advance(build(WHOLE, grouped=False), 3))

    state = build(("ab", "xd")[rank], start=50)  # Options that match on one stage only.
    assert state.load(path, rename={"c": "x"}).exact
    state = build(("ax", "bd")[rank], start=50)
    assert kinds(state.load(path, rename={"c": "x"}, skip=["d.*"], prefer="code")) >= {"rank"}
    name, old = ("x.bias", "c.bias") if rank == 0 else ("b.bias", "b.bias")
    assert_same(contents(state)[name][:2], saved[old][:2])

    with pytest.raises(MismatchError, match="model/b"):
        build(("a", "cd")[rank]).load(path)

    tied = advance(build(WHOLE, tied=True, grouped=False), 3)
    tied.save(folder / f"tied{rank}")
    dist.barrier()
    state = build(("ab", "cd")[rank], start=50)
    state.load(folder / "tied0", prefer="code")
    assert_same(contents(state)[("a.weight", "d.weight")[rank]][:2], contents(tied)["a.weight"][:2])


def test_options_ties_and_lost_layers_work_across_stages(ranks, tmp_path):
    ranks(2, changed_code, tmp_path)


def numbered_from_zero(path):
    seed(dist.get_rank())
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(1 + dist.get_rank())))
    state = ResumableState(model, torch.optim.SGD(model.parameters()), process_group=dist.group.WORLD)
    state.save(path)
    assert state.load(path).exact


def test_stages_that_use_one_name_for_different_layers_are_not_mixed(ranks, path):
    ranks(2, numbered_from_zero, path)
    with pytest.raises(MismatchError, match="here but not saved"):
        ResumableState(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))).load(path, skip=["optimizer"])


def test_stages_in_one_file_of_format_version_1_load_into_the_whole_model():
    model = nn.ModuleDict(frozen.layers(0) | frozen.layers(1))
    state = ResumableState(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    state.load(ROOT / "tests/data/v1/stages")
    expected = safetensors.torch.load_file(ROOT / "tests/data/v1/stages.expected")
    for rank in 0, 1:
        weight = model[f"fc{rank}"].weight
        assert torch.equal(weight, expected[f"{rank}/fc{rank}.weight"])
        assert torch.equal(state.optimizer.state[weight]["exp_avg"], expected[f"{rank}/fc{rank}.weight/exp_avg"])
    with pytest.warns(ResumeWarning, match="model: differed by rank"):
        ResumableState(nn.ModuleDict(frozen.layers(0))).load(ROOT / "tests/data/v1/stages")


def large_own_state(folder):
    parts.MOST_SENT = 100_000
    rank = dist.get_rank()
    for name in "new", "file":
        saved = ResumableState(replay=torch.full((50_000,), rank), process_group=dist.group.WORLD)
        saved.save(folder / name)
        state = ResumableState(replay=None, process_group=dist.group.WORLD)
        assert state.load(folder / name).exact and torch.equal(state.replay, saved.replay)


def test_large_state_of_a_ranks_own_makes_a_folder_unless_a_file_is_there(ranks, tmp_path):
    shutil.copy(ROOT / "tests/data/v1/ddp", tmp_path / "file")
    ranks(2, large_own_state, tmp_path)
    assert (tmp_path / "file").is_file() and next(tmp_path.glob("new/*/shard-1.*")).stat().st_size > 400_000
