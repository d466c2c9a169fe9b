import os

import pytest
import torch

from .support import seed

torch.set_num_threads(1)
# Or the clouds' clients would ask a metadata server where they run.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", GCSFS_NO_TELEMETRY="true", NO_GCE_CHECK="true")


@pytest.fixture(autouse=True)
def _seeded():
    seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt.safetensors"
