import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from resumable import ResumableState, UnsupportedError
from resumable._compat import modules
from resumable._compat.modules import (
    copy_on_write,
    is_swappable,
    swap_contents,
    versions_of,
    with_versions,
    write_count,
)


def test_a_module_keeps_its_tables():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    model.register_buffer("cache", None, persistent=False)
    model.register_load_state_dict_pre_hook(print)
    model.register_load_state_dict_post_hook(print)
    assert modules.children_of(model) == {"0": model[0]}
    assert modules.parameters_of(model[0]) == {"weight": model[0].weight, "bias": None}
    assert modules.buffers_of(model) == {"cache": None}
    assert modules.non_persistent_names(model) == {"cache"}
    assert len(modules.load_pre_hooks(model)) == len(modules.load_post_hooks(model)) == 1
    assert modules.load_method(nn.BatchNorm1d) is not modules.load_method(nn.Module)


def test_fabric_keeps_the_module_that_it_wraps():
    model = nn.Linear(1, 1)
    wrapper = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu", devices=1).setup_module(model)
    assert type(wrapper).__name__ == modules.FABRIC_WRAPPER
    assert modules.children_of(wrapper)[modules.FABRIC_ORIGINAL] is model


def test_pruning_names_its_tensor():
    (hook,) = modules.forward_pre_hooks(prune.identity(nn.Linear(1, 1), "weight")).values()
    assert modules.pruned_name(hook) == "weight"


def test_ddp_says_whether_it_has_rebuilt_its_buckets(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert modules.has_rebuilt_buckets(nn.parallel.DistributedDataParallel(nn.Linear(1, 1))) is False
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_tensors():
    tensor = torch.zeros(2)
    assert modules.write_count(tensor) + 1 == modules.write_count(tensor.add_(1))
    assert modules.storage_id(tensor.untyped_storage()) == modules.storage_id(tensor[1:].untyped_storage())
    assert modules.view_base(tensor[1:]) is tensor
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (1,), check_invariants=True)
    assert (modules.raw_indices(sparse)().tolist(), modules.raw_values(sparse)().tolist()) == ([[0, 0]], [1.0, 2.0])
    codes = torch.ones(1, dtype=torch.int8)
    assert modules.make_per_tensor_quantized(torch)(codes, 0.5, 0).q_scale() == 0.5
    scales, zeros = torch.ones(1, dtype=torch.float64), torch.zeros(1, dtype=torch.int64)
    assert modules.make_per_channel_quantized(torch)(codes, scales, zeros, 0).is_quantized


def test_a_name_that_has_moved_is_a_clear_error(path):
    state = ResumableState(nn.Linear(1, 1))
    state.save(path)
    del state.model._load_state_dict_pre_hooks
    with pytest.raises(UnsupportedError, match=r"torch \S+ has no Linear._load_state_dict_pre_hooks.* Upgrade"):
        state.load(path)


def test_torch_writes_and_reads_versions_where_we_do():
    norm, seen = nn.BatchNorm1d(1), []
    assert versions_of(norm.state_dict()) == {"": {"version": 2}}
    norm.register_load_state_dict_pre_hook(lambda module, weights, prefix, versions, *_: seen.append(versions))
    norm.load_state_dict(with_versions(norm.state_dict(), {"": {"version": 7}}))
    assert seen == [{"version": 7}]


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


def test_a_tensor_keeps_its_identity_and_its_hooks():
    parameter, seen = nn.Parameter(torch.empty(2, device="meta")), []
    reference = weakref.ref(parameter)
    parameter.register_hook(lambda grad: grad * 3)
    parameter.register_post_accumulate_grad_hook(lambda done: seen.append(done.grad.tolist()))
    swap_contents(parameter, torch.ones(2, requires_grad=True))
    parameter.sum().backward()
    assert reference() is parameter and type(parameter) is nn.Parameter and seen == [[3, 3]]


def test_a_view_stands_in_the_way():
    tensor = torch.empty(2, device="meta")
    view = tensor[:1]
    assert not is_swappable(tensor) and is_swappable(view)
