"""Training under each kind of parallelism, and its state gathered with plain torch."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from resumable import ResumableState

from ..support import Net, named_parameters, seed


def build(kind, *, group=True, start=0, **options):
    seed(start)
    model = Net(**{"classes": 5, **options})
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if kind == "fsdp":
        for module in (model.fc1, model):
            fully_shard(module, mesh=mesh)
    elif kind == "tp":
        parallelize_module(model, mesh, {"head": ColwiseParallel(output_layouts=Replicate())})
    elif kind != "plain":
        model = nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, find_unused_parameters=kind == "fixed"
        )
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    seed(start + 1 + dist.get_rank() * (kind != "tp"))  # Tensor-parallel ranks share their batches.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    return ResumableState(model, optimizer, scheduler, process_group=dist.group.WORLD if group else None)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gathered(state):
    """Weights and moments by name, the same on every rank."""
    optimizer = getattr(state.optimizer, "optim", state.optimizer)
    found = {}
    for name, parameter in named_parameters(state.model).items():
        found[name] = whole(parameter)
        found |= {f"{name}/{key}": whole(value) for key, value in optimizer.state.get(parameter, {}).items()}
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, found)
    return {key: value for part in parts for key, value in part.items()}


def buffers(state):
    return [buffer.clone() for buffer in state.model.buffers()]
