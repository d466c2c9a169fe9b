"""safetensors files, and checkpoints that are spread over several files."""

import io
import json
import pickle
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import resumable
from resumable import CorruptError

from . import samples
from .same import assert_same

WEIGHTS = {"b.weight": torch.arange(6.0).view(2, 3), "a.bias": torch.ones(2).bfloat16(), "a.count": torch.tensor(3)}


def write_sharded(folder, save, index_name, encoding="utf-8"):
    weight_map = {key: f"part-{index % 2}" for index, key in enumerate(WEIGHTS)}
    for name in set(weight_map.values()):
        save({key: WEIGHTS[key] for key in WEIGHTS if weight_map[key] == name}, folder / name)
    (folder / index_name).write_text(json.dumps({"weight_map": weight_map}, indent=2), encoding=encoding)
    return folder / index_name


def test_a_safetensors_file_is_read_as_the_library_reads_it():
    file = safetensors.torch.save({**WEIGHTS, "empty": torch.ones(0, 2), "flag": torch.tensor([True])})
    assert_same(
        dict(sorted(resumable.read(io.BytesIO(file)).items())), dict(sorted(safetensors.torch.load(file).items()))
    )


def test_a_tied_weight_that_save_model_left_out_is_put_back(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    safetensors.torch.save_model(model, str(tmp_path / "m"))
    weights = resumable.read(tmp_path / "m")
    assert weights.keys() == model.state_dict().keys() and weights["0.weight"] is weights["1.weight"]


@pytest.mark.parametrize("offsets", [[0, 8], [4, 8], [-4, 0], [0, 2**70], ["0", "4"]])
def test_safetensors_offsets_must_fit_the_shape_and_the_file(offsets):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": offsets}}).encode()
    with pytest.raises(CorruptError):
        resumable.read(io.BytesIO(len(header).to_bytes(8, "little") + header + bytes(8)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("save", "name"),
    [(safetensors.torch.save_file, "model.safetensors.index.json"), (torch.save, "pytorch_model.bin.index.json")],
)
def test_shards_are_joined_from_the_index_or_its_folder(save, name, encoding, tmp_path):
    assert_same(resumable.read(write_sharded(tmp_path, save, name, encoding)), WEIGHTS)
    assert_same(resumable.read(tmp_path), {"model": WEIGHTS})


@pytest.mark.parametrize("name", ["../outside", "sub/part", "..", "", "C:\\outside", "memory://outside", "a\0b"])
def test_an_index_may_name_only_files_in_its_own_folder(name, tmp_path):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    for place in ("outside", "in/sub/part"):
        safetensors.torch.save_file(WEIGHTS, tmp_path / place)
    (tmp_path / "in" / "index.json").write_text(json.dumps({"weight_map": {"a.bias": name}}))
    with pytest.raises(CorruptError, match="own folder"):
        resumable.read(tmp_path / "in" / "index.json")


def test_an_absent_shard_is_damage_and_not_an_absent_checkpoint(tmp_path):
    index = write_sharded(tmp_path, safetensors.torch.save_file, "model.safetensors.index.json")
    (tmp_path / "part-1").unlink()
    with pytest.raises(CorruptError, match="needs part-1"):
        resumable.read(index)
    (tmp_path / "part-1").symlink_to("nowhere")
    with pytest.raises(CorruptError, match="link to nothing"):
        resumable.read(index)


def test_a_checkpoint_sharded_over_two_ranks_is_read_by_one_process():
    grid = torch.arange(15.0).view(5, 3)
    app = {"rows": grid, "columns": grid.bfloat16(), "one": torch.ones(1), "list": [torch.tensor(2), {"lr": 0.1}]}
    assert_same(resumable.read(samples.CORPUS / "dcp_two_ranks"), {"app": app, "step": 7})


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda folder: (folder / ".metadata").unlink(), "hidden file"),
        (lambda folder: (folder / "__1_0.distcp").unlink(), "needs __1_0.distcp"),
        (lambda folder: (folder / "__1_0.distcp").write_bytes(b"PK"), "cut short"),
        (lambda folder: edit(folder / "__1_0.distcp", np.float32(14).tobytes(), bytes(4)), "rows.*CRC"),
        (lambda folder: edit(folder / ".metadata", b"__1_0.distcp", b"../_0.distcp"), "own folder"),
        (lambda folder: edit(folder / ".metadata", b"K\x03K\x00\x86", b"K\x02K\x00\x86"), "do not make up"),
    ],
)
def test_a_damaged_distributed_checkpoint_is_refused(harm, cause, tmp_path):
    folder = shutil.copytree(samples.CORPUS / "dcp_two_ranks", tmp_path / "copy")
    harm(folder)
    with pytest.raises(CorruptError, match=cause):
        resumable.read(folder)


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def test_paddle_files_are_found_from_either_file_or_their_folder():
    folder = samples.CORPUS / "paddle_adam"
    wanted = resumable.read(folder / "model.pdparams")
    assert wanted["optimizer"]["state"]["wide.weight"]["step"] == 5
    assert_same(resumable.read(folder / "model.pdopt"), wanted)
    assert_same(resumable.read(folder), wanted)


def test_paddle_weights_without_internal_names_are_still_transposed(tmp_path):
    pytest.importorskip("numpy._core", reason="plain pickle needs it for a file from NumPy 2")
    data = pickle.loads((samples.CORPUS / "paddle_adam" / "model.pdparams").read_bytes())
    del data["StructuredToParameterName@@"]
    (tmp_path / "weights").write_bytes(pickle.dumps(data))
    assert_same(
        resumable.read(tmp_path / "weights")["state_dict"], resumable.read(samples.CORPUS / "paddle_adam")["state_dict"]
    )


def test_a_safetensors_header_whose_size_reads_as_json_is_no_index():
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(int.from_bytes(b'{"', "little"))
    assert resumable.read(io.BytesIO(len(header).to_bytes(8, "little") + header + b"\x07"))["w"] == 7


def test_a_paddle_linear_with_a_name_of_its_own_is_told_by_its_bias(tmp_path):
    square = np.arange(4, dtype=np.float32).reshape(2, 2)
    names = {"fc.weight": "fc_weights", "fc.bias": "fc_offset"}
    data = {"fc.weight": square, "fc.bias": square[0], "StructuredToParameterName@@": names}
    (tmp_path / "m.pdparams").write_bytes(pickle.dumps(data))
    assert resumable.read(tmp_path / "m.pdparams")["state_dict"]["fc.weight"].tolist() == square.T.tolist()


@pytest.mark.parametrize("config", ["", '{"a": 1,}', "// mine\n{}"])
def test_a_spoilt_config_does_not_keep_the_weights_from_loading(config, tmp_path):
    write_sharded(tmp_path, safetensors.torch.save_file, "model.safetensors.index.json")
    (tmp_path / "config.json").write_text(config)
    assert_same(resumable.read(tmp_path), {"model": WEIGHTS})
