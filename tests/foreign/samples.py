"""Sample data, and writers for the forms that torch no longer writes."""

import io
import json
import pickle
import struct
import tarfile
import warnings
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

CORPUS = Path(__file__).parent.parent / "data" / "foreign"
CASES = sorted(path.parent.name for path in CORPUS.glob("*/expected.json"))


def expected(case):
    return json.loads((CORPUS / case / "expected.json").read_text())


def checkpoint(case):
    return CORPUS / case / expected(case)["path"]


def saved(data, **options):
    """The bytes that torch.save writes."""
    buffer = io.BytesIO()
    torch.save(data, buffer, **options)
    return buffer.getvalue()


def plain_values():
    return {
        "scalars": [None, True, 2**70, -1.5, float("inf"), 1 + 2j, "héllo", b"", b"\xff\x00", bytearray(b"ab")],
        "sets": [{1, 2}, frozenset({"a"}), range(1, 9, 2)],
        "mappings": [{(1, 2): 3}, OrderedDict(b=1, a=2), Counter({2: 1}), defaultdict(list, a=[1])],
        "deques": [deque([1, 2], maxlen=3), deque([3])],
        "spaces": [Namespace(lr=0.1), SimpleNamespace(a=[1])],
        "paths": [Path("runs/a"), PureWindowsPath("C:/runs")],
        "torch": [torch.bfloat16, torch.device("cuda", 3), torch.Size([2, 3])],
    }


def numpy_values():
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    return {
        "arrays": [grid, np.asfortranarray(grid), grid[:, ::2], np.zeros((0, 2)), np.array(3), np.array(["a", "bc"])],
        "records": np.array([(1, [2.0, 3.0])], dtype=[("a", "i2"), ("b", "f8", (2,))]),
        "times": np.array(["2020-01-02"], dtype="M8[D]"),
        "scalars": [np.float64(0.5), np.int8(-3), np.bool_(True), np.str_("é"), np.complex64(1j), np.dtype("f2")],
    }


def dense_tensors():
    base = torch.arange(24.0)
    complex_ = torch.tensor([1 + 2j, 3 - 1j])
    return {
        "whole": base,
        "slice": base[5:11],
        "transposed": base.view(4, 6).t(),
        "columns": [base.view(4, 6)[:, column] for column in range(6)],
        "expanded": torch.arange(3).expand(2, 3),
        "channels_last": base.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "conjugate": complex_.conj(),
        "negated": torch._neg_view(base[:3]),
        "dtypes": [base[:4].to(dtype) for dtype in (torch.half, torch.bfloat16, torch.bool, torch.int8, torch.double)],
        "parameter": nn.Parameter(torch.ones(2)),
    }


def special_tensors():
    grid = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scales, zeros = torch.tensor([0.1, 0.5]), torch.tensor([0, 1])
        return {
            "coo": grid.to_sparse(),
            "csr": grid.to_sparse_csr(),
            "per_tensor": torch.quantize_per_tensor(grid, 0.1, 3, torch.quint8),
            "per_channel": torch.quantize_per_channel(grid, scales, zeros, 0, torch.qint8),
        }


def trained_objects():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(torch.randn(3, 2)).square().sum().backward()
    optimizer.step()
    scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(files, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def old_string(text):
    return b"U" + bytes([len(text)]) + text.encode()


def torch_0_1_members():
    """The members of a tar file that holds {"fc.weight": a 2 by 3 parameter, "tail": a view of its last two values}."""
    storage = b"\x80\x02(K\x01" + old_string("cuda:0") + b"ctorch\nFloatStorage\nt."
    storages = pickle.dumps(1, 2) + storage + struct.pack("<q6f", 6, *range(6)) + pickle.dumps([(2, 1, 4, 2)], 2)
    weight = b"\x80\x02(K\x03K\x01ctorch\nFloatTensor\nt." + struct.pack("<6q", 2, 2, 3, 3, 1, 0)
    tail = b"\x80\x02(K\x04K\x02ctorch\nFloatTensor\nt." + struct.pack("<4q", 1, 2, 1, 0)
    parameter = b"ctorch.nn.parameter\nParameter\n)\x81(" + old_string("3") + b"QN}\x88\x89tb"
    pairs = b"](" + old_string("fc.weight") + parameter + b"e](" + old_string("tail") + old_string("4") + b"Qe"
    program = b"\x80\x02ccollections\nOrderedDict\n](" + pairs + b"e\x85R."
    return {
        "sys_info": b"\x80\x02}.",
        "pickle": program,
        "tensors": pickle.dumps(2, 2) + weight + tail,
        "storages": storages,
    }


def pre_zip(program, values):
    """A file from before torch 1.6, in which `STORAGE` stands for one storage of these floats."""
    header = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    key = old_string("storage") + b"ctorch\nFloatStorage\n" + old_string("0") + old_string("cpu")
    program = program.replace(b"STORAGE", b"(" + key + b"K" + bytes([len(values)]) + b"NtQ")
    data = struct.pack(f"<q{len(values)}f", len(values), *values)
    return header + b"\x80\x02" + program + b"." + pickle.dumps(["0"], 2) + data
