"""Files from torch.save and pickle come back as torch.load would give them."""

import bz2
import gzip
import io
import lzma
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass

import fsspec
import numpy as np
import pytest
import torch
from torch import nn

import resumable
from resumable._format import native
from resumable._format.tree import Record
from resumable._opening import open_snapshot
from resumable._storage import locate

from . import samples
from .same import assert_same
from .samples import saved


def read(data):
    return resumable.read(io.BytesIO(data))


def everything():
    return {
        "plain": samples.plain_values(),
        "numpy": samples.numpy_values(),
        "dense": samples.dense_tensors(),
        "special": samples.special_tensors(),
    }


class Counting(io.BytesIO):
    count = 0

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        return data


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_kind_of_value_comes_back_in_every_protocol(protocol, zipped):
    data = everything()
    assert_same(read(saved(data, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)), data)


@pytest.mark.parametrize("protocol", [0, 1, 2, 5])
def test_a_plain_pickle_with_tensors_is_read(protocol):
    data = {"plain": samples.plain_values(), "numpy": samples.numpy_values(), "w": torch.arange(6.0)[2:]}
    assert_same(read(pickle.dumps(data, protocol)), data)


def test_all_that_is_read_can_be_stored_again():
    original = saved({**everything(), **samples.trained_objects(), "odd": {torch.ones(1): {Settings(1)}, 3: len}})
    copy = io.BytesIO()
    with open_snapshot(locate(io.BytesIO(original))) as snapshot:
        native.encode(snapshot).write(locate(copy), durable=False)
    again = read(copy.getvalue())
    assert_same({key: again[key] for key in everything()}, everything())
    assert_same(again["optimizer"], read(original)["optimizer"])


@pytest.mark.parametrize(
    "data",
    [
        torch.ones(2),
        [torch.ones(2), {"a": 1}, 3],
        (OrderedDict(w=torch.ones(1)), None),
        [0.5, 0.25],
        {0: "a", "0": "b", (1, 2): None},
        {"fc.weight": torch.ones(1), "epoch": 3, "fc.bias": torch.ones(1)},
        torch.optim.SGD(nn.Linear(1, 1).parameters()).state_dict(),
        {},
    ],
)
def test_the_top_level_keeps_its_own_form(data):
    assert_same(read(saved(data)), data)


def test_ties_layouts_and_versions_survive():
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2))
    model.to(memory_format=torch.channels_last)[1].weight = model[0].weight
    weights = read(saved(model.state_dict()))
    assert weights["0.weight"] is weights["1.weight"]
    assert weights["0.weight"].stride() == model[0].weight.stride()
    assert weights._metadata == model.state_dict()._metadata


def test_newer_dtypes_and_tensor_attributes_are_read():
    marked = torch.ones(2)
    marked.note = "anything"
    data = {"f8": torch.ones(2).to(torch.float8_e4m3fn), "u16": torch.tensor([9], dtype=torch.uint16), "m": marked}
    assert_same(read(saved(data)), data)


def test_an_array_of_objects_becomes_lists():
    assert read(saved({"a": np.array([[1, "x"], [None, 2.5]], dtype=object)})) == {"a": [[1, "x"], [None, 2.5]]}


@pytest.mark.parametrize("zipped", [True, False])
def test_opening_reads_no_tensor(zipped):
    file = Counting(saved({"big": torch.zeros(2_000_000), "epoch": 1}, _use_new_zipfile_serialization=zipped))
    with open_snapshot(locate(file)) as snapshot:
        assert snapshot.entries["big"].value.shape == (2_000_000,)
    assert file.count < 300_000


def test_interleaved_views_do_not_each_read_their_storage():
    grid = torch.arange(200_000.0).view(-1, 50)
    file = Counting(saved([grid[:, column] for column in range(50)]))
    assert torch.equal(torch.stack(resumable.read(file), 1), grid)
    assert file.count < 2 * grid.nbytes


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_objects_become_their_state_dicts_and_the_optimizer_gets_names(zipped):
    objects = samples.trained_objects()
    objects["model"][0].register_buffer("cache", torch.ones(1), persistent=False)
    objects["model"][0].__dict__["parent"] = objects["model"]
    data = read(saved(objects, _use_new_zipfile_serialization=zipped))
    assert_same(data["model"], objects["model"].state_dict())
    names = data["optimizer"]["param_groups"][0].pop("param_names")
    assert names == [f"model/{name}" for name, _ in objects["model"].named_parameters()]
    assert_same(data["optimizer"], {**objects["optimizer"].state_dict(), "type": "Adam"})
    assert data["scheduler"].last_epoch == 1


@dataclass(frozen=True)
class Settings:
    width: int


class Attributes(dict):
    pass


def test_unknown_classes_become_records():
    data = read(saved({"a": Settings(3), "b": Attributes(x=1)}))
    assert (type(data["a"]), data["a"].type_name, data["a"].width) == (Record, f"{__name__}.Settings", 3)
    assert data["b"] == {"x": 1}


def test_the_tar_format_of_torch_0_1_is_read():
    data = read(samples.tarred(samples.torch_0_1_members()))
    assert_same(data, OrderedDict({"fc.weight": torch.arange(6.0).view(2, 3), "tail": torch.tensor([4.0, 5.0])}))


VIEW = b"STORAGEK\x01K\x02\x85K\x01\x85"  # Offset 1, size (2,), stride (1,).
TENSOR = b"ctorch._utils\n_rebuild_tensor\n(" + VIEW + b"tR"


@pytest.mark.parametrize(
    "program",
    [
        TENSOR,
        b"ctorch.cuda\nFloatTensor\n)R(" + VIEW + b"tb",
        b"ctorch.nn.parameter\nParameter\n)\x81(" + TENSOR + b"NN\x88\x89tb",
        b"ctorch.autograd.variable\nVariable\n)\x81(" + TENSOR + b"NN\x89\x89tb",
        b"ctorch.nn.parameter\nParameter\n" + TENSOR + b"\x88\x86R",
    ],
    ids=["0.3 tensor", "0.1 tensor", "0.2 parameter", "0.2 variable", "0.4 parameter"],
)
def test_the_oldest_spellings_of_a_tensor_are_read(program):
    assert_same(read(samples.pre_zip(program, [1, 2, 3])), torch.tensor([2.0, 3.0]))


def test_python_2_strings_are_text_where_they_can_be():
    assert read(b"\x80\x02](U\x02\xc3\xa9U\x02\xff\x00e.") == ["é", b"\xff\x00"]


def test_a_big_endian_file_is_swapped():
    files = samples.members(saved(torch.zeros(2, dtype=torch.complex64)))
    files["archive/byteorder"], files["archive/data/0"] = b"big", np.array([1 + 2j, 3], ">c8").tobytes()
    assert read(samples.zipped(files)).tolist() == [1 + 2j, 3]


def test_a_file_saved_without_crcs_is_read():
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(torch.ones(3))
    finally:
        torch.serialization.set_crc32_options(True)
    assert read(data).tolist() == [1, 1, 1]


def deflated(data):
    return samples.zipped(samples.members(data), zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, deflated])
def test_a_compressed_file_under_any_name_just_works(pack, tmp_path):
    (tmp_path / "weights.safetensors").write_bytes(pack(saved(samples.dense_tensors())))
    assert_same(resumable.read(tmp_path / "weights.safetensors"), samples.dense_tensors())


@pytest.mark.parametrize("case", ["zip_rich", "python27", "hf_trainer", "dcp", "paddle_plsc"])
def test_every_layout_is_read_from_a_url(case):
    memory = fsspec.filesystem("memory")
    memory.put(str(samples.CORPUS / case), "/foreign", recursive=True)
    try:
        remote = resumable.read(f"memory://foreign/{samples.expected(case)['path']}")
    finally:
        memory.rm("/foreign", recursive=True)
    assert_same(remote, resumable.read(samples.checkpoint(case)))
