import multiprocessing

import pytest
from torch.utils.data import DataLoader, Dataset

from resumable._compat.workers import process_runs, worker_loop_name


class Asking(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return process_runs(worker_loop_name())


@pytest.mark.parametrize("package", ["torch", "torchdata"])
def test_a_data_worker_knows_itself(package):
    loader = DataLoader
    if package == "torchdata":
        loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    assert list(loader(Asking(), batch_size=None, num_workers=1, multiprocessing_context="fork")) == [True]


def test_another_child_process_is_no_data_worker():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert not pool.apply(process_runs, (worker_loop_name(),))
