import multiprocessing
import multiprocessing.forkserver
import signal

import pytest
from torch.utils.data import DataLoader, Dataset

from resumable import ResumableState, Run
from resumable._compat.workers import FORK_SERVER, POPEN, PRELOADED, START_METHOD, start_method_of, task_queues


def is_shielded():
    return signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ())


class Asking(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return is_shielded()


@pytest.mark.parametrize("package", ["torch", "torchdata"])
def test_a_data_worker_is_known_and_shielded_only_inside_a_run(tmp_path, package):
    cls = DataLoader
    if package == "torchdata":
        cls = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    loader = cls(Asking(), batch_size=None, num_workers=1, multiprocessing_context="fork")
    with Run(tmp_path, ResumableState()):
        assert (list(loader), is_shielded()) == ([True], False)
    assert list(loader) == [False]


def test_another_child_process_is_no_data_worker(tmp_path):
    with Run(tmp_path, ResumableState()), multiprocessing.get_context("fork").Pool(1) as pool:
        assert not pool.apply(is_shielded)


def test_multiprocessing_still_tells_a_start_method_and_what_its_server_preloads():
    assert START_METHOD(multiprocessing.get_context("forkserver").Process()) == "forkserver"
    assert isinstance(PRELOADED(FORK_SERVER(multiprocessing.forkserver)), list)


def test_the_workers_of_an_iterator_are_found_until_it_shuts_them_down():
    others = dict(task_queues())
    batches = iter(DataLoader(Asking(), num_workers=1, multiprocessing_context="fork"))
    (worker,) = dict(task_queues()).keys() - others
    assert POPEN(worker).pid == worker.pid and start_method_of(worker) == "fork"
    list(batches)
    assert worker not in dict(task_queues())
