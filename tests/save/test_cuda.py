"""The order of copies from a GPU: against a stand-in. `make test-gpu` has the checks for a real one."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from resumable import CheckpointError, ResumableState
from resumable._save import cuda as cuda_path
from resumable._save.staging import Stager

from . import fake_cuda


@pytest.fixture
def cuda(monkeypatch):
    fake = fake_cuda.OnGpu.cuda_ = fake_cuda.Cuda()
    monkeypatch.setattr(cuda_path, "cuda", fake)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: fake.training.synchronize())
    return fake


def on_gpu():
    """Each has an addition queued, as the last step's kernels still are when a save is called."""
    tensors = {
        "weight": torch.zeros(4, 6),
        "odd": torch.zeros(3, dtype=torch.bfloat16),
        "transposed": torch.zeros(2, 3).T,
        "buffer": torch.zeros(5),
    }
    live = {key: tensor.as_subclass(fake_cuda.OnGpu).add_(1) for key, tensor in tensors.items()}
    return live, {key: tensor for key, tensor in live.items() if key != "buffer"}


def finish(staged):
    with ThreadPoolExecutor(1) as writer:
        writer.submit(staged.finish).result()
    return {key: tensor.unique().tolist() for key, tensor in staged.tensors.items()}


def test_the_call_waits_for_nothing_and_the_copies_follow_the_queued_work(cuda):
    live, late = on_gpu()
    staged = Stager().stage(live, late)
    assert cuda.training.done == 0
    live["buffer"].add_(1)
    queued = len(cuda.training.queue)
    assert finish(staged) == {key: [1] for key in live}
    assert len(cuda.training.queue) == queued > cuda.training.done  # The late copies were on a stream of their own.


def test_the_step_is_not_queued_until_the_copies_have_arrived(cuda):
    live, late = on_gpu()
    staged = Stager().stage(live, late)
    model = nn.Linear(1, 1)
    state = ResumableState(model, torch.optim.SGD(model.parameters()))
    staged.fence.put_up([])
    live["buffer"].add_(1)
    cuda.training.synchronize()
    writer = threading.Timer(0.1, staged.finish)
    writer.start()
    state.optimizer.step()
    for tensor in late.values():
        tensor.add_(1)
    cuda.training.synchronize()
    writer.join()
    assert all(tensor.unique().tolist() == [1] for tensor in staged.tensors.values())


@pytest.mark.parametrize("key", ["weight", "odd", "transposed"])
@pytest.mark.parametrize("counted", [True, False])
def test_a_write_that_overtakes_the_copy_is_caught_whether_torch_counts_it_or_not(key, counted, cuda):
    live, late = on_gpu()
    staged = Stager().stage(live, late)
    (live[key] if counted else live[key].data)[1].add_(1)
    cuda.training.synchronize()
    with pytest.raises(CheckpointError, match=f"^{key} changed"):
        finish(staged)


def test_a_plain_background_save_has_all_of_its_copy_when_it_returns(cuda):
    staged = Stager().stage(on_gpu()[0], {})
    assert all(tensor.unique().tolist() == [1] for tensor in staged.tensors.values())


def test_one_block_is_pinned_and_reused_and_at_last_unpinned(cuda):
    stager, live = Stager(), {str(i): torch.zeros(1025).as_subclass(fake_cuda.OnGpu) for i in range(9)}
    stager.stage(live, {})
    (block,) = cuda.pinned.items()
    assert block[1] < 1.05 * sum(tensor.nbytes for tensor in live.values())
    stager.stage(live, {})
    assert list(cuda.pinned.items()) == [block]
    cuda.training.queue.clear()
    del stager
    gc.collect()
    assert not cuda.pinned


@pytest.mark.parametrize("overlap", [False, True])
def test_a_save_works_where_memory_cannot_be_pinned_and_training_goes_on(overlap, cuda):
    cuda.refuses_to_pin, stager = True, Stager()
    for _ in range(2):
        live, late = on_gpu()
        staged = stager.stage(live, late if overlap else {})
        live["buffer"].add_(1)
        assert finish(staged) == {key: [1] for key in live}
