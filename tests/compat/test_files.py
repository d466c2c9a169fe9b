import bz2
import gzip
import lzma

import pytest
import torch

from resumable._compat.files import TORCH_WRITER, between_streams


def test_torch_save_hands_its_path_to_one_function(monkeypatch, tmp_path):
    paths, writer = [], TORCH_WRITER(torch.serialization)
    monkeypatch.setattr(torch.serialization, TORCH_WRITER.name, lambda path: paths.append(path) or writer(path))
    torch.save(1, tmp_path / "a.pt")
    assert list(map(str, paths)) == [str(tmp_path / "a.pt")]


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_compressor_is_whole_between_its_streams_and_leaves_a_borrowed_file_open(module, tmp_path):
    with open(tmp_path / "log", "wb") as file:
        with module.open(file, "wb") as compressor:
            compressor.write(b"a")
            with between_streams(compressor, file):
                assert module.decompress((tmp_path / "log").read_bytes()) == b"a"
            compressor.write(b"b")
        assert not file.closed
    assert module.decompress((tmp_path / "log").read_bytes()) == b"ab"
