"""The insides of process groups, DDP and FSDP2."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist
from torch import nn

from . import Private

STORE_OF = Private("torch", "_get_process_group_store")
DEVICE_TYPES = Private("torch", "_device_types")
GET_BACKEND = Private("torch", "_get_backend")
TIMEOUT = Private("torch", "_timeout")


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """The store through which the group's ranks found each other. Its keys are the group's own."""
    return STORE_OF(dist.distributed_c10d)(group)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    for device in DEVICE_TYPES(group):
        backend = GET_BACKEND(group)(device)
        try:
            options = backend.options
        except (AttributeError, RuntimeError):  # MPI and UCC have none. From torch 2.14 on, asking for them raises.
            continue
        return TIMEOUT(options)
    return dist.default_pg_timeout


_DEFAULT_STORE = Private("torch", "_get_default_store")


def default_store() -> dist.Store:
    """The store through which the ranks of the job found each other."""
    return _DEFAULT_STORE(dist.distributed_c10d)()


_hooks = Private("torch", "_comm_hooks")


def hook_states(ddp: nn.Module) -> list[object]:
    """What was passed as `state` to `register_comm_hook`."""
    return [state for _, state in _hooks(ddp)]


# FSDP2 holds gradients outside `.grad` while their sync is turned off.
_state = Private("torch", "_get_fsdp_state")
_group = Private("torch", "_fsdp_param_group")
_GROUPS = "_fsdp_param_groups"  # Later versions allow several.
_parameters = Private("torch", "fsdp_params")
_accumulated = Private("torch", "unsharded_accumulated_grad")
_partly_reduced = Private("torch", "_partial_reduce_output")
_UNSHARDED = "_unsharded_param"  # Made by the first forward pass.
_grad = Private("torch", "grad")


def _places(module: nn.Module) -> Iterator[tuple[Private, object]]:
    """Each attribute that may hold one, with its owner."""
    state = _state(module)()
    for group in getattr(state, _GROUPS) if hasattr(state, _GROUPS) else filter(None, [_group(state)]):
        yield _partly_reduced, group
        for parameter in _parameters(group):
            yield _accumulated, parameter
            if hasattr(parameter, _UNSHARDED):
                yield _grad, getattr(parameter, _UNSHARDED)


def holds_gradients(module: nn.Module) -> bool:
    return any(attribute(owner) is not None for attribute, owner in _places(module))


def drop_held_gradients(module: nn.Module) -> None:
    for attribute, owner in _places(module):
        attribute.set(owner, None)
