"""Folders that DeepSpeed wrote on two ranks give what DeepSpeed reports of them, and their runs go on."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import resumable
from resumable import CorruptError, MismatchError, ResumableState, ResumeWarning, UnsupportedError
from resumable._tools.cli import main

from ..distributed.conftest import ranks  # noqa: F401
from ..distributed.jobs import whole
from . import zero
from .same import assert_same

FOLDERS = Path(__file__).parents[1] / "data" / "deepspeed"
TAG = f"global_step{zero.STEPS}"


def reported(case, kind):
    if case == "stage2_round_robin" and kind.startswith("exp_avg"):
        case = "stage2"  # The same run. With this option DeepSpeed's accessor reads moments at the wrong offsets.
    found = load_file(FOLDERS / case / "reported.safetensors")
    return {key.partition("/")[2]: value for key, value in found.items() if key.startswith(f"{kind}/")}


def assert_reported_weights(weights, case):
    assert list(weights) == list(zero.Model().state_dict())
    assert_same({name: weights[name] for name in reported(case, "weights")}, reported(case, "weights"))


@pytest.fixture
def copy(tmp_path):
    return lambda case: Path(shutil.copytree(FOLDERS / case, tmp_path / case))


def inner(shard):
    return shard["optimizer_state_dict"]["base_optimizer_state"]


def rewrite(file, change):
    data = resumable.read(file)
    change(data)
    shard = data.get("optimizer_state_dict", {})
    for key in ("loss_scaler", "param_slice_mappings"):  # Objects of DeepSpeed's classes.
        shard.pop(key, None)
    if shard:
        shard["zero_stage"] = shard["zero_stage"]["args"][0]
    torch.save(data, file)


@pytest.mark.parametrize("case", zero.CASES)
def test_read_and_export_give_the_weights_and_moments_that_deepspeed_reports(case, tmp_path):
    data = resumable.read(FOLDERS / case)
    assert_reported_weights(data["model"], case)
    assert data["model"]["head.weight"] is data["model"]["embed.weight"]
    groups, state = data["optimizer"]["param_groups"], data["optimizer"]["state"]
    index = {name: i for group in groups for name, i in zip(group["param_names"], group["params"], strict=True)}
    for key in ("exp_avg", "exp_avg_sq"):
        assert_same({name: state[index[name]][key] for name in sorted(index)}, reported(case, key))
    resumable.export(FOLDERS / case / TAG, tmp_path / "weights.pt")
    assert_reported_weights(torch.load(tmp_path / "weights.pt"), case)
    assert "deepspeed" not in sys.modules


def go_on(case, wrap=lambda model: model, rank=0, size=1, **group):
    """The weights a step after the checkpoint."""
    torch.manual_seed(1)
    bare = zero.Model()
    model = wrap(bare)
    state = ResumableState(model, *zero.optimizer_and_scheduler(model), **group)
    state.load(FOLDERS / case)
    assert (state.step, state.epoch, state.scheduler.last_epoch) == (zero.STEPS, 1, zero.STEPS)
    model(zero.batch(zero.STEPS, rank, size)).backward()
    state.optimizer.step()
    assert {state["step"].item() for state in state.optimizer.state.values()} == {zero.STEPS + 1}
    return {name: whole(value) for name, value in bare.state_dict().items()}


def assert_next_step(weights, case):
    wanted = reported(case, "next")
    torch.testing.assert_close({name: weights[name] for name in wanted}, wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", [case for case in zero.CASES if "bf16" not in case])
def test_one_process_takes_the_step_that_deepspeed_took(case):
    assert_next_step(go_on(case), case)


def on_ranks():
    rank, size = dist.get_rank(), dist.get_world_size()

    def shard(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (size,)))

    wraps = (nn.parallel.DistributedDataParallel, shard)
    cases = ((case, wrap) for case in ("stage2", "stage3") for wrap in wraps)
    return [(case, go_on(case, wrap, rank, size, process_group=dist.group.WORLD)) for case, wrap in cases]


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_ddp_and_fsdp2_take_the_step_that_deepspeed_took(ranks, size):  # noqa: F811
    for outcomes in ranks(size, on_ranks):
        for case, weights in outcomes:
            assert_next_step(weights, case)


def test_inspect_names_the_stage_and_the_parameters(capsys):
    assert main(["inspect", str(FOLDERS / "stage3"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["format"], summary["step"]) == ("DeepSpeed ZeRO-3 on 2 ranks", zero.STEPS)
    assert summary["entries"]["optimizer"]["groups"][1]["names"] == ["first.bias", "second.bias", "head.bias"]


def flip_a_value(file):
    data = resumable.read(file)
    flats = data.get("optimizer_state_dict", {}).get("fp32_flat_groups") or [
        *data.get("optimizer_state_dict", {}).get("single_partition_of_fp32_groups", ()),
        *(data.get("frozen_param_fragments") or {}).values(),
    ]
    content = bytearray(file.read_bytes())
    content[content.index(flats[0].numpy().tobytes())] ^= 1
    file.write_bytes(content)


FAULTS = {
    "missing": Path.unlink,
    "empty": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:2000]),
    "flipped": flip_a_value,
    "another file": lambda file: torch.save([1, 2], file),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("case", ["stage2", "stage3"])
def test_any_bad_file_is_named_and_changes_nothing(case, fault, copy, tmp_path):
    folder, model = copy(case), zero.Model()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    for file in sorted((folder / TAG).iterdir()):
        content = file.read_bytes()
        FAULTS[fault](file)
        with pytest.raises(CorruptError, match=rf"(?<!\w){file.name}"):
            ResumableState(model, *zero.optimizer_and_scheduler(model)).load(folder)
        file.write_bytes(content)
    assert_same(dict(model.state_dict()), before)


def test_a_shard_of_another_save_is_named(copy):
    file = copy("stage1") / TAG / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    rewrite(file, lambda data: inner(data)["state"][0]["step"].add_(1))
    with pytest.raises(CorruptError, match=f"{file.name} is damaged: it is from another save"):
        resumable.read(file.parent)


def test_a_folder_that_latest_names_in_vain_is_named(copy):
    folder = copy("stage1")
    (folder / "latest").write_text("global_step9\r\n")
    with pytest.raises(CorruptError, match="global_step9"):
        resumable.read(folder)


def test_model_parallelism_is_refused(copy):
    folder = copy("stage1") / TAG
    shutil.copy(folder / "mp_rank_00_model_states.pt", folder / "mp_rank_01_model_states.pt")
    with pytest.raises(UnsupportedError, match="tensor, pipeline or expert"):
        resumable.read(folder)


def test_state_that_cannot_be_split_is_left_out_by_name(copy):
    folder = copy("stage1")
    for file in folder.glob("*/*_optim_states.pt"):
        rewrite(file, lambda data: inner(data)["state"][0].update(absmax=torch.ones(2)))
    with pytest.warns(ResumeWarning, match="absmax cannot be split"):
        ResumableState(zero.Model()).load(folder)


def test_the_adam_of_deepspeeds_configuration_is_adamw(copy):
    folder, model = copy("stage1"), zero.Model()
    rewrite(
        folder / TAG / "mp_rank_00_model_states.pt", lambda data: data["ds_config"].update(optimizer={"type": "Adam"})
    )
    for file in folder.glob("*/*_optim_states.pt"):
        rewrite(file, lambda data: [group.pop("decoupled_weight_decay") for group in inner(data)["param_groups"]])
    with pytest.raises(MismatchError, match="AdamW saved, Adam here"):
        ResumableState(model, torch.optim.Adam(model.parameters())).load(folder)


class DynamicLossScaler:
    """The fields of DeepSpeed's, 12 steps after an overflow."""

    def __init__(self):
        self.cur_scale, self.scale_factor, self.scale_window, self.dynamic = 512.0, 2.0, 5, True
        self.cur_iter, self.last_overflow_iter = 20, 7


def test_the_loss_scale_goes_to_a_grad_scaler_or_is_named(copy):
    folder, model, scaler = copy("stage2"), zero.Model(), torch.amp.GradScaler("cpu")
    for file in folder.glob("*/*_optim_states.pt"):
        rewrite(file, lambda data: None)
        data = resumable.read(file)
        data["optimizer_state_dict"]["loss_scaler"] = DynamicLossScaler()
        torch.save(data, file)
    ResumableState(model, *zero.optimizer_and_scheduler(model), scaler=scaler).load(folder)
    wanted = {"scale": 512.0, "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 5, "_growth_tracker": 1}
    assert scaler.state_dict() == wanted
    assert "scaler" in str(ResumableState(model, *zero.optimizer_and_scheduler(model)).load(folder))
    assert "scaler" not in resumable.read(FOLDERS / "stage2")


def test_one_ranks_file_is_not_exported_as_if_it_were_the_model(tmp_path):
    with pytest.warns(ResumeWarning, match="one rank's part"):
        resumable.export(FOLDERS / "stage3" / TAG / "zero_pp_rank_0_mp_rank_00_model_states.pt", tmp_path / "a.pt")


def test_a_trainers_folder_gives_the_float32_weights_or_else_those_that_are_left(copy):
    folder = copy("stage2_bf16")
    rounded = {name: value.bfloat16().clone() for name, value in reported("stage2_bf16", "weights").items()}
    save_file(rounded, folder / "model.safetensors")
    (folder / "trainer_state.json").write_text('{"global_step": 3, "log_history": []}')
    data = resumable.read(folder)
    assert_reported_weights(data["model"], "stage2_bf16")
    assert data["global_step"] == 3 and "optimizer" in data
    shutil.rmtree(folder / TAG)
    torch.testing.assert_close(resumable.read(folder)["model"], rounded, atol=0, rtol=0)
