import collections
import gc
import multiprocessing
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


@pytest.fixture(autouse=True)
def _no_workers_left():
    """Left to the garbage collector, each worker takes five seconds to end, and warns inside some later test."""
    before = multiprocessing.active_children()
    yield
    if any(child.daemon and child not in before for child in multiprocessing.active_children()):
        for item in gc.get_objects():
            if type(item).__name__.endswith("MultiProcessingDataLoaderIter"):
                item._shutdown_workers()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt.safetensors"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sampled(n)`, every nth case runs by default, and the others are slow."""
    seen = collections.Counter()
    for item in items:
        if (mark := item.get_closest_marker("sampled")) and not item.get_closest_marker("slow"):
            if seen[item.function] % mark.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


@pytest.fixture(scope="module", autouse=True)
def _imports_frozen():
    """The imported libraries are millions of objects, which each full collection would visit."""
    gc.collect()
    gc.freeze()
