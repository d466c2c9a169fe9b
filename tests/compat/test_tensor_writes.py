import torch

from resumable._compat.tensor_writes import copy_on_write, write_count


def test_torch_still_counts_writes_through_views():
    tensor = torch.zeros(3)
    before = write_count(tensor)
    tensor.detach()[1:].add_(1)
    assert write_count(tensor) > before


def test_a_clone_shares_memory_until_either_is_written():
    tensor = torch.zeros(3)
    address = tensor.data_ptr()
    clone = copy_on_write(tensor)
    tensor.data.add_(1)
    assert tensor.data_ptr() != address and clone.data_ptr() == address and not clone.any()


def test_the_tensor_keeps_its_memory_if_the_clone_has_gone():
    tensor = torch.zeros(3)
    address = tensor.data_ptr()
    assert copy_on_write(tensor) is not None
    assert tensor.add_(1).data_ptr() == address
