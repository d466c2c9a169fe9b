import pytest
import torch

from .support import seed

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt.safetensors"
