import torch

from resumable._compat.files import TORCH_WRITER


def test_torch_save_hands_its_path_to_one_function(monkeypatch, tmp_path):
    paths, writer = [], TORCH_WRITER(torch.serialization)
    monkeypatch.setattr(torch.serialization, TORCH_WRITER.name, lambda path: paths.append(path) or writer(path))
    torch.save(1, tmp_path / "a.pt")
    assert list(map(str, paths)) == [str(tmp_path / "a.pt")]
