"""A file that is damaged, hostile or no checkpoint ends in an error that names the cause, and runs nothing."""

import copyreg
import gzip
import io
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import resumable
from fuzz.targets import TARGETS
from resumable import CheckpointError, CorruptError, UnsupportedError
from resumable._foreign.readers import pickles, sources

from . import samples
from .samples import saved

WRITERS = {
    "zip": saved,
    "pre-zip": lambda data: saved(data, _use_new_zipfile_serialization=False),
    "pickle": pickle.dumps,
    "safetensors": safetensors.torch.save,
    "gzip": lambda data: gzip.compress(saved(data)),
}


def read(data):
    return resumable.read(io.BytesIO(data))


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("writer", ["zip", "pre-zip", "pickle"])
def test_a_file_that_names_a_callable_loads_without_calling_it(writer, tmp_path):
    data = read(WRITERS[writer]({"w": torch.ones(1), "trap": Trap(tmp_path / "called")}))
    assert data["trap"].type_name.endswith(".mkdir") and data["w"].item() == 1
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize(
    "program",
    [
        b"cplanted\nf\n)R",
        b"(iplanted\nf\n",
        b"(cplanted\nf\no",
        b"cplanted\nf\n)\x81}b",
        b"cplanted\nf\n)}\x92",
        b"\x82\xf0",
    ],
    ids=["reduce", "inst", "obj", "newobj", "newobj_ex", "extension"],
)
def test_no_opcode_imports_what_it_names(program, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("def f(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(copyreg._inverted_registry, 0xF0, ("planted", "f"))
    assert read(b"\x80\x04" + program + b".").type_name in ("planted.f", "extension.240")
    assert "planted" not in sys.modules


def test_a_callable_in_the_metadata_of_a_distributed_checkpoint_is_not_called(tmp_path):
    metadata = Metadata(state_dict_metadata={}, storage_data={}, storage_meta=Trap(tmp_path / "called"))
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert resumable.read(tmp_path) == {}
    assert not (tmp_path / "called").exists()


class Metadata:
    def __init__(self, **fields):
        vars(self).update(fields)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (bytes(4096), "never fully written"),
        (b"Entry not found", "not a checkpoint.*Entry not found"),
        (b'{"error": "denied"}', "is JSON"),
        (b"\x89HDF\r\n\x1a\n" + bytes(9), "HDF5"),
        (samples.zipped({"run/model.pt": b""}), "zip archive.*run/model.pt.*unpack"),
        (gzip.compress(samples.tarred({"model.pt": b""})), "tar archive.*model.pt.*unpack"),
        (samples.zipped({"m/data.pkl": b"", "m/constants.pkl": b"", "m/code/a.py": b""}), "TorchScript"),
    ],
    ids=range(10),
)
def test_what_is_no_checkpoint_is_named(content, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(content)


def test_a_folder_without_a_checkpoint_says_what_it_holds(tmp_path):
    with pytest.raises(CorruptError, match="empty folder"):
        resumable.read(tmp_path)
    (tmp_path / "checkpoint-500").mkdir()
    with pytest.raises(CorruptError, match=r"checkpoint-500.*run\.latest"):
        resumable.read(tmp_path)
    with pytest.raises(FileNotFoundError):
        resumable.read(tmp_path / "absent")


def test_an_unzipped_file_gets_the_command_that_repairs_it(tmp_path):
    zipfile.ZipFile(io.BytesIO(saved(torch.ones(2)))).extractall(tmp_path)
    with pytest.raises(CorruptError, match="python -m zipfile -c"):
        resumable.read(tmp_path / "archive")
    zipfile.main(["-c", str(tmp_path / "checkpoint.pt"), str(tmp_path / "archive")])
    assert resumable.read(tmp_path / "checkpoint.pt").tolist() == [1, 1]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_cut_anywhere_is_corrupt(writer):
    data = WRITERS[writer]({"w": torch.arange(8.0)})
    for length in range(1, len(data), 3):
        with pytest.raises(CorruptError, match="cut short" if length > 24 else None):
            read(data[:length])


def test_no_flipped_bit_in_a_zip_file_changes_a_value_unseen():
    weights = torch.arange(1.0, 9.0)
    data, refused = saved({"w": weights[:4], "epoch": 5}), 0
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 1 << position % 8
        try:
            found = read(damaged)
        except CheckpointError:
            refused += 1
        else:
            assert found["w"].tolist() == [1, 2, 3, 4] and found["epoch"] == 5
    assert refused > weights.nbytes


@pytest.mark.parametrize(
    "view",
    [
        b"K\x02K\x02\x85K\x01\x85",
        b"K\x00K\x02\x85K\x03\x85",
        b"J\xff\xff\xff\xffK\x01\x85K\x01\x85",
        b"K\x02K\x02\x85J\xff\xff\xff\xff\x85",
        b"K\x00K\x01K\x01\x86K\x01\x85",
        b"K\x00\x8a\x06\x00\x00\x00\x00\x00\x01\x85K\x00\x85",
    ],
    ids=["offset", "stride", "negative offset", "negative stride", "rank", "a terabyte from one value"],
)
def test_a_view_must_lie_within_its_storage(view):
    with pytest.raises(CheckpointError):
        read(samples.pre_zip(b"ctorch._utils\n_rebuild_tensor\n(STORAGE" + view + b"tR", [1, 2, 3]))


def test_sparse_indices_must_lie_within_the_shape():
    files = samples.members(saved(torch.ones(1).to_sparse()))
    files["archive/data/0"] = (7).to_bytes(8, "little")
    with pytest.raises(CorruptError):
        read(samples.zipped(files))


@pytest.mark.parametrize(
    "program",
    [
        b")" + b"\x85" * 100_000,
        b"})" + b"\x85" * 100_000 + b"Ns",
        b"N" + b"2\x86" * 50,
        b"}N" + b"2\x86" * 50 + b"Ns",
        b"\x96" + (2**40).to_bytes(8, "little"),
        b"\x8e" + (2**40).to_bytes(8, "little"),
        b"cbuiltins\nbytearray\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R",
    ],
    ids=["deep", "deep key", "doubling", "doubling key", "claimed bytearray", "claimed bytes", "bytearray of a size"],
)
def test_a_small_file_cannot_take_the_stack_or_the_memory(program):
    with pytest.raises(CheckpointError):
        read(b"\x80\x05" + program + b".")


def test_a_hundred_bytes_cannot_stand_for_a_million_containers_but_repeated_rows_load():
    with pytest.raises(UnsupportedError, match="same values so often"):
        read(b"\x80\x02N" + b"2\x86" * 18 + b".")
    assert len(read(pickle.dumps({"grid": [[0] * 500] * 500}))["grid"]) == 500


def test_cycles_and_depth_in_an_unknown_object_do_not_keep_the_weights_from_loading():
    trainer = node = Metadata()
    for _ in range(80):
        node.child = node = Metadata(root=trainer)
    data = read(saved({"w": torch.ones(1), "trainer": trainer}))
    assert data["w"].item() == 1
    assert data["trainer"].child.root == {"omitted": "it contains this place"}


@pytest.mark.parametrize(
    "pack", [gzip.compress, lambda data: samples.zipped({"a/data.pkl": data}, zipfile.ZIP_DEFLATED)]
)
def test_decompression_is_bounded(pack, monkeypatch):
    monkeypatch.setattr(sources, "ALLOWED_GROWTH", 1000)
    with pytest.raises(UnsupportedError, match="unpacks to far more"):
        read(pack(bytes(2_000_000)))


def test_a_compressed_pickle_cannot_run_more_opcodes_than_its_size_explains(monkeypatch):
    monkeypatch.setattr(pickles, "ALLOWED_OPCODES", 1000)
    with pytest.raises(UnsupportedError, match="unpacks to far more"):
        read(gzip.compress(b"\x80\x02" + b"]" * 100_000 + b"."))


def test_the_advice_for_an_npz_file_works(tmp_path):
    path, writer, state = tmp_path / "a.npz", torch.nn.Linear(2, 2), resumable.ResumableState(torch.nn.Linear(2, 2))
    np.savez(path, **{name: value.numpy() for name, value in writer.state_dict().items()})
    with pytest.raises(UnsupportedError, match=r"state\.load\(dict\(numpy\.load\(path\)\)\)"):
        state.load(path)
    with np.load(path) as arrays:
        state.load(dict(arrays))
    assert torch.equal(state.model.weight, writer.weight)


def test_text_that_is_not_unicode_is_corrupt(tmp_path):
    with pytest.raises(CorruptError):
        read(pickle.dumps(np.array(["a"])).replace(b"a\0\0\0", b"aaaa"))
    seed = next(seed for seed in TARGETS["native"].seeds() if b"6QAAAA==" in seed)
    assert not TARGETS["native"].run(seed.replace(b"6QAAAA==", b"QQQQQQ=="), tmp_path)


@pytest.mark.filterwarnings("ignore::resumable.ResumeWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_the_fuzzers_start_from_inputs_that_are_read(name, tmp_path):
    target = TARGETS[name]
    assert all(target.run(seed, tmp_path) for seed in target.seeds())
