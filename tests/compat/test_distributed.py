from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from resumable._compat.distributed import (
    default_store,
    drop_held_gradients,
    holds_gradients,
    hook_states,
    store_of,
    timeout_of,
)


def test_a_group_still_tells_its_store_and_its_timeout(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=77))
    try:
        other = dist.new_group(timeout=timedelta(seconds=88))
        assert [timeout_of(group).seconds for group in (dist.group.WORLD, other)] == [77, 88]
        store_of(other).set("key", "value")
        assert store_of(other).check(["key"]) and not store_of(dist.group.WORLD).check(["key"])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("error", [AttributeError, RuntimeError])
def test_a_backend_without_options_has_the_default_timeout(error):
    class Mpi:
        @property
        def options(self):
            raise error("Backend mpi does not implement getBackendOptions.")

    group = SimpleNamespace(_device_types=[torch.device("cpu")], _get_backend=lambda device: Mpi())
    assert timeout_of(group) == dist.default_pg_timeout


def test_the_default_store_keeps_what_is_left_in_it(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        default_store().set("word", "left")
        assert default_store().get("word") == b"left"
    finally:
        dist.destroy_process_group()


@pytest.fixture
def _one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
def test_ddp_keeps_the_states_of_its_hooks():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    model.register_comm_hook(dist.group.WORLD, allreduce_hook)
    assert hook_states(model) == [dist.group.WORLD]


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot run FSDP2 on the CPU")
@pytest.mark.parametrize(
    ("mesh", "policy", "switch"),
    [
        ((1,), MixedPrecisionPolicy(), "set_requires_gradient_sync"),
        ((1,), MixedPrecisionPolicy(torch.bfloat16, torch.float32), "set_requires_gradient_sync"),
        ((1, 1), MixedPrecisionPolicy(), "set_requires_all_reduce"),
    ],
    ids=["unsharded", "accumulated", "partly reduced"],
)
@pytest.mark.usefixtures("_one_rank")
def test_each_place_where_fsdp_holds_gradients_is_found_and_emptied(mesh, policy, switch):
    model = nn.Linear(1, 1, bias=False)
    fully_shard(model, mesh=init_device_mesh("cpu", mesh, mesh_dim_names=("a", "b")[: len(mesh)]), mp_policy=policy)
    assert not holds_gradients(model)
    getattr(model, switch)(False)
    model(torch.full((1, 1), 5.0)).sum().backward()
    assert holds_gradients(model)
    drop_held_gradients(model)
    getattr(model, switch)(True)
    model(torch.ones(1, 1)).sum().backward()
    assert model.weight.grad.to_local().item() == 1 and not holds_gradients(model)
